"""A reward model that learns numeric ratings, and scores on their scale."""
