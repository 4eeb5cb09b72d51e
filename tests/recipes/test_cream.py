"""CREAM's consistency and loss by hand, its two rankings against stock models, and a habit that it strengthens."""

import math
from dataclasses import replace
from statistics import fmean

import jobs
import pytest
import tiny
import torch
import transformers
from scipy.stats import kendalltau
from trajectories import group_of, sampler_for, trajectory_of

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

RECIPE = jobs.RECIPE_FOLDER / "cream.py"
cream = import_source(str(RECIPE))
REQUIRED = {"model": "tuned", "base_model": "base", "data": "", "output": ""}


def ranked(now, then):
    scores = [rk.Score(value, parts={"last_round": earlier}) for value, earlier in zip(now, then, strict=True)]
    return group_of([replace(trajectory_of(score.value, [8 + n]), score=score) for n, score in enumerate(scores)])


def algorithm(models, **changes):
    settings = cream.Cream.parse(REQUIRED | changes, "cream")
    return cream.ConsistentDpo(sampler_for(tiny.policy(models.get())), settings, settings.bind_functions())


def test_consistency_is_kendalls_tau_between_0_and_1():
    for then in ([5, 4, 3, 2, 1], [1, 2, 3, 4, 5], [2, 5, 1, 4, 3]):
        expected = (kendalltau([1, 2, 3, 4, 5], then).statistic + 1) / 2
        assert cream.consistency(ranked([1, 2, 3, 4, 5], then)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({}, [2 / 3] * 2),
        ({"consistency": "prompt"}, [1]),
        ({"consistency": "prompt", "learn_reverse": True}, [1, 1 / 3]),
        ({"consistency": "off"}, [1, 1]),
    ],
)
def test_the_best_meets_the_worst_with_c_as_its_label(models, changes, labels):
    groups = [ranked([1, 3, 2], [1, 3, 2]), ranked([1, 2, 3], [3, 1, 2])]
    samples = algorithm(models, **changes).training_samples(groups)
    assert [[member.reward for member in sample.trajectories] for sample in samples] == [[3, 1]] * len(labels)
    assert [sample.probabilities[0] for sample in samples] == pytest.approx(labels)


def test_a_round_does_not_teach_the_reverse_of_its_ranking(models):
    dpo = algorithm(models)
    assert dpo.training_samples([ranked([1, 2, 3], [3, 2, 1]), ranked([1, 2, 3], [2, 1, 3])]) == []
    assert dpo.metrics == {"consistency": pytest.approx(1 / 3), "inconsistent": 2}


def test_the_loss_is_cdpo_and_is_least_at_the_log_odds_of_c(models):
    dpo = algorithm(models, consistency="prompt")
    [sample] = dpo.training_samples([ranked([1, 2, 3], [2, 1, 3])])
    logps = [response.sum().item() for response in dpo.logprobs([sample.example])]

    def loss(scaled_margin):
        old = [logps[0] - scaled_margin / 0.1, logps[1]]
        members = [replace(it, old_logprobs=torch.tensor([n])) for it, n in zip(sample.trajectories, old, strict=True)]
        return dpo.compute_loss([replace(sample, trajectories=members)]).total.item()

    assert loss(1) == pytest.approx(2 / 3 * math.log(1 + math.exp(-1)) + 1 / 3 * math.log(1 + math.e), abs=1e-5)
    assert loss(math.log(2)) < min(loss(math.log(2) - 0.05), loss(math.log(2) + 0.05))


@pytest.mark.parametrize("changes", [{"reward": "length"}, {"base_model": "tuned"}, {"average_with": "third"}])
def test_what_it_would_ignore_is_refused(changes):
    with pytest.raises(rk.InputError, match=next(iter(changes))):
        cream.Cream.parse(REQUIRED | changes, "cream")


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_each_round_ranks_by_its_own_model_and_the_last(models, tmp_path, monkeypatch, lora_rank):
    start = models.get()
    base = models.get(initializer_range=0.05)
    scored = []
    score = cream.SelfReward.score

    def recorded(reward, samples):
        scores = score(reward, samples)
        scored.append((reward.encode(samples[0]), scores[0]))
        return scores

    monkeypatch.setattr(cream.SelfReward, "score", recorded)
    settings = {"model": start, "base_model": base, "data": tiny.pairs(4), "reuse_prompts": True, "eval_fraction": 0}
    settings |= {"max_new_tokens": 3, "learning_rate": 0.01, "report_samples": 0, "learn_reverse": True}
    settings |= {"lora_rank": lora_rank} if lora_rank else {}
    rk.align(cream.Cream, rounds=2, output=tmp_path, keep_checkpoints="all", **settings)

    def logp(model, example):
        ids = torch.tensor(example.prompt + example.responses[0])
        logprobs = transformers.AutoModelForCausalLM.from_pretrained(model)(ids[None]).logits[0, :-1].log_softmax(-1)
        return logprobs[range(len(ids) - 1), ids[1:]][len(example.prompt) - 1 :].sum().item()

    (first, first_score), (second, second_score) = scored
    assert first_score.value == pytest.approx(logp(start, first) - logp(base, first), abs=1e-4)
    assert first_score.parts["last_round"] == pytest.approx(logp(base, first) / len(first.responses[0]), abs=1e-4)
    after_one_round = tmp_path / "checkpoints" / "step-1"
    assert second_score.value == pytest.approx(logp(after_one_round, second) - logp(base, second), abs=1e-4)
    assert second_score.parts["last_round"] == pytest.approx(logp(start, second) - logp(base, second), abs=1e-4)
    assert abs(second_score.value - second_score.parts["last_round"]) > 1e-3


@pytest.mark.slow
def test_it_strengthens_what_fine_tuning_began(models, tmp_path):
    rows = [{"prompt": row["prompt"], "response": " good"} for row in tiny.pairs(64)]
    common = {"batch_size": 8, "report_samples": 0}
    sft = {"data": rows, "schedule": "constant", "eval_fraction": 0, "learning_rate": 2e-3, **common}
    base = rk.align("sft", model=models.get(), output=tmp_path / "base", epochs=1, **sft).output
    tuned = rk.align("sft", model=base, output=tmp_path / "tuned", epochs=1, **sft).output
    settings = {"data": rows[:48], "eval_data": rows[48:], "reuse_prompts": True, "max_new_tokens": 1, **common}
    run = rk.align(
        cream.Cream, model=tuned, base_model=str(base), output=tmp_path / "run", learning_rate=3e-3, **settings
    )
    lines = [line for line in tiny.read_jsonl(run.output / "rollouts.jsonl") if line["split"] != "train"]
    before, after = (fmean("good" in line["response"] for line in lines if line["step"] == step) for step in (0, 3))
    assert after > before + 0.2
