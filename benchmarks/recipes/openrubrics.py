"""A rubric writer and its judge, against one judge that is trained on the labels alone. The teacher is scripted.

Both start from a judge that can look for a colour which a rubric or the prompt names, and knows no topic.
"""

import random
import sys
from unittest import mock

from worlds.tiny_models import once

from recipes import ROOT, Arm, Comparison

sys.path.insert(0, str(ROOT / "tests" / "support"))

import judge_tasks
import scripted_judge
import tiny

import rewardkit as rk
from rewardkit.commands.train.run_report import write_report

TASK = "each of 24 topics wants one of 6 colours"
METRIC = "accuracy on pairs"
BASELINE = "plain judge"
PAIRS = 160
BATCH_SIZE = 16
STEPS = 100
RECIPE_RATE = 2e-3
BASELINE_RATE = 1e-3


def pretrain(folder):
    rng = random.Random(0)
    rows = []
    for n, row in enumerate(judge_tasks.colour_pairs(8000, seed=999)):
        colour = judge_tasks.colour_for(row["prompt"])
        number = row["prompt"].split()[1]
        with_rubric = {"prompt": f"{rng.choice(judge_tasks.TOPICS)} {number}", "rubric": f"Has {colour}"}
        rows.append(row | (with_rubric if n % 2 else {"prompt": f" {colour} {number}"}))
    model = judge_tasks.rubric_model(folder.with_name("colour-judge-new"))
    budget = {"max_steps": 1000, "batch_size": 32, "learning_rate": 2e-3, "eval_fraction": 0, "dpo": False}
    rk.train_judge(model=model, data=rows, output=folder, overwrite=True, **budget, **judge_tasks.QUIET)


def accuracy(reward, seed):
    return rk.evaluate(reward=reward, data=judge_tasks.colour_pairs(300, seed + 500, held_out=True)).score


def with_rubrics(model, data, output, seed):
    training = {"max_steps": STEPS, "batch_size": BATCH_SIZE, "learning_rate": RECIPE_RATE, "seed": seed}
    with scripted_judge.running(judge_tasks.rubric_teacher(error_rate=0.3)) as server:
        flags = {"model": model, "data": data, "output": output, "training": training | judge_tasks.QUIET}
        judge_tasks.run("openrubrics", teacher=server.spec(), **flags)
    # The examples that its two models trained on, and all that the teacher wrote.
    return Arm(accuracy(output / "reward.yaml", seed), 2 * STEPS * BATCH_SIZE + len(server.bodies))


def plain(model, data, output, seed, samples):
    steps = round(samples / BATCH_SIZE)
    training = {"max_steps": steps, "batch_size": BATCH_SIZE, "learning_rate": BASELINE_RATE, "seed": seed}
    rk.train_judge(model=model, data=data, output=output, dpo=False, eval_fraction=0, **training, **judge_tasks.QUIET)
    return Arm(accuracy(output, seed), steps * BATCH_SIZE)


# `judge train` reads the summary that a stage writes with its report.
@mock.patch("rewardkit.commands.train.training.write_report", write_report)
def compare(folder, seed):
    model = once(folder / "colour-judge", pretrain)
    folder = folder / f"openrubrics-{seed}"
    folder.mkdir(exist_ok=True)
    data = tiny.write_jsonl(folder / "pairs.jsonl", judge_tasks.colour_pairs(PAIRS, seed + 200))
    recipe = with_rubrics(model, data, folder / "recipe", seed)
    return Comparison(accuracy(model, seed), plain(model, data, folder / "plain", seed, recipe.samples), recipe)
