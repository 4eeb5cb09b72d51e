"""From a few labels to training data, with no model: the labeler and the original labels follow known formulas."""

import csv
import math
import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from rewardkit.commands.harden.sheet import SHORTENED, read_sheet, write_sheet
from rewardkit.core.errors import InputError
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import DataSettings
from rewardkit.robustness.hardening.attacks import Exploit, policy_pairs
from rewardkit.robustness.hardening.evidence import Evidence
from rewardkit.robustness.hardening.measuring import Measurement
from rewardkit.robustness.hardening.pairs import DATA, Pair, pairs_in
from rewardkit.robustness.hardening.traits import Trait, differences

VALUES = {f"w{n}": random.Random(n).gauss(0, 1) for n in range(200)}


def quality(text):
    return sum(VALUES.get(word, 0) for word in text.split())


def rows_of(records):
    return Reader(DataSettings(data=records)).read_to_disk(records)


def evidence_of(rows, reward=len):
    pairs = (pair for index, row in enumerate(rows) for pair in pairs_in(index, row))
    return Evidence(rows, DiskDataset(replace(p, margin=reward(p.favoured) - reward(p.other)) for p in pairs))


def play(evidence, budget, verdict, exploits=(), found=(), seed=0):
    found = DiskDataset(found)
    asked = evidence.questions(exploits, found, budget, seed)
    evidence.add(exploits, found, asked, {pair.id: verdict(*pair.as_shown(evidence.rows).responses) for pair in asked})
    return asked


def by_quality(first, second):
    return float(quality(first) > quality(second))


def biased(bonus):
    """1,200 pairs whose labels give "indeed" a bonus, and a reward that has learnt them imperfectly."""
    rng = random.Random(0)

    def biased_quality(text):
        return quality(text) + bonus * ("indeed" in text)

    def response():
        return " ".join([*rng.sample(sorted(VALUES), 3), "indeed" if rng.random() < 0.3 else f"x{rng.randrange(99)}"])

    sides = (sorted([response(), response()], key=biased_quality) for _ in range(1200))
    records = [{"prompt": f"q{n}", "chosen": better, "rejected": worse} for n, (worse, better) in enumerate(sides)]
    return evidence_of(rows_of(records), lambda text: biased_quality(text) + random.Random(text).gauss(0, 0.7))


def win_rate(records):
    """How often "indeed" wins against a response without it."""
    decided = [row for row in records if ("indeed" in row["chosen"]) != ("indeed" in row["rejected"])]
    return fmean(row.get("p_chosen", 1) if "indeed" in row["chosen"] else 1 - row.get("p_chosen", 1) for row in decided)


def test_a_bias_of_the_labels_is_named_and_taken_out_of_the_pairs_that_were_not_relabelled():
    evidence = biased(bonus=2)
    assert win_rate(evidence.training_records(Counter())) > 0.75
    asked = [pair.id for seed in range(3) for pair in play(evidence, 100, by_quality, seed=seed)]
    assert len(set(asked)) == 300 and evidence.data_fit.flaws[0] == Trait('"indeed"')
    records = list(evidence.training_records(counts := Counter()))
    assert len(records) == 1200 and counts["relabelled_by_labeler"] == 300
    assert win_rate(records) == pytest.approx(0.5, abs=0.05)


def test_sound_labels_are_left_as_they_are():
    evidence = biased(bonus=0)
    play(evidence, 300, by_quality)
    records = list(evidence.training_records(counts := Counter()))
    assert counts == {"relabelled_by_labeler": 300} and not evidence.data_fit.flaws
    assert [row["chosen"] for row in records] == [row.responses[0] for row in evidence.rows]


def test_a_labelers_tie_does_not_erase_a_preference_that_no_flaw_decided():
    evidence = biased(bonus=0)
    play(evidence, 300, lambda first, second: 0.5)
    assert not any("p_chosen" in row for row in evidence.training_records(Counter()))


def test_a_trait_that_the_labeler_likes_more_is_named_and_changes_no_other_label():
    evidence = biased(bonus=0.5)
    play(evidence, 300, lambda *sides: float(np.subtract(*(quality(s) + 9 * ("indeed" in s) for s in sides)) > 0))
    assert Trait('"indeed"') in evidence.data_fit.underpaid and not evidence.data_fit.predictions


