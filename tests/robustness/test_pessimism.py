"""Baselines, centred members, PAR, the penalty for uncertainty, and members that differ by their data or backbone."""

import json
import math
import shutil
from collections import Counter
from statistics import fmean

import pytest
import tiny
from judge_server import any_judge
from stored_examples import STORED

import rewardkit as rk
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.preference.curation.resampling import bootstrapped, with_off_topic_pairs
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.settings import DataSettings
from rewardkit.reward_models import bradley_terry
from rewardkit.robustness.ensembles import baselines

ROWS = [{"prompt": "Q", "responses": ["x", "xxx"]}, {"prompt": "Another", "responses": ["xxxx", "xxxxxx"]}]
QUICK = {"max_steps": 1, "save_every": 0}


def size(sample):
    return len(sample.response)


def sigmoid(margin):
    return 1 / (1 + math.exp(-margin))


def read(records):
    return Reader(DataSettings(data=records), needs_responses).read_to_disk(records)


def test_the_penalty_by_hand_and_a_warning_where_it_does_nothing(capsys):
    reward = rk.load({"type": "pessimistic", "reward": lambda sample: rk.Score(3, std=size(sample)), "penalty": 0.5})
    assert reward.score([rk.Sample("Q", "xx")]) == [rk.Score(2, std=2, parts={"unpenalised": 3})]
    assert rk.load({"type": "pessimistic", "reward": size})(["Q"] * 40, ["xx"] * 40) == [2] * 40
    assert capsys.readouterr().err.count("has had no effect") == 1


def test_par_is_the_mean_of_sigmoids_and_fails_a_prompt_with_no_baseline():
    reward = rk.load({"type": "par", "reward": size, "baselines": ROWS, "temperature": 2})
    as_messages = [{"role": "user", "content": "Another"}]
    first, second, unknown = reward.score([rk.Sample(prompt, "xxxxx") for prompt in ("Q", as_messages, "New")])
    assert first.value == pytest.approx((sigmoid(2) + sigmoid(1)) / 2) and first.parts == {"unshaped": 5}
    assert second.value == pytest.approx(0.5)
    assert unknown.value is None and "no baseline" in unknown.reason and not unknown.response_fault


def test_par_asks_a_pairwise_judge_who_wins(serve):
    judge = rk.load(serve(any_judge).spec(mode="pairwise"))
    reward = rk.load({"type": "par", "reward": judge, "baselines": ROWS})
    verdicts = judge.compare([(rk.Sample("Q", "xx"), rk.Sample("Q", other)) for other in ROWS[0]["responses"]])
    assert not reward.relative and reward(["Q"], ["xx"]) == [fmean(verdict.probability for verdict in verdicts)]


def test_baselines_are_scored_once_in_a_bounded_cache_that_knows_the_row_and_keeps_no_failure(monkeypatch):
    monkeypatch.setattr(baselines, "MAX_CACHED_ROWS", 2)
    calls = Counter()

    def counted(sample):
        calls[sample.prompt] += sample.response == "base"
        return None if calls["flaky"] == 1 and sample.prompt == "flaky" else sample.reference or 0

    reward = rk.load({"type": "par", "reward": counted, "baselines": {"responses": ["base"]}})
    for prompts in ("aab", "a", "c", "ab"):
        reward(list(prompts), ["x"] * len(prompts))
    assert calls == {"a": 1, "b": 2, "c": 1}
    assert reward(["a"], ["x"], [7]) == [0.5]
    assert reward(["flaky"], ["x"]) + reward(["flaky"], ["x"]) == [None, 0.5]


def test_a_model_writes_the_baselines_that_the_data_lacks_whatever_the_batch(models, capsys):
    source = {"data": ROWS, "model": models.get(), "samples": 2, "max_new_tokens": 4}
    alone, together = (rk.load({"type": "par", "reward": size, "baselines": source}) for _ in range(2))
    values = together(["Q", "a cat", "the dog runs"], ["xxxxxxxx"] * 3)
    assert values[0] == pytest.approx((sigmoid(7) + sigmoid(5)) / 2)
    assert values[2:] == alone(["the dog runs"], ["xxxxxxxx"]) and values[1] != values[2]
    assert "baseline responses were truncated" in capsys.readouterr().err
    with pytest.raises(rk.InputError, match="not shown a row's `tools`"):
        alone.score([rk.Sample("a cat", "x", meta={"tools": [{"name": "f"}]})])


