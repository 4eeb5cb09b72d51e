import math

import pytest
import tree_tasks

from rewardkit.extend import SearchNode

recipe = tree_tasks.recipe("rest_mcts")


def test_a_shortest_right_path_has_k_over_its_length_and_a_wrong_step_falls_back():
    paths = ["a", "ab", "abc", "aw", "abw", "abwv", "z"]
    tree, nodes = tree_tasks.tree(*((path, {}) for path in paths), ("abcd", {"correct": True}))
    rows = recipe.value_targets(tree)
    # aw: 1/4 - (3/4) / 4, by a's m of 4. abw: 1/2 - (1/2) / 3. abwv: 1/3 - (2/3) / 3.
    expected = {"a": 1 / 4, "ab": 2 / 4, "abc": 3 / 4, "abcd": 1, "aw": 1 / 16, "abw": 1 / 3, "abwv": 1 / 9, "z": 0}
    assert {path: nodes[path].value for path in expected} == pytest.approx(expected)
    assert rows[0]["step_values"] == pytest.approx([0.25, 0.5, 0.75, 1])


def test_a_rollout_counts_by_its_steps_and_a_stop_token_is_no_step():
    tree, nodes = tree_tasks.tree(("a", {}), ("b", {}), ("bc", {}), ("bcd", {"correct": True}))
    nodes["bcd"].text = nodes["bc"].text
    nodes["a"].rollouts = [
        SearchNode(nodes["a"], "a\n\nb\n\nc\n\nd", correct=True),
        SearchNode(nodes["a"], "a\n\nw", correct=False),
    ]
    recipe.value_targets(tree)
    assert [node.value for node in tree.nodes] == [0.25, 0.5, 1, 1]
    assert [row["response"] for row in recipe.solutions(tree, 4)] == ["a\n\nb\n\nc\n\nd", "b\n\nc\n\n"]


def test_selection_the_look_ahead_and_the_backup():
    values = {"a": 0.4, "b": 0.1, "c": 0.95, "ax": 0.3}
    tree, nodes = tree_tasks.tree(*((path, {"value": value}) for path, value in values.items()))
    priorities = [recipe.select(nodes[path], 0.7) for path in "abc"]
    assert priorities == pytest.approx([0.4 + 0.7 * math.sqrt(2 * math.log(2)), 1.1, -math.inf])
    assert recipe.backup(tree.root) == pytest.approx((2 * 0.4 + 0.1 + 0.95) / 4)
    rollout = SearchNode(step_scores=[0.9, 0.2, 0.3, 0.6, 0.1, 1.0])
    assert recipe.evaluate(SearchNode(score=0.2, step_scores=[0.9, 0.2], rollouts=[rollout])) == pytest.approx(0.4)


def test_a_prefix_that_the_search_went_on_from_is_not_imitated():
    tree, nodes = tree_tasks.tree(("a", {"correct": True}))
    tree.root.text = "A flawed start. "
    nodes["a"].text = "A flawed start. A good end."
    assert [row["response_prefix"] for row in recipe.solutions(tree, 1)] == ["A flawed start. "]


@pytest.mark.slow
def test_it_learns_and_goes_on_for_another_round(tmp_path_factory, tmp_path):
    run = tmp_path / "run"
    recipe.main(tree_tasks.arguments(tmp_path_factory, run, value=tree_tasks.VALUE, rounds=1))
    recipe.main(tree_tasks.arguments(tmp_path_factory, run, value=tree_tasks.VALUE))
    assert tree_tasks.probability(run / "round-2/policy") > 0.6
    tree_tasks.assert_values_the_right_turn(run / "round-1/value")
