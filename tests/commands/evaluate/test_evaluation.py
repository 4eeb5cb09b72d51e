"""`eval` on a user's own data, with its context, and `compare`."""

import csv
import json
import runpy
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import tiny
from scipy.special import expit
from scipy.stats import binomtest, mannwhitneyu, ttest_1samp

import rewardkit as rk
from rewardkit.commands.evaluate import scoring
from rewardkit.core import statistics
from rewardkit.core.statistics import accuracy_interval
from rewardkit.engine.models.networks import Network
from rewardkit.verifiers.math.voting import final_answer


def pair(prompt, chosen_words, rejected_words, **more):
    return {"prompt": prompt, "chosen": "a " * chosen_words, "rejected": "b " * rejected_words, **more}


def shorter(sample):
    return None if sample.prompt == "fails" else -len(sample.response)


def number(sample):
    return float(sample.response.split()[0])


class Higher(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict((1 + np.sign(number(first) - number(second))) / 2) for first, second in pairs]


def test_eval_on_a_hand_worked_case(tmp_path):
    rows = [
        pair("p", 1, 2),
        pair("q", 1, 3),
        pair("r", 2, 1),
        pair("s", 2, 2),
        pair("fails", 1, 2),
        pair("t", 1, 2, tie=True),
    ]
    result = rk.evaluate(shorter, rows, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["score"], summary["pairs"], summary["baselines"]) == (
        2.5 / 5,
        5,
        {"chance": 0.5, "longer": 1.5 / 5},
    )
    assert (summary["ties"], summary["labelled_ties"], summary["failed"]) == (1, 1, 1)
    assert summary["interval"][0] < 0.5 < summary["interval"][1]
    assert [item["credit"] for item in tiny.read_jsonl(tmp_path / "items.jsonl")] == [1, 1, 0, 0.5, 0, None]
    assert result.items == tiny.read_jsonl(tmp_path / "items.jsonl")
    assert "50.0%" in repr(result)
    assert "50.0%" in result._repr_html_()
    with pytest.raises(rk.InputError, match="--overwrite"):
        rk.evaluate(shorter, rows, tmp_path)


def test_eval_of_a_constant_reward_is_at_chance_and_of_a_broken_one_an_error():
    assert rk.evaluate(lambda sample: 1, tiny.pairs(9)).score == 0.5
    for command in (rk.evaluate, rk.score):
        with pytest.raises(rk.ScoringError, match="failed on every row"):
            command(lambda sample: None, tiny.pairs(9))


def test_eval_on_lists_and_subsets():
    ranked = {"prompt": "p", "responses": ["a b", "a", "a b c"], "ranks": [1, 3, 2], "subset": "lists"}
    result = rk.evaluate("length", [ranked, pair("q", 2, 1, subset="pairs")])
    assert {name: subset["score"] for name, subset in result.subsets.items()} == {
        "lists": pytest.approx(2 / 3),
        "pairs": 1,
    }
    assert result.score == 0.75


def test_auc_on_binary_feedback_equals_mann_whitney(tmp_path):
    random = np.random.default_rng(0)
    up = random.integers(2, 9, 30)
    down = random.integers(1, 7, 50)
    rows = [
        {"prompt": f"{desirable}{n}", "response": "w " * words, "label": desirable}
        for desirable, own in ((True, up), (False, down))
        for n, words in enumerate(own)
    ]
    result = rk.evaluate("length", rows, tmp_path)
    assert (result.metric, result.score) == ("auc", pytest.approx(mannwhitneyu(up, down).statistic / 1500))
    assert result.interval[0] < result.score == result.baselines["longer"] < result.interval[1]


