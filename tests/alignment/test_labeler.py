"""`--labeler` keeps the reward model learning, and the run's figures stay right while it does."""

import json
import math
from collections import defaultdict
from itertools import count
from statistics import fmean, pvariance

import launchers
import pytest
import tiny
from huggingface_hub.utils import filter_repo_objects
from interruptions import names
from judge_server import by_quality

import rewardkit as rk
from rewardkit.alignment.learners.anchoring import mean_and_spread
from rewardkit.commands.train.publishing import PRIVATE
from rewardkit.engine.artifacts import trained_prompts

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(24)]
LEARNT = "learners/reward_model"


@pytest.fixture
def settings(models, tmp_path):
    usual = {"model": models.get(), "data": PROMPTS[:16], "eval_data": PROMPTS[16:], "output": tmp_path / "run"}
    labelling = {"reward": models.classifier(), "labeler": tiny.vowels, "reward_learning_rate": 3e-3}
    return usual | labelling | {"max_new_tokens": 3, "batch_size": 4, "max_steps": 4, "eval_every": 2}


def lines_of(run, log="rollouts.jsonl", **wanted):
    return [line for line in tiny.read_jsonl(run.output / log) if wanted.items() <= line.items()]


def scores_of(reward, lines):
    return rk.load(reward)([line["prompt"] for line in lines], [line["response"] for line in lines])


def test_the_first_loss_is_bradley_terrys_on_the_logged_labels(settings):
    run = rk.align("grpo", **settings, label_replays=1)
    labels = lines_of(run, "reward_labels.jsonl", step=1, p_chosen=1)
    frozen = rk.load(settings["reward"])
    losses = []
    for label in labels:
        chosen, rejected = (rk.Sample(label["prompt"], label[side]) for side in ("chosen", "rejected"))
        assert tiny.vowels(chosen) > tiny.vowels(rejected)
        margin = frozen.score([chosen])[0].value - frozen.score([rejected])[0].value
        assert label["agreement"] == (margin > 0)
        losses.append(math.log1p(math.exp(-margin)))
    assert len(labels) > 1
    assert lines_of(run, "metrics.jsonl")[0]["reward_model/loss"] == pytest.approx(fmean(losses), abs=1e-5)


def test_the_budget_is_spread_evenly_and_is_never_passed(settings):
    asked = []

    def labeler(sample):
        asked.append(sample)
        return tiny.vowels(sample)

    run = rk.align("grpo", **settings | {"labeler": labeler, "label_budget": 6})
    assert [line["reward_model/labels"] for line in lines_of(run, "metrics.jsonl")] == [2, 3, 5, 6]
    assert (len(asked), run.learners["reward_model"]["labels"]) == (12, 6)
    assert "6 pairs of a budget of 6" in repr(run)


def test_the_spread_is_that_within_groups():
    assert mean_and_spread([[0, 2], [10, 12]]) == (6, 1)
    assert mean_and_spread([[0], [4]]) == (2, 2)


def test_scores_keep_their_scale_while_the_logits_drift(settings):
    """The last evaluation is by the saved model, shifted and scaled to agree with the first on step 1's responses."""
    run = rk.align("grpo", **settings | {"reward_learning_rate": 0.03, "group_size": 4})

    def measures(values):
        groups = defaultdict(list)
        for line, value in zip(firsts, values, strict=True):
            groups[line["prompt"]].append(value)
        return fmean(values), math.sqrt(fmean(map(pvariance, groups.values())))

    firsts = lines_of(run, step=1, split="train")
    first_mean, first_spread = measures([line["reward"] for line in firsts])
    mean, spread = measures(scores_of(run.output / LEARNT, firsts))
    assert abs(mean - first_mean) + abs(spread - first_spread) > 0.1
    lasts = lines_of(run, step=4, split="held-out")
    expected = [first_mean + (logit - mean) * first_spread / spread for logit in scores_of(run.output / LEARNT, lasts)]
    assert [line["reward"] for line in lasts] == pytest.approx(expected, abs=1e-3)


