import math

import pytest
import torch
import tree_tasks

import rewardkit as rk
from rewardkit.alignment.losses import Pair, dpo
from rewardkit.core.steps import split_steps

recipe = tree_tasks.recipe("cpl")


def test_step_apo_is_dpo_with_the_difference_in_value_as_its_margin():
    logps = torch.tensor([[-1.0, -4.0]] * 2)
    pair = Pair.of(logps, torch.full((2, 2), -2.0), torch.ones(2, 2), torch.ones(2), torch.tensor([0.0, 1.5]))
    equal, unequal = recipe.step_apo(pair, beta=0.5).tolist()
    assert equal == pytest.approx(dpo(pair, beta=0.5)[0].item())
    assert unequal == pytest.approx(math.log(2))


def test_a_tree_gives_all_its_plan_pairs_and_one_solution_pair():
    plans = {"a": 0.2, "b": 0.6, "c": -0.5, "d": 0}
    ends = {"ax": 1, "ay": -1, "bx": 1, "by": -1}
    tree, _ = tree_tasks.tree(
        *((path, {"value": value}) for path, value in plans.items()),
        *((path, {"value": value, "correct": value > 0}) for path, value in ends.items()),
    )
    pairs = [(row["chosen"], row["rejected"], row["chosen_score"]) for row in recipe.step_pairs(tree)]
    assert pairs == [("a\n\n", "c\n\n", 0.2), ("b\n\n", "c\n\n", 0.6), ("b\n\nx", "b\n\ny", 1)]


def test_the_solution_is_one_step_and_the_instruction_joins_the_last_turn():
    text = "Plan:\n\n1. Add.\n2. Halve.\n\n**Solution:** 2 + 4 = 6\n\n6 / 2 = 3"
    steps = [text[start:end] for start, end in split_steps(text, recipe.SEARCH["separator"])]
    assert steps == ["Plan:\n\n1. Add.", "2. Halve.", "**Solution:** 2 + 4 = 6\n\n6 / 2 = 3"]
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "{Q}"}]
    assert [turn["content"] for turn in recipe.instructed({"prompt": turns}, "I")["prompt"]] == ["S", "{Q}\n\nI"]


def test_a_prefix_that_the_search_went_on_from_is_not_imitated():
    tree, nodes = tree_tasks.tree(("a", {"correct": True}))
    tree.root.text = "A flawed start. "
    nodes["a"].text = "A flawed start. A good end."
    assert [row["response_prefix"] for row in recipe.solutions(tree, 1)] == ["A flawed start. "]


@pytest.mark.slow
def test_it_learns(tmp_path_factory, tmp_path):
    run = tmp_path / "run"
    stages = {"sft": tree_tasks.POLICY, "value": tree_tasks.VALUE}
    stages["policy"] = tree_tasks.POLICY | {"beta": 1, "learning_rate": 1e-3}
    recipe.main(tree_tasks.arguments(tmp_path_factory, run, instruction="", rounds=1, **stages))
    assert tree_tasks.probability(run / "round-1/sft") > 0.6
    first, *_, last = rk.Run.load(run / "round-1/policy").metrics
    assert first["loss"] > math.log(2) + 0.1  # as the values are its margins
    assert last["reward_gap"] > 0.5
    tree_tasks.assert_values_the_right_turn(run / "round-1/value")
