"""A tool for `--tools`. Its name, type hints and docstring are what the policy is shown."""

import re


def calculator(expression: str) -> float:
    """Work out a sum.

    Args:
        expression: The sum.
    """
    if not re.fullmatch(r"[\d\s.+*/()-]+", expression):
        raise ValueError("only numbers, brackets and + - * / are allowed")
    return eval(expression)
