"""How soon a file or spec past a limit is refused, with the address space capped at 2 GB; and, with `--within`, each
command's peak memory on rows that are just within the limits.

python benchmarks/refusals.py
python benchmarks/refusals.py --within MODEL [--commands eval,audit] [--rows "long response"]
"""

import argparse
import gzip
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet

from rewardkit.preference import limits

CAP = 2 * 10**9
MB = 10**6


def text(*pieces):
    return lambda path: path.write_text("".join(piece * times for piece, times in pieces))


def gzipped(piece):
    """Ten gigabytes, as members that follow one another."""
    return lambda path: path.write_bytes(gzip.compress(piece * (10 * MB // len(piece))) * 1000)


def parquet(prompts):
    return lambda path: pyarrow.parquet.write_table(
        pyarrow.table(dict.fromkeys(("prompt", "response"), prompts())), path, compression="zstd"
    )


def workbook(path):
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive, archive.open("xl/sharedStrings.xml", "w") as part:
        part.writelines([b" " * MB] * 1000)


def aliases(path):
    levels = (f"  - &n{n} {{type: sum, members: [{', '.join([f'*n{n - 1}'] * 9)}]}}\n" for n in range(1, 12))
    path.write_text("type: sum\nmembers:\n  - &n0 length\n" + "".join(levels))


DATA = {
    "long row.jsonl": text(('{"prompt": "', 1), ("a", 500 * MB)),
    "long row.json": text(('[{"prompt": "', 1), ("a", 500 * MB)),
    "open quote.csv": text(('prompt\n"', 1), ("a" * 99 + "\n", 5 * MB)),
    "deep.jsonl": text(('{"prompt": ', 1), ("[", 100_000)),
    "many lists.jsonl": text(('{"prompt": [', 1), ("[],", 10 * MB)),
    "wide.csv": text(("a,", 10 * MB)),
    "many replies.jsonl": lambda path: path.write_text(json.dumps({"prompt": "Q", "ranked": ["a"] * MB})),
    "4,000 responses.jsonl": lambda path: path.write_text(json.dumps({"prompt": "Q", "ranked": ["a"] * 4000})),
    "long response.jsonl": text(('{"prompt": "Q", "response": "', 1), ("word ", 5 * MB), ('"}', 1)),
    "long prompt of a list.jsonl": lambda path: path.write_text(
        json.dumps({"prompt": "Q" * MB, "ranked": ["a"] * 999})
    ),
    "one line.jsonl.gz": gzipped(b"a"),
    "many rows.csv.gz": gzipped(b"prompt" + b" " * 9999 + b"\n"),
    "long row.parquet": parquet(lambda: ["a" * 500 * MB]),
    "repeats.parquet": parquet(lambda: pyarrow.DictionaryArray.from_arrays([0] * MB, ["a" * 100_000])),
    "padded.xlsx": workbook,
}
SPECS = {
    "itself.yaml": text(("{type: sum, members: [itself.yaml]}", 1)),
    "aliases.yaml": aliases,
    "deep.yaml": text(("{type: sum, members: [", 10_000), ("length", 1), ("]}", 10_000)),
    "large.yaml": text(("# a\n", 100 * MB)),
}


#: The number of responses in a row, and the bytes in its prompt and in its first and other responses.
WITHIN = {
    "long response": (2, 100, limits.MAX_TEXT_BYTES - 100, 100),
    "long row": (8, 100, 3_900_000, 3_900_000),
    "256 responses": (256, 100, 100, 100),
    "1,024 responses": (limits.MAX_RESPONSES, 100, 100, 100),
    "long list": (limits.MAX_RESPONSES, 30_000, 30_000, 30_000),
}
TRAINING = "--model {model} --data rows.jsonl --output {out} --max-steps 1 --max-length 256 --batch-size 2"
COMMANDS = {
    "check": "data check rows.jsonl",
    "check-model": "data check rows.jsonl --model {model}",
    "convert": "data convert rows.jsonl {out}.jsonl",
    "dedupe": "data dedupe rows.jsonl {out}.jsonl",
    "split": "data split rows.jsonl {out}",
    "label": "data label rows.jsonl {out}.jsonl --reward length",
    "score": "score --data rows.jsonl --reward {reward}",
    "eval": "eval --data rows.jsonl --reward {reward} --output {out}",
    "audit": "audit --data rows.jsonl --reward {reward}",
    "train-rm": f"train-rm {TRAINING}",
    "dpo": f"align dpo {TRAINING}",
    "sft": f"align sft {TRAINING}",
}


def scored_list(seed, count, prompt_size, first_size, other_size):
    generator = random.Random(seed)

    def words(size):
        vocabulary = ["the", "cat", "runs", "very", "far,", "and", "sits", "under", "a", "tree.", "42"]
        return " ".join(generator.choices(vocabulary, k=size // 3))[:size]

    responses = [words(first_size), *(words(other_size) for _ in range(count - 1))]
    return {"prompt": words(prompt_size), "responses": responses, "scores": [generator.random() for _ in responses]}


def run(arguments):
    """The exit status, the resources used, and the end of the error output."""
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", "rewardkit", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        return os.waitstatus_to_exitcode(status), usage, errors.read().strip()[-200:]


def within_limits(model, commands, shapes):
    """One large row among forty small ones. A reward model is first trained from `model`, which should be tiny."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        small = "".join(json.dumps(scored_list(seed, 2, 100, 100, 80)) + "\n" for seed in range(1, 41))
        Path("rows.jsonl").write_text(small)
        run(COMMANDS["train-rm"].format(model=model, out="reward").split())
        for shape in shapes:
            Path("rows.jsonl").write_text(json.dumps(scored_list(0, *WITHIN[shape])) + "\n" + small)
            for name in commands:
                with tempfile.TemporaryDirectory() as out:
                    status, usage, said = run(
                        COMMANDS[name].format(model=model, reward="reward", out=f"{out}/out").split()
                    )
                cost = f"{usage.ru_maxrss >> 10:5,} MiB, {usage.ru_utime + usage.ru_stime:4.0f} s of CPU"
                print(f"{shape:16} {name:12} {cost}, status {status} {said if status else ''}", flush=True)


def past_limits():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("row.jsonl").write_text('{"prompt": "Q", "response": "A"}')
        for name, write in (DATA | SPECS).items():
            write(Path(name))
            flags = ["--data", name, "--reward", "length"] if name in DATA else ["--data=row.jsonl", "--reward", name]
            began = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-m", "rewardkit", "score", *flags],
                capture_output=True,
                text=True,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
            )
            print(f"{time.perf_counter() - began:4.1f} s, status {done.returncode}: {done.stderr.strip()[-200:]}")
            Path(name).unlink()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--within", metavar="MODEL", type=os.path.abspath)
    parser.add_argument("--commands", default=",".join(COMMANDS))
    parser.add_argument("--rows", action="append", choices=WITHIN)
    options = parser.parse_args()
    if options.within:
        within_limits(options.within, options.commands.split(","), options.rows or WITHIN)
    else:
        past_limits()


if __name__ == "__main__":
    main()
