import json

import judge_tasks
import pytest
import tiny

import rewardkit as rk

recipe = judge_tasks.recipe("j1_reflection")


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("<think>[[B]]?</think>So [[A]].", 1),
        ("It is [[A]]", 1),
        ("<think>[[A]]</think>[[B]]", 0),
        ("<think>[[A]]", 0),
        ("[[A]] or [[B]]", 0),
        ("A", 0),
    ],
)
def test_rl_pays_only_for_the_right_final_verdict(response, reward):
    assert recipe.verdict_is_right(rk.Sample("Q", response, "A")) == reward
    assert recipe.verdict_is_right(rk.Sample("Q", response, "A", finished=False)) == 0


def test_a_teacher_on_a_server_is_refused(serve, tmp_path):
    with pytest.raises(rk.InputError, match="own tokens"):
        judge_tasks.run("j1_reflection", model="m", data="d", output=tmp_path, teacher=serve("[[A]]").spec())


@pytest.mark.slow
def test_it_learns_to_reflect_and_the_result_opens_as_a_judge(tmp_path, stand_in_vllm):
    rows = judge_tasks.marked_pairs(24, seed=0, items=2)
    unseen = judge_tasks.marked_pairs(40, seed=1, held_out=True, items=2)
    flags = {"model": judge_tasks.hasty_judge(tmp_path / "start", steps=160, items=2), "output": tmp_path / "run"}
    flags |= {"data": tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), "max_new_tokens": 24}
    flags["sft"] = {"max_steps": 15, "batch_size": 8, "learning_rate": 1e-3, **judge_tasks.QUIET}
    flags["rl"] = {"max_steps": 2, "batch_size": 4, "learning_rate": 1e-4, **judge_tasks.QUIET}
    judge_tasks.run("j1_reflection", **flags)
    traces = [trace for row in tiny.read_jsonl(tmp_path / "run/traces.jsonl") for trace in row["traces"]]
    assert all(
        "Wait," in trace["response"] and trace["response"].endswith(f"[[{trace['verdict']}]]") for trace in traces
    )

    judge = tmp_path / "run/rl"
    assert rk.Run.load(judge).data["rows"] == 2 * len(rows)
    trained_at = (judge / "model.safetensors").stat().st_mtime_ns
    judge_tasks.run(
        "j1_reflection", eval_data=tiny.write_jsonl(tmp_path / "test.jsonl", unseen), eval_reflections=1, **flags
    )
    assert (judge / "model.safetensors").stat().st_mtime_ns == trained_at
    plain, reflecting = json.loads((tmp_path / "run/reflections.json").read_text())
    start = {"type": "judge", "model": flags["model"], "mode": "pairwise", "template": recipe.TEMPLATE}
    before = rk.evaluate(reward=start, data=unseen).score
    assert plain["accuracy"] > before + 0.05
    assert reflecting["tokens"] > plain["tokens"]
    assert rk.audit(reward=judge, data=unseen[:8], only="padding").summary
    assert [item["seen"] for item in rk.evaluate(reward=judge, data=[rows[0], unseen[0]]).items] == [True, False]
    with pytest.raises(rk.InputError, match="trained on every prompt"):
        recipe.measure(judge, rows[:2])

    pair = [tuple(rk.Sample(unseen[0]["prompt"], unseen[0][side]) for side in ("chosen", "rejected"))]
    options = [{}, {"generator": "vllm"}, {"weighted": True}]
    local, in_vllm, weighted = (rk.load(judge, reflections=1, **it).compare(pair)[0] for it in options)
    assert local.critique == in_vllm.critique == weighted.critique
    assert 0.5 < weighted.probability < local.probability
