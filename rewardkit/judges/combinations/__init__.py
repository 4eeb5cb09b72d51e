"""Rewards that wrap judges: a panel, a cascade and a noise correction."""
