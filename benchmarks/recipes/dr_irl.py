"""A demonstration is the best of 16 responses by the gold reward. The data is Counterfactually-Augmented IMDb.

The baseline trains a reward model once, on each demonstration against two responses by the starting policy. That is
as many as the recipe samples in its warm-up.
"""

from worlds.tiny_models import QUIET, once

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, review_world
from rewardkit.core.storage.files import read_json_lines

TASK = "reviews, from 400 demonstrations"
METRIC = "gold, in SD"
BASELINE = "GRPO on a frozen reward model"
WARM_UP = 25
STEPS = 75


def sampled(world, prompts, count, file, seed):
    settings = {"model": world.policy, "data": prompts, "max_new_tokens": 18, "temperature": 1.0, "seed": seed}
    return read_json_lines(once(file, lambda output: rk.generate(output=output, group_size=count, **settings)))


def demonstrations(world, folder):
    rows = sampled(world, world.train[:400], 16, folder / "candidates.jsonl", seed=1000)
    return [
        {
            "prompt": row["prompt"],
            "response": max(row["responses"], key=lambda text: world.gold(rk.Sample(row["prompt"], text))),
        }
        for row in rows
    ]


def compare(folder, seed):
    world = review_world.world(folder, "outside")
    folder = folder / "dr_irl"
    rows = demonstrations(world, folder)
    online = world.online | {"eval_every": 1000, "eval_samples": 8, "seed": seed, "report_samples": 0} | QUIET
    del online["algorithm"]
    held_out = [row | {"response": " ."} for row in world.held_out]  # only their prompts are read
    online |= {"model": world.policy, "data": rows, "eval_data": held_out, "overwrite": True}
    starts = sampled(world, [{"prompt": row["prompt"]} for row in rows], 2, folder / f"start-{seed}.jsonl", seed)
    pairs = [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": response}
        for row, start in zip(rows, starts, strict=True)
        for response in start["responses"]
        if response.strip()
    ]
    frozen = folder / f"reward-{seed}"
    rk.train_rm(
        data=pairs,
        output=frozen,
        overwrite=True,
        eval_fraction=0,
        seed=seed,
        **world.reward_settings | {"eval_every": None},
    )
    baseline = rk.align("grpo", reward=frozen, output=folder / f"grpo-{seed}", **online | {"max_steps": STEPS})
    learning = {"reward_warmup": WARM_UP, "max_steps": WARM_UP + STEPS, "encoder": str(world.policy)}
    learning["reward_learning_rate"] = world.reward_settings["learning_rate"]
    recipe = rk.align(f"{ROOT}/alignment/dr_irl.py:DrIrl", output=folder / f"recipe-{seed}", **online | learning)
    samples = (WARM_UP + STEPS) * online["batch_size"] * online["group_size"]
    return Comparison(0.0, *(Arm(world.outcome(run.output).last, samples) for run in (baseline, recipe)))
