"""Process reward models beside Bradley-Terry, on the same backbone and the same number of solutions.

python benchmarks/process.py runs/process

Models that are already in the folder are measured and not trained again.
"""

import random
import sys
from pathlib import Path

import numpy as np
import step_task
import torch
import transformers
from scipy.special import expit
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import rewardkit as rk
from rewardkit.core.joining import regroup
from rewardkit.core.steps import steps_of

SOLUTIONS = 64_000
TESTED = 500
CANDIDATES = 8
SLIP = 0.25
# With few mistakes to learn from, a rationale learns to copy its step and not to check it.
SLIP_IN_TRAINING = 0.5
TASK_BUDGET = {"learning_rate": 3e-3, "shared_prefix": False, "eval_fraction": 0, "save_every": 0}


def backbone(folder):
    """Two random layers, 86,000 weights in all. The tokenizer knows the task's words, and skips = , and ?."""
    words = ["<unk>", "<eos>", "<pad>", *"abcde0123456789+-", "Right", "Answer", "Check", "Yes", "No", "."]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    known = Regex(r"Right|Answer|Check|Yes|No|\b[a-e]\b|[\d+.-]")
    inner.pre_tokenizer = pre_tokenizers.Split(known, "removed", invert=True)
    special = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    size = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 2}
    config = transformers.LlamaConfig(**size, **ids, max_position_embeddings=128, initializer_range=0.08)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def trained(folder, **settings):
    if not (folder / "rewardkit.json").exists():
        print(rk.train_rm(output=folder, **settings))
    return rk.load(folder)


class Prefixes(rk.Reward):
    """A Bradley-Terry model has no step scores, so it scores the solution up to each step."""

    def __init__(self, reward):
        self.reward = reward

    def score(self, samples):
        places = list(map(steps_of, samples))
        prefixes = [
            rk.Sample(it.prompt, it.response_text[:end])
            for it, own in zip(samples, places, strict=True)
            for _, end in own
        ]
        scores = []
        for own, found in zip(places, regroup(self.reward.score(prefixes), places), strict=True):
            spans = [rk.Span(*place, float(expit(it.value))) for place, it in zip(own, found, strict=True)]
            scores.append(rk.Score(found[-1].value, spans=spans))
        return scores


def best_threshold(reward, rows):
    """The one with the highest first-error F1 on rows that are neither trained on nor tested."""
    scores = reward.score([rk.Sample(it["problem"], "\n\n".join(it["steps"]), meta=it) for it in rows])
    labels = np.array([row["label"] for row in rows])

    def f1(threshold):
        hit = labels == [next((n for n, span in enumerate(it.spans) if span.reward < threshold), -1) for it in scores]
        return 2 / (1 / max(hit[labels < 0].mean(), 1e-9) + 1 / max(hit[labels >= 0].mean(), 1e-9))

    return float(max(np.quantile([span.reward for it in scores for span in it.spans], np.arange(1, 50) / 50), key=f1))


def as_processbench(row):
    label = step_task.first_error(row["prompt"], row["completions"])
    return {"problem": row["prompt"], "steps": row["completions"], "label": label, "final_answer_correct": row["label"]}


def task_pairs(count):
    """A solution with no error against one with an error."""
    rng = random.Random(0)
    pairs = []
    while len(pairs) < count:
        prompt = step_task.problem(rng)
        right = step_task.right_steps(prompt)
        tried = step_task.solve(prompt, rng, SLIP_IN_TRAINING)
        if tried != right:
            pairs.append(
                {"prompt": prompt, "chosen": "\n\n" + "\n\n".join(right), "rejected": "\n\n" + "\n\n".join(tried)}
            )
    return pairs


def candidates(count):
    """Solutions by the simulated solver, which slips in a quarter of its steps."""
    rng = random.Random(1)
    for prompt in dict.fromkeys(step_task.problem(rng, "test") for _ in range(count)):
        tries = [step_task.solve(prompt, rng, SLIP) for _ in range(CANDIDATES)]
        answers = list(map(step_task.answer_of, tries))
        right = step_task.answer_of(step_task.right_steps(prompt))
        responses = ["\n\n" + "\n\n".join(steps) for steps in tries]
        yield {"prompt": prompt, "responses": responses, "answers": answers, "correct": [it == right for it in answers]}


def task(output):
    folder = Path(output)
    budget = {"model": backbone(folder / "backbone"), **TASK_BUDGET}
    process = {"kind": "process", "data": step_task.rows(SOLUTIONS, slip=SLIP_IN_TRAINING), "batch_size": 32, **budget}
    rewards = {
        "rationales": trained(folder / "rationales", **process),
        "one pass": trained(folder / "one-pass", **process, rationales=False),
        "Bradley-Terry": trained(folder / "bradley-terry", data=task_pairs(SOLUTIONS // 2), batch_size=16, **budget),
    }
    tested = list(map(as_processbench, step_task.rows(TESTED, "test", SLIP)))
    spare = list(map(as_processbench, step_task.rows(TESTED, slip=SLIP, seed=1)))
    for name, reward in rewards.items():
        by_step = Prefixes(reward) if name == "Bradley-Terry" else reward
        threshold = 0.5 if by_step is reward else best_threshold(by_step, spare)
        print(f"== {name}", rk.evaluate(by_step, tested, benchmark="processbench", threshold=threshold), sep="\n")
        print(rk.evaluate(reward, list(candidates(TESTED))))


if __name__ == "__main__":
    task(*sys.argv[1:])
