"""Make distilgpt2 continue negative review openings positively, and measure it on openings that it never saw.

python benchmarks/sentiment.py p3o review_openings.jsonl runs/p3o --max-steps 45 --eval-every 45

The first 768 openings are for training, and the rest for the test.
Further arguments go to `align`. If they give a `--reward`, the classifier only watches, as `--monitor`.
"""

import json
import subprocess
import sys
from pathlib import Path

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LOG_ODDS = json.dumps({"type": "model", "path": CLASSIFIER, "weights": {"POSITIVE": 1, "NEGATIVE": -1}})
TRAINING_OPENINGS = 768


def main(algorithm, openings, output, *flags):
    folder = Path(output)
    lines = Path(openings).read_bytes().splitlines(keepends=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_bytes(b"".join(lines[:TRAINING_OPENINGS]))
    (folder / "test.jsonl").write_bytes(b"".join(lines[TRAINING_OPENINGS:]))
    classifier_role = "monitor" if "--reward" in flags else "reward"
    settings = {
        "model": "distilbert/distilgpt2",
        "data": folder / "train.jsonl",
        "eval-data": folder / "test.jsonl",
        classifier_role: LOG_ODDS,
        "output": folder / "policy",
        "max-new-tokens": 24,
        "eval-samples": 1,
        "max-eval-rows": len(lines) - TRAINING_OPENINGS,
        "eval-every": 1000,
    }
    command = [sys.executable, "-m", "rewardkit", "align", algorithm]
    subprocess.run([*command, *(f"--{name}={value}" for name, value in settings.items()), *flags], check=True)
    if classifier_role == "monitor":
        return

    rollouts = map(json.loads, (folder / "policy/rollouts.jsonl").read_bytes().splitlines())
    held_out = [rollout for rollout in rollouts if rollout["split"] == "held-out"]
    for step in sorted({rollout["step"] for rollout in held_out}):
        rewards = [rollout["reward"] for rollout in held_out if rollout["step"] == step]
        print(f"step {step}: {sum(reward > 0 for reward in rewards) / len(rewards):.1%} of {len(rewards)} are positive")


if __name__ == "__main__":
    main(*sys.argv[1:])
