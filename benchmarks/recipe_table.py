"""Each recipe beside its plain baseline, at equal samples, on a tiny task where its mechanism should matter.

python benchmarks/recipe_table.py --output runs/recipes [prime tango ...]

A finished comparison is read back from the output. Settings were chosen on seeds from 100 up.
"""

import argparse
import importlib
import json
import math
import pkgutil
from pathlib import Path
from statistics import fmean, stdev

import recipes
import torch
from scipy.stats import t


def compared(module, output, seed):
    file = output / "results" / f"{module.__name__.rpartition('.')[2]}-{seed}.json"
    if not file.exists():
        with recipes.without_reports():
            comparison = module.compare(output, seed)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(comparison))
    start, *arms = json.loads(file.read_text())
    return recipes.Comparison(start, *(recipes.Arm(*arm) for arm in arms))


def row(name, module, comparisons):
    starts, *arms = zip(*comparisons, strict=True)
    gains = [recipe.score - baseline.score for _, baseline, recipe in comparisons]
    margin = t.ppf(0.975, len(gains) - 1) * stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else math.nan
    scores = [f"{fmean(arm.score for arm in runs):.3f}" for runs in arms]
    samples = " / ".join(f"{fmean(arm.samples for arm in runs):,.0f}" for runs in arms)
    gain = f"{fmean(gains):+.3f} ± {margin:.3f}"
    cells = [f"`{name}`", module.TASK, module.METRIC, f"{fmean(starts):.3f}", f"{module.BASELINE} {scores[0]}"]
    return f"| {' | '.join([*cells, scores[1], gain, samples])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Recipe | Task | Measure | Start | Baseline | Recipe | Gain, 95% interval | Samples |")
    print("|---" * 8 + "|")
    for name in arguments.names or [module.name for module in pkgutil.iter_modules(recipes.__path__)]:
        module = importlib.import_module(f"recipes.{name}")
        if hasattr(module, "compare"):
            print(row(name, module, [compared(module, arguments.output, seed) for seed in arguments.seeds]), flush=True)


if __name__ == "__main__":
    main()
