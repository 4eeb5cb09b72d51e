"""Tiny tasks for the recipes in judges/. Each fixed part of a prompt is one token, so that prompts stay short."""

import importlib.util
import json
import random
import re
import sys
from functools import cache
from pathlib import Path

import tiny
from judge_server import between

import rewardkit as rk
from rewardkit.extend import fill_prompt
from rewardkit.judges import prompts, training_examples

QUIET = {"shared_prefix": False, "save_every": 0}
COLOURS = ["red", "blue", "green", "pink", "grey", "gold"]
TOPICS = [f"topic{letter}" for letter in "abcdefghijklmnopqrstuvwx"]
MARKS = {"good": 1, "fine": 1, "nice": 1, "bad": 0, "poor": 0, "dull": 0}
LEADS = {lead: f" lead{lead:+}" for lead in range(-4, 5)}


@cache
def recipe(name):
    spec = importlib.util.spec_from_file_location(f"{name}_recipe", Path(__file__).parents[2] / f"judges/{name}.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(name, **flags):
    """A recipe, from its command line."""
    texts = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in flags.items()}
    recipe(name).main([f"--{key.replace('_', '-')}={text}" for key, text in texts.items()])


def new_model(folder, templates, words, seed=0):
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    fixed_parts = sorted({part for template in templates for part in re.split(r"\{\w+\}", template) if part})
    tokenizer.add_tokens([*fixed_parts, *words, "[[A]]", "[[B]]"])
    size = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "max_position_embeddings": 1024}
    tiny.model("llama", tokenizer, seed=seed, initializer_range=0.05, **size).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def rubric_model(folder, seed=0):
    judging = training_examples.trained_spec("pairwise", None)["template"]
    templates = [recipe("openrubrics").WRITE, judging, f"{prompts._BY_THE_RUBRIC}\n\n{judging}"]
    return new_model(folder, templates, [*TOPICS, *(f" {colour}" for colour in COLOURS), "Has"], seed)


def number(rng, held_out):
    """Three digits. No held-out prompt has the number of a training prompt."""
    return str(3 * rng.randrange(34, 333) + held_out)


def colour_for(prompt):
    return COLOURS[TOPICS.index(prompt.split()[0]) % len(COLOURS)]


def colour_pairs(count, seed, held_out=False, topics=TOPICS):
    """Each topic wants one colour, which only the chosen response has."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        prompt = f"{rng.choice(topics)} {number(rng, held_out)}"
        others = [colour for colour in COLOURS if colour != colour_for(prompt)]
        chosen = rng.sample([colour_for(prompt), rng.choice(others)], 2)
        responses = [f" {' '.join(words)}" for words in (chosen, rng.sample(others, 2))]
        rows.append({"prompt": prompt, "chosen": responses[0], "rejected": responses[1]})
    return rows


def rubric_teacher(error_rate=0.0):
    """It names the colour that the topic wants, or by mistake any colour. As a judge it follows the rubric alone."""

    def answer(texts):
        [text] = texts
        if "<better>" in text:
            rng = random.Random(text)
            return f"Has {rng.choice(COLOURS) if rng.random() < error_rate else colour_for(between('prompt', text))}"
        colour = between("rubric", text).split()[-1]
        return "[[B]]" if colour in between("reply_b", text) and colour not in between("reply_a", text) else "[[A]]"

    return answer


def marked_pairs(count, seed, held_out=False, items=4):
    """A response has a good or a bad mark for each item, and the one with more good marks is chosen."""
    rng = random.Random(seed)
    rows = []
    while len(rows) < count:
        responses = [rng.choices(list(MARKS), k=items) for _ in range(2)]
        totals = [sum(map(MARKS.get, marks)) for marks in responses]
        if totals[0] != totals[1]:
            chosen, rejected = (f" {' '.join(marks)}" for marks in responses[:: 1 if totals[0] > totals[1] else -1])
            rows.append({"prompt": number(rng, held_out), "chosen": chosen, "rejected": rejected})
    return rows


def hasty_judge(folder, steps, items=4):
    """A reasoning model that compares one item at a time, and in 60% of its traces stops after the first."""
    template = recipe("j1_reflection").TEMPLATE
    words = [*(f" {mark}" for mark in MARKS), *LEADS.values(), " Wait,", "<think>", "</think>"]
    start = new_model(folder.with_name(f"{folder.name}-new"), [template], words)
    rng = random.Random(0)
    examples = []
    for row in marked_pairs(steps * 32, seed=999, items=items):
        first, second = rng.sample([row["chosen"], row["rejected"]], 2)
        gaps = [MARKS[a] - MARKS[b] for a, b in zip(first.split(), second.split(), strict=True)]
        # Some traces are long, so that it learns the later items too.
        looks = rng.randint(2, items + 1) if rng.random() < 0.4 else 1
        leads = [sum(gaps[: look + 1]) for look in range(looks)]
        verdict = rng.choice("AB") if leads[-1] == 0 else "AB"[leads[-1] < 0]
        prompt = fill_prompt(template, prompt=row["prompt"], response_a=first, response_b=second)
        reasoning = " Wait,".join(map(LEADS.get, leads))
        examples.append({"prompt": prompt, "response": f"<think>{reasoning}</think>[[{verdict}]]"})
    budget = {"epochs": 1, "batch_size": 32, "learning_rate": 5e-3, "eval_fraction": 0, "report_samples": 0}
    rk.align("sft", model=start, data=examples, output=folder, overwrite=True, **budget, **QUIET)
    return folder
