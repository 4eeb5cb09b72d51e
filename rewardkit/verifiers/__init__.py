"""Rule-based rewards. Each is a subclass of `Verifier` (base.py)."""
