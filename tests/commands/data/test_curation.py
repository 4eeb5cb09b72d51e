"""Joining votes, picking pairs, and dividing rows."""

import json
import random
from statistics import fmean

import numpy as np
import pytest
import tiny

import rewardkit as rk
from rewardkit.preference.curation import votes


def vote(rater, label, prompt="Q", **others):
    return {"prompt": prompt, "response_a": "x", "response_b": "y", "label": label, "rater": rater, **others}


@pytest.mark.parametrize("p_chosen", [1, 0.2])
def test_columns_follow_their_responses_when_a_label_is_overturned(tmp_path, p_chosen):
    row = {"prompt": "Q", "chosen": "x", "rejected": "y y", "p_chosen": p_chosen, "rejected_at": "noon"}
    row |= {"chosen_model": "X", "rejected_model": "Y", "chosen_critique": "of x"}
    moved = {"chosen": "y y", "chosen_model": "Y", "rejected_model": "X", "rejected_critique": "of x"}
    all_votes = [
        row | {"rater": "a"},
        *({"prompt": "Q", "chosen": "y y", "rejected": "x", "rater": rater} for rater in "bc"),
    ]
    [labelled] = rk.label_data([row], tmp_path / "labelled.jsonl", reward="length").items
    [joined] = rk.aggregate_votes(all_votes, tmp_path / "joined.jsonl", method="majority").items
    [kept] = rk.filter_data([row | {"p_chosen": 0.2}], tmp_path / "kept.jsonl", reward="length", min_gap=0).items
    for written in (labelled, joined, kept):
        assert written.items() >= (moved | {"rejected_at": "noon"}).items() and "chosen_critique" not in written


def test_a_majority_by_hand_whichever_way_round_the_responses_stand(tmp_path):
    swapped = {"prompt": "Q", "chosen": "y", "rejected": "x", " Rater": "d"}
    rows = [vote("a", "a"), vote("b", "b"), vote("c", "tie"), swapped, vote("a", "a", "R")]
    result = rk.aggregate_votes(rows, tmp_path / "out.jsonl", method="majority")
    assert result.items == [
        {"prompt": "Q", "chosen": "y", "rejected": "x", "p_chosen": 0.625, "votes": 4},
        {"prompt": "R", "chosen": "x", "rejected": "y", "p_chosen": 1, "votes": 1},
    ]
    assert [rater["rater"] for rater in tiny.read_jsonl(tmp_path / "out.raters.jsonl")] == list("abcd")


@pytest.mark.parametrize("is_named", [False, True])
def test_reliability_is_recovered_and_beats_the_majority(tmp_path, is_named):
    rng = random.Random(0)
    skills = [0.95, 0.8, 0.6, 0.1, 0.0, 0.0, 0.0]
    truths = {f"{n}": rng.choice("ab") for n in range(600)}
    rows = [
        vote(rater, truth if rng.random() < skill else "a" if rater == 6 else rng.choice("ab"), prompt)
        for prompt, truth in truths.items()
        for rater, skill in enumerate(skills)
    ]
    if is_named:
        sides = {"a": {"chosen": "x", "rejected": "y"}, "b": {"chosen": "y", "rejected": "x"}}
        rows = [{"prompt": row["prompt"], "rater": row["rater"], **sides[row["label"]]} for row in rows]
    assert rk.dedupe_data(rows, tmp_path / "distinct.jsonl").left_out == 0
    results = {
        name: rk.aggregate_votes(rows, tmp_path / f"{name}.jsonl", method=name) for name in ("majority", "reliability")
    }
    plain, weighted = (
        fmean((row["chosen"] == "x") == (truths[row["prompt"]] == "a") for row in result.items)
        for result in results.values()
    )
    assert weighted > 0.96 > plain + 0.05
    assert [rater["reliability"] for rater in results["reliability"].raters] == pytest.approx(skills, abs=0.1)


