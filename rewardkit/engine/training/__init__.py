"""The one training loop, and what a run needs before its first step."""
