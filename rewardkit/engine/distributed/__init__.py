"""Several processes: connecting them, sharing work, and sharding models."""