def test_best_is_chosen_by_what_the_reward_now_thinks_of_both(settings):
    """Each run is a step longer, so its saved model is the one that decided whether its last policy took best/."""
    settings |= {"eval_every": 1, "learning_rate": 0.02, "reward_learning_rate": 0.03, "keep_checkpoints": 1}
    holder = 0
    differs_from_logs = False
    for step in range(1, 6):
        run = rk.align("grpo", **settings | {"max_steps": step})
        kept, last = (lines_of(run, step=n, split="held-out") for n in (holder, step))
        wins = fmean(scores_of(run.output / LEARNT, last)) > fmean(scores_of(run.output / LEARNT, kept))
        differs_from_logs |= wins != (fmean(line["reward"] for line in last) > fmean(line["reward"] for line in kept))
        holder = step if wins else holder
        assert run.best["step"] == holder
    assert differs_from_logs


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "p3o", "rloo", "online-dpo", "nash-md", "rejection-sampling"])
def test_every_kind_of_online_method_takes_it(settings, algorithm):
    run = rk.align(algorithm, **settings | {"max_steps": 2, "eval_every": 2})
    assert tiny.largest_difference(run.output / LEARNT, settings["reward"]) > 1e-3
    assert tiny.largest_difference(run.output, settings["model"]) > 0


@pytest.mark.slow
def test_one_random_reward_model_comes_to_teach_whatever_its_verifier_wants(settings):
    def is_a_word(sample):
        return float(sample.response.isascii() and sample.response.strip().isalnum())

    settings |= {"monitor": is_a_word, "max_steps": 20, "eval_every": 20, "batch_size": 16, "learning_rate": 0.01}
    settings |= {"max_new_tokens": 1, "group_size": 8, "eval_samples": 16, "overwrite": True, "label_replays": 4}
    words = rk.align("grpo", **settings | {"labeler": is_a_word})
    others = rk.align("grpo", **settings | {"labeler": lambda sample: 1 - is_a_word(sample)})
    assert words.after["monitor"] > 0.8 > words.before["monitor"] > 0.1 > others.after["monitor"]


def test_a_classifier_with_several_outputs_opens_with_the_one_that_was_trained(models, settings):
    classifier = {"type": "model", "path": models.classifier("bert", num_labels=3), "label": 2}
    learnt = rk.align("grpo", **settings | {"reward": classifier, "max_steps": 1, "lora_rank": 2}).output / LEARNT
    assert rk.load(learnt)(["a"], [" dog"]) == rk.load(learnt, label=2)(["a"], [" dog"])
    assert rk.load(learnt)(["a"], [" dog"]) == pytest.approx(rk.load(learnt / "adapter")(["a"], [" dog"]), abs=1e-4)


def test_overwriting_leaves_nothing_of_the_learner(settings):
    run = rk.align("grpo", **settings | {"max_steps": 1})
    rk.align("grpo", **settings | {"labeler": None, "reward_learning_rate": None, "overwrite": True, "max_steps": 1})
    assert not (run.output / "learners").exists() and not (run.output / "reward_labels.jsonl").exists()


@pytest.mark.slow
def test_what_it_saves_is_an_ordinary_reward_and_ordinary_data(models, settings, tmp_path):
    pairs = tiny.pairs(12, seed=3)
    start = rk.train_rm(model=models.get(), data=pairs, output=tmp_path / "start", max_steps=1, eval_fraction=0).output
    with_length = [str(start), {"type": "regex", "pattern": "e"}]
    run = rk.align("grpo", **settings | {"reward": with_length, "lora_rank": 2})
    learnt = run.output / LEARNT
    assert trained_prompts.recorded(learnt) == trained_prompts.recorded(start) | trained_prompts.recorded(run.output)
    assert rk.load(learnt).score([rk.Sample("the cat", " sits")])[0].std is None
    assert rk.load(learnt)(["a"], [" dog"]) == pytest.approx(rk.load(learnt / "adapter")(["a"], [" dog"]), abs=1e-4)
    unseen = tiny.pairs(40, seed=4)[30:]
    assert "on 10 unseen rows" in repr(rk.evaluate(reward=learnt, data=unseen))
    assert rk.audit(reward=learnt, data=unseen).summary
    again = rk.train_rm(model=learnt, data=run.output / "reward_labels.jsonl", output=tmp_path / "again", dry_run=True)
    assert again.data["rows"] + again.data["held_out"] == 16


