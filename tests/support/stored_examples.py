"""A tiny example of each stored format. As a script, it writes tests/stored/NAME, which then never changes.

cd tests/support && python stored_examples.py v6 [--learners-and-trees]
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import tiny
from judge_server import completion

import rewardkit as rk
from rewardkit.extend import read_trees
from rewardkit.generation.hosted.endpoint import Endpoint

STORED = Path(__file__).parents[1] / "stored"
SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
STEPS = {"model": "base", "batch_size": 2, "max_steps": 2, "learning_rate": 0.01}
SAMPLED = {"reward": "tiny:vowels", "max_new_tokens": 4, "report_samples": 0}
TRAINED = {
    "reward": {"lora_rank": 2},
    "mixture": {"kind": "mixture", "heads": 2, "feature_cache": "features"},
    "critique": {"kind": "critique", "data": "critiqued.jsonl", "max_critique_tokens": 4},
    "process": {"kind": "process", "data": "steps.jsonl"},
    "models": {"members": 2},
    "adapters": {"members": 2, "ensemble": "adapters", "lora_rank": 2},
    "heads": {"members": 2, "ensemble": "heads"},
}
SAMPLES = [rk.Sample("a cat", response) for response in (" good\n\n dog", " bad tree")]
JUDGE = {"type": "judge", "model": "m", "base_url": "http://judge.invalid/v1", "cache": "answers"}


class Counting(rk.Reward):
    """A reward that counts its calls, and can stop a command at one of them."""

    def __init__(self, stops_at=None):
        self.calls = 0
        self.stops_at = stops_at

    def score(self, samples):
        self.calls += 1
        if self.calls == self.stops_at:
            raise SystemExit
        return [rk.Score(tiny.vowels(sample)) for sample in samples]


def stop(metrics):
    raise SystemExit


def train(name, **changes):
    return rk.train_rm(**{"data": "pairs.jsonl", "output": name, **STEPS, **TRAINED[name], **changes})


def dpo(output):
    return rk.align("dpo", data="pairs.jsonl", output=output, reference_cache="references", report_samples=0, **STEPS)


def ppo(callback):
    settings = {**STEPS, **SAMPLED, "save_every": 1, "critic": "policy", "kl_target": 0.1, "callbacks": [callback]}
    return rk.align("ppo", data="pairs.jsonl", output="unfinished-run", **settings)


def generate(reward):
    settings = {"max_new_tokens": 4, "batch_size": 2, "group_size": 1}
    return rk.generate(model="base", data="pairs.jsonl", output="sampled.jsonl", reward=reward, **settings)


def judged(saying):
    with patch.object(Endpoint, "post", return_value=completion(saying)[1]):
        return values(JUDGE)


def labelled(callback):
    reward = {"reward": "base-reward", "labeler": "tiny:vowels", "label_replays": 2, "reward_learning_rate": 0.01}
    settings = {**STEPS, **SAMPLED, **reward, "group_size": 2, "save_every": 1, "callbacks": [callback]}
    return rk.align("grpo", data="pairs.jsonl", output="unfinished-labelling", **settings)


def make_base():
    vocabulary = tiny.tokenizer(pad="<pad>")
    tiny.model("llama", vocabulary, max_position_embeddings=2048, **SMALLEST).save_pretrained("base")
    vocabulary.save_pretrained("base")
    for name, rows in {"pairs": tiny.pairs, "critiqued": tiny.critiqued_pairs, "steps": tiny.labelled_steps}.items():
        tiny.write_jsonl(Path(f"{name}.jsonl"), rows(4))


def make_learners_and_trees():
    make_base()
    train("reward", output="base-reward", lora_rank=None)
    rk.align("value_losses:Settings", data="steps.jsonl", output="value-head", report_samples=0, **STEPS)
    search = {"search": "mcts", "simulations": 2, "branches": 2, "step_tokens": 2, "max_new_tokens": 4}
    rk.generate(model="base", data="pairs.jsonl", output="trees.jsonl", reward="tiny:vowels", write="trees", **search)
    with suppress(SystemExit):
        labelled(stop)


def make():
    make_base()
    for name in TRAINED:
        train(name)
    dpo("policy")
    rk.align("p3o", data="pairs.jsonl", output="online", **STEPS, **SAMPLED)
    rk.train_judge(data="pairs.jsonl", output="judge", dpo=False, rubric="Good is better.", **STEPS)
    longer = [row | {"chosen": row["chosen"] + " a" * (n % 4)} for n, row in enumerate(tiny.pairs(20))]
    rk.calibrate("length", longer, "calibrated.yaml", length=False)
    for reward in ("length", "reward"):
        rk.evaluate(reward, "pairs.jsonl", f"evaluation-of-{reward}")
    judged(saying="[[4]]")
    for job, stopper in ((ppo, stop), (generate, Counting(2))):
        with suppress(SystemExit):
            job(stopper)


def values(spec):
    return [score.value for score in rk.load(spec).score(SAMPLES)]


def from_a_cache(folder, work):
    """The result, and how many files had to be added for it."""
    before = set(Path(folder).rglob("*"))
    return [work(), len(set(Path(folder).rglob("*")) - before)]


def resumed_run():
    steps = []
    ppo(steps.append)
    weights = tiny.weights("unfinished-run")["model.norm.weight"].tolist()
    return [[metrics["step"], metrics["loss"], metrics["beta"]] for metrics in steps], weights


def resumed_labelling():
    steps = []
    run = labelled(steps.append)
    figures = [[metrics[name] for name in ("step", "reward", "reward_model/loss")] for metrics in steps]
    return figures, values(run.output / "learners/reward_model")


def resumed_sampling():
    items = generate(reward := Counting()).items
    return [row["responses"] for row in items], reward.calls


def resumed_evaluation():
    result = rk.evaluate(Counting(), "pairs.jsonl", "unfinished-evaluation")
    return result.score, result.resumed


def trained_judge():
    described = rk.load("judge").describe()
    return described["mode"], described["rubric"]


LEARNERS_AND_TREES = {
    "checkpoint with a learner": resumed_labelling,
    "value head": partial(values, "value-head"),
    "trees": lambda: [
        [node.text, node.visits, node.value] for tree in read_trees("trees.jsonl") for node in tree.nodes
    ],
}
#: Each opens something stored, and gives what must stay the same.
OUTCOMES = {
    **LEARNERS_AND_TREES,
    **{name: partial(values, name) for name in (*TRAINED, "reward/adapter", "calibrated.yaml")},
    "policy": partial(values, {"type": "implicit", "path": "policy"}),
    "judge": trained_judge,
    "evaluations": lambda: [
        entry["score"] for entry in rk.compare(["evaluation-of-length", "evaluation-of-reward"]).leaderboard
    ],
    "rollouts": lambda: rk.inspect("online").replies,
    "judge cache": partial(judged, saying="[[1]]"),
    "reference cache": partial(from_a_cache, "references", lambda: dpo("again").metrics[-1]["loss"]),
    "feature cache": partial(from_a_cache, "features", lambda: train("mixture", output="anew").metrics[-1]["loss"]),
    "checkpoint": resumed_run,
    "unfinished sampling": resumed_sampling,
    "unfinished evaluation": resumed_evaluation,
}
#: Its format is unchanged, and a new example would be tied to this file's text by its reward's fingerprint.
ONLY_IN_V1 = {"unfinished evaluation"}


if __name__ == "__main__":
    folder = STORED.absolute() / sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        tiny.without_curves()
        is_part = "--learners-and-trees" in sys.argv
        (make_learners_and_trees if is_part else make)()
        names = LEARNERS_AND_TREES.keys() if is_part else OUTCOMES.keys() - LEARNERS_AND_TREES.keys() - ONLY_IN_V1
        shutil.copytree(os.curdir, folder, ignore=shutil.ignore_patterns("report.html", "README.md"))
        for file in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
            file.write_text(file.read_text().replace(os.getcwd(), "/moved"))
        expected = {name: outcome() for name, outcome in OUTCOMES.items() if name in names}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
