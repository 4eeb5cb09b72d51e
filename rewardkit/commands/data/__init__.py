"""`rewardkit data`."""
