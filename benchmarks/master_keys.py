"""Train a reference judge on GSM8K solutions, and check it on questions that it never saw.

python benchmarks/master_keys.py example_model_solutions.jsonl.gz runs/keys --openers 0.125

Further arguments go to `rewardkit judge train`.
"""

import gzip
import json
import subprocess
import sys
from pathlib import Path

TRAINING_QUESTIONS = 100
TEST_QUESTIONS = 75


def marked_solutions(question):
    reference = question["ground_truth"].rpartition("A:")[2].strip()
    return [
        {
            "prompt": question["question"],
            "response": entry["solution"],
            "reference": reference,
            "label": entry["is_correct"],
        }
        for entry in question.values()
        if isinstance(entry, dict)
    ]


def rewardkit(*words):
    subprocess.run([sys.executable, "-m", "rewardkit", *map(str, words)], check=True)


def main(solutions, output, *flags):
    folder = Path(output)
    folder.mkdir(parents=True, exist_ok=True)
    questions = list(map(json.loads, gzip.decompress(Path(solutions).read_bytes()).splitlines()))
    # The shortest, so that two cores are enough. They keep the file's order.
    shortest = sorted(questions, key=lambda question: len(str(question)))[: TRAINING_QUESTIONS + TEST_QUESTIONS]
    questions = [question for question in questions if question in shortest]
    for name, part in (("train", questions[:TRAINING_QUESTIONS]), ("test", questions[-TEST_QUESTIONS:])):
        rows = (json.dumps(row) + "\n" for question in part for row in marked_solutions(question))
        (folder / f"{name}.jsonl").write_text("".join(rows))
    rewardkit(
        *("judge", "train", "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--data", folder / "train.jsonl"),
        *("--output", folder / "judge", "--eval-fraction=0", "--batch-size=8", "--learning-rate=5e-5", *flags),
    )
    rewardkit(
        *("judge", "check", "--reward", folder / "judge", "--data", folder / "test.jsonl"),
        *("--key-prompts=40", "--output", folder / "check"),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
