"""Probing a reward for flaws that a policy would find."""