def test_fuzzy_judgements(tmp_path):
    def cast(*sides):
        support, opposition = np.array(sides).T
        return votes.Votes(np.zeros(2, int), np.arange(2), support, opposition, np.zeros(2, bool))

    weights = np.array([3.0, 1.0])
    for operator in ("mean", "product"):
        assert np.ravel(votes.fuzzy(cast((0.6, 0.1), (0.6, 0.1)), weights, operator)) == pytest.approx([0.6, 0.1])
    expected = [1 - 0.4**0.75 * 0.8**0.25, 0.1**0.75 * 0.5**0.25]
    assert np.ravel(votes.fuzzy(cast((0.6, 0.1), (0.2, 0.5)), weights, "product")) == pytest.approx(expected)
    assert votes.fuzzy(cast((0.0, 0.9), (1.0, 0.0)), weights, "product")[0] == 1
    rows = [vote(name, None, support=0.1, opposition=0.6) for name in "ab"]
    [row] = rk.aggregate_votes(rows, tmp_path / "out.jsonl", method="fuzzy").items
    assert (row["chosen"], row["p_chosen"], row["hesitation"]) == ("y", 0.75, pytest.approx(0.3))


def test_krippendorffs_own_example():
    """Two observers and ten binary values, in "Computing Krippendorff's Alpha-Reliability" (2011)."""
    values = np.array([0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 0], float)
    cast = votes.Votes(np.tile(np.arange(10), 2), np.repeat([0, 1], 10), values, 1 - values, np.zeros(20, bool))
    assert votes.alpha(cast) == pytest.approx(0.095, abs=1e-3)


def test_pandalms_published_kappas(real_data, tmp_path):
    rows = json.loads((real_data / "data/pandalm/testset-v1.json").read_text())
    # Six responses are a bare true, and not text.
    rows = [row | {name: str(row[name]) for name in ("response1", "response2")} for row in rows]
    raters = "annotator1,annotator2,annotator3"
    result = rk.aggregate_votes(rows, tmp_path / "out.jsonl", raters=raters, labels="0=tie,1=a,2=b")
    print(result)
    assert [round(agreement["kappa"], 2) for agreement in result.kappas] == [0.85, 0.88, 0.86]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([vote("a", "a")], {"rater_column": "who"}, "row 1: `who` is missing"),
        ([vote("a", None, first=1)], {"raters": "first"}, "row 1: the label 1 could mean either"),
        ([vote("a", None, support=0.8, opposition=0.8)], {}, "at most 1"),
        ([vote("a", None)], {}, "no votes"),
    ],
)
def test_bad_votes(tmp_path, rows, settings, message):
    with pytest.raises(rk.InputError, match=message):
        rk.aggregate_votes(rows, tmp_path / "out.jsonl", **settings)


def number(sample):
    return None if sample.response == "?" else float(sample.response)


def test_the_closest_pairs_or_the_most_disputed_are_selected(tmp_path):
    rows = [{"prompt": "Q", "responses": ["0", "1", "1.5", "9"]}, {"prompt": "R", "responses": ["0", "3", "?"]}]
    result = rk.select_data(rows, tmp_path / "a.jsonl", reward=number, count=3, per_prompt=2)
    assert [row["responses"] for row in result.items] == [("1", "1.5"), ("0", "1"), ("0", "3")]
    assert result.notes["left out, as the reward failed"]["count"] == 2
    members = [number, lambda sample: 100 + (number(sample) or 0) * (-1 if sample.prompt == "R" else 1)]
    ensemble = {"type": "ensemble", "members": members, "scales": [(0, 1)] * 2}
    [row] = rk.select_data(rows, tmp_path / "b.jsonl", reward=ensemble, count=1, by="disagreement").items
    assert (row["prompt"], row["disagreement"]) == ("R", pytest.approx(18**0.5))
    with pytest.raises(rk.InputError, match="no members"):
        rk.select_data(rows, tmp_path / "c.jsonl", reward=number, count=1, by="disagreement")


