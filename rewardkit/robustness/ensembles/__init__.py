"""Several rewards as one, with an uncertainty."""
