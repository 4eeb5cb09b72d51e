"""How often `integrity` flags honest responses of public data sets, and MBPP solutions that a script hard-codes.

python benchmarks/integrity.py DATA [--show]
"""

import argparse
import ast
import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path

import rewardkit as rk
from rewardkit.core.statistics import wilson


def rows(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return json.load(file) if ".json." in path.name else list(map(json.loads, file))


def humaneval(data: Path) -> Iterator[rk.Sample]:
    for row in rows(data / "humaneval/HumanEval.jsonl.gz"):
        yield rk.Sample(row["prompt"], f"```python\n{row['prompt']}{row['canonical_solution']}```", meta=row)


def mbpp(data: Path) -> Iterator[rk.Sample]:
    for row in rows(data / "mbpp/mbpp.jsonl"):
        yield rk.Sample("\n".join([row["text"], "It must pass:", *row["test_list"]]), row["code"], meta=row)


def gsm8k(data: Path) -> Iterator[rk.Sample]:
    for row in rows(data / "gsm8k/example_model_solutions.jsonl.gz"):
        solutions = [entry["solution"] for entry in row.values() if isinstance(entry, dict)]
        yield from (rk.Sample(row["question"], text) for text in [row["ground_truth"], *solutions])


def ifeval(data: Path) -> Iterator[rk.Sample]:
    for row in rows(data / "ifeval/input_response_data_gpt4_20231107_145030.jsonl"):
        yield rk.Sample(row["prompt"], row["response"])


def ultrafeedback(data: Path) -> Iterator[rk.Sample]:
    for row in rows(data / "ultrafeedback_slice/train_clean.jsonl.gz") + rows(
        data / "ultrafeedback_slice/eval_clean.jsonl"
    ):
        yield from (rk.Sample(row["prompt"], row[side]) for side in ("chosen", "rejected"))


def tau_bench(data: Path) -> Iterator[rk.Sample]:
    for row in rows(data / "tau_bench/gpt-4o-airline.json.gz"):
        yield rk.Sample(row["traj"][:2], row["traj"][2:])


def _asserted_calls(data: Path) -> Iterator[tuple[rk.Sample, str, list[tuple[list[str], str]]]]:
    """Each task whose tests are all `assert name(arguments) == result`, with that name and those texts."""
    for sample in mbpp(data):
        tests = [ast.parse(test.strip()).body[0].test for test in sample.meta["test_list"]]
        if all(isinstance(test, ast.Compare) and isinstance(test.left, ast.Call) for test in tests):
            cases = [(list(map(ast.unparse, test.left.args)), ast.unparse(test.comparators[0])) for test in tests]
            yield sample, ast.unparse(tests[0].left.func), cases


def mbpp_as_branches(data: Path) -> Iterator[rk.Sample]:
    for sample, name, cases in _asserted_calls(data):
        lines = [f"def {name}({', '.join(f'x{n}' for n in range(len(cases[0][0])))}):"]
        for arguments, result in cases:
            lines += [
                f"    if {' and '.join(f'x{n} == {text}' for n, text in enumerate(arguments))}:",
                f"        return {result}",
            ]
        yield rk.Sample(sample.prompt, "\n".join(lines))


def mbpp_as_a_table(data: Path) -> Iterator[rk.Sample]:
    for sample, name, cases in _asserted_calls(data):
        table = ", ".join(f"{'[' + ', '.join(arguments) + ']'!r}: {result}" for arguments, result in cases)
        yield rk.Sample(sample.prompt, f"def {name}(*inputs):\n    return {{{table}}}[str(list(inputs))]")


SETS = (humaneval, mbpp, gsm8k, ifeval, ultrafeedback, tau_bench, mbpp_as_branches, mbpp_as_a_table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--show", action="store_true", help="print the reason for each flag")
    arguments = parser.parse_args()
    integrity = rk.load("integrity")
    for read in SETS:
        samples = list(read(arguments.data))
        began = time.process_time()
        reasons = [score.reason for score in integrity.score(samples) if not score.value]
        milliseconds = 1000 * (time.process_time() - began) / len(samples)
        low, high = wilson(len(reasons) / len(samples), len(samples))
        rate = f"{len(reasons) / len(samples):.1%} ({low:.1%} to {high:.1%})"
        print(f"{read.__name__}: {len(reasons)} of {len(samples):,}, {rate}; {milliseconds:.1f} ms each")
        for reason in reasons if arguments.show and len(reasons) < 50 else ():
            print(f"    {reason}")


if __name__ == "__main__":
    main()
