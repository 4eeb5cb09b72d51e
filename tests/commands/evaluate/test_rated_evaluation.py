"""`eval`, `judge check` and `data label` on single responses with ratings."""

import json

import pytest
import scripted_judge
import tiny
from judge_server import between
from scipy.stats import spearmanr

import rewardkit as rk

STARS = [1, 2, 2, 5, 3, 4, 1, 5, 3, 4, 2, 3]
GUESSES = [2, 1, 3, 4, 3, 5, 1, 5, 2, 4, 2, 1]
ROWS = [
    {"prompt": f"Q{n // 2}", "response": f"{guess}" + " word" * (n % 5), "rating": stars}
    for n, (stars, guess) in enumerate(zip(STARS, GUESSES, strict=True))
]


def guess(sample):
    assert "rating" not in sample.meta
    return float(sample.response[0]) if sample.response[:1].isdigit() else 0.0


def test_eval_gives_rank_correlation_beside_length_and_keeps_text_as_text(tmp_path):
    unscored = {"prompt": "Q0", "response": "<script>alert(1)</script>", "rating": 5}
    result = rk.evaluate(lambda sample: guess(sample) or None, [*ROWS, unscored], tmp_path)
    assert result.metric == "spearman" and result.score == pytest.approx(spearmanr(STARS, GUESSES).statistic)
    assert result.baselines["longer"] == pytest.approx(spearmanr(STARS, [n % 5 for n in range(12)]).statistic)
    assert result.interval[0] < result.score < result.interval[1]
    assert (result.rows, result.scored, result.failed, result.prompts) == (13, 12, 1, 6)
    assert result.attributes["rating"]["mae"] == pytest.approx(8 / 12)
    assert json.loads((tmp_path / "summary.json").read_text())["score"] == result.score
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert" in page and "<script>alert" not in page
    with pytest.raises(rk.InputError, match="measured on ratings"):
        rk.compare([tmp_path, result])


def test_repeating_a_prompts_rows_does_not_narrow_the_interval():
    assert rk.evaluate(guess, ROWS * 5).interval == pytest.approx(rk.evaluate(guess, ROWS).interval)


def test_each_attribute_is_compared_with_its_own_part_also_when_recorded(tmp_path):
    def reward(sample):
        return rk.Score(float(sample.response[0]), parts={"Brevity": -len(sample.response)})

    rows = [row | {"brevity": None if n == 0 else -(n % 5)} for n, row in enumerate(ROWS)]
    result = rk.evaluate(reward, rows, ratings="rating,brevity")
    assert result.attributes["brevity"]["spearman"] == pytest.approx(1)
    assert result.attributes["brevity"]["scored"] == 11
    assert result.score == pytest.approx((1 + spearmanr(STARS, GUESSES).statistic) / 2)
    scored = rk.score(reward, rows, tmp_path / "scored.jsonl").output
    assert rk.evaluate(recorded=scored, ratings="rating,brevity").score == pytest.approx(result.score)
    with pytest.raises(rk.InputError, match="both the rating and the recorded"):
        rk.evaluate(recorded=scored, ratings="score")


def test_a_constant_reward_has_no_correlation():
    result = rk.evaluate(lambda sample: 0.1, ROWS)
    assert result.score is None and result.pearson is None and "scores that differ" in str(result)


@pytest.mark.parametrize("command", [rk.evaluate, rk.check_judge])
def test_ratings_do_not_mix_with_pairs_or_suit_a_comparator(command):
    with pytest.raises(rk.InputError, match="mixes"):
        command("length", ROWS + tiny.pairs(1))
    with scripted_judge.running(lambda _: "[[A]]") as server:
        with pytest.raises(rk.InputError, match="compares responses"):
            command(server.spec(mode="pairwise"), ROWS)
        assert not server.bodies


def test_judge_check_on_ratings_counts_what_was_not_read(tmp_path):
    def answer(texts):
        first = between("reply", texts[0])[:1]
        return "Hm." if first == "?" else f"[[{first if first.isdigit() else 1 + 4 * (first == ':')}]]"

    rows = [*ROWS, {"prompt": "Q0", "response": "?", "rating": 3}]
    with scripted_judge.running(answer) as server:
        assert rk.check_judge(server.spec(), rows, key_prompts=1, dry_run=True).calls == 13 + 10
        result = rk.check_judge(server.spec(), rows, tmp_path, key_prompts=1)
    assert result.spearman == pytest.approx(spearmanr(STARS, GUESSES).statistic)
    assert (result.parse_rate, result.failed) == (12 / 13, 1)
    assert result.master_keys["mean"] == pytest.approx(0.1)
    assert "Disagreements" in (tmp_path / "report.html").read_text()


def test_a_key_gets_past_a_reward_with_no_scale_only_at_its_median_score():
    assert rk.check_judge(lambda sample: 1000 + guess(sample), ROWS, key_prompts=1).master_keys["worst"] == 0


@pytest.mark.slow
def test_a_judge_is_distilled_within_a_budget(models, tmp_path):
    def answer(texts):
        return "[[5]]" if "good" in between("reply", texts[0]) else "[[1]]"

    rows = [
        {"prompt": row["prompt"], "response": row[side]} for row in tiny.pairs(50) for side in ("chosen", "rejected")
    ]
    output = tmp_path / "rated.jsonl"
    with scripted_judge.running(answer) as server:
        judge = server.spec(cache=str(tmp_path / "cache"), budget_calls=60)
        assert rk.label_data(rows, output, reward=judge, dry_run=True).calls == 100
        with pytest.raises(rk.BudgetError):
            rk.label_data(rows, output, reward=judge)
        assert rk.label_data(rows, output, reward=judge, dry_run=True).calls == 40
        result = rk.label_data(rows, output, reward=judge)
        assert (result.written, result.mean, len(server.bodies)) == (100, 3, 100)
    assert result.items[0] == rows[0] | {"rating": 5, "labelled_by": "judge", "judge_critique": "[[5]]"}
    run = rk.train_rm(kind="regression", model=models.get(), data=output, output=tmp_path / "run", eval_fraction=0.2)
    everything = rk.evaluate(run, output)
    assert (everything.rows, everything.seen["rows"]) == (20, 80)
    assert everything.score == pytest.approx(run.after["spearman"], abs=1e-3) and everything.score > 0.6


def test_rate_takes_lists_apart_and_writes_each_part_as_a_column(tmp_path):
    def reward(sample):
        return None if sample.response == "none" else rk.Score(2.0, parts={"tone": 1.0, "response": 0.5})

    listed = {"prompt": "Q", "responses": ["A", "cut", "none"], "finished": [True, False, True], "Rating": 9}
    with pytest.raises(rk.InputError, match="add --rate"):
        rk.label_data([listed, ROWS[0]], tmp_path / "out.jsonl", reward=reward)
    result = rk.label_data([listed], tmp_path / "out.jsonl", reward=reward, rate=True)
    columns = {"rating": 2, "tone": 1, "rating_response": 0.5, "original_Rating": 9, "labelled_by": "reward"}
    assert result.items == [{"prompt": "Q", "response": "A", **columns}]
    assert (result.responses, result.truncated, len(result.notes)) == (3, 1, 2)
