"""Rewards that are read from a language model's log-probs."""
