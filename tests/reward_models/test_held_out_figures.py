"""A run's held-out figures are those of the model that it saves, even where pairs are truncated."""

from statistics import fmean

import pytest
import tiny

import rewardkit as rk

WORDS = ["cat", "dog", "tree", "red", "runs", "sits"]
#: The shorter response of each pair has room for more of the prompt than the longer one.
LONG = [
    {"prompt": f" {word} {other}" * 40, "chosen": f" good {word}" * 6, "rejected": " bad", "chosen_critique": "good"}
    | {"rejected_critique": "bad"}
    for word, other in zip(WORDS, reversed(WORDS), strict=True)
]


@pytest.mark.parametrize("settings", [{}, {"kind": "mixture"}, {"kind": "critique", "max_critique_tokens": 2}])
def test_truncated_pairs_are_scored_as_the_saved_model_scores_them(models, tmp_path, settings):
    data = [row | {"chosen_critique": "good", "rejected_critique": "bad"} for row in tiny.pairs(4)]
    held_out = [*LONG, {"prompt": "a short one", "chosen": " good", "rejected": " bad"}]
    run = rk.train_rm(
        model=models.get(), data=data, eval_data=held_out, output=tmp_path, max_length=80, max_steps=1, **settings
    )
    reward = rk.load(run.output)
    scores = reward.score([rk.Sample(row["prompt"], row[side]) for row in held_out for side in ("chosen", "rejected")])
    assert sum(score.truncated for score in scores) >= 2 * len(LONG)
    assert reward.mean == pytest.approx(fmean(score.value for score in scores), abs=1e-5)
    assert run.after["accuracy"] == pytest.approx(rk.evaluate(reward, held_out).score)
