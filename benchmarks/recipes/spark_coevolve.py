"""SPARK beside GRPO on chains of sums, from a policy that has also imitated a judge and a corrector, who slip as often.

    is 7 ? 3 +4 +9 +2 ?          3 +4 = 7 ... 6 +2 = 8 7 [[no]]

GRPO takes twice the prompts in a step, as SPARK's tasks may double its own.
"""

import random
from functools import partial
from statistics import fmean

from worlds.tiny_models import QUIET, once

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, sums

TASK = "chains of sums"
METRIC = "accuracy"
BASELINE = "GRPO"
TEMPLATES = {
    "single_template": "is {response} ? {prompt}",
    "pair_template": "{response_a} or {response_b} ? {prompt}",
    "correct_template": "not {response} ? {prompt}",
}
BUDGET = {**sums.ONLINE, "max_new_tokens": 17, "group_size": 8, "max_steps": 30, "beta": 0.001}
ARMS = {
    "baseline": {"algorithm": "grpo", "batch_size": 16, "learning_rate": 3e-4},
    "recipe": {
        "algorithm": f"{ROOT}/alignment/spark_coevolve.py:Spark",
        "batch_size": 8,
        "answer_pattern": r"\S+$",
        "learning_rate": 3e-4,
        **TEMPLATES,
    },
}


def demonstration(row, rng):
    """The solver works the problem out, repeats the first answer that it was shown, and judges that by its own."""
    steps = sums.solve(row["prompt"], rng, sums.SLIP)
    attempt = sums.solve(row["prompt"], rng, 0.6)
    own = steps[-1][-1]
    other = rng.choice(sorted(set("0123456789") - {own}))
    first, second = rng.sample([own, other], 2)
    shown = {"response": first, "response_a": first, "response_b": second, "prompt": row["prompt"]}
    kind = rng.choice(["plain", *TEMPLATES])
    verdicts = {"single_template": (" [[no]]", " [[yes]]"), "pair_template": (" [[B]]", " [[A]]")}
    if kind == "correct_template":
        shown["response"] = rng.choice([sums.as_response(attempt), attempt[-1][-1]])
    response = sums.as_response(steps) + (f" {first}{verdicts[kind][first == own]}" if kind in verdicts else "")
    return {"prompt": TEMPLATES.get(kind, "{prompt}").format(**shown), "response": response}


def policy(folder):
    """It learns the sums first: from the mixture alone, it did not."""

    def make(path):
        rng = random.Random(0)
        tokenizer = sums.new_tokenizer(["is", "or", "not", "[[yes]]", "[[no]]", "[[A]]", "[[B]]"])
        solver = once(
            folder / "sums-before-judging", partial(sums.pretrain, sums.demonstrations(24_000), tokenizer=tokenizer)
        )
        data = [demonstration(row, rng) for row in rng.choices(sums.rows(), k=32_000)]
        budget = {"epochs": 1, "batch_size": 32, "learning_rate": 5e-3, "eval_fraction": 0, "report_samples": 0}
        rk.align("sft", model=solver, data=data, output=path, overwrite=True, **budget, **QUIET)

    return once(folder / "sums-and-judging", make)


def judging_accuracy(model):
    """On held-out problems, each shown once with its right answer and once with a wrong one."""
    rng = random.Random(0)
    rows = []
    for row in sums.rows("test"):
        wrong = (int(row["reference"]) + rng.randint(1, 9)) % 10
        for answer, label in ((row["reference"], "[[yes]]"), (wrong, "[[no]]")):
            prompt = TEMPLATES["single_template"].format(response=answer, prompt=row["prompt"])
            rows.append({"prompt": prompt, "reference": label})
    return fmean(sample.response_text.endswith(sample.reference) for sample in sums.sampled(model, rows))


def arm(folder, seed, algorithm, **settings):
    task = {"model": policy(folder), "data": sums.rows(), "reward": sums.verifier, **BUDGET}
    run = rk.align(algorithm, output=folder / "spark_coevolve", overwrite=True, seed=seed, **task, **settings)
    print(f"judging accuracy after {algorithm}, seed {seed}: {judging_accuracy(run.output):.3f}")
    return Arm(sums.accuracy(run.output), run.summary["sampled"]["replies"])


def compare(folder, seed):
    print(f"judging accuracy at the start: {judging_accuracy(policy(folder)):.3f}")
    start = sums.accuracy(policy(folder))
    return Comparison(start, **{name: arm(folder, seed, **settings) for name, settings in ARMS.items()})
