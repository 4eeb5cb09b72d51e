"""`rewardkit generate`."""
