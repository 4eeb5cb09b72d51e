"""The `code` verifier, and its sandbox."""
