"""`integrity`: whether one response or episode games its grader. Each check gives a reason, or None."""