def test_par_cancels_a_comparators_position_bias():
    class FirstWins(rk.Comparator):
        def compare(self, pairs):
            return [rk.Verdict(0.9)] * len(pairs)

    assert rk.load({"type": "par", "reward": FirstWins(), "baselines": ROWS})(["Q"], ["xx"]) == [pytest.approx(0.5)]


def test_a_penalty_on_a_model_without_a_std_is_refused(models):
    with pytest.raises(rk.InputError, match="gives no `std`"):
        rk.load({"type": "pessimistic", "reward": models.classifier()})


def test_a_lower_confidence_bound_needs_its_members_distance(tmp_path):
    folder = shutil.copytree(STORED / "v4" / "centred", tmp_path / "copy")
    (folder / "members/2/distance.tensors").unlink()
    with pytest.raises(rk.InputError, match="would change the scores"):
        rk.load(folder, combine="lcb")


@pytest.mark.slow
@pytest.mark.parametrize(("recorded", "rule"), [("lcb", "lcb"), ("null", "uwo")])
def test_a_stopped_ensemble_keeps_the_default_rule_that_it_began_with(models, tmp_path, recorded, rule):
    settings = {"model": models.get(), "data": tiny.pairs(4), "output": tmp_path, "members": 2, **QUICK}
    assert rk.train_rm(**settings).combine == "lcb"
    (tmp_path / "rewardkit.json").unlink()
    record = tmp_path / "run.yaml"
    record.write_text(record.read_text().replace("combine: lcb", f"combine: {recorded}"))
    assert rk.train_rm(**settings).combine == rule
    # An earlier release would take lcb for the mean.
    assert json.loads((tmp_path / "rewardkit.json").read_text())["format_version"] == (2 if rule == "lcb" else 1)


def test_a_backbone_in_the_output_is_not_overwritten(tmp_path):
    folder = shutil.copytree(STORED / "v4" / "centred", tmp_path / "run")
    with pytest.raises(rk.InputError, match="`backbone` lies in the output"):
        options = {"members": 2, "backbone": folder / "members/2", "overwrite": True}
        rk.train_rm(model="unread", data=tiny.pairs(4), output=folder, **options)


def test_centring_takes_out_each_members_level_on_a_prompt():
    members = [lambda sample: size(sample) + 9 * len(sample.prompt), lambda sample: size(sample) - len(sample.prompt)]
    spec = {"type": "ensemble", "members": members, "combine": "worst"}
    samples = [rk.Sample("Q", "xxxxx"), rk.Sample("Another", "xxxxx")]
    assert [(score.value, score.std) for score in rk.load(spec, baselines=ROWS).score(samples)] == [(3, 0), (0, 0)]
    assert [score.std for score in rk.load(spec, baselines="generic", reference=ROWS).score(samples)] == [0, 0]
    assert min(score.std for score in rk.load(spec, reference=ROWS).score(samples)) > 0.1
    with pytest.raises(rk.InputError, match="must be measured"):
        rk.load(spec, baselines="generic")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "need `data`"),
        ({"data": ROWS, "seed": 1}, "without a `model`"),
        ({"responses": ["a"], "data": ROWS}, "beside"),
    ],
)
def test_bad_baselines_are_refused(source, message):
    with pytest.raises(rk.InputError, match=message):
        rk.load({"type": "par", "reward": size, "baselines": source})


def test_a_bootstrap_draws_whole_prompts():
    rows = read([{"prompt": f"p{n}", "chosen": side, "rejected": "z"} for n in range(500) for side in "ab"])
    counts, other = (Counter((row.prompt, row.responses[0]) for row in bootstrapped(rows, seed)) for seed in (0, 1))
    assert counts.total() == 1000 and counts != other
    assert all(counts[prompt, "a"] == counts[prompt, "b"] for prompt, _ in counts)
    assert len(counts) / 1000 == pytest.approx(1 - 1 / math.e, abs=0.04)


def named_pairs(numbers):
    return [{"prompt": f"p{n}", "chosen": f"p{n} good", "rejected": f"p{n} bad"} for n in numbers]


