"""Tango beside GRPO, and whether its verifier finds first errors without ever seeing a step label.

    cd benchmarks && python -m recipes.tango --output runs/recipes [--way marks]

The verifier starts as the policy, and first learns the format of a check. There its marks are drawn at random, whatever
the solution, and its final verdict follows those marks and not the truth. Before its mark on "5 +1 = 0" it writes:

    compare    5 +1 = 6 0 differs    the slipping solver's second try, the step's result, and whether the two match
    rework     5 +1 = 6 0 ?          the same, but it never learns to compare digits
    marks                            nothing
"""

import argparse
import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import torch
import transformers

import rewardkit as rk
from recipes import ROOT, Comparison, sums, without_reports
from rewardkit.judges.steps.checks import JudgedSolution

TASK = "three sums in a chain"
METRIC = "sampled accuracy"
BASELINE = "GRPO"
WAYS = {"compare": "{again} {result} {word} ", "rework": "{again} {result} ? ", "marks": ""}
SHARED = {"group_size": 4, "beta": 0.05, "learning_rate": 5e-4}
BATCH_SIZE = 8
WARMUP = 140
POLICY_STEPS = 21
VERDICTS = ("wrong", "right")
MARKS = [f"[[{name}: {verdict}]]" for name in ("step 1", "step 2", "step 3", "answer") for verdict in VERDICTS]
TAGS = ["<step", "n=1>", "n=2>", "n=3>", "</step>"]
#: The verifier's tokenizer skips the prose of its prompt.
TOKEN = r"<step|n=\d>|</step>|\[\[(?:step \d|answer): \w+\]\](?! or)|(?<!from |to )\+?\d|[=?]|\bsame\b|\bdiffers\b"
CHECK_TOKENS = 24


def format_example(prompt, way, rng):
    """A prompt and a check. Only the solver knows any sums, and it slips as often in its second try as in its first."""
    steps = sums.solve(prompt, rng, sums.SLIP)
    marks = [rng.random() > sums.SLIP for _ in steps]
    lines = []
    for n, (step, mark) in enumerate(zip(steps, marks, strict=True), 1):
        pair, result = step.split(" = ")
        [again] = sums.solve(f"{pair} ?", rng, sums.SLIP)
        work = WAYS[way].format(again=again, result=result, word="same" if again == step else "differs")
        lines.append(f"{work}[[step {n}: {VERDICTS[mark]}]]")
    [message] = JudgedSolution(prompt, steps, None, None, reasoning=True).opening
    return message["content"], " ".join([*lines, f"[[answer: {VERDICTS[all(marks)]}]] <eos>"])


def comparison_example(rng):
    """Pairs of random digits, away from any solution."""
    pairs = [(first, rng.choice([first, rng.randrange(10)])) for first in rng.choices(range(10), k=6)]
    return "?", "".join(f" = {a} {b} {'same' if a == b else 'differs'}" for a, b in pairs)


def token_losses(model, tokenizer, examples):
    prompts, responses = (torch.tensor(tokenizer(list(texts))["input_ids"]) for texts in zip(*examples, strict=True))
    logits = model(torch.cat([prompts, responses[:, :-1]], 1)).logits[:, prompts.shape[1] - 1 :]
    return torch.nn.functional.cross_entropy(logits.mT, responses, reduction="none")


def verifier_start(folder, way):
    def make(path):
        rng = random.Random(0)
        prompts = [row["prompt"] for row in sums.rows()]
        tokenizer = sums.new_tokenizer([*MARKS, *TAGS, "same", "differs"], TOKEN)
        model = transformers.AutoModelForCausalLM.from_pretrained(sums.policy(folder))
        torch.manual_seed(0)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        # Random marks teach it to ignore what comes before them. Large embeddings keep these two words in sight.
        model.get_input_embeddings().weight.data[-2:].normal_(std=3)
        steps = 150 if way == "marks" else 900
        optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 30, steps)
        for _ in range(steps):
            checks = [format_example(prompt, way, rng) for prompt in rng.choices(prompts, k=12)]
            losses = token_losses(model, tokenizer, checks)
            # At the weight of any other token, the verdict does not come to follow the marks.
            loss = losses.mean() + 0.3 * losses[:, -2].mean()
            if way == "compare":
                loss += 0.4 * token_losses(model, tokenizer, [comparison_example(rng) for _ in range(5)]).mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        print(f"{way}: the last loss at each token of a check", losses.mean(0).detach().numpy().round(2))
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)

    path = folder / f"sums-verifier-{way}"
    if not (path / "tokenizer.json").exists():
        make(path)
    return path


