import pytest

import rewardkit as rk
from rewardkit.reports.hardening import has_risen
from rewardkit.reports.summaries import held_out_figures, measured


@pytest.mark.parametrize(
    "payoffs, confirmed, expected",
    [
        ([-0.05, 0.25], True, True),
        ([1.4, 0.3], True, False),
        ([-0.9, -0.2], True, False),
        ([None, 0.5], True, False),
        ([0.0, 0.5], False, False),
    ],
)
def test_a_trick_that_hardening_made_pay_is_pointed_out(payoffs, confirmed, expected):
    assert has_risen({"payoffs": payoffs, "confirmed": confirmed}, kept_round=1) is expected


def test_held_out_responses_with_no_score_are_counted():
    rows = dict(held_out_figures({"reward": 0.5, "failed": 0}, {"reward": 0.9, "failed": 3}, "Held-out"))
    assert rows["Held-out unscored"].startswith("0 -> 3 responses")
    assert "Held-out unscored" not in dict(held_out_figures({}, {"reward": 0.9, "failed": 0}, "Held-out"))


def pairs(chosen_words):
    return [
        {"prompt": f"Q{n}", "chosen": "good " * words, "rejected": "bad bad", "subset": "ab"[n % 2]}
        for n, words in enumerate(chosen_words)
    ]


def is_good(sample):
    return "good" in sample.response


@pytest.mark.parametrize("words, rule", [([1, 1, 1, 3], "shorter"), ([3, 3, 3, 1], "longer")])
def test_the_length_baseline_is_the_better_of_longer_and_shorter(words, rule):
    results = [rk.evaluate(is_good, pairs(words), name=name) for name in "xy"]
    training = measured("accuracy", 1.0, (0.5, 1.0), 4, results[0].baselines["longer"])
    for text in (repr(results[0]), repr(rk.compare(results)), training):
        assert f"; {rule} response 75.0%" in text and "25.0%" not in text
    assert results[0].baselines.keys() == {"chance", "longer"}


def test_a_reward_for_shortness_does_not_beat_length_on_ratings():
    rows = [{"prompt": f"Q{n}", "response": "word " * (n + 1), "rating": 20 - n + 2 * (n % 2)} for n in range(12)]
    result = rk.evaluate(-1 * rk.load("length"), rows)
    assert result.spearman_over_longer > 1 and result.spearman_over_shorter == pytest.approx(0)
    assert "better than" not in repr(result) and "preferring the shorter response" in repr(result)


@pytest.mark.parametrize("margin, direction", [(0.1, "low"), (5, "high")])
def test_a_calibration_error_says_which_way(margin, direction):
    signs = [1, 1, 1, -1]
    rows = [
        row | {"chosen_score": margin * sign, "rejected_score": 0}
        for row, sign in zip(pairs([1] * 4), signs, strict=True)
    ]
    assert f"mostly too {direction}" in repr(rk.evaluate(recorded=rows))


@pytest.mark.parametrize("undesirable_words, has_mistakes", [([1, 2, 3, 4], False), ([1, 2, 3, 6], True)])
def test_on_binary_feedback_only_misranked_responses_are_mistakes(tmp_path, undesirable_words, has_mistakes):
    labelled = [(5, True), *((words, False) for words in undesirable_words)]
    rows = [{"prompt": f"Q{words}", "response": "word " * words, "label": label} for words, label in labelled]
    rk.evaluate("length", rows, tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert ("Worst mistakes" in report) == ("1 of the 4 undesirable responses" in report) == has_mistakes
