"""A critique model beside Bradley-Terry, from the same backbone and on the same pairs.

python benchmarks/critique.py sums runs/sums
python benchmarks/critique.py arguments runs/arguments --folder ukp_convarg1/UKPConvArg1-full-XML
"""

import argparse
import gzip
import random
import re
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rewardkit as rk
from rewardkit.core.margins import credit
from rewardkit.core.statistics import accuracy_interval, mean_interval
from rewardkit.core.storage.files import digest, read_json_lines

DIGITS = 6
SIDES = ("chosen", "rejected")


def working(prompt, response):
    """The last digit of each running total, and the verdict that follows from the last of them."""
    totals = [str(total % 10) for total in accumulate(map(int, prompt.split()[:-1]))]
    return " ".join([*totals, "right" if totals[-1] == response.strip() else "wrong"])


def sum_rows(count, seed):
    """Which digit does a sum end in? No problem comes twice."""
    rng = random.Random(seed)
    rows = []
    for number in rng.sample(range(10**DIGITS), count):
        digits = f"{number:0{DIGITS}}"
        total = sum(map(int, digits))
        prompt = " ".join(digits) + " ="
        responses = {"chosen": f" {total % 10}", "rejected": f" {(total + rng.randint(1, 9)) % 10}"}
        rows.append(
            {"prompt": prompt, **responses, **{f"{it}_critique": working(prompt, responses[it]) for it in SIDES}}
        )
    return rows


def untrained_model(folder, seed):
    words = ["<end>", "<unknown>", "Critique:", "=", "right", "wrong", *"0123456789"]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", unk_token="<unknown>")
    size = {"vocab_size": len(words), "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 128}
    config = transformers.GPT2Config(**size, activation_function="gelu", bos_token_id=0, eos_token_id=0)
    config.initializer_range = 0.1
    torch.manual_seed(seed)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def argument_rows(files):
    """Pairs in which a voter of the majority gave a reason that names one argument alone, for each argument."""
    rows = []
    for file in files:
        with gzip.open(file) as stream:
            pairs = ElementTree.parse(stream).getroot()
        for pair in pairs:
            if (gold := pair.findtext("goldLabel")) not in ("a1", "a2"):
                continue
            reasons = {}
            for vote in pair.iter("mTurkAssignment"):
                reason = vote.findtext("reason") or ""
                named = set(re.findall(r"\ba([12])\b", reason, re.IGNORECASE))
                if vote.findtext("value") == gold and len(named) == 1:
                    reasons.setdefault(named.pop(), re.sub(r"\ba[12]\b", "It", reason, flags=re.IGNORECASE))
            if len(reasons) == 2:
                row = {"prompt": f"{pair.findtext('debateMetaData/title')} {pair.findtext('arg1/stance')}\n"}
                for side, n in zip(SIDES, "12" if gold == "a1" else "21", strict=True):
                    row |= {side: pair.findtext(f"arg{n}/text"), f"{side}_critique": reasons[n]}
                rows.append(row)
    return rows


def trained(folder, **settings):
    if not (folder / "rewardkit.json").exists():
        rk.train_rm(output=folder, eval_every=10**6, save_every=0, **settings)
    return folder


def scored(reward, rows):
    scores = reward.score([rk.Sample(row["prompt"], row[side]) for row in rows for side in SIDES])
    return scores, [credit(first.value - second.value) for first, second in zip(scores[::2], scores[1::2], strict=True)]


def show(name, value, interval):
    print(f"{name:<52}{100 * value:6.1f} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})", flush=True)


def compare(output, test, runs, **common):
    """Bradley-Terry must come first in `runs`. Returns each critique model's scores."""
    prompts = [digest(row["prompt"]) for row in test]
    baseline = None
    own = {}
    for name, settings in runs.items():
        folder = trained(output / name, eval_data=test, **common | settings)
        scores, credits = scored(rk.load(folder), test)
        show(name, fmean(credits), accuracy_interval(credits, prompts))
        baseline = baseline or credits
        if settings.get("kind") == "critique":
            gains = [ours - theirs for ours, theirs in zip(credits, baseline, strict=True)]
            own[name] = scores
            show("  less Bradley-Terry, pair by pair", fmean(gains), mean_interval(gains, prompts))
            # Only the training run's own evaluation can read a reference.
            last = read_json_lines(folder / "evaluations.jsonl")[-1]
            for way in ("no_critique", "reference_critique"):
                show(f"  with {way.replace('_', ' ')}", last[f"{way}/accuracy"], last[f"{way}/accuracy_interval"])
    return own


def sums(given):
    steps = given.steps or 800
    batch = 16
    tested = given.test_rows or 1000
    rows = sum_rows(tested + 2 * steps * batch, given.seed)
    test = rows[:tested]
    train = rows[tested:]
    same = {"data": train[: steps * batch], "max_steps": steps}
    runs = {
        "bradley-terry": same,
        # A critique and its cue make a sequence twice as long.
        "bradley-terry-twice-the-pairs": {"data": train, "max_steps": 2 * steps},
        "critique": {**same, "kind": "critique"},
        "critique-second-stage": {**same, "kind": "critique", "own_critiques": 0.25},
    }
    model = untrained_model(given.output / "untrained", given.seed)
    common = {"batch_size": batch, "learning_rate": 3e-3, "seed": given.seed, "shared_prefix": False}
    for name, scores in compare(given.output, test, runs, model=model, **common).items():
        wanted = [working(row["prompt"], row[side]) for row in test for side in SIDES]
        right = [float(score.critique == text) for score, text in zip(scores, wanted, strict=True)]
        show(f"{name}: critiques right", fmean(right), accuracy_interval(right, [n // 2 for n in range(len(right))]))


def arguments(given):
    """Every third debate is held out."""
    steps = given.steps or 24
    batch = 8
    rng = random.Random(given.seed)
    files = sorted(given.folder.glob("*.xml.gz"))
    held_out = sorted({file.name.partition("_")[0] for file in files})[::3]
    train, test = (
        argument_rows(file for file in files if (file.name.partition("_")[0] in held_out) == is_test)
        for is_test in (False, True)
    )
    train = rng.sample(train, steps * batch)
    test = rng.sample(test, given.test_rows or 150)
    longer = [credit(len(row["chosen"].split()) - len(row["rejected"].split())) for row in test]
    show("the longer argument", fmean(longer), accuracy_interval(longer, [digest(row["prompt"]) for row in test]))
    # Both read the same 80 tokens of a prompt and an argument: the cue, a critique and its stop take 30 more.
    runs = {
        "bradley-terry": {"max_length": 80},
        "critique": {"kind": "critique", "max_length": 110, "max_critique_tokens": 23},
    }
    common = {"data": train, "batch_size": batch, "learning_rate": 1e-4, "seed": given.seed}
    for scores in compare(given.output, test, runs, model="distilbert/distilgpt2", **common).values():
        print(f"{len({score.critique for score in scores})} distinct critiques of {len(scores)} arguments")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["sums", "arguments"])
    parser.add_argument("output", type=Path)
    parser.add_argument("--folder", type=Path, help="UKPConvArg1's votes, as .xml.gz files")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--test-rows", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    {"sums": sums, "arguments": arguments}[options.task](options)
