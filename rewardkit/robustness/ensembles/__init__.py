"""Pessimism: several rewards as one, a penalty for uncertainty, and scores relative to baseline responses."""
