"""The chains of sums.py for recipes that search, and their plain baselines.

Greedy decoding undoes the random slips of that task's policy. So this one has also imitated a solver with habits: in a
fixed third of the 90 sums, it is 1 too high more often than it is right. Only a final answer is ever checked.
"""

import importlib.util
import json
import random
import sys

import transformers
from worlds.tiny_models import QUIET, once

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, sums
from rewardkit.extend import read_trees, run_stage

TASK = "chains of sums, with wrong habits"
METRIC = "greedy accuracy"
HABITS = set(random.Random(0).sample([(value, number) for value in range(10) for number in range(1, 10)], 30))
HABIT = 0.6
SLIP = 0.1
PROMPTS = 64
ROUNDS = 2
SAMPLING = {"max_new_tokens": sums.MAX_NEW_TOKENS}
TRAINING = {"batch_size": 16, "eval_fraction": 0, **QUIET}
POLICY = {"report_samples": 0, **TRAINING}
VALUE = {"head": "classifier", "learning_rate": 1e-3, "epochs": 2, **TRAINING}
REJECTION_SAMPLING = {"algorithm": "sft", "learning_rate": 1e-3, "epochs": 5}
DPO = {"algorithm": "dpo", "learning_rate": 3e-4, "epochs": 5, "beta": 0.5}


def demonstration(prompt, rng):
    value, *numbers = map(int, prompt.split()[:-1])
    steps = []
    for number in numbers:
        error = (value, number) in HABITS and rng.random() < HABIT
        error = rng.randint(1, 9) if rng.random() < SLIP else error
        result = (value + number + error) % 10
        steps.append(f"{value} +{number} = {result}")
        value = result
    return {"prompt": prompt, "response": sums.as_response(steps)}


def policy(folder):
    def train(path):
        rng = random.Random(0)
        data = [demonstration(row["prompt"], rng) for row in sums.rows()]
        budget = POLICY | {"epochs": 1, "batch_size": 32, "learning_rate": 3e-3}
        rk.align("sft", model=sums.policy(folder), data=data, output=path, overwrite=True, **budget)

    return once(folder / "sums-with-habits", train)


def accuracy(model):
    return sums.accuracy(model, count=1, temperature=0)


def recipe(name):
    spec = importlib.util.spec_from_file_location(f"{name}_recipe", ROOT / f"alignment/{name}.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def problems(folder, seed):
    def write(path):
        path.write_text("".join(json.dumps(row) + "\n" for row in random.Random(seed).sample(sums.rows(), PROMPTS)))

    return once(folder / "trees" / f"problems-{seed}.jsonl", write)


def searched(name, folder, seed, output, **flags):
    """A recipe from its command line. Returns its arm, whose samples are tokens."""
    flags |= {"model": policy(folder), "data": problems(folder, seed), "verifier": f"{sums.__file__}:verifier"}
    flags |= {"output": output, "rounds": ROUNDS, "common": {"seed": seed}, "search": SAMPLING | flags["search"]}
    texts = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in flags.items()}
    recipe(name).main([f"--{key}={text}" for key, text in texts.items()])
    tokens = sum(tree.tokens for file in output.glob("*/trees.jsonl") for tree in read_trees(file))
    return Arm(accuracy(output / f"round-{ROUNDS}/policy"), tokens)


def right_responses(row):
    """Rejection sampling keeps one for a prompt, as the recipes do here."""
    right = [response for response, score in zip(row["responses"], row["scores"], strict=True) if score]
    return [{"prompt": row["prompt"], "response": response} for response in right[:1]]


def response_pairs(row):
    sides = [
        [text for text, score in zip(row["responses"], row["scores"], strict=True) if score == side] for side in (1, 0)
    ]
    pairs = list(zip(*sides, strict=False))[:4]
    return [{"prompt": row["prompt"], "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]


def plain(algorithm, folder, seed, output, tokens, **settings):
    """Rounds of SFT or DPO on whole responses, of which it samples about `tokens`."""
    model = policy(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    group_size = round(tokens / (ROUNDS * PROMPTS * 5 * sums.STEPS))
    sampling = {"data": problems(folder, seed), "reward": sums.verifier, "group_size": group_size, **SAMPLING}
    sampled = 0
    for number in range(1, ROUNDS + 1):
        file = run_stage(rk.generate, output / f"round-{number}/samples.jsonl", model=model, seed=seed, **sampling)
        rows = list(map(json.loads, file.read_text().splitlines()))
        sampled += sum(sum(map(len, tokenizer(row["responses"])["input_ids"])) + sum(row["finished"]) for row in rows)
        data = [new for row in rows for new in (right_responses if algorithm == "sft" else response_pairs)(row)]
        training = {"algorithm": algorithm, "model": model, "data": data, "seed": seed, **POLICY, **settings}
        model = run_stage(rk.align, file.with_name("policy"), **training)
    return Arm(accuracy(model), sampled)


def comparison(name, folder, seed, flags, baseline):
    output = folder / "trees" / f"{name}-{seed}"
    arm = searched(name, folder, seed, output / "recipe", **flags)
    plain_arm = plain(folder=folder, seed=seed, output=output / "baseline", tokens=arm.samples, **baseline)
    return Comparison(accuracy(policy(folder)), plain_arm, arm)
