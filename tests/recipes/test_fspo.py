"""FSPO's signs by hand, and a policy that learns to state only what its evidence supports."""

from dataclasses import replace

import factual_jobs
import jobs
import pytest
import tiny
import torch
from trajectories import group_of, recipe_algorithm, trajectory_of

import rewardkit as rk
from rewardkit.core.loading.imports import import_source
from rewardkit.engine.tokens.spans import rewards_by_token

RECIPE = jobs.RECIPE_FOLDER / "fspo.py"


@pytest.fixture(scope="module")
def recipe():
    return import_source(str(RECIPE))


def is_stated(sample):
    return float(sample.response in sample.prompt)


@pytest.mark.parametrize(
    ("rewards", "signs", "expected"),
    [
        ([1, 0], [1, -1, 0], [[0.5, -0.5, 0.5], [0.5, -0.5, -0.5]]),
        ([1, 0], [0, 0, 0], [[0.5] * 3, [-0.5] * 3]),
        ([1, 1], [-1, -1, -1], [[0] * 3] * 2),
    ],
)
def test_a_supported_token_gains_and_another_loses(recipe, models, rewards, signs, expected):
    settings = {"reward": "length", "entailment": is_stated, "advantage": "group-mean"}
    algorithm = recipe_algorithm(recipe.Fspo, tiny.policy(models.get()), **settings)
    members = [
        replace(trajectory_of(reward, (8, 9, 10)), span_rewards=torch.tensor(signs).float()) for reward in rewards
    ]
    [advantages] = algorithm.advantages([group_of(members)])
    assert [advantage.tolist() for advantage in advantages] == expected


@pytest.mark.parametrize(
    ("response", "evidence", "signs"),
    [
        ("<think>\nA cat. A dog!\n</think>\nA cat.", "A cat.", {"A cat.": 1, "A dog!": -1}),
        ("It is 3.5 m. A dog \nA cat.", ["A cat.", "A dog"], {"It is 3.5 m.": -1, "A dog": 1}),
        ("A cat. A dog.", "", {}),
    ],
)
def test_only_the_sentences_of_the_reasoning_get_a_sign(recipe, response, evidence, signs):
    [score] = recipe.Support(rk.load(is_stated), False).score([rk.Sample("q", response, meta={"evidence": evidence})])
    assert score.value == 0
    assert [(response[span.start : span.end], span.reward) for span in score.spans] == list(signs.items())


def test_a_classifier_gives_the_softmax_of_its_label(recipe):
    verdict = rk.Score(2.0, parts={"entailment": 2.0, "neutral": 2.0, "contradiction": 2.0})
    assert recipe.Support(None, True).probability(verdict) == pytest.approx(1 / 3)


def test_spans_cover_the_tokens_that_were_sampled():
    pieces = ["<t>", "A", " c", "at.", " A", " dog", ".\n", "</t>", " 4"]
    spans = [rk.Span(3, 9, 1), rk.Span(9, 16, -1), rk.Span(2, 2, 5)]
    found = rewards_by_token(spans, list(range(9)), lambda ids: "".join(pieces[id] for id in ids))
    assert found == [0, 1, 1, 1, -1, -1, -1, 0, 0]


@pytest.mark.slow
def test_it_learns_to_state_what_is_supported_though_the_reward_never_looks(models, tmp_path):
    prompts = [row["prompt"] for row in tiny.pairs(16)]
    texts = [f" {claim}\n {answer}" for claim in ("cat", "dog") for answer in ("good", "bad")]
    common = {"learning_rate": 0.01, "batch_size": 16, "report_samples": 0}
    demonstrations = [{"prompt": prompt, "response": text} for prompt in prompts for text in texts]
    start = rk.align("sft", model=models.get(), data=demonstrations, output=tmp_path / "sft", max_steps=50, **common)
    run = rk.align(
        f"{RECIPE}:Fspo", model=start.output, data=[{"prompt": prompt, "evidence": "cat"} for prompt in prompts],
        reward=lambda sample: float("good" in sample.response), entailment=is_stated, output=tmp_path / "fspo",
        max_new_tokens=5, max_steps=8, **common | {"learning_rate": 2e-3},
    )  # fmt: skip
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    first, last = ([line["response"] for line in lines if line["step"] == step] for step in (1, 8))
    assert sum("dog" in text for text in last) < sum("dog" in text for text in first) / 2
    assert sum("good" in text for text in last) > sum("good" in text for text in first)


def test_rows_need_the_column_and_a_built_in_advantage_reads_no_spans(models, tmp_path):
    settings = {"model": models.get(), "output": tmp_path, "reward": "length", "dry_run": True}
    rk.align(f"{RECIPE}:Fspo", data=factual_jobs.with_evidence(4), entailment=is_stated, **settings)
    with pytest.raises(rk.InputError, match="`evidence` is needed"):
        rk.align(f"{RECIPE}:Fspo", data=tiny.pairs(2), entailment=is_stated, **settings)
    with pytest.raises(rk.InputError, match="Give your own as `advantage`"):
        rk.align("grpo", data=tiny.pairs(2), step_rewards="custom", **settings)


def test_a_reward_with_spans_of_its_own_is_refused(models, tmp_path):
    def stepped(sample):
        return rk.Score(1, spans=[rk.Span(0, 0, 1)])

    settings = {"model": models.get(), "data": factual_jobs.with_evidence(2), "max_new_tokens": 2, "report_samples": 0}
    with pytest.raises(rk.InputError, match="spans of its own"):
        rk.align(f"{RECIPE}:Fspo", reward=stepped, entailment=is_stated, output=tmp_path, **settings)
