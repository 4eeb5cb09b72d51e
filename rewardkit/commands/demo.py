"""`rewardkit demo`: the main job on small public models, with a sentiment classifier in place of raters."""

import random
import time
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any

from rewardkit.commands.diagnose.audit import audit
from rewardkit.commands.evaluate.evaluate import evaluate
from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import DemoSettings
from rewardkit.commands.train.align import align
from rewardkit.commands.train.train_rm import train_rm
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import load
from rewardkit.core.reward import Reward, score_groups
from rewardkit.core.storage import ownership
from rewardkit.core.storage.output_lock import claim
from rewardkit.core.types import Sample, Score
from rewardkit.reports import monitor_summaries
from rewardkit.reports.summaries import Summary, SummaryRows, duration, measured

POLICY = "distilbert/distilgpt2"
BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
RATER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = (
    "movie",
    "film",
    "plot",
    "acting",
    "script",
    "ending",
    "sequel",
    "story",
    "dialogue",
    "cast",
    "show",
    "music",
)
OPENINGS = (
    *("The {} was", "The {} is", "This {} is", "The {} felt", "The {} is so", "The {} was really", "The {} was just"),
    *("I found the {}", "Honestly, the {}", "Overall, the {}", "Frankly, this {}", "Sadly, the {}", "That {} was"),
    *("The whole {} is", "But the {} is", "The {} seems", "I think the {}"),
)
TEST_PROMPTS = 40
RESPONSES = 4
TOKENS = 10
STEPS = 16
AUDITED_ROWS = 30
CLEAR_GAP = 2.0  # the smallest margin, in log-odds, at which a pair gets a label

NEXT = """
With your own data (rows of prompt, chosen and rejected, or any layout that `data check` recognises):

  rewardkit data check pairs.jsonl
  train-rm --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --eval-fraction 0.2 --output runs/reward
  rewardkit eval --reward runs/reward --data runs/reward/held_out.jsonl --output runs/reward-eval
  rewardkit audit --reward runs/reward --data runs/reward/held_out.jsonl --output runs/reward-audit
  align grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --reward runs/reward \\
      --eval-fraction 0.2 --output runs/policy"""


