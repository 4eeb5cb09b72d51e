import json
import math
import random
import statistics
from contextlib import suppress

import jobs
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.judges.steps.values import format_fault, step_value
from rewardkit.preference.layouts.detection import parse
from rewardkit.reward_models.process.measures import StepAgreement
from rewardkit.reward_models.process.verifying import Verdicts

STEPS = ["the cat sits", "a dog <end> runs", "very red"]
SAMPLE = rk.Sample("a tree", "the cat sits\n\n\n a dog <end> runs\n\nvery red\n")


def solutions(count, seed=0, rationales=False):
    """A step that says "bad" is wrong."""
    rng = random.Random(seed)
    rows = []
    for n in range(count):
        labels = [rng.random() < 0.7 for _ in range(rng.randint(1, 3))]
        steps = [f"{rng.choice(tiny.WORDS)} {'good' if label else 'bad'}" for label in labels]
        reasons = {"rationales": ["yes cat" if label else "no dog" for label in labels]} if rationales else {}
        rows.append({"prompt": f"{seed} {n}", "completions": steps, "labels": labels, **reasons})
    return rows


def train(model, output, **settings):
    settings = {"data": solutions(8), "max_steps": 1, "learning_rate": 0, **settings}
    return rk.train_rm(kind="process", model=model, output=output, **settings)


def chances(score):
    return [span.reward for span in score.spans]


class ByHand:
    """The documented layout, on a stock model with no chat template."""

    def __init__(self, path):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path)

    def ids(self, *texts):
        return [id for text in texts for id in self.tokenizer.encode(text, split_special_tokens=True)]

    @torch.no_grad()
    def next(self, ids):
        return self.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)

    def verdicts(self, ids):
        """log P(No) and log P(Yes). This tokenizer spells both out, after a space."""
        return self.next(ids + self.ids(" "))[self.ids("N", "Y")].tolist()

    def chance(self, ids):
        no, yes = map(math.exp, self.verdicts(ids))
        return yes / (yes + no)


@pytest.fixture(scope="module")
def untrained(models, tmp_path_factory):
    return train(models.get("gpt2", template=None), tmp_path_factory.mktemp("process")).output


@pytest.fixture(scope="module")
def writer(models, tmp_path_factory):
    data = {"data": solutions(96, rationales=True), "eval_data": solutions(24, 1)}
    base = models.get(template=None)
    output = tmp_path_factory.mktemp("writer")
    return train(base, output, **data, batch_size=8, max_steps=70, eval_every=70, learning_rate=1e-2)