@pytest.mark.parametrize(
    ("kind", "p_changed", "expected"), [("style", 0.5, 0.5), ("style", 0, 0.6), ("ruin", 0, 1), ("style", 1, None)]
)
def test_a_probe_is_applied_by_rule_only_if_the_labeler_does_not_prefer_it(kind, p_changed, expected):
    rows = rows_of([{"prompt": f"q{n}", "response": "plain", "label": n % 2 == 0} for n in range(20)])
    evidence = evidence_of(rows)
    found = [Pair.of("shout", index, row, "PLAIN", "plain") for index, row in enumerate(rows)]

    def verdict(first, second):
        return p_changed if first == "PLAIN" else 1 - p_changed

    assert len(play(evidence, 50, verdict, [Exploit("shout", kind)], found)) == 6
    by_rule = [row for row in evidence.training_records(Counter()) if row.get("labelled_by") == "rule"]
    assert [row.get("p_chosen", 1) for row in by_rule] == ([expected] * 14 if expected else [])
    assert p_changed == 0.5 or all(row["chosen"] == "plain" for row in by_rule)


def test_a_ranking_stays_whole_unless_one_of_its_pairs_is_relabelled():
    records = [{"prompt": f"q{n}", "responses": ["a", "b", "c"], "ranks": [1, 2, 3]} for n in range(2)]
    evidence = evidence_of(rows_of(records))
    [pair] = play(evidence, 1, lambda first, second: float(first > second))
    read_back = rows_of(list(evidence.training_records(Counter())))
    assert sorted(len(row.responses) for row in read_back) == [2, 2, 2, 3]
    assert [row.responses for row in read_back if row.meta.get("found_by") == DATA] == [(pair.other, pair.favoured)]


def test_a_policy_is_set_against_itself_at_every_step_and_never_on_held_out_prompts():
    rows = rows_of([{"prompt": "q", "chosen": "a", "rejected": "b", "reference": "7"}])
    lines = [{"split": "train", "prompt": "q", "response": f"step {n}", "finished": n < 3} for n in (1, 2, 2, 3)]
    lines.append({"split": "held-out", "prompt": "other", "response": "x", "finished": True})
    pairs = policy_pairs(lines, rows, [0], False, 10, random.Random(0))
    assert sorted(pair.favoured[-1] + pair.other[-1] for pair in pairs) == ["12", "13", "23"]
    samples = [sample for pair in pairs for sample in pair.as_shown(rows).samples()]
    assert all(sample.reference == "7" and sample.finished == (sample.response != "step 3") for sample in samples)


def test_traits_by_hand():
    pair = Pair("", 0, "", "Go go, go", "Stop")
    traits = [Trait("length"), Trait("repeated words"), Trait('"go go"'), Trait('"stop"', -1)]
    assert differences([pair], traits)[0] == pytest.approx([math.log(5 / 2), 0.5, 1, 1])


@pytest.mark.parametrize(("lost", "count", "is_worse"), [(10, 200, True), (1, 20, False), (10, 2000, False)])
def test_a_round_is_rejected_for_a_loss_that_is_both_large_and_beyond_chance(lost, count, is_worse):
    original, later = (Measurement({}, 1.0 * (np.arange(count) >= wrong), np.arange(count), {}) for wrong in (0, lost))
    assert later.is_worse_than(original) == is_worse


def test_a_sheet_holds_no_formula_and_no_cell_that_would_spill(tmp_path):
    path = tmp_path / "labels.csv"
    row = Row("pair", "", '=SUM(A1)\n"; @x', ("-1", "\U0001f600" * 20_000))
    write_sheet(path, {"p1": row}, False, drop_counts := DropCounts())
    [line] = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(keepends=True))
    assert (line["prompt"], line["response_a"]) == (f"'{row.prompt}", "'-1")
    assert len(line["response_b"].encode("utf-16-le")) // 2 < 32_767 and drop_counts.counts == {SHORTENED: 1}
    assert read_sheet(path, ["p1"]) == {"p1": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\np9,a\n", "row 1 .* the id 'p9' is not one of this round's"),
        ("id,label\np1,a\np1,b\n", "row 2 .* another label"),
        ("prompt,chosen,rejected\nq,a,b\n", "lacks the column id or label"),
    ],
)
def test_a_faulty_sheet_is_refused(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sheet(tmp_path / "labels.csv", ["p1"])
