"""Sampling a step's groups: on time or ahead of it, with their log-probs and scores."""