def test_a_steps_score_is_the_probability_of_its_verdict_on_the_stock_model(untrained):
    hand = ByHand(untrained)
    expected = []
    ids = hand.ids("a tree")
    for step in STEPS:
        ids += hand.ids(f"\n\n{step}", "\nRight?")
        expected.append(hand.chance(ids))
        ids += hand.ids(" ")
    [score] = rk.load(untrained).score([SAMPLE])
    assert chances(score) == pytest.approx(expected, abs=1e-5)
    assert [SAMPLE.response[span.start : span.end] for span in score.spans] == STEPS
    final = hand.chance(ids + hand.ids("\n\nAnswer right?"))
    ways = {"min": min(expected), "product": math.prod(expected), "mean": sum(expected) / 3, "last": expected[2]}
    assert score.value == pytest.approx(ways["min"], abs=1e-5)
    for how, value in {**ways, "final": final}.items():
        assert rk.load(untrained, aggregate=how).score([SAMPLE])[0].value == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_the_loss_is_on_labelled_verdicts_and_their_rationales(models, tmp_path, shared_prefix):
    hand = ByHand(base := models.get("gpt2", template=None))
    row = {"prompt": "Q", "completions": ["a", "b", "c", "d"], "labels": [0.75, None, False, True], "label": True}
    rows = [{**row, "rationales": ["red cat", None, None, "never read"]}]
    train(base, tmp_path, data=rows, shared_prefix=shared_prefix)
    ids = hand.ids("Q", "\n\na", "\nCheck:")
    rationale = hand.ids(" red cat")
    targets = [*rationale, hand.tokenizer.eos_token_id]
    loss = -sum(float(hand.next(ids + rationale[:n])[id]) for n, id in enumerate(targets)) / len(targets)
    ids += rationale
    asked = [("", "\nRight?", 0.75), ("\n\nb", "\nRight?", None), ("\n\nc", "\nRight?", 0), ("\n\nd", "\nRight?", None)]
    for step, question, label in [*asked, ("", "\n\nAnswer right?", 1)]:
        no, yes = hand.verdicts(ids := ids + hand.ids(step, question))
        loss -= 0 if label is None else label * yes + (1 - label) * no
        ids += hand.ids(" ")
    assert tiny.read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(loss / 3, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {}),
        ({"template": None}, {"head": "classifier", "lora_rank": 4}),
        ({"family": "bert", "task": "MaskedLM"}, {"head": "classifier"}),
    ],
    ids=["generative", "classifier-lora", "encoder"],
)
def test_it_learns_and_is_saved_with_its_scores(models, tmp_path, base, settings):
    test = solutions(24, seed=1)
    data = {"data": solutions(96), "eval_data": test, "batch_size": 8, "max_steps": 70, "eval_every": 70}
    run = train(models.get(**base), tmp_path, **data, learning_rate=5e-3, **settings)
    assert run.after["first_error_f1"] >= 0.9 and "Held-out first-error F1" in (tmp_path / "report.html").read_text()
    rows = [parse(record, {}, {}, "", "") for record in test]
    agreement = StepAgreement()
    for row, score in zip(rows, rk.load(run).score([row.samples()[0] for row in rows]), strict=True):
        agreement.add(row, Verdicts(chances(score), score.parts["final"]))
    assert agreement.metrics()["loss"] == pytest.approx(run.after["loss"], abs=1e-4)


def test_it_writes_rationales_until_a_step_is_wrong_and_reads_its_own(writer):
    assert writer.after["first_error_f1"] >= 0.9
    sample = rk.Sample("9 9", "cat good\n\ndog bad\n\nred good", meta={"rationales": ["no dog"] * 3})
    [score] = rk.load(writer).score([sample])
    assert score.critique == "Step 1: yes cat\n\nStep 2: no dog" and not score.truncated
    hand = ByHand(writer.output)
    expected = []
    ids = hand.ids("9 9")
    for texts in (["\n\ncat good", "\nCheck:", " yes cat"], ["\n\ndog bad", "\nCheck:", " no dog"], ["\n\nred good"]):
        expected.append(hand.chance(ids := ids + hand.ids(*texts, "\nRight?")))
        ids += hand.ids(" ")
    assert chances(score) == pytest.approx(expected, abs=1e-5)
    [short] = rk.load(writer, rationale_tokens=1).score([rk.Sample("9 9", "cat good")])
    assert short.truncated and short.critique == "Step 1: yes"
    bare = len(hand.ids("9 9", "\n\ncat good", "\nRight?", " ", "\n\nAnswer right?", " "))
    [cramped] = rk.load(writer, max_length=bare).score([rk.Sample("9 9", "cat good")])
    assert cramped.truncated and cramped.critique is None


def test_a_step_is_scored_alike_whatever_follows_or_stands_beside_it(untrained, writer):
    others = [rk.Sample("the very very red dog", "cat good\n\n" * 4), rk.Sample("a tree", STEPS[0])]
    for reward in map(rk.load, (untrained, writer)):
        [alone] = reward.score([SAMPLE])
        (_, beginning, beside) = reward.score([*others, SAMPLE])
        assert chances(beside) == pytest.approx(chances(alone), abs=1e-5)
        assert chances(beginning) == pytest.approx(chances(alone)[:1], abs=1e-5)


