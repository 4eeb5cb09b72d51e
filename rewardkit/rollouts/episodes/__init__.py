"""Episodes: an environment talks to the policy over several turns, and its tokens are recorded."""
