"""The lines of source that each method has to itself: its settings, its objective or class, and its entry."""

import inspect

from rewardkit.alignment import constrained, offline_objectives
from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.core.loading.imports import import_object

ALSO = {"cgpo": (constrained.Crpg, constrained.Codpo, constrained.Crraft, constrained.Judged, constrained.Passing)}
ALSO |= {name: (getattr(offline_objectives, name.replace("-", "_")),) for name in ("kto", "pro", "a-lol")}

if __name__ == "__main__":
    counted = set()
    for name, (settings, trainer) in ALGORITHMS.items():
        own = {settings, import_object(*f"rewardkit.alignment.{trainer}".split(":")), *ALSO.get(name, ())} - counted
        counted |= own
        print(name, 1 + sum(bool(line.strip()) for it in own for line in inspect.getsourcelines(it)[0]), end="; ")
