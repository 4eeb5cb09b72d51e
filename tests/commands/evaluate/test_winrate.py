import numpy as np
import pytest
import tiny
from scipy.special import expit

import rewardkit as rk
from rewardkit.benchmarks.winrates import length_controlled, response_statistics
from rewardkit.commands.evaluate.winrate import sides as winrate_sides


def responses(texts):
    return [{"instruction": f"Q{n}", "output": text} for n, text in enumerate(texts)]


class ByTheWord(rk.Comparator):
    def compare(self, pairs):
        probabilities = {("good", "bad"): 1.0, ("bad", "good"): 0.0}
        return [rk.Verdict(probabilities.get((a.response, b.response)), "unreadable") for a, b in pairs]


def test_a_failure_is_neither_a_loss_nor_a_tie(tmp_path):
    ours = responses(["good"] * 6 + ["bad"] * 2 + ["?"] * 2)
    theirs = responses(["bad"] * 6 + ["good"] * 4)
    result = rk.winrate(ByTheWord, replies=ours, baseline_replies=theirs[::-1], output=tmp_path)
    assert (result.score, result.wins, result.losses, result.failed, result.rows) == (0.75, 6, 2, 2, 10)
    assert result.items == tiny.read_jsonl(tmp_path / "items.jsonl")
    with pytest.raises(rk.InputError, match="row 10: the other side has no response"):
        rk.winrate(ByTheWord, replies=ours, baseline_replies=theirs[:9])
    with pytest.raises(rk.ScoringError, match="failed on every row"):
        rk.winrate(ByTheWord, replies=ours, baseline_replies=ours)


def test_length_control_recovers_a_planted_win_rate():
    random = np.random.default_rng(0)
    longer_by = random.normal(150, 200, 3000).round()
    wins = random.random(3000) < expit(np.log(0.4 / 0.6) + 2.5 * np.tanh(longer_by / longer_by.std()))
    figures = length_controlled(wins * 1.0, longer_by, range(3000))
    assert wins.mean() > 0.6
    assert figures["interval"][0] < 0.4 < figures["interval"][1] < figures["interval"][0] + 0.07
    swapped = length_controlled(1.0 - wins, -longer_by, range(3000))
    assert swapped["score"] == pytest.approx(1 - figures["score"])


def test_a_reward_for_length_alone_wins_nothing_at_equal_length():
    random = np.random.default_rng(0)
    ours, theirs = (responses("w " * n for n in random.poisson(mean, 300)) for mean in (24, 20))
    result = rk.winrate("length", replies=ours, baseline_replies=theirs)
    assert result.score == result.baselines["longer"] > result.interval[0] > 0.6
    assert result.length_controlled["score"] == pytest.approx(0.5, abs=0.03)


def test_lengths_and_diversity_by_hand():
    figures = response_statistics(["a b a b a", "a b a b a", "c d", ""])
    assert figures == {
        **{"words": 3, "median_words": 3.5, "empty": 1},
        **{"distinct_replies": 3 / 4, "distinct_pairs": 3 / 9, "repeated": 2 / 6},
    }


def test_models_write_their_responses_once(models, tmp_path, monkeypatch):
    prompts = tiny.pairs(6)
    sides = {"model": models.get(), "baseline": models.get("gpt2"), "max_new_tokens": 4}

    def dies(sample):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rk.winrate(dies, prompts, tmp_path, **sides)
    with pytest.raises(rk.InputError, match="holds other responses"):
        rk.winrate(tiny.vowels, prompts, tmp_path, **sides, seed=1)
    fresh = rk.winrate(tiny.vowels, prompts, **sides)
    same = rk.winrate(tiny.vowels, model=sides["model"], baseline_replies=tmp_path / "model.jsonl", max_new_tokens=4)
    assert (same.ties, same.score) == (6, 0.5)
    monkeypatch.setattr(winrate_sides, "generate", None)
    resumed = rk.winrate(tiny.vowels, prompts, tmp_path, **sides, batch_size=2)
    assert [item["win"] for item in resumed.items] == [item["win"] for item in fresh.items]
    written = [row["responses"][0] for row in tiny.read_jsonl(tmp_path / "model.jsonl")]
    assert [item["model"] for item in resumed.items] == written
    assert resumed.model["cut_off"] == sum(not row["finished"][0] for row in tiny.read_jsonl(tmp_path / "model.jsonl"))


def test_prompts_are_read_once_and_their_bad_rows_counted(models):
    prompts = iter([*tiny.pairs(3), {"note": "no prompt"}])
    sides = {"model": models.get(), "baseline": models.get()}
    result = rk.winrate(tiny.vowels, prompts, **sides, max_new_tokens=2, skip_bad_rows=True)
    assert (result.rows, result.notes["dropped as malformed"]["count"]) == (3, 1)


def test_settings_for_sampling_are_refused_when_nothing_is_sampled():
    with pytest.raises(rk.InputError, match="`temperature` has no effect"):
        rk.winrate("length", replies="a", baseline_replies="b", temperature=0.5)
