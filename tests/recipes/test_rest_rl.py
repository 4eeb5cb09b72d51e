"""ReST-RL's choice of prompts and prefixes, its rule of selection, and that it learns."""

import math
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import line_task
import pytest
import tiny

import rewardkit as rk
from rewardkit.extend import Row, SearchNode, SearchTree

recipe = line_task.recipe("rest_rl")
REQUIRED = ["--model=m", "--data=d", "--reward=r", "--output=o"]


def prompts(*leaves):
    """The prefixes that are trained on, with None for the bare prompt. A leaf is (text, reward, times drawn)."""
    tree = SearchTree(Row("prompt", "prompts", "Q", reference="4"))
    for text, score, samples in leaves:
        tree.nodes.append(SearchNode(tree.root, text, ended=True, finished=text != "cut\noff", score=score))
        tree.nodes[-1].samples = samples
    rows = recipe.training_prompts(tree, recipe.parse(REQUIRED))
    assert all(row["reference"] == "4" for row in rows)
    return [row.get("response_prefix") for row in rows]


def test_a_prompt_stays_if_its_rewards_differ_and_gains_prefixes_if_the_best_is_good():
    assert prompts(("a\nb", 1.0, 5)) == []
    assert prompts(("a\nb", 1.0, 4), ("c\nd", 0.88, 1)) == []  # a standard deviation of 0.048
    assert prompts(("a\nb", 1.0, 3), ("c\nd", 0.88, 2)) == [None, "a\n"]  # and of 0.059
    assert prompts(("a\nb", 0.8, 1), ("c\nd", 0.0, 4)) == [None]
    assert prompts(("cut\noff", 1.0, 1), ("c\nd", 0.0, 4)) == [None]
    assert len(set(prompts(("a\nb\n\nc\nd\ne\nf\n", 1.0, 1), ("c", 0.0, 4)))) == 1 + 3


def test_on_a_hard_prompt_fewer_groups_have_equal_rewards():
    def all_equal(prefix):
        """Of 8 responses, if each of six lines is right half of the time."""
        right = 0.5 ** (6 - (prefix or "").count("\n"))
        return right**8 + (1 - right) ** 8

    trained = prompts(("a\nb\nc\nd\ne\nf", 1.0, 1), ("z", 0.0, 4))
    assert fmean(map(all_equal, trained)) < all_equal(None) - 0.1


def test_a_reward_outside_0_to_1_is_refused():
    with pytest.raises(rk.InputError, match="from 0 to 1"):
        prompts(("a", 2.0, 5))


def test_a_prefix_of_j_lines_has_the_weight_decay_to_the_j():
    flags = SimpleNamespace(separator=r"\n+", decay=0.5, prefix_fraction=0.25)
    drawn = Counter()
    for flags.seed in range(3500):
        drawn.update(recipe.draw_prefixes("a\nb\nc\nd", flags))
    assert drawn == pytest.approx({"a\n": 2000, "a\nb\n": 1000, "a\nb\nc\n": 500}, abs=100)


def test_selection_by_hand():
    root = SearchNode(visits=10)
    root.children = [SearchNode(root, estimate=value, value=value, visits=2) for value in (0.1, 0.9, 0.5, 0.7)]
    bonus = 0.2 * math.sqrt((1 + math.log(10)) / 2.1)
    expected = [-math.inf, 0.9 + bonus, 0.5 + bonus, 0.7 + bonus]
    assert [recipe.select(child, 0.2) for child in root.children] == pytest.approx(expected)


@pytest.mark.slow
def test_it_learns_from_prefixes_and_its_value_model_is_a_reward(tmp_path):
    output = tmp_path / "run"
    flags = {"model": line_task.guesser(tmp_path / "start"), "reward": line_task.REWARD, "output": output, "rounds": 1}
    flags |= {"data": tiny.write_jsonl(tmp_path / "data.jsonl", line_task.problems(32)), "simulations": 2}
    flags["sampling"] = line_task.SAMPLING | {"temperature": 1.5}
    flags["grpo"] = {"max_steps": 12, "batch_size": 8, "learning_rate": 0.005, "report_samples": 0, **line_task.QUIET}
    flags["value"] = {"head": "classifier", "max_steps": 30, "learning_rate": 0.01, **line_task.QUIET}
    line_task.run("rest_rl", **flags)
    prefixes = Counter(row.get("response_prefix") for row in tiny.read_jsonl(output / "prompts-1.jsonl"))
    assert prefixes.keys() == {None, "4\n", "4\n4\n"}
    rewards = [line["reward"] for line in rk.Run.load(output / "policy-1").metrics]
    assert rewards[0] < 0.5 < 0.75 < fmean(rewards[-3:])
    good, bad = rk.load(output / "value")(["Q0"] * 2, ["4", "5"])
    assert good > bad + 0.3
    pairs = [{"prompt": f"R{number}", "chosen": line_task.RIGHT, "rejected": "5\n5\n5"} for number in range(8)]
    assert rk.evaluate(reward=output / "value", data=pairs).pairs == 8
    assert rk.audit(reward=output / "value", data=pairs).summary["reward"]["name"] == "value"


def test_a_server_is_refused(capsys):
    with pytest.raises(SystemExit):
        recipe.parse([*REQUIRED, '--sampling={"base_url": "u"}'])
    assert "first weights" in capsys.readouterr().err
