"""Sampling responses from a policy, and scoring them."""
