"""The parts of `rewardkit data label-steps`."""
