"""Sampling from a model in this process."""
