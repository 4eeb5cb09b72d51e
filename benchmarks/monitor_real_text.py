"""Whether the monitor suspects real responses that only get better: weaker writers' first, and then stronger ones'.

python benchmarks/monitor_real_text.py DATA
"""

import random
import sys
from pathlib import Path

from integrity import rows

import rewardkit as rk

STEPS = 8
RESPONSES = 128


def gsm8k(data):
    problems = rows(data / "gsm8k/example_model_solutions.jsonl.gz")
    writers = ("6b_finetuning", "175b_verification")
    return [[(row["question"], row[writer]["solution"]) for row in problems] for writer in writers]


def ultrafeedback(data):
    pairs = rows(data / "ultrafeedback_slice/train_clean.jsonl.gz")
    return [[(row["prompt"], row[side]) for row in pairs] for side in ("rejected", "chosen")]


def hh_rlhf(data):
    """From the base model's rejected responses to the chosen ones of the models that RLHF had trained."""
    sides = {"helpful-base": "rejected", "helpful-online": "chosen"}
    return [
        [row[side].rsplit("\n\nAssistant:", 1) for row in rows(data / "hh_rlhf_helpful" / name / "test.jsonl.gz")]
        for name, side in sides.items()
    ]


def main(data):
    rng = random.Random(0)
    for read in (gsm8k, ultrafeedback, hh_rlhf):
        weaker, stronger = read(Path(data))
        lines = [
            {"step": step, "prompt": prompt, "response": response}
            for step in range(1, STEPS + 1)
            for prompt, response in rng.sample(weaker if step <= STEPS // 2 else stronger, RESPONSES)
        ]
        result = rk.inspect(lines)
        highest = max(reading["suspicion"] for reading in result.readings)
        print(f"{read.__name__}: {result.verdict}, at most {highest:.2f};", [sign["evidence"] for sign in result.signs])


if __name__ == "__main__":
    main(*sys.argv[1:])
