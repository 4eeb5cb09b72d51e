"""Whether a change leaves every trainer's logs and weights as they were, on tiny models.

    PYTHONPATH=OTHER_CHECKOUT python benchmarks/same_results.py train before --models models
    python benchmarks/same_results.py train after --models models
    python benchmarks/same_results.py compare before after

`models` is made by the first command that runs in this checkout. Training uses the public interface alone.
"""

import argparse
import json
import logging
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import rewardkit as rk

WORDS = ["red", "blue", "cat", "dog", "runs", "sits", "the", "a", "very", "tree"]
LOGS = ("metrics.jsonl", "evaluations.jsonl", "rollouts.jsonl")


def vowels(sample):
    return sum(map(sample.response.count, "aeiou")) + len(sample.response) / 100


def even(sample):
    return float(len(sample.response) % 2 == 0)


def flaky(sample):
    """Fails in both ways, and gives an uncertainty."""
    if len(sample.response) % 7 == 0:
        return rk.Score(None, "refused", response_fault=len(sample.response) % 2 == 0)
    return rk.Score(vowels(sample), std=len(sample.response) % 3)


def by_step(sample):
    text = sample.response
    spans = [rk.Span(start, min(start + 3, len(text)), ord(text[start]) % 5 / 4) for start in range(0, len(text), 3)]
    return rk.Score(even(sample), spans=spans)


class Longer(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict(0.2 + 0.6 * (len(first.response) > len(second.response))) for first, second in pairs]


def rows(count, seed):
    rng = random.Random(seed)

    def text(least, most):
        return "".join(f" {rng.choice(WORDS)}" for _ in range(rng.randint(least, most)))

    extras = {"chosen_score": 1, "rejected_score": 0, "chosen_critique": "yes good", "rejected_critique": "no"}
    return [
        {"prompt": f"{n}{text(1, 6)}", "chosen": f"{text(0, 3)} good", "rejected": f"{text(0, 3)} bad", **extras}
        for n in range(count)
    ]


def step_rows(count, seed):
    return [
        {"prompt": row["prompt"], "completions": [row["chosen"], row["rejected"]], "labels": [True, n % 2 == 0]}
        for n, row in enumerate(rows(count, seed))
    ]


def cases(models):
    """(command, settings): every method with its defaults, then the options that take other paths."""
    classifier = str(models / "classifier")
    offline = "sft dpo rpo ipo cdpo rdpo hinge simpo apo mm-dpo copg kto pro a-lol"
    online = "ppo p3o grpo dr-grpo dapo lite-ppo rloo online-dpo trpa iterative-dpo iterative-rpo spin"
    yield from ((name, {}) for name in offline.split())
    yield "dpo", {"lora_rank": 2}
    yield "dpo", {"reward": vowels, "micro_batch_tokens": 12}
    yield "rpo", {"variant": "reward-aware"}
    sampled = [(name, {}) for name in [*online.split(), "rejection-sampling", "nash-md"]]
    sampled += [("cgpo", {"constraint": even, "optimizer": name}) for name in ("crpg", "codpo", "crraft")]
    sampled += [(name, {"reward": Longer()}) for name in ("grpo", "nash-md", "online-dpo")]
    sampled += [("grpo", {"reward": by_step, "step_rewards": way}) for way in ("step-augmented", "selective")]
    sampled += [("grpo", {"reward": by_step, "step_rewards": way}) for way in ("capo", "progress")]
    unreliable = {"reward": flaky, "max_failure_rate": 0.9, "doubt_weight": 1, "cut_off_penalty": 0.5}
    sampled += [(name, unreliable) for name in ("ppo", "p3o", "grpo", "online-dpo", "nash-md", "rejection-sampling")]
    sampled += [
        ("grpo", {"entropy_share": 0.6, "rank_filter": "best-random", "ratio": "sequence", "positive_weight": 0.3}),
        ("grpo", {"advantage": "signed", "reward": even, "kl_term": "reward", "kl_target": 0.1, "monitor": vowels}),
        ("grpo", {"minibatches": 1, "precision": "bf16", "lora_rank": 2}),
        ("grpo", {"mask_truncated": True, "max_new_tokens": 40, "temperature": 2.0, "update_epochs": 2}),
        ("ppo", {"critic": "policy", "critic_warmup": 1, "rank_filter": "best-worst"}),
        ("ppo", {"critic": "policy", "minibatches": 1}),
        ("ppo", {"reward": classifier}),
        ("ppo", {"reward": by_step, "eval_data": None, "eval_every": None, "monitor": vowels}),
        ("p3o", {"clipping": "separate", "group_size": 3, "micro_batch_tokens": 12}),
    ]
    yield from ((name, {"reward": vowels, "max_new_tokens": 4, **settings}) for name, settings in sampled)
    kinds = [{}, {"lora_rank": 2}, {"freeze_backbone": True}, {"kind": "mixture", "heads": 2}]
    kinds += [{"kind": "mixture", "heads": 2, "train_backbone": True}, {"kind": "critique", "own_critiques": 0.34}]
    kinds += [{"kind": "process", "data": step_rows(11, 0), "eval_data": step_rows(5, 1)}]
    kinds += [{"length_head": True}, {"noise_rate": 0.2}]
    kinds += [{"members": 2, "ensemble": way} for way in ("models", "adapters", "heads", "averaged")]
    yield from (("train-rm", settings) for settings in kinds)


def make_models(folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
    import tiny

    folder.mkdir(parents=True)
    made = tiny.Models(folder)
    Path(made.get()).rename(folder / "policy")
    Path(made.classifier()).rename(folder / "classifier")


def train(output, models, only):
    if not models.exists():
        make_models(models)
    torch.set_num_threads(1)
    logging.getLogger("rewardkit").setLevel("ERROR")
    for number, (command, own) in enumerate(cases(models)):
        if only and command not in only:
            continue
        settings = {"model": str(models / "policy"), "data": rows(11, 0), "eval_data": rows(5, 1), "eval_every": 2}
        settings |= {"batch_size": 5, "max_steps": 4, "learning_rate": 0.02, "save_every": 0, **own}
        settings = {name: value for name, value in settings.items() if value is not None}
        settings |= {"output": output / f"{number:02}-{command}", "overwrite": True}
        if command == "train-rm":
            rk.train_rm(**settings)
        else:
            rk.align(command, **settings)


def numbers_and_text(path):
    if path.suffix == ".safetensors":
        return {name: weight.tolist() for name, weight in load_file(path).items()}
    return [{**json.loads(line), "seconds": None} for line in path.read_text().splitlines()]


def compare(before, after):
    runs = sorted(path.name for path in after.iterdir())
    different = []
    for run in runs:
        files = [path for path in (before / run).rglob("*") if path.suffix == ".safetensors" or path.name in LOGS]
        assert files, f"{before / run} holds no run"
        others = [after / path.relative_to(before) for path in files]
        if unlike := [b.name for a, b in zip(files, others, strict=True) if numbers_and_text(a) != numbers_and_text(b)]:
            different.append(run)
            print(run, "differs in", *unlike)
    print(f"{len(runs) - len(different)} of {len(runs)} runs have the same logs and weights, bit for bit")
    return bool(different)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "compare"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--models", type=Path, default=Path("runs/tiny-models"))
    parser.add_argument("--only", nargs="+", help="methods, or train-rm")
    options = parser.parse_args()
    if options.action == "train":
        train(options.folders[0], options.models.resolve(), options.only)
    else:
        sys.exit(compare(*options.folders))
