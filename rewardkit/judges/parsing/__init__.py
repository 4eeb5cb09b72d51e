"""The forms of a verdict, and reading one from a judge's answer."""