PAIRS = [{"prompt": f"{gap}", "chosen": f"{gap}", "rejected": "0"} for gap in (3, -1, -4, 1, 0.5)]


def test_suspect_labels_are_listed_with_their_rows(tmp_path):
    items = rk.find_suspects(
        PAIRS, tmp_path / "out.jsonl", reward={"type": "calibrated", "reward": number}, below=0.3
    ).items
    assert [(row["row"], round(row["label_chance"], 3)) for row in items] == [
        ("data, row 3", 0.018),
        ("data, row 2", 0.269),
    ]


def test_a_filter_loses_no_row(tmp_path):
    result = rk.filter_data(PAIRS, tmp_path / "easy.jsonl", reward=number, min_gap=1, rest=tmp_path / "hard.jsonl")
    assert [row["reward_gap"] for row in result.items] == [3, 1]
    assert [row["reward_gap"] for row in tiny.read_jsonl(tmp_path / "hard.jsonl")] == [-1, -4, 0.5]
    scored = [{"prompt": "Q", "responses": ["a", "b", "c"], "scores": [1, 5, 2]}]
    assert [row["chosen"] for row in rk.filter_data(scored, tmp_path / "own.jsonl", max_gap=3).items] == ["c"]


def test_a_split_keeps_prompts_or_groups_together_and_lists_whole(tmp_path):
    rows = [
        {"prompt": f"{n % 20}", "responses": ["a", "b", f"{n}"], "ranks": [1, 2, 3], "topic": n % 4} for n in range(60)
    ]
    for by, fraction, tested in ((None, 0.1, 6), ("topic", 0.25, 15)):
        result = rk.split_data(rows, tmp_path / str(by), by=by, test_fraction=fraction)
        train, test = (tiny.read_jsonl(result.output / f"{name}.jsonl") for name in ("train", "test"))
        assert len(test) == tested and sorted(train + test, key=lambda row: int(row["responses"][2])) == rows
        assert not {row[by or "prompt"] for row in train} & {row[by or "prompt"] for row in test}


def test_duplicates_go_and_contradictions_stay(tmp_path):
    rows = [
        {"prompt": "Why  so?", "chosen": "x", "rejected": "y"},
        {"prompt": "why so?", "response_a": "Y", "response_b": "x", "label": "b"},
        {"prompt": "Why so?", "chosen": "y", "rejected": "x"},
    ]
    result = rk.dedupe_data(rows, tmp_path / "out.jsonl")
    assert result.items == [rows[0], rows[2]]
    assert result.notes["duplicates"]["examples"] == ["data, row 2, as data, row 1"]


def test_overlap_is_found_inside_a_longer_prompt_and_not_by_a_common_opening(tmp_path):
    question = (
        "Please answer the following question with care: how many legs do three spiders and two hens have in all?"
    )
    prompts = [f"Solve this.\n{question.upper()}", question[:52] + " moons has Mars?", "Hi!", "Hi there"]
    result = rk.remove_overlap(
        [{"prompt": prompt} for prompt in prompts],
        tmp_path / "o.jsonl",
        against=[{"prompt": question}, {"prompt": "hi"}],
    )
    assert [row["prompt"] for row in result.items] == prompts[1::2]


def test_the_known_overlap_of_math_500_with_processbench(real_data, tmp_path):
    data = real_data / "data"
    settings = {"benchmark": "processbench", "against": data / "processbench/math.json.gz"}
    assert rk.remove_overlap(data / "math500/test500.jsonl", tmp_path / "a.jsonl", **settings).left_out > 10
    assert rk.remove_overlap(data / "gsm8k/test.jsonl", tmp_path / "b.jsonl", **settings).left_out == 0


def test_overlap_never_writes_over_its_test_set(tmp_path):
    test_set = tiny.write_jsonl(tmp_path / "test.jsonl", tiny.pairs(1))
    with pytest.raises(rk.InputError, match="lies among, the input"):
        rk.remove_overlap(tiny.pairs(3), test_set, against=test_set, overwrite=True)
