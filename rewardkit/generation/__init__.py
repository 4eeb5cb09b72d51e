"""Sampling responses, behind one interface."""
