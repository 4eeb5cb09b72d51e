"""Calling a judge's model: questions, the client that sends them, and the cache of answers."""