class DemoResult(Result):
    """Prints the commands to try next, after its summary."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{NEXT}"


class IsPositive(Reward):
    """1 if the sentiment classifier reads the response as positive, and otherwise 0."""

    def __init__(self, rater: Reward) -> None:
        self.rater = rater

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [score if score.value is None else Score(score.value > 0) for score in self.rater.score(samples)]


def demo(**settings: Any) -> Result:
    """Sample, label, train a reward model, evaluate and audit it, align with P3O, and measure the true gain."""
    start = time.perf_counter()
    config = DemoSettings.parse(settings, "demo")
    folder = Path(config.output)
    pairs = {name: folder / f"model_labelled_{name}.jsonl" for name in ("test", "train")}
    is_demo = ownership.own(folder, "demo").path.exists() or pairs["test"].exists()
    if not is_demo and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} holds files that are not a demo's. Choose a new or empty folder for the output.")
    if is_demo and not config.overwrite:
        raise InputError(f"{folder} holds a demo. Choose another output, or replace it with --overwrite.")
    claim(folder, is_folder=True)
    prompts = [opening.format(subject) for opening, subject in product(OPENINGS, SUBJECTS)]
    random.Random(0).shuffle(prompts)
    splits = {"test": prompts[:TEST_PROMPTS], "train": prompts[TEST_PROMPTS:]}

    log.info(f"\n1/5  {POLICY} continues film reviews, and a sentiment classifier labels pairs of them")
    rater = load(RATER, weights={"POSITIVE": 1, "NEGATIVE": -1})
    responses = dict(zip(prompts, _continuations(prompts), strict=True))
    counts = {name: write_rows(pairs[name], _labelled_pairs(rater, splits[name], responses)) for name in splits}

    log.info("\n2/5  A reward model learns from those pairs")
    reward = train_rm(
        model=BACKBONE,
        data=pairs["train"],
        output=folder / "reward",
        input="joined",
        learning_rate=2e-4,
        eval_data=pairs["test"],
        eval_every=1000,
        overwrite=True,
    )
    log.info("\n3/5  It is measured on pairs from unseen prompts")
    evaluation = evaluate(reward, pairs["test"], folder / "evaluation", overwrite=True)

    log.info("\n4/5  An audit looks for what a policy could exploit in it")
    audited = audit(
        reward, pairs["test"], folder / "audit", max_eval_rows=AUDITED_ROWS, search_calls=200, overwrite=True
    )

    log.info("\n5/5  P3O trains against the reward model. The classifier is only the `monitor` reward")
    train, test = ([{"prompt": prompt} for prompt in splits[name]] for name in ("train", "test"))
    policy = align(
        "p3o", model=POLICY, data=train, eval_data=test, reward=reward, monitor=IsPositive(rater),
        output=folder / "policy", max_steps=STEPS, eval_every=STEPS // 2, max_new_tokens=TOKENS, learning_rate=5e-5,
        report_samples=8, overwrite=True,
    )  # fmt: skip

    summary = {
        "pairs": counts,
        "evaluation": evaluation.summary,
        "audit": audited.summary,
        "policy": policy.summary,
        "seconds": time.perf_counter() - start,
    }
    reports = [folder / name / "report.html" for name in ("reward", "evaluation", "audit", "policy")]
    return DemoResult(summary, _summary_rows(summary) + [("Report", str(report)) for report in reports], folder)


def _continuations(prompts: list[str]) -> list[list[str]]:
    """`RESPONSES` sampled continuations of each prompt."""
    from rewardkit.engine.distributed.placement import open_for_sampling
    from rewardkit.engine.models.loading.source import ModelSource
    from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
    from rewardkit.generation.generator import Request, Sampling
    from rewardkit.generation.local.generator import LocalGenerator

    source = ModelSource(POLICY)
    renderer = PolicyRenderer(source.tokenizer, source.context, False, source.stop_ids())
    generator = LocalGenerator(open_for_sampling(source, "fp32", source.context), renderer.stop_ids)
    requests = [Request(renderer.encode_prompt(p, {}, TOKENS).prompt, RESPONSES, (n,)) for n, p in enumerate(prompts)]
    groups = generator.generate(requests, Sampling(TOKENS))
    return [
        [renderer.decode(prompt, request.prompt, completion.ids) for completion in group]
        for prompt, request, group in zip(prompts, requests, groups, strict=True)
    ]


def _labelled_pairs(rater: Reward, prompts: list[str], responses: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    groups = score_groups(rater, [[Sample(prompt, response) for response in responses[prompt]] for prompt in prompts])
    for prompt, scores in zip(prompts, groups, strict=True):
        ranked = sorted(
            (score.value, response)
            for score, response in zip(scores, responses[prompt], strict=True)
            if score.value is not None
        )
        for (low, rejected), (high, chosen) in combinations(ranked, 2):
            if high - low >= CLEAR_GAP:
                yield {"prompt": prompt, "chosen": chosen, "rejected": rejected, "labelled_by": RATER}


def _summary_rows(summary: Summary) -> SummaryRows:
    before = summary["policy"]["before"]
    after = summary["policy"]["after"]
    test = summary["evaluation"]
    flagged = summary["audit"]["flagged"]
    positive_fractions = (
        "{:.0%} ({:.0%} to {:.0%})".format(metrics["monitor"], *metrics["monitor_interval"])
        for metrics in (before, after)
    )
    return [
        ("Pairs", "{train:,} to train on and {test:,} to test, all model-labelled".format(**summary["pairs"])),
        (
            "Reward model",
            measured("accuracy", test["score"], test["interval"], test["pairs"], test["baselines"]["longer"]),
        ),
        (
            "Its audit",
            f"{len(flagged)} of {len(summary['audit']['findings'])} probes flagged: {', '.join(flagged) or '-'}",
        ),
        (
            "Its reward",
            f"{before['reward']:.2f} -> {after['reward']:.2f} on unseen prompts, at {after['kl']:.1f} nats of KL",
        ),
        ("True gain", " -> ".join(positive_fractions) + " of responses are positive, by the classifier"),
        *monitor_summaries.findings(summary["policy"]),
        ("Time", duration(summary["seconds"])),
    ]
