"""Algorithms that learn from responses in the data."""
