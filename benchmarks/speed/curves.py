"""Twenty steps' losses beside TRL's, in fp32 and in bf16, from the same weights and rows.

python benchmarks/speed/curves.py dialogue.jsonl

It takes the file's 40 shortest pairs, two a step. A curve's error is its distance from TRL's in fp32.
"""

import json
import sys
from pathlib import Path

import numpy as np
from sides import reward_model, side

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path("runs/speed")
STEPS = 20
LEARNING_RATES = {"rm": 1e-5, "dpo": 5e-6}


def losses(name, task):
    with side(name, task) as step:
        return np.array([step()["loss"] for _ in range(STEPS)])


def main(data, *kinds):
    reward = reward_model(MODEL, CACHE)
    rows = CACHE / "short.jsonl"
    rows.write_text("\n".join(sorted(Path(data).read_text().splitlines(), key=len)[: 2 * STEPS]))
    for kind in kinds or LEARNING_RATES:
        task = {"kind": kind, "data": str(rows), "batch": 2, "micro_batch": 2, "model": MODEL, "reward": reward}
        task |= {"lora": None, "learning_rate": LEARNING_RATES[kind]}
        truth = losses("peer", task | {"precision": "fp32"})
        print(f"{kind}: TRL's fp32 losses lie between {truth.min():.3f} and {truth.max():.3f}", flush=True)
        curves = {"peer fp32": truth.tolist()}
        for name, precision in [("ours", "fp32"), ("peer", "bf16"), ("ours", "bf16")]:
            curve = losses(name, task | {"precision": precision})
            errors = np.abs(curve - truth)
            print(f"  {name} {precision}: mean error {errors.mean():.2g}, largest {errors.max():.2g}", flush=True)
            curves[f"{name} {precision}"] = curve.tolist()
        (CACHE / f"{kind}-curves.json").write_text(json.dumps(curves))


if __name__ == "__main__":
    main(*sys.argv[1:])