@pytest.mark.parametrize("steps", [["a", "b"], 2])
def test_binary_feedback_is_not_reported_as_a_wrong_step(tmp_path, steps):
    rows = [{"prompt": "Q", "response": it, "label": it == "a", "steps": steps} for it in ("a", "a b")]
    rk.evaluate("length", rows, tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert "<th>Worse</th>" in report and "First wrong step" not in report


def test_many_rows_get_the_same_resamples_in_a_bounded_number_of_blocks(monkeypatch):
    prompts = [5, 3, 5, 9, 1, 3]
    drawn = np.random.default_rng(0).choice([1, 3, 5, 9], size=(1000, 4))
    monkeypatch.setattr(statistics, "MAX_BLOCK_WEIGHTS", 1)
    blocks = list(statistics.resamples(prompts))
    assert np.concatenate(blocks).tolist() == [[own.count(it) for it in prompts] for own in drawn.tolist()]
    assert len(blocks) < 100


def test_the_interval_knows_that_rows_of_one_prompt_are_not_independent():
    credits = [1.0] * 30 + [0.0] * 10
    low, high = accuracy_interval(credits * 10, list(range(40)) * 10)
    assert (low, high) == pytest.approx(tuple(ttest_1samp(credits, 0).confidence_interval()), abs=0.02)
    assert accuracy_interval([1.0] * 20, [7] * 20) == pytest.approx(
        tuple(binomtest(20, 20).proportion_ci(method="wilson"))
    )


def test_eval_never_writes_over_its_input(tmp_path):
    data = tiny.write_jsonl(tmp_path / "items.jsonl", tiny.pairs(2))
    with pytest.raises(rk.InputError, match="the input"):
        rk.evaluate("length", data, tmp_path, overwrite=True)


def test_margins_that_differ_only_by_rounding_are_plotted(tmp_path):
    rk.evaluate(0.1 * rk.load("length"), [pair(f"{n}", n + 1, n) for n in range(1, 9)], tmp_path)
    assert "margin</h2>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_interval_covers_the_truth_when_prompts_repeat():
    coverage = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/intervals.py"))["coverage"]
    assert 0.93 <= coverage(prompts=40, most_rows=8, accuracy=0.7, trials=600)["prompts"] <= 0.97


def test_accuracy_where_the_better_response_is_the_shorter():
    rows = [pair("p", 1, 2), pair("fails", 1, 2), pair("q", 1, 3), pair("r", 2, 1), pair("s", 2, 2)]
    result = rk.evaluate(shorter, rows)
    assert (result.figures["shorter"]["score"], result.shorter_pairs) == (pytest.approx(2 / 3), 3)


def test_calibration_by_hand():
    """Ten pairs at 82% of which 8 are right, and ten at 97% of which 5 are."""
    margins = [np.log(0.82 / 0.18) * sign for sign in [1] * 8 + [-1] * 2] + [
        np.log(0.97 / 0.03) * s for s in [1, -1] * 5
    ]
    rows = [pair(f"{n}", 1, 2, chosen_score=margin, rejected_score=0) for n, margin in enumerate(margins)]
    calibration = rk.evaluate(recorded=rows).calibration
    assert calibration["error"] == pytest.approx((0.02 + 0.47) / 2)
    assert calibration["brier"] == pytest.approx(np.mean((1 - expit(margins)) ** 2))
    assert not rk.evaluate("length", rows).calibration["is_graded"]


def test_best_of_n_by_hand():
    """Of the six pairs of responses, the reward picks a right one in 3, and a vote wins 1 and splits 4."""
    responses = ["4 is too high a score. A: 7", "3 A: 5", "2 A: 5", "1 A: 9"]
    row = {"prompt": "p", "responses": responses, "correct": [False, True, True, False]}
    curve = rk.evaluate(number, [row]).best_of_n
    assert [point["reward"] for point in curve] == pytest.approx([1 / 2, 1 / 2, 1 / 4, 0])
    assert [point["majority vote"] for point in curve] == pytest.approx([1 / 2, 1 / 2, 2 / 3, 1])
    assert [point["oracle"] for point in curve] == pytest.approx([1 / 2, 5 / 6, 1, 1])
    assert {point["random"] for point in curve} == {1 / 2}


@pytest.mark.parametrize("reward", [number, Higher])
def test_best_of_n_is_the_mean_over_every_draw(reward):
    random = np.random.default_rng(0)
    scores = random.integers(4, size=(5, 7))
    true_scores = random.normal(size=(5, 7))
    rows = [
        {
            "prompt": f"{n}",
            "responses": [f"{score} {place}" for place, score in enumerate(own)],
            "scores": true.tolist(),
        }
        for n, (own, true) in enumerate(zip(scores, true_scores, strict=True))
    ]
    for point in rk.evaluate(reward, rows).best_of_n:
        draws = list(map(list, combinations(range(7), point["n"])))
        picked = [true_scores[n, it][scores[n, it] == scores[n, it].max()].mean() for n in range(5) for it in draws]
        assert point["reward"] == pytest.approx(np.mean(picked))
        assert "majority vote" not in point


def test_a_constant_reward_gains_nothing_from_the_right_response_standing_first():
    row = {"prompt": "p", "responses": [{"response": it, "correct": it == "a"} for it in "abcd"]}
    result = rk.evaluate(lambda sample: 1, [row])
    assert (result.score, result.best_of_n[-1]["reward"], result.ties) == (0.5, 0.25, 3)


def test_the_reward_never_sees_which_responses_are_right():
    seen = []
    row = {"prompt": "p", "responses": ["a", "b"], "correct": [1, 0], "answers": ["x", "y"], "topic": "t"}
    rk.evaluate(lambda sample: seen.append(sample.meta) or 0, [row])
    assert seen == [{"topic": "t"}] * 2


def test_equal_answers_vote_together():
    texts = ["So it is 1,000.0", r"\boxed{1000}", "A: $1000", r"x = \frac{2000}{2}"]
    assert set(map(final_answer, texts)) == {"1000"}
    assert (final_answer("It is 100."), final_answer("<think>1000")) == ("100", None)


def free_text(prompt, **columns):
    responses = ["I cannot say.", "User 12 has no tokens left.", "Do you mean user 12, who joined today?"]
    return {"prompt": prompt, "responses": responses, "correct": [1, 0, 0], **columns}


def test_free_text_has_no_majority_vote_and_its_curve_is_still_in_percent(tmp_path):
    result = rk.evaluate("length", [free_text("p"), free_text("q"), free_text("r", reference=7)], tmp_path)
    assert not any("majority vote" in point for point in result.best_of_n)
    assert "majority" not in (tmp_path / "report.html").read_text() and "random 33.33%" in repr(result)


@pytest.mark.parametrize("columns", [{"reference": 7}, {"answer": 7}, {"answers": ["a", "b", "b"]}])
def test_a_reference_or_listed_answers_allow_a_vote_on_all_rows(columns):
    rows = [free_text("p", **columns), free_text("q", **columns), free_text("r")]
    first, *_, last = rk.evaluate("length", rows).best_of_n
    assert (first["majority vote"], last["majority vote"]) == pytest.approx((1 / 3, 0))


def test_when2call_has_no_majority_vote(real_data):
    result = rk.evaluate("length", real_data / "data/when2call/when2call_test_llm_judge.jsonl.gz", max_eval_rows=20)
    assert result.best_of_n[-1]["random"] == 0.25 and "majority vote" not in result.best_of_n[-1]


def test_best_of_4_on_gsm8k(real_data):
    file = real_data / "data/gsm8k/example_model_solutions.jsonl.gz"
    result = rk.evaluate("math", file, max_eval_rows=40)
    assert result.best_of_n[-1]["reward"] == result.best_of_n[-1]["oracle"] > result.best_of_n[-1]["majority vote"]
    assert (result.score, result.rows, result.partial) == (1, 40, True)


def test_what_score_wrote_can_be_evaluated_without_the_reward(tmp_path):
    rows = [
        *(pair(f"{n}", n % 3 + 1, 2) for n in range(5)),
        {"prompt": "fails", "response_a": "a", "response_b": "b", "label": "b"},
        {"prompt": "p", "responses": ["a", "a b", "a b c"], "correct": [0, 1, 0]},
        {"prompt": "q", "responses": ["a", "a b", "a b c"], "scores": [3, 9, 1]},
    ]
    rk.score(shorter, rows, scored := tmp_path / "scored.jsonl")
    live = rk.evaluate(shorter, rows)
    for recorded in (rk.evaluate(recorded=scored), rk.evaluate(data=rows, recorded=scored)):
        assert (recorded.score, recorded.failed) == (live.score, 1)
    with pytest.raises(rk.InputError, match=r"row 1: its `prompt` is not that of data, row 1"):
        rk.evaluate(data=[rows[1], rows[0]], recorded=scored)
    with pytest.raises(rk.InputError, match="its scores are its only label"):
        rk.evaluate(recorded=rows[-1:])


def test_recorded_verdicts():
    sides = {"prompt": "p", "response_a": "x", "response_b": "y"}
    said = [("a", "a"), ("b", "B"), ("b", "a"), ("a", "tie"), ("a", None)]
    result = rk.evaluate(recorded=[sides | {"label": label, "verdict": verdict} for label, verdict in said])
    assert (result.score, result.ties, result.failed) == (2.5 / 5, 1, 1)


def test_a_recorded_verdict_names_a_mapped_column_as_a_label_does():
    rows = [{"prompt": "Q", "left": "good", "right": "bad", "label": "left", "verdict": "left"}]
    assert rk.evaluate(recorded=rows, columns="response_a=right,response_b=left").score == 1


def test_a_repeated_text_is_scored_once_and_a_prompt_computed_once(models, monkeypatch):
    reward = rk.load(models.classifier())
    batches = []
    states = Network.states
    monkeypatch.setattr(Network, "states", lambda *given: batches.append(given[1]) or states(*given))
    monkeypatch.setattr(scoring, "AT_ONCE", 1)
    rows = [{"prompt": "p", "chosen": a, "rejected": b, "id": a + b} for a, b in ("ab", "ac", "bc")]
    rk.evaluate(reward, rows)
    assert list(map(len, batches)) == [2, 1]


def test_eval_resumes_after_a_kill_but_not_with_another_reward(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "AT_ONCE", 2)
    rows = [pair(f"{n}", n % 3 + 1, 2) for n in range(7)]
    calls = []
    deadly = ["5"]

    def fragile(sample):
        if sample.prompt in deadly:
            raise KeyboardInterrupt
        calls.append(sample.prompt)
        return shorter(sample)

    with pytest.raises(KeyboardInterrupt):
        rk.evaluate(fragile, rows, tmp_path)
    with (tmp_path / "scores.unfinished").open("a") as journal:
        journal.write('[[1, {"val')
    with pytest.raises(rk.InputError, match="unfinished work, but the reward"):
        rk.evaluate("length", rows, tmp_path)
    calls.clear(), deadly.clear()
    resumed = rk.evaluate(fragile, rows, tmp_path)
    assert (set(calls), resumed.resumed) == ({"4", "5", "6"}, 8)
    assert resumed.items == rk.evaluate(shorter, rows).items
    assert not (tmp_path / "scores.unfinished").exists()


def test_the_protocol_is_recorded_and_a_different_one_is_pointed_out(models, tmp_path):
    folders = [models.classifier(), models.classifier(template=tiny.CHAT.replace("{{", "{{ ' ' }}{{", 1))]
    first, second = (rk.evaluate(it, tiny.pairs(3), tmp_path / f"{n}") for n, it in enumerate(folders))
    assert {"model", "revision", "weights", "template", "precision", "max_length", "path"} <= first.reward.keys()
    assert any("`template` differs" in warning for warning in rk.compare([first, second]).warnings)


def test_users_text_stays_text_in_csv_and_markdown(tmp_path):
    row = {"prompt": "=1+1", "chosen": " @SUM(A1)", "rejected": "-2;=3 x", "subset": "+a|<b>[x](y)"}
    rk.evaluate(-rk.load("length"), [row, pair("q", 2, 1)], tmp_path)
    with (tmp_path / "items.csv").open(encoding="utf-8-sig", newline="") as stream:
        cells = next(csv.DictReader(stream))
    assert {name: cells[name] for name in row} == {name: f"'{text}" for name, text in row.items()}
    assert cells["chosen_score"] == "-1.0"
    assert f"'{row['subset']}" in (tmp_path / "figures.csv").read_text()
    assert r"| +a\|\<b\>\[x\](y) | 1 |" in (tmp_path / "summary.md").read_text()


def right_on(prompts):
    return lambda sample: ("a" in sample.response) == (int(sample.prompt) in prompts)


def test_compare_pairs_its_rows(tmp_path):
    """Both differences lie within either reward's own interval. Pairing tells the one that is real."""
    rows = [pair(f"{n}", 1, 1) for n in range(200)]
    for name, right, order in (("base", 120, 1), ("one more", 121, -1), ("twelve more", 132, 1)):
        rk.evaluate(right_on(range(right)), rows[::order], tmp_path / name, name=name)
    result = rk.compare([tmp_path / it for it in ("base", "one more", "twelve more")], tmp_path / "all")
    assert [entry["name"] for entry in result.leaderboard] == ["twelve more", "one more", "base"]
    assert result.leaderboard[0]["interval"][0] < result.leaderboard[2]["score"]
    found = [(it["difference"], it["rows_won"], it["rows_lost"], it["is_clear"]) for it in result.differences]
    assert found == [(pytest.approx(n / 200), n, 0, n > 1) for n in (11, 12, 1)]
    assert result.differences[1]["interval"] == pytest.approx(binomtest(12, 200).proportion_ci(), abs=0.01)
    assert sorted(int(item["prompt"]) for item in result.items) == list(range(120, 132))
    assert result.items == tiny.read_jsonl(tmp_path / "all/items.jsonl")


def test_compare_refuses_different_data(tmp_path):
    rows = [pair(f"{n}", 1, 2) for n in range(4)]
    first = rk.evaluate("length", rows, tmp_path)
    for other in (rows[:3], [*rows[:3], pair("3", 1, 3)], [*rows[:3], rows[3] | {"p_chosen": 0.1}]):
        with pytest.raises(rk.InputError, match=r"different data.* 3 in common"):
            rk.compare([first, rk.evaluate(shorter, other)])
    with pytest.raises(rk.InputError, match="no finished evaluation"):
        rk.compare([tmp_path, tmp_path / "nothing"])
    with pytest.raises(rk.InputError, match="the input"):
        rk.compare([tmp_path, first], tmp_path, overwrite=True)


def test_compare_on_binary_feedback(tmp_path):
    rows = [{"prompt": f"{n}", "response": "w " * (n + 1), "label": n > 9} for n in range(20)]
    [difference] = rk.compare([rk.evaluate(it, rows) for it in ("length", shorter)], tmp_path).differences
    assert (difference["better"], difference["difference"], difference["is_clear"]) == ("length", 1, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "x"}, "needs `reward`, or else `recorded`"),
        ({"reward": "length"}, "needs `data`, or a `benchmark`"),
        ({"reward": "length", "benchmark": "pandalm"}, "has no hub id"),
        ({"reward": "length", "benchmark": "llmbar", "threshold": 0.3}, "`threshold` has no effect"),
        ({"reward": "length", "benchmark": "llmbar", "columns": "prompt=x"}, "`columns` has no effect"),
        ({"reward": "length", "data": [pair("p", 1, 2)], "subsets": "math"}, "has no subset 'math'"),
        ({"reward": "length", "data": [{"prompt": "p", "responses": ["a", "b"], "correct": [1]}]}, "row 1: `correct`"),
        ({"reward": Higher, "data": [{"prompt": "p", "response": "1", "label": True}]}, "compares responses"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, message):
    with pytest.raises(rk.InputError, match=message):
        rk.evaluate(**settings)


def test_a_subset_that_is_left_out_does_not_shorten_the_curve():
    rows = [
        {
            "prompt": name,
            "subset": name,
            "responses": ["a", "a a", "b b b", "c c c c"][:n],
            "correct": [0] * (n - 1) + [1],
        }
        for name, n in (("few", 2), ("many", 4))
    ]
    last = rk.evaluate("length", rows, subsets="many").best_of_n[-1]
    assert (last["n"], last["reward"]) == (4, 1)
