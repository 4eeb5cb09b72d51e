"""Calling a judge: the client, its cache, and counting calls in advance."""
