"""Opening, running and saving transformers models."""
