"""Time and peak memory of the commands that read whole files, on short generated rows.

python benchmarks/scale.py 100000 1000000 [--only check score eval train]

The reward is `length`, and the model is tiny and random. A training run goes from its start to the end of one step
and its saving. `harden` takes the model of `train`, which must come before it. Each command is a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = {
    "check": "rewardkit data check pairs.jsonl",
    "score": "rewardkit score --reward length --data pairs.jsonl --output scored.jsonl",
    "eval": "rewardkit eval --reward length --data pairs.jsonl --output evaluation",
    "train": "train-rm --model ../model --data pairs.jsonl --output run --max-steps 1",
    "preview": "rewardkit data preview pairs.jsonl --model ../model",
    "eval-ratings": "rewardkit eval --reward length --data ratings.jsonl --output rating-evaluation",
    "regression": "train-rm --kind regression --model ../model --data ratings.jsonl --output regression --max-steps 1",
    "value": "train-rm --kind value --model ../model --data values.jsonl --output value --max-steps 1",
    "harden": "rewardkit harden --reward run --data pairs.jsonl --labeler length --output hardened --rounds 1 "
    "--budget 200 --search-calls 40",
}
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "red", "old", "good", "bad", "yes", "no"]


def write_rows(path, count):
    """Pairs, ratings or values, as the file's name says."""
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(4, 16)))

    columns = {
        "pairs": lambda: {"chosen": text(), "rejected": text()},
        "ratings": lambda: {"response": text(), "rating": rng.randint(1, 5)},
        "values": lambda: {"completions": [text(), text()], "step_values": [rng.random(), rng.random()]},
    }[path.stem]
    with path.open("w") as stream:
        for number in range(count):
            stream.write(json.dumps({"prompt": f"{number} {text()}", **columns()}) + "\n")


def save_model(path):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
    import tiny

    tokenizer = tiny.tokenizer()
    tiny.model("llama", tokenizer).save_pretrained(path)
    tokenizer.save_pretrained(path)


def measure(command, folder):
    """Seconds, processor seconds, and the peak in MiB."""
    program, *flags = command.split()
    with (folder / "log").open("w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *flags], cwd=folder, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{(folder / 'log').read_text()}")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", type=int)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if any("../model" in COMMANDS[name] for name in options.only):
            # Apart, as a child's peak counts the memory of the process that started it.
            saving = multiprocessing.Process(target=save_model, args=[Path(scratch, "model")])
            saving.start()
            saving.join()
        print("| Command | Rows | Seconds | Processor seconds | Peak MiB |\n|---|---|---|---|---|")
        for size in options.sizes:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                for file in ("pairs.jsonl", "ratings.jsonl", "values.jsonl"):
                    write_rows(Path(folder, file), size)
                for name in options.only:
                    seconds, busy, peak = measure(COMMANDS[name], Path(folder))
                    print(f"| {name} | {size:,} | {seconds:.1f} | {busy:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