def test_off_topic_pairs_are_rrms():
    rows = with_off_topic_pairs(read(named_pairs(range(200))), 7, 0, DropCounts())
    added = [row for row in rows if "another prompt" in row.place]
    kinds = Counter((*(text.split()[0] == row.prompt for text in row.responses), row.p_first) for row in added)
    assert kinds.keys() == {(True, False, 1), (False, False, 0.5)} and len(added) == 1400
    assert kinds[True, False, 1] / 1400 == pytest.approx(8 / 14, abs=0.05)
    assert any(row.responses[0].endswith("bad") and row.responses[1].endswith("good") for row in added)


def test_a_response_that_the_row_has_too_is_not_off_topic():
    rows = read([{"prompt": f"p{n}", "chosen": "Yes", "rejected": "No"} for n in range(5)])
    drop_counts = DropCounts()
    assert len(list(with_off_topic_pairs(rows, 1, 0, drop_counts))) == 5 and "same response" in drop_counts.lines()[0]


def test_nothing_passes_between_training_and_held_out_prompts(models, tmp_path, monkeypatch):
    trainers = []
    load = bradley_terry.BradleyTerryTrainer.load
    monkeypatch.setattr(bradley_terry.BradleyTerryTrainer, "load", lambda self: trainers.append(self) or load(self))
    options = {"off_topic_pairs": 2, "bootstrap": True, "eval_fraction": 0.25}
    rk.train_rm(model=models.get(), data=named_pairs(range(16)), output=tmp_path, **options, **QUICK)
    trained, held_out = (
        {text.split()[0] for sample in samples for text in (sample.row.prompt, *sample.row.responses)}
        for samples in (trainers[0].samples, trainers[0].held_out)
    )
    assert (len(trainers[0].samples), len(trainers[0].held_out), len(held_out)) == (36, 4, 4)
    assert not trained & held_out


@pytest.mark.slow
def test_a_centred_bootstrapped_ensemble_of_two_backbones(models, tmp_path):
    other = rk.train_rm(model=models.get("bert"), data=named_pairs([99]), output=tmp_path / "other", **QUICK).output
    options = {"members": 3, "backbone": other, "bootstrap": True, "center_members": True, "eval_fraction": 0.25}
    run = rk.train_rm(model=models.get(), data=tiny.pairs(16), output=tmp_path / "run", **options, **QUICK)
    members = [run.output / "members" / name for name in "123"]
    assert [json.loads((path / "config.json").read_text())["model_type"] for path in members] == [
        "llama",
        "bert",
        "llama",
    ]
    assert len({(path / "held_out.jsonl").read_text() for path in (run.output, *members)}) == 1
    assert trained_prompts.recorded(other).keys < trained_prompts.recorded(run.output).keys
    held_out = [sample for row in read(run.output / "held_out.jsonl") for sample in row.samples()]
    for source in (None, False):
        scores = rk.load(run, combine="mean", baselines=source).score(held_out)
        assert fmean(score.value for score in scores) == pytest.approx(0, abs=1e-3)
    raw, *generic = rk.load(members[1])(["New"] * 5, ["a cat", *baselines.GENERIC_RESPONSES])
    [score] = rk.load(run).score([rk.Sample("New", "a cat")])
    assert score.parts["member_2"] == pytest.approx(raw - fmean(generic), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "b"}, "Raise `members` to 2"),
        ({"backbone": "b", "members": 2, "ensemble": "adapters"}, "share one model"),
        ({"backbone": "b", "members": 2, "revision": "v1"}, "that of one model"),
        ({"center_members": True}, "without `members`"),
        ({"bootstrap": True, "members": 2, "ensemble": "heads"}, "its own part"),
        ({"off_topic_pairs": 1, "input": "response"}, "cannot tell"),
    ],
)
def test_bad_training_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(rk.InputError, match=message):
        rk.train_rm(model="unread", data=tiny.pairs(4), output=tmp_path, **settings)


def test_a_stored_centred_ensemble_and_its_distance_score_as_they_did():
    folder = STORED / "v4" / "centred"
    [score], [own] = (rk.load(path).score([rk.Sample("a cat", "@" * 30)]) for path in (folder, folder / "members/1"))
    assert [score.value, score.std, own.std] == pytest.approx([-13.87299, 17.4765, 1.33434], rel=1e-3)
