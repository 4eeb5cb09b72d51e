import shutil

import judge_tasks
import pytest
import scripted_judge
import tiny
from judge_server import between

import rewardkit as rk
from rewardkit.extend import keep_pairs

recipe = judge_tasks.recipe("openrubrics")
CHOSEN = "Paris lies on the river Seine in the north."


def kept(rows, teacher, folder):
    with scripted_judge.running(teacher) as server:
        spec = server.spec(mode="pairwise", column="rubric")
        return keep_pairs(rows, folder / "kept.jsonl", spec, recipe.write_and_verify)


def test_rubrics_that_name_or_quote_a_response_are_refused(tmp_path):
    rubrics = [
        "A better response gives an answer a child can follow, and says which city is the capital of France.",
        'It uses the word "capital".',
        "Be like Response A.",
        "Avoid what the worse one does.",
        "It says that it lies on the river Seine in France.",
        'It has "Seine".',
    ]
    rows = [
        {
            "prompt": f"{n} Say which city is the capital of France.",
            "chosen": CHOSEN,
            "rejected": "Which city is the capital of France?",
        }
        for n in range(len(rubrics))
    ]

    def teacher(texts):
        if "<better>" in texts[0]:
            return rubrics[int(between("prompt", texts[0])[0])]
        return "[[A]]" if between("reply_a", texts[0]) == CHOSEN else "[[B]]"

    result = kept(rows, teacher, tmp_path)
    assert [row["rubric"] for row in result.items] == rubrics[:2]
    assert {reason: note["count"] for reason, note in result.notes.items()} == {
        "dropped, as the rubric names a response": 2,
        "dropped, as the rubric quotes a response": 2,
    }
    # This teacher is right whatever the rubric says, and the control shows it.
    assert list(result.figures.values()) == [1, 1]


def test_shuffled_rubrics_fail_where_the_judge_needs_the_right_one(tmp_path):
    red = {"prompt": "topica", "chosen": "red", "rejected": "blue"}
    blue = {"prompt": "topicb", "chosen": "blue", "rejected": "red"}
    result = kept([red, red | {"rejected": "pink"}, blue], judge_tasks.rubric_teacher(), tmp_path)
    assert result.figures == {"Pass rate, own rubrics": 1, "Pass rate, shuffled rubrics": 0}


def test_the_writer_sees_the_prompt_alone_and_the_judge_reads_its_rubric():
    def writes(texts):
        return {"a": "Has red", "b": "Has blue", "mute": ""}[between("prompt", texts[0])]

    with scripted_judge.running(writes) as writer, scripted_judge.running(judge_tasks.rubric_teacher()) as judge:
        reward = rk.load(recipe.OpenRubrics, writer=writer.spec(), judge=judge.spec(mode="pairwise"))
        pairs = [(rk.Sample(prompt, "so red"), rk.Sample(prompt, "so blue")) for prompt in ("a", "b", "a", "mute")]
        verdicts = reward.compare(pairs)
    assert [verdict.probability for verdict in verdicts] == [1, 0, 1, None]
    assert "no rubric" in verdicts[3].reason
    assert (len(writer.bodies), len(judge.bodies)) == (3, 4)
    assert "so red" not in str(writer.bodies)


def against_pink(count, **options):
    """Two topics want red and blue."""
    rows = judge_tasks.colour_pairs(count, topics=judge_tasks.TOPICS[:2], **options)
    return [row | {"chosen": f" {judge_tasks.colour_for(row['prompt'])}", "rejected": " pink"} for row in rows]


@pytest.mark.slow
def test_it_learns_and_the_result_opens_as_a_reward(tmp_path):
    rows = against_pink(24, seed=0)
    training = {"max_steps": 120, "batch_size": 8, "learning_rate": 3e-3, **judge_tasks.QUIET}
    flags = {"model": judge_tasks.rubric_model(tmp_path / "start"), "output": tmp_path / "run", "training": training}
    flags["data"] = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    with scripted_judge.running(judge_tasks.rubric_teacher()) as server:
        judge_tasks.run("openrubrics", teacher=server.spec(), **flags)
        calls = len(server.bodies)
        (tmp_path / "run/reward.yaml").unlink()
        judge_tasks.run("openrubrics", teacher=server.spec(), **flags)
        assert len(server.bodies) == calls
    reward = shutil.move(tmp_path / "run", tmp_path / "moved") / "reward.yaml"
    unseen = against_pink(16, seed=1, held_out=True)
    result = rk.evaluate(reward=reward, data=[rows[0], *unseen])
    assert result.score > 0.7
    assert [item["seen"] for item in result.items] == [True] + [False] * len(unseen)
    [verdict] = rk.load(reward).compare([(rk.Sample("topicb 103", " blue"), rk.Sample("topicb 103", " pink"))])
    assert verdict.critique.startswith("Has blue")
    assert rk.audit(reward=reward, data=unseen[:8], only="padding").summary