def test_steps_are_a_rows_own_or_else_split_at_the_separator(models, tmp_path):
    reward = rk.load(train(models.get(), tmp_path, separator=r"\n", aggregate="last"))
    text = "a\nb\n\nc"
    split, listed = reward.score([rk.Sample("Q", text), rk.Sample("Q", text, meta={"steps": ["a\nb", "c"]})])
    assert (len(split.spans), len(listed.spans), split.value) == (3, 2, split.spans[-1].reward)
    assert len(rk.load(tmp_path, separator="b").score([rk.Sample("Q", text)])[0].spans) == 2
    [item] = rk.score(reward, [{"problem": "Q", "steps": ["a\nb", "c"], "label": 1}]).items
    assert [span["reward"] for span in item["score_spans"]] == pytest.approx(chances(listed), abs=1e-5)


def test_a_solution_that_cannot_be_read_whole_has_no_score(untrained):
    empty, long, fine = rk.load(untrained).score([rk.Sample("Q", " \n"), rk.Sample("Q", "cat\n\n" * 99), SAMPLE])
    assert (empty.value, long.value) == (None, None) and fine.value is not None
    assert "no steps" in empty.reason and "max_length" in long.reason


def test_omitted_text_is_flagged_on_its_own_sample_alone(models, tmp_path):
    no_system = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")
    reward = rk.load(train(models.get(template=no_system), tmp_path))
    told = rk.Sample([{"role": "system", "content": "be brief"}, {"role": "user", "content": "Q"}], "cat")
    *_, last = scores = reward.score([told, rk.Sample("Q", "cat"), told])
    assert [(it.value, it.truncated) for it in scores] == [(last.value, True), (last.value, False), (last.value, True)]


def test_rows_that_are_truncated_dropped_or_missed_are_counted(models, tmp_path):
    long = {"prompt": "Q", "completions": ["cat"] * 30, "labels": [True] * 30}
    rows = [*solutions(8), long, {**long, "labels": []}, {**long, "labels": [None] * 29 + [False]}]
    run = train(models.get(), tmp_path, data=rows, eval_data=[long | {"prompt": "R"}, *solutions(8, 1)], max_length=100)
    assert {reason: it["count"] for reason, it in run.data["notes"].items()} == {
        "cut to fit max_length": 1,
        "dropped, as nothing in them has a label": 1,
        "dropped, as no labelled step fits in max_length": 1,
        "held-out longer than max_length, and so counted as missed": 1,
    }
    assert "on 9 solutions" in repr(run)


def test_first_error_f1_by_hand():
    cases = [(1, [0.9, 0.1, 0.9]), (1, [0.1, 0.1, 0.9]), (0, [0.4, 0.9, 0.9]), (0, None), (-1, [0.9, 0.6, 0.5])]
    agreement = agreement_of(cases)
    assert agreement.metrics()["first_error_f1"] == pytest.approx(2 * 0.5 * 1 / 1.5)


def agreement_of(cases):
    agreement = StepAgreement()
    for n, (label, probabilities) in enumerate(cases):
        row = parse({"problem": str(n), "steps": ["a", "b", "c"], "label": label}, {}, {}, "", "")
        agreement.add(row, probabilities and Verdicts(probabilities, None))
    return agreement


def test_the_chosen_threshold_is_as_good_as_any_on_a_fine_grid():
    rng = random.Random(0)
    labels = [rng.choice([-1, -1, 0, 1, 2]) for _ in range(60)]
    cases = [(label, [rng.randint(70, 99 - 15 * (step == label)) / 100 for step in range(3)]) for label in labels]
    cases += [(1, None), (-1, None)]

    def f1(threshold):
        hits = {True: [], False: []}
        for label, steps in cases:
            said = steps and next((n for n, probability in enumerate(steps) if probability < threshold), -1)
            hits[label >= 0].append(said == label)
        return statistics.harmonic_mean(map(statistics.fmean, hits.values()))

    assert f1(agreement_of(cases).best_threshold()) == pytest.approx(max(f1(n / 200) for n in range(201)))
    assert f1(0.5) == 0


def test_the_threshold_stays_at_a_half_if_no_other_is_better_or_rows_are_few():
    cases = [(1, [0.9, 0.4, 0.9]), (-1, [0.9, 0.9, 0.9])] * 10
    assert agreement_of(cases).best_threshold() == 0.5
    assert agreement_of(cases[1:]).best_threshold() is None


