"""A reward with a span for each line of a response."""

import re

import rewardkit as rk


def right_sums(sample):
    """A line scores 1, unless it adds two numbers wrongly."""
    spans = []
    for line in re.finditer(r"\S.*", sample.response_text):
        sums = re.findall(r"(?<![\d.,+*/-] )(?<![\d.,+*/-])(\d+) *\+ *(\d+) *= *(\d+)", line[0])
        spans.append(rk.Span(*line.span(), all(int(a) + int(b) == int(total) for a, b, total in sums)))
    return rk.Score(min((span.reward for span in spans), default=0), spans=spans)