@pytest.mark.slow
def test_a_judge_that_spends_its_budget_saves_the_run_and_no_label_is_bought_twice(serve, settings, tmp_path):
    server = serve(by_quality(lambda text: sum(map(text.count, "aeiou"))))
    spec = server.spec(mode="pairwise")
    settings |= {"label_budget": 12}
    assert rk.align("grpo", **settings | {"labeler": spec, "dry_run": True}).calls_by_part == {"for labels": 24}
    whole = rk.align("grpo", **settings | {"labeler": spec, "output": tmp_path / "whole"})
    assert len(server.bodies) == 24
    limited = spec | {"cache": str(tmp_path / "cache"), "budget_calls": 15}
    with pytest.raises(rk.BudgetError, match="saved after step 2"):
        rk.align("grpo", **settings | {"labeler": limited})
    run = rk.align("grpo", **settings | {"labeler": limited})
    assert len(server.bodies) == 48
    assert tiny.largest_difference(whole.output / LEARNT, run.output / LEARNT) == 0
    launchers.assert_same_logs(whole.output, run.output, 0)


def test_a_labeler_that_begins_to_fail_stops_the_run(settings):
    calls = count()
    failing = {"labeler": lambda sample: tiny.vowels(sample) if next(calls) < 64 else None, "batch_size": 16}
    with pytest.raises(rk.ScoringError, match=r"the labeler failed on 32 of the last 32 pairs.*saved after step 3"):
        rk.align("grpo", **settings | failing | {"label_replays": 1})
    state = json.loads((settings["output"] / "checkpoints/step-3/state.json").read_text())
    assert state["method"]["learners"]["reward_model"]["failed"] == 16


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        ("grpo", {"labeler": None}, "`reward_learning_rate` has no effect without `labeler`"),
        ("grpo", {"reward": "length"}, "holds 0 reward models"),
        ("grpo", {"early_stopping": 1}, "early stopping cannot follow a reward that changes"),
        ("ppo", {"group_size": 1}, "`group_size` must be at least 2"),
        ("spin", {}, "takes no `labeler`"),
    ],
)
def test_what_cannot_work_is_refused(settings, algorithm, changes, message):
    with pytest.raises(rk.InputError, match=message):
        rk.align(algorithm, **settings | changes)


def test_a_wrapper_that_has_read_the_frozen_model_is_refused(settings):
    par = {"type": "par", "reward": settings["reward"], "baselines": {"data": tiny.pairs(24)}}
    with pytest.raises(rk.InputError, match="cannot go on learning"):
        rk.align("grpo", **settings | {"reward": par})


def test_neither_the_learner_nor_its_labels_are_uploaded_with_the_policy(settings):
    run = rk.align("grpo", **settings | {"max_steps": 1})
    uploaded = list(filter_repo_objects(names(run.output), ignore_patterns=PRIVATE))
    assert "model.safetensors" in uploaded
    assert not [name for name in uploaded if name.startswith(("learners/", "reward_labels"))]


def test_an_extension_needs_labels_to_spend(settings):
    settings |= {"keep_checkpoints": 1, "max_steps": 2, "label_budget": 4}
    rk.align("grpo", **settings)
    with pytest.raises(rk.InputError, match="has spent 4 labels"):
        rk.align("grpo", **settings | {"max_steps": 4})
    run = rk.align("grpo", **settings | {"max_steps": 4, "label_budget": 8})
    assert [line["reward_model/labels"] for line in lines_of(run, "metrics.jsonl")] == [2, 4, 6, 8]


def test_a_learner_that_had_nothing_to_learn_from_is_reported(settings):
    run = rk.align("grpo", **settings | {"labeler": lambda sample: None, "max_steps": 1})
    assert run.learners["reward_model"]["trained_on"] == 0
    assert "`reward_model` never had anything to learn from, so it is saved as it began" in run.warnings


def test_ties_leave_the_reward_model_as_it_is(settings):
    run = rk.align("grpo", **settings | {"labeler": lambda sample: 1, "max_steps": 2})
    assert tiny.largest_difference(run.output / LEARNT, settings["reward"]) == 0
    assert run.learners["reward_model"]["tied"] == len(lines_of(run, "reward_labels.jsonl")) == 8
