"""`eval`, `compare`, `winrate`, `score`, `judge check` and `judge noise`."""
