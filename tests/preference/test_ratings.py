"""Reading numeric ratings, and the statistics on them."""

import numpy as np
import pytest
from data_files import saved
from scipy.stats import pearsonr, spearmanr

import rewardkit as rk
from rewardkit.preference.curation.rating_agreement import RatingAgreement
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import RatingSettings


def read(data, ratings="rating", **settings):
    reader = Reader(RatingSettings(data=data, ratings=ratings, **settings))
    return list(reader.rows(data)), dict(reader.drop_counts.counts)


def test_a_spreadsheets_ratings_are_read_and_its_gaps_are_counted(tmp_path):
    table = "Prompt;Response;RATING\nQ;A;4,5\nQ;B;n/a\nQ;C;\nQ;D; 1.250,5 \nQ;E;#N/A\nQ;F;0\n"
    rows, counts = read(saved(tmp_path, "ratings.csv", table))
    assert [(row.responses, row.ratings) for row in rows] == [
        (("A",), {"rating": 4.5}),
        (("D",), {"rating": 1250.5}),
        (("F",), {"rating": 0}),
    ]
    assert counts == {"responses left out, as they have no rating": 3}
    assert not any(row.meta for row in rows)  # so that no reward can read its own label


@pytest.mark.parametrize(
    ("cell", "message"),
    [("good", "row 1.*`rating` holds 'good'"), ("4/5", "Write a number"), ("80%", "percent"), ('"1,500"', "--decimal")],
)
def test_a_rating_that_is_unclear_is_refused(tmp_path, cell, message):
    with pytest.raises(rk.InputError, match=message):
        read(saved(tmp_path, "ratings.csv", f"prompt,response,rating\nQ,A,{cell}\n"))


def test_any_column_can_hold_ratings_and_they_are_written_back():
    record = {"prompt": "Q", "response": "A", "label": 4, "reward": float("nan"), "votes": {"humor": "0.5"}}
    names = "label,reward,votes.humor"
    rows, counts = read([record, record | {"reward": 7}], names)
    assert [row.ratings for row in rows] == [
        {"label": 4, "votes.humor": 0.5},
        {"label": 4, "reward": 7, "votes.humor": 0.5},
    ]
    assert counts == {"responses with no rating of `reward`": 1}
    assert [row.ratings for row in read(list(own_layout.records(rows)), names)[0]] == [row.ratings for row in rows]


def test_scored_lists_and_pairs_give_each_response_once():
    pair = {"prompt": "R", "chosen": "C", "rejected": "D", "chosen_rating": 9, "rejected_rating": 2}
    listed = {"prompt": "Q", "responses": ["A", "B"], "ratings": [3, 1]}
    rows, counts = read([listed, pair, pair | {"rejected": "E"}])
    assert [(*row.responses, row.ratings["rating"]) for row in rows] == list(zip("ABCDE", [3, 1, 9, 2, 2], strict=True))
    assert counts == {"responses left out, as an earlier pair has them too": 1}
    with pytest.raises(rk.InputError, match="no `rating` for each"):
        read([{"prompt": "Q", "chosen": "A", "rejected": "B", "rating": 3}])


def test_statistics_and_their_resamples_are_scipys():
    random = np.random.default_rng(0)
    ratings, words, weights = random.integers(1, 6, (3, 40))
    scores = (ratings + random.normal(size=40)).round()
    agreement = RatingAgreement()
    for n in range(40):
        agreement.add(Row("reply", "", f"Q{n // 2}", ("w " * words[n],), ratings={"r": ratings[n]}), {"r": scores[n]})
    summary = agreement.summary()
    assert summary["spearman"] == pytest.approx(spearmanr(ratings, scores).statistic)
    assert summary["pearson"] == pytest.approx(pearsonr(ratings, scores).statistic)
    assert summary["spearman_of_longer"] == pytest.approx(spearmanr(ratings, words).statistic)
    assert summary["prompts"] == 20
    [resampled] = agreement._statistics(weights[None] - 1.0)[None]["spearman"]
    assert resampled == pytest.approx(spearmanr(ratings.repeat(weights - 1), scores.repeat(weights - 1)).statistic)
