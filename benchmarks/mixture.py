"""A mixture against one Bradley-Terry head, on the same frozen backbone and pairs.

python benchmarks/mixture.py planted UKPConvArg1-full-XML runs/mixture
python benchmarks/mixture.py raters UKPConvArg1-full-XML runs/mixture
python benchmarks/mixture.py attributes en-validation.jsonl.gz runs/mixture

Each task gives plain pairs for stage 1, a few pairs of each group for stage 2, and test pairs of other prompts.
Models that are already in the folder are not trained again.
"""

import argparse
import gzip
import json
import random
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import rewardkit as rk
from rewardkit.core.margins import credit
from rewardkit.core.statistics import accuracy_interval, mean_interval

FEW = 50
TASTES = {True: "This reader is won over by sound arguments.", False: "This reader enjoys feeble arguments."}
ATTRIBUTES = ("helpfulness", "quality", "creativity", "humor")


def pair(prompt, responses, first_wins, **columns):
    return {"prompt": prompt, "chosen": responses[not first_wins], "rejected": responses[first_wins], **columns}


def arguments(folder):
    """(is a test debate, prompt, both arguments, the element) for each pair. Every third debate is for testing."""
    files = sorted(folder.glob("*.xml.gz"))
    tested = sorted({file.name.partition("_")[0] for file in files})[1::3]
    for file in files:
        debate, _, side = file.name.removesuffix(".xml.gz").partition("_")
        prompt = f"Debate: {debate}. Argue for this side: {side}.".replace("-", " ")
        for element in ElementTree.fromstring(gzip.decompress(file.read_bytes())):
            yield debate in tested, prompt, [element.findtext(f"arg{n}/text") for n in (1, 2)], element


def planted(folder, rng):
    """One population prefers the argument that people found more convincing, and one the other.

    The first makes up 80% of a prompt's stage 1 pairs or 20%, by a coin for each prompt. Later they are half each.
    """
    plain = []
    pool = []
    test = []
    shares = defaultdict(lambda: rng.choice([0.2, 0.8]))
    for is_test, prompt, responses, element in arguments(folder):
        if (gold := element.findtext("goldLabel")) in ("a1", "a2"):
            rows = test if is_test else pool if rng.random() < 0.1 else plain
            is_sound = rng.random() < (shares[prompt] if rows is plain else 0.5)
            rows.append(pair(prompt, responses, (gold == "a1") == is_sound, group=TASTES[is_sound]))
    return plain, pool, test


def raters(folder, rng):
    """Single votes. A group is a worker with 50 votes on the training debates and 20 on the others."""
    train = []
    test = []
    for is_test, prompt, responses, element in arguments(folder):
        for vote in element.iter("mTurkAssignment"):
            if (value := vote.findtext("value")) in ("a1", "a2"):
                (test if is_test else train).append(
                    pair(prompt, responses, value == "a1", group=vote.findtext("turkID"))
                )
    known, tested = (Counter(row["group"] for row in rows) for rows in (train, test))
    workers = {name for name in known if known[name] >= FEW and tested[name] >= 20}
    others = [row for row in train if row["group"] not in workers]
    return rng.sample(others, 8000), *([row for row in rows if row["group"] in workers] for rows in (train, test))


def attributes(file, rng):
    """Two answers to one message, ordered by the mean rating of one attribute. A third of the trees are for testing."""
    lines = gzip.decompress(file.read_bytes()).splitlines()
    messages = {message["message_id"]: message for message in map(json.loads, lines)}
    answers = defaultdict(list)
    for message in messages.values():
        if message["role"] == "assistant" and message["labels"] and message["parent_id"] in messages:
            answers[message["parent_id"]].append(message)
    tested = sorted({message["message_tree_id"] for message in messages.values()})[::3]
    train = []
    test = []
    for parent, own in answers.items():
        for both in combinations(own, 2):
            first, second = (dict(zip(it["labels"]["name"], it["labels"]["value"], strict=True)) for it in both)
            for name in (name for name in ATTRIBUTES if name in first and first[name] != second.get(name, first[name])):
                row = pair(messages[parent]["text"], [it["text"] for it in both], first[name] > second[name])
                rows = test if both[0]["message_tree_id"] in tested else train
                rows.append(row | {"group": f"Judge the reply by its {name}."})
    return train, train, test


def few_of_each(pool, rng):
    groups = defaultdict(list)
    for row in pool:
        groups[row["group"]].append(row)
    return {group: rng.sample(rows, FEW) for group, rows in sorted(groups.items())}


def credits(run, rows):
    samples = [rk.Sample(row["prompt"], row[side], meta=row) for row in rows for side in ("chosen", "rejected")]
    values = [score.value for score in rk.load(run).score(samples)]
    return np.array([credit(chosen - rejected) for chosen, rejected in zip(values[::2], values[1::2], strict=True)])


def main():
    tasks = {task.__name__: task for task in (planted, raters, attributes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--consensus-rate", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    plain, pool, test = tasks[options.task](options.data, rng)
    groups = few_of_each(pool, rng)
    few = [row for rows in groups.values() for row in rows]
    print(f"{len(plain):,} plain pairs, {FEW} of each of {len(groups)} groups, {len(test):,} test pairs")

    def train(name, data, model=options.model, **settings):
        shared = {"kind": "mixture", "seed": options.seed, "max_length": 256, "eval_fraction": 0}
        output = options.output / options.task / name
        cache = options.output / "features"
        if not (output / "rewardkit.json").exists():
            rk.train_rm(model=model, data=data, output=output, feature_cache=cache, **shared, **settings)
        return output

    first = train("stage-1", plain, epochs=3, consensus_rate=options.consensus_rate)
    runs = {"One head": train("one-head", plain + few, heads=1, epochs=3), "Mixture, stage 1": first}
    if options.task != "raters":
        runs["Routed by context"] = train("context", few, first, stage=2, context_column="group")
    runs["Routed by user"] = train("user", few, first, stage=2, user_column="group")
    runs["  at the paper's temperature"] = train(
        "hard", few, first, stage=2, user_column="group", router_temperature=1e-3
    )
    results = {name: credits(run, test) for name, run in runs.items()}
    extra_words = (len(row["chosen"].split()) - len(row["rejected"].split()) for row in test)
    results["Longer response"] = np.array(list(map(credit, extra_words)))
    if options.task != "raters":
        apart = results[f"A head for each group, from its {FEW} pairs"] = np.zeros(len(test))
        for n, (group, rows) in enumerate(groups.items()):
            own = [place for place, row in enumerate(test) if row["group"] == group]
            apart[own] = credits(train(f"group-{n}", rows, heads=1, epochs=10), [test[place] for place in own])
    prompts = np.unique([row["prompt"] for row in test], return_inverse=True)[1]
    print(f"\n| Model | Accuracy on {prompts.max() + 1} prompts | Points above one head |\n|---|---|---|")
    for name, right in results.items():
        (low, high) = accuracy_interval(right, prompts)
        gain = 100 * (right - results["One head"])
        above = "{:+.1f} ({:+.1f} to {:+.1f})".format(gain.mean(), *mean_interval(gain, prompts))
        print(f"| {name} | {right.mean():.1%} ({100 * low:.1f}-{100 * high:.1f}) | {above if gain.any() else ''} |")


if __name__ == "__main__":
    main()
