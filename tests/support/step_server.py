"""What a stand-in judge of steps reads and writes."""

import re


def steps_in(prompt):
    return [step for _, step in re.findall(r"<(step_*) n=\d+>\n(.*?)\n</\1>", prompt, re.DOTALL)]


def verification(right, final=None, reason="Looked at it.", seal=""):
    words = ("wrong", "right")
    lines = [f"Step {n}: {reason} [[step {n}: {words[bool(is_right)]}{seal}]]" for n, is_right in enumerate(right, 1)]
    return "\n".join([*lines, f"[[answer: {words[all(right) if final is None else final]}{seal}]]"])


def finds_bad(prompt):
    """A step is wrong if it says "bad"."""
    if "[[step N" not in prompt:
        return "The check holds."
    return verification(["bad" not in step for step in steps_in(prompt)])