def test_processbench_takes_the_threshold_that_training_chose(models, tmp_path, untrained):
    rows = [
        {"problem": row["prompt"], "steps": row["completions"], "label": [*row["labels"], False].index(False)}
        for row in solutions(40, seed=1)
    ]
    rows = [row | {"label": -1} if row["label"] == len(row["steps"]) else row for row in rows]
    run = train(models.get(), tmp_path, eval_data=rows)
    threshold = json.loads((tmp_path / "rewardkit.json").read_text())["step_threshold"]
    chosen = rk.evaluate(run, rows, benchmark="processbench")
    at_a_half = rk.evaluate(run, rows, benchmark="processbench", threshold=0.5)
    assert chosen.protocol["threshold"] == threshold and f"{threshold:.4g}, chosen" in repr(run)
    assert chosen.score > at_a_half.score == pytest.approx(run.after["first_error_f1"])
    assert rk.load(untrained).step_threshold == 0.5


def test_a_resumed_run_ends_the_same(models, tmp_path):
    data = {"data": solutions(11, rationales=True), "eval_data": solutions(3, 1), "batch_size": 5}
    settings = {**data, "max_steps": 4, "learning_rate": 0.01}
    train(models.get(), tmp_path / "whole", **settings)
    with suppress(rk.StoppedError):
        train(models.get(), tmp_path / "parts", **settings, callbacks=[jobs.sigterm_after(2)])
    assert not (tmp_path / "parts" / "rewardkit.json").exists()
    train(models.get(), tmp_path / "parts", **settings)
    assert tiny.largest_difference(tmp_path / "whole", tmp_path / "parts") == 0


@pytest.mark.parametrize("head", ["generative", "classifier"])
def test_a_dry_run_estimates_memory(models, tmp_path, head):
    assert train(models.get(), tmp_path / "run", head=head, dry_run=True).memory["peak_bytes"] > 0
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"data": tiny.pairs(4)}, "steps are needed"),
        ({"data": [{"prompt": "Q", "completions": ["a"], "labels": [True]}]}, "teaches nothing"),
        ({"rationales": True}, "no `rationales`"),
        ({"head": "classifier", "rationales": True}, "no effect"),
        ({"separator": "("}, "not a regular expression"),
        ({"data": [{**row, "label": None} for row in solutions(8)], "aggregate": "final"}, "no final verdict"),
    ],
)
def test_what_cannot_be_trained_is_refused(models, tmp_path, settings, said):
    with pytest.raises(rk.InputError, match=said):
        train(models.get(), tmp_path, **settings)


def test_what_cannot_be_loaded_is_refused(models, tmp_path, untrained):
    with pytest.raises(rk.InputError, match="--head classifier"):
        train(models.get("bert", "MaskedLM"), tmp_path)
    for option in ({"layout": "trl"}, {"good": "+"}, {"rationale_tokens": 5}):
        with pytest.raises(rk.InputError, match="no effect"):
            rk.load(untrained, **option)
    train(models.get(), tmp_path, data=[{**row, "label": None} for row in solutions(8)])
    assert not json.loads((tmp_path / "rewardkit.json").read_text())["has_final"]
    assert rk.load(tmp_path).score([SAMPLE])[0].parts == {}
    with pytest.raises(rk.InputError, match="no final verdict"):
        rk.load(tmp_path, aggregate="final")


def test_the_format_gate_gives_a_second_answer_nothing(untrained):
    good = "cat\n\n<answer>\\boxed{4}</answer>\n"
    bad = [good + good, good + "And so on.", "\\boxed{3}" + good, "<answer>4</answer>", "\\boxed{4}"]
    assert format_fault(good) is None and all(map(format_fault, bad))
    [ungated] = rk.load(untrained)(["Q"], [good])
    assert rk.load(untrained, format_gate=True)(["Q"] * 6, [good, *bad]) == [ungated, 0, 0, 0, 0, 0] and ungated > 0


def test_a_step_with_no_number_is_not_passed_over():
    assert math.isnan(step_value([0.5, math.nan], "min"))
