"""Finding a checkpoint, and opening it safely."""
