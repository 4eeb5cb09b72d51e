"""Watching rollouts for reward hacking."""
