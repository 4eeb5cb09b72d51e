"""`rewardkit winrate`: how often one policy's responses beat another's."""
