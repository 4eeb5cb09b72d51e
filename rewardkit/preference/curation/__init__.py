"""Checking, splitting and aggregating rows."""
