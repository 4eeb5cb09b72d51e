"""Fast and memory-efficient forms of the work inside a model."""
