"""Attacking a reward model, and turning a few trusted labels into training data that removes what was found."""
