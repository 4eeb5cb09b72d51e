"""A user's losses, advantages and algorithms."""

import math
import re
from typing import Any

import pytest
import tiny
import torch
from pairs_by_hand import pair

import rewardkit as rk
from rewardkit import extend
from rewardkit.alignment.losses import pair_losses
from rewardkit.cli.main import main

PAIRS = tiny.pairs(8)
MINE = """
def hinge(pair):
    margin = (pair.chosen_logps - pair.ref_chosen_logps) - (pair.rejected_logps - pair.ref_rejected_logps)
    return (1 - 0.1 * margin).relu()

def centred(group):
    return [reward - sum(group.rewards) / len(group.rewards) for reward in group.rewards]
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm, name="run", **settings):
        usual = {"model": models.get(), "data": PAIRS, "batch_size": 4, "learning_rate": 0.01, "report_samples": 0}
        return rk.align(algorithm, output=tmp_path / name, **usual | settings)

    return run


@pytest.fixture
def grpo(align):
    return lambda name="run", **settings: align("grpo", name, reward=tiny.vowels, max_new_tokens=4, **settings)


def dpo_loss(**settings):
    required = {"model": "", "data": "", "output": ""}
    return extend.DpoSettings.parse(required | settings, "dpo").bind_functions()["loss"]


def test_a_loss_in_a_file_trains_as_the_built_in_one_does_with_ties_too(align, mine):
    data = PAIRS[:6] + [row | {"p_chosen": 0.5} for row in PAIRS[6:]]
    built_in = align("hinge", "built-in", data=data)
    assert tiny.largest_difference(align("dpo", loss=f"{mine}:hinge", data=data).output, built_in.output) < 1e-6
    assert tiny.largest_difference(align("dpo", "named", loss="hinge", data=data).output, built_in.output) == 0
    assert tiny.largest_difference(align("dpo", "plain", data=data).output, built_in.output) > 1e-3


def test_a_users_loss_is_averaged_over_a_soft_label_once():
    def reads_the_label(pair):
        return pair.probability * pair.margin

    assert float(pair_losses(dpo_loss(loss=reads_the_label), pair(probability=0.75))) == 0.75 * 2 + 0.25 * -2


def test_keyword_arguments_come_from_the_settings_and_the_options():
    def shifted(pair, *, beta=1, shift, scale=1):
        return scale * beta * pair.margin + shift

    assert float(dpo_loss(loss=shifted, beta=2, loss_options="{shift: 3}")(pair())) == 7


def needs_margin(pair, *, margin):
    return pair.margin - margin


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "hing"}, "no loss 'hing'.*Did you mean `hinge`"),
        ({"loss": 3}, "must be a function"),
        ({"loss": lambda pair, beta: beta}, "come after a `\\*`"),
        ({"loss": needs_margin}, "'margin'.*--loss-options"),
        ({"loss": needs_margin, "loss_options": {"margn": 1}}, "Did you mean `margin`"),
        ({"loss_options": {"beta": 1}}, "Give it as --beta"),
        ({"loss": lambda pair, *, beta=0.5: beta}, "would get beta=0.1 from the setting --beta"),
        ({"loss": lambda pair, *, seed=7: seed, "seed": 1}, "would get seed=1.*Rename"),
    ],
)
def test_a_loss_that_cannot_be_called_is_refused_by_a_dry_run(align, settings, message):
    with pytest.raises(rk.InputError, match=message):
        align("dpo", dry_run=True, **settings)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda pair: pair.margin.mean(), "one loss for each pair"),
        (lambda pair: pair.margin.detach(), "has no gradient"),
        (lambda pair: pair.chosen_logprobs, "raised AttributeError.*test_plug_ins.py, line.*It has: .*chosen_logps"),
    ],
)
def test_a_loss_that_would_train_wrongly_stops_the_run(align, loss, message):
    with pytest.raises(rk.InputError, match=message):
        align("dpo", loss=loss)


def test_a_beta_that_the_loss_does_not_read_is_warned_of(align, mine):
    assert any("does not take `beta`" in line for line in align("dpo", loss=f"{mine}:hinge", beta=0.5).warnings)


def test_online_dpo_takes_a_loss_too(align, mine):
    run = align("online-dpo", loss=f"{mine}:hinge", reward=tiny.vowels, max_new_tokens=4, minibatches=1)
    assert run.metrics[0]["loss"] == pytest.approx(1, abs=1e-5)


def test_an_advantage_in_a_file_trains_as_the_built_in_one_does(grpo, mine):
    built_in = grpo("built-in", advantage="group-mean", scale_rewards=False, adam_epsilon=1e-3)
    run = grpo(advantage=f"{mine}:centred", adam_epsilon=1e-3)
    assert tiny.largest_difference(run.output, built_in.output) < 1e-6


def test_an_advantage_sees_the_rewards_unscaled_and_may_differ_by_token(grpo):
    seen = []

    def first_token(group):
        seen.extend(group.rewards)
        return [[trajectory.reward] + [0] * (trajectory.length - 1) for trajectory in group.trajectories]

    run = grpo(advantage=first_token, max_steps=1, minibatches=1, beta=0)
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    assert seen == [line["reward"] for line in lines]
    assert run.metrics[0]["loss"] == pytest.approx(-sum(line["reward"] / line["tokens"] for line in lines) / len(lines))


@pytest.mark.parametrize(
    ("advantage", "message"),
    [
        (lambda group: 1.0, "an entry for each of the group's 8"),
        (lambda group: group.rewards[1:], "an entry for each"),
        (lambda group: [[1.0] * 99] * 8, "entry 0 .* has 99 numbers, for 4 tokens"),
        (lambda group: [math.nan] * 8, "not finite"),
    ],
)
def test_an_advantage_of_the_wrong_shape_stops_the_run(grpo, advantage, message):
    with pytest.raises(rk.InputError, match=message):
        grpo(advantage=advantage)


def test_a_token_loss_replaces_the_clipped_one_and_reads_the_true_reference(grpo):
    log_ratios = []

    def reinforce(tokens):
        log_ratios.append(float((tokens.old_logprobs - tokens.ref_logprobs).abs().sum()))
        return -tokens.advantages * tokens.logprobs

    settings = {"minibatches": 1, "beta": 0, "adam_epsilon": 1e-3}
    assert tiny.largest_difference(grpo(loss=reinforce, **settings).output, grpo("clipped", **settings).output) < 1e-5
    assert len(log_ratios) == 64 and min(log_ratios[32:]) > 1e-3
    with pytest.raises(rk.InputError, match="`clip` has no effect"):
        grpo("refused", loss=reinforce, clip=0.1)


def test_a_loss_that_was_edited_before_a_resume_is_warned_of(align, mine):
    def stop(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        align("dpo", loss=f"{mine}:hinge", save_every=1, callbacks=[stop])
    with pytest.raises(rk.InputError, match="loss was"):
        align("dpo", loss="ipo")
    record = mine.parent / "run" / "run.yaml"
    whole_record = record.read_text()
    record.write_text(re.sub(r"  loss: .*\n", "", whole_record))  # as before the setting existed
    with pytest.raises(rk.InputError, match="began without `loss`"):
        align("dpo", loss="ipo")
    record.write_text(whole_record)
    mine.write_text(MINE.replace("0.1", "0.2"))
    assert any("has changed since the checkpoint" in line for line in align("dpo", loss=f"{mine}:hinge").warnings)


def with_margin(pair, *, beta, margin):
    return -torch.nn.functional.logsigmoid(beta * pair.margin - margin)


class MarginDpo(extend.DpoSettings):
    """DPO with a margin."""

    loss: Any = with_margin
    margin: float = 1.0


def test_an_algorithm_is_a_settings_class_whose_fields_are_flags(align, models, tmp_path, capsys):
    assert align(MarginDpo, margin=2).metrics[0]["loss"] == pytest.approx(math.log1p(math.exp(2)))
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    command = ["align", f"{__file__}:MarginDpo"]
    for flags in (["--help"], [f"--model={models.get()}", f"--data={data}", f"--output={tmp_path}/cli", "--margin=3"]):
        with pytest.raises(SystemExit, match="0"):
            main(command + flags)
    assert "--margin X" in capsys.readouterr().out
    assert tiny.read_jsonl(tmp_path / "cli/metrics.jsonl")[0]["loss"] == pytest.approx(math.log1p(math.exp(3)))


def test_a_flag_that_no_function_reads_is_refused(align):
    class Misnamed(MarginDpo):
        shift: float = 1.0

    with pytest.raises(rk.InputError, match="nothing reads the setting `shift`"):
        align(Misnamed, dry_run=True)


def test_the_model_card_names_a_users_loss_and_its_arguments(align):
    assert "with_margin(beta=0.1, margin=2.0)" in (align(MarginDpo, margin=2).output / "README.md").read_text().replace(
        "\\", ""
    )
