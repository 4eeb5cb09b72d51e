"""Judges of single steps."""