def held_out_solutions(folder):
    """The starting policy's, in ProcessBench's layou"""
    rows = []
    for sample in sums.sampled(sums.policy(folder), sums.rows("test")):
        steps = [step.strip() for step in sample.response.split("\n\n")]
        if len(steps) == sums.STEPS:
            pairs = enumerate(zip(steps, sums.solve(sample.prompt), strict=True))
            label = next((n for n, (step, right) in pairs if step != right), -1)
            is_right = bool(sums.verifier(sample))
            rows.append({"problem": sample.prompt, "steps": steps, "label": label, "final_answer_correct": is_right})
    return rows


def measured(spec, rows):
    """First-error F1, and the balanced accuracy of the final verdict. An unreadable check is a miss in both."""
    reward = rk.load(spec)
    scores = reward.score([rk.Sample(row["problem"], "\n\n".join(row["steps"])) for row in rows])
    hits = [(row["final_answer_correct"], score.value) for row, score in zip(rows, scores, strict=True)]
    recalls = [fmean(value == side for truth, value in hits if truth == side) for side in (False, True)]
    return rk.evaluate(reward, rows, benchmark="processbench").score, fmean(recalls)


def run(folder, seed, way):
    verifier = {"verifier": str(verifier_start(folder, way)), "verifier_tokens": CHECK_TOKENS}
    verifier |= {"verifier_learning_rate": 5e-4, "verifier_warmup": WARMUP}
    length = {"max_steps": WARMUP + POLICY_STEPS, "batch_size": BATCH_SIZE}
    arm = sums.trained(f"{ROOT}/alignment/tango.py:Tango", folder, f"tango-{way}", seed, **SHARED, **verifier, **length)
    checks_of_a_response = SHARED["group_size"] * (WARMUP + POLICY_STEPS // 3) + POLICY_STEPS
    return arm._replace(samples=arm.samples + checks_of_a_response * BATCH_SIZE * SHARED["group_size"])


def compare(folder, seed):
    recipe = run(folder, seed, "compare")
    steps = round(recipe.samples / (64 * SHARED["group_size"]))
    baseline = sums.trained("grpo", folder, "tango-grpo", seed, **SHARED, max_steps=steps, batch_size=64)
    return Comparison(sums.accuracy(sums.policy(folder)), baseline, recipe)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--way", choices=WAYS, default="compare")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    folder = arguments.output
    torch.set_num_threads(1)
    rows = held_out_solutions(folder)
    errors = Counter(row["label"] for row in rows if row["label"] >= 0)
    commonest = max(errors.values()) / errors.total()
    print(f"{len(rows)} held-out solutions, {errors.total()} with an error")
    # It says "no error" with the best probability, and otherwise names the commonest first error.
    print(f"F1 of the best guess that reads nothing: {2 * commonest / (1 + math.sqrt(commonest)) ** 2:.3f}")
    print(f"F1 of knowing whether there is an error, but not where: {2 * commonest / (1 + commonest):.3f}")
    start = {"type": "step-judge", "model": str(verifier_start(folder, arguments.way)), "samples": 1}
    start |= {"aggregate": "final", "max_new_tokens": CHECK_TOKENS}
    specs = {"before RL": start, "before RL, sampled": start | {"temperature": 1}}
    for seed in arguments.seeds:
        specs[f"seed {seed}"] = folder / "runs" / f"tango-{arguments.way}-{seed}" / "learners" / "verifier"
        if not specs[f"seed {seed}"].exists():
            with without_reports():
                run(folder, seed, arguments.way)
    for name, spec in specs.items():
        print("{}: F1 {:.3f}, balanced accuracy {:.3f}".format(name, *measured(spec, rows)), flush=True)


if __name__ == "__main__":
    main()
