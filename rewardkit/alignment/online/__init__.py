"""Algorithms that learn from the policy's own responses."""
