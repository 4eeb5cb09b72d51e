"""Models that are trained beside the policy, on its scored rollouts."""
