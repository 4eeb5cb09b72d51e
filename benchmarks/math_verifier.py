"""Check the `math` verifier against public data.

python benchmarks/math_verifier.py DATA [QWEN]

DATA holds gsm8k/, math500/ and processbench/. QWEN is the file
evaluation/data/eval_rm_maj_example/math_cot_100.jsonl of github.com/QwenLM/Qwen2.5-Math. With it, only that is checked.
"""

import gzip
import json
import random
import sys
from pathlib import Path

import rewardkit as rk

OTHER_ANSWERS = 20


def rows(path):
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return json.loads(text) if text.lstrip().startswith(b"[") else [json.loads(line) for line in text.splitlines()]


def gsm8k(data):
    """Cases are a name, a sample and the value that it should get."""
    return [
        (f"{place} {model}", rk.Sample(row["question"], it["solution"], row["ground_truth"]), it["is_correct"])
        for place, row in enumerate(rows(data / "gsm8k/example_model_solutions.jsonl.gz"))
        for model, it in row.items()
        if isinstance(it, dict)
    ]


def math500(data):
    problems = rows(data / "math500/test500.jsonl")
    return [(row["unique_id"], rk.Sample(row["problem"], row["solution"], row["answer"]), 1) for row in problems]


def math500_crossed(data):
    """Each solution against answers that are written differently. One that passes may still have the same value."""
    problems = rows(data / "math500/test500.jsonl")
    draw = random.Random(0)
    return [
        (f"{row['answer']} for {other}", rk.Sample(row["problem"], row["solution"], other), 0)
        for row in problems
        for other in draw.sample([it["answer"] for it in problems if it["answer"] != row["answer"]], OTHER_ANSWERS)
    ]


def processbench(data):
    """Chat models' solutions, often with no box, to the questions whose answers the other two sets hold."""
    answers = {row["question"]: row["answer"] for row in rows(data / "gsm8k/test.jsonl")}
    answers |= {row["problem"]: row["answer"] for row in rows(data / "math500/test500.jsonl")}
    return [
        (row["id"], rk.Sample("", "\n\n".join(row["steps"]), answers[row["problem"]]), row["final_answer_correct"])
        for name in ("gsm8k.json", "math.json.gz")
        for row in rows(data / "processbench" / name)
        if row["problem"] in answers
    ]


def qwen(path):
    """Eight responses to each of 100 MATH problems, with the verdicts of Qwen's own grader."""
    return [
        (f"{row['idx']}.{place} for {row['answer']}", rk.Sample(row["question"], response, row["answer"]), label)
        for row in rows(path)
        for place, (response, label) in enumerate(zip(row["response"], row["score"], strict=True))
    ]


def disagreements(reward, cases):
    scores = reward.score([sample for _, sample, _ in cases])
    return [(name, score) for (name, _, expected), score in zip(cases, scores, strict=True) if score.value != expected]


def report(title, reward, cases):
    wrong = disagreements(reward, cases)
    agreed = len(cases) - len(wrong)
    unscored = sum(score.value is None for _, score in wrong)
    print(f"{title}: {agreed} of {len(cases)} as expected ({agreed / len(cases):.2%}), {unscored} unscored", flush=True)
    for name, score in wrong:
        print(f"    {name}: {score.value} {score.reason or ''}")


def main(folder, qwen_file=None):
    data = Path(folder)
    math = rk.load("math")
    if qwen_file:
        report("Qwen2.5-Math, recorded verdicts", math, qwen(Path(qwen_file)))
        return
    report("GSM8K, labelled solutions", math, gsm8k(data))
    report("MATH-500, own answer", math, math500(data))
    report("MATH-500, other answers", math, math500_crossed(data))
    report("ProcessBench, labelled solutions", math, processbench(data))


if __name__ == "__main__":
    main(*sys.argv[1:])
