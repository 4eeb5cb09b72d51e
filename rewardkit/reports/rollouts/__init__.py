"""The viewer of sampled responses in a run's report."""
