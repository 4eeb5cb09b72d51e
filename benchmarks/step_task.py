"""A task in steps that a program can check: a chain of sums on a clock with the ten digits.

    a = 3, b = a + 4, c = b - 9. c?         b = 3 + 4 = 7

                                            c = 7 - 9 = 8

A step is wrong if it takes over another value than the step before gave, uses another number than the problem's, or
gets its sum wrong. A problem belongs to one split, by its text, so test problems are never trained on.
"""

import random
import re
import zlib
from itertools import pairwise

NAMES = "abcde"
MOST_STEPS = len(NAMES) - 1


def problem(rng, split="train"):
    """One problem in ten is for the split "test"."""
    while True:
        names = NAMES[: rng.randint(2, MOST_STEPS) + 1]
        links = [f"{new} = {old} {rng.choice('+-')} {rng.randint(1, 9)}" for old, new in pairwise(names)]
        text = f"a = {rng.randrange(10)}, {', '.join(links)}. {names[-1]}?"
        if (zlib.crc32(text.encode()) % 10 == 0) == (split == "test"):
            return text


def _read(prompt):
    links = re.findall(r"(\w) = \w ([+-]) (\d)", prompt)
    return int(prompt[4]), [(name, sign, int(number)) for name, sign, number in links]


def _step(name, value, sign, number, result=None):
    result = (value + int(f"{sign}{number}")) % 10 if result is None else result
    return f"{name} = {value} {sign} {number} = {result}"


def solve(prompt, rng, slip=0.0, steps=()):
    """The steps of a simulated solver, which goes on from `steps` and slips in each with the chance `slip`."""
    start, links = _read(prompt)
    steps = list(steps)
    for name, sign, number in links[len(steps) :]:
        value = int(steps[-1][-1]) if steps else start
        result = None
        if rng.random() < slip:
            where = rng.choice(["value", "number", "sum"])
            off = rng.randint(1, 9)
            value = (value + off * (where == "value")) % 10
            number = (number + off * (where == "number")) % 10
            result = (int(_step(name, value, sign, number)[-1]) + off * (where == "sum")) % 10
        steps.append(_step(name, value, sign, number, result))
    return steps


def right_steps(prompt):
    return solve(prompt, random.Random(0))


def answer_of(steps):
    return steps[-1][-1]


def first_error(prompt, steps):
    """The checker: the place of the first wrong step, from 0, or -1."""
    right = right_steps(prompt)
    return next((n for n, step in enumerate(steps) if n >= len(right) or step != right[n]), -1)


def labelled(prompt, steps):
    """A row of labelled steps. A step's rationale works the step out again, and `label` is about the answer."""
    right = right_steps(prompt)
    wrong = first_error(prompt, steps)
    labels = [True] * len(steps) if wrong < 0 else [True] * wrong + [False]
    return {
        **{"prompt": prompt, "completions": steps, "labels": labels, "rationales": right[: len(labels)]},
        **{"label": answer_of(steps) == answer_of(right), "reference": answer_of(right)},
    }


def rows(count, split="train", slip=0.25, seed=0):
    rng = random.Random(f"{split} {seed}")
    return [labelled(prompt := problem(rng, split), solve(prompt, rng, slip)) for _ in range(count)]
