"""Python functions as tools: their schemas, and running their calls."""
