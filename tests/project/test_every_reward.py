"""Every kind of reward through `score`, `eval`, `audit`, `serve`, PPO and P3O.

A kind joins by its entry in SPEC_TYPES or KINDS. If it needs options or columns, it fails until it gets them below.
"""

import json
import math
from contextlib import ExitStack

import pytest
import tiny
from judge_server import any_judge
from reward_server import serving, vllm_classifier

import rewardkit as rk
from rewardkit.core.loading.specs import SPEC_TYPES
from rewardkit.integrations.evaluate import as_metric
from rewardkit.reward_models.kinds import KINDS

pytestmark = pytest.mark.slow

COLUMNS = {
    "by-task": {"task": "chat"},
    "code": {"test": "assert True"},
    "instructions": {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]},
    "tools": {"reference": json.dumps([{"name": "f", "arguments": {}}])},
    "choice": {"reference": "B"},
}
TRAINING_ROWS = {"regression": tiny.rated_responses, "critique": tiny.critiqued_pairs, "process": tiny.labelled_steps}
TRAINING_ROWS["value"] = tiny.labelled_steps
BRIEF = {"max_steps": 1, "batch_size": 2, "save_every": 0}


def rows_for(kind, count):
    return [row | {"reference": "4"} | COLUMNS.get(kind, {}) for row in tiny.pairs(count)]


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack.enter_context


def spec_of(kind, models, server, folder, servers):
    policy = models.get()
    if kind in ("served", "vllm"):
        return {"type": kind, "url": servers((serving if kind == "served" else vllm_classifier)(models.classifier()))}
    if kind == "metric":
        return rk.load(as_metric("length"), key="reward")
    if kind == "value-head":
        return rk.align("value_losses:Settings", model=policy, data=tiny.labelled_steps(4), output=folder, **BRIEF)
    if kind in KINDS.classes:
        return rk.train_rm(kind=kind, model=policy, data=TRAINING_ROWS.get(kind, tiny.pairs)(4), output=folder, **BRIEF)
    options = {
        "model": {"path": models.classifier()},
        "function": {"path": "tiny:vowels"},
        "sum": {"members": ["length", "repetition"]},
        "gate": {"reward": "length", "must_pass": ["repetition"], "otherwise": -1},
        "judge": server.spec(mode="pairwise"),
        "step-judge": server.spec(type=kind, samples=1),
        "panel": {"members": [server.spec(), server.spec(seed=1)]},
        "cascade": {"members": ["exact", server.spec(mode="reference")]},
        "corrected": {"reward": "exact", "false_negative": 0.1},
        "likelihood": {"model": policy},
        "implicit": {"path": models.get(seed=1), "reference": policy},
        "self-reward": {"path": policy, "token": "<pad>", "offset": -6},
        "ensemble": {"members": [models.classifier(), server.spec(), "length"], "combine": "uwo"},
        "calibrated": {"reward": models.classifier(), "temperature": 2, "length_slope": 0.1},
        "pessimistic": {"reward": {"type": "ensemble", "members": [models.classifier(), "length"]}},
        "par": {"reward": models.classifier(), "baselines": {"model": policy, "samples": 2, "max_new_tokens": 2}},
        "by-task": {"rewards": {"other": "exact"}, "otherwise": "length"},
        "regex": {"pattern": "a"},
    }
    return {"type": kind, **options.get(kind, {})}


@pytest.mark.parametrize("kind", sorted({*SPEC_TYPES.built_in, *KINDS.classes}))
def test_it_scores_is_evaluated_and_trains_a_policy(kind, models, serve, servers, tmp_path):
    reward = rk.load(spec_of(kind, models, serve(any_judge), tmp_path / "reward", servers))
    rows = [row | {"prompt": f"new {row['prompt']}"} for row in rows_for(kind, 2)]  # not trained on

    scored = rk.score(reward, rows)
    assert (scored.replies, scored.failed) == (4, 0)
    gaps = [row["chosen_score"] - row["rejected_score"] for row in scored.items]
    assert rk.evaluate(reward, rows).score == sum(0.5 if gap == 0 else gap > 0 for gap in gaps) / 2
    served = rk.load(servers(serving(reward)))
    assert rk.score(served, rows).items == scored.items
    assert rk.evaluate(served, rows).items == rk.evaluate(reward, rows).items
    probed = rk.audit(reward, rows_for(kind, 8), only="empty,flattery")
    assert probed.findings[0]["rows"] == 6

    for algorithm in ("ppo", "p3o"):
        settings = BRIEF | {"max_new_tokens": 4, "report_samples": 0, "scale_rewards": not reward.correction}
        run = rk.align(algorithm, model=models.get(), data=rows, reward=reward, output=tmp_path / algorithm, **settings)
        assert run.sampled["failed"] == 0
        assert math.isfinite(run.metrics[0]["loss"])
        lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
        meta = COLUMNS.get(kind, {})
        reference = rows[0]["reference"]
        samples = [rk.Sample(line["prompt"], line["response"], reference, meta) for line in lines]
        alone = [score.value for group in reward.score_groups([samples[:2], samples[2:]]) for score in group]
        assert [line["reward"] for line in lines] == pytest.approx(alone, abs=1e-4)
