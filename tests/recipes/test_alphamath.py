import math
from types import SimpleNamespace

import pytest
import real_templates
import torch
import tree_tasks

import rewardkit as rk
from rewardkit.extend import read_trees

recipe = tree_tasks.recipe("alphamath")


@pytest.mark.parametrize("is_right", [True, False])
def test_the_loss_is_nll_on_right_solutions_and_the_squared_error_of_tanh(is_right):
    heads = torch.tensor([9.0, 0.5, 9.0, -1.0])
    row = SimpleNamespace(desirable=is_right, meta={"q_values": [(0.2 + 1) / 2, None, (-1 + 1) / 2]})
    logprobs = torch.tensor([-1.0, -2.0, -6.0])
    response = SimpleNamespace(row=row, logprobs=logprobs, values=(2 * heads).sigmoid(), step_ends=[1, 2, 3])
    loss = recipe.JointLoss.response_loss(SimpleNamespace(settings=SimpleNamespace(value_weight=0.1)), response)
    error = ((math.tanh(0.5) - 0.2) ** 2 + (math.tanh(-1) + 1) ** 2) / 2
    assert loss.total.item() == pytest.approx(3 * is_right + 0.1 * error)


def test_each_solution_holds_the_q_of_all_its_steps():
    tree, _ = tree_tasks.tree(
        ("a", {"value": 0.5}),
        ("b", {"value": -0.5}),
        ("bx", {"value": 1, "correct": True}),
        ("ax", {"value": 1, "correct": True}),
        ("ay", {"value": -1, "correct": False, "finished": False}),
    )
    rows = [(row["response"], row["label"], row["finished"], row["q_values"]) for row in recipe.solutions(tree, 1)]
    assert rows == [("a\n\nx", True, True, [0.75, 1]), ("a\n\ny", False, False, [0.75, 0])]


def test_a_search_from_a_prefix_is_refused_at_its_first_step():
    tree, nodes = tree_tasks.tree(("a", {"score": 0.5}))
    tree.root.text = "A flawed start. "
    with pytest.raises(rk.InputError, match="response_prefix"):
        recipe.evaluate(nodes["a"])


@pytest.mark.slow
def test_it_learns_and_its_head_guides_the_next_search(tmp_path_factory, tmp_path):
    run = tmp_path / "run"
    policy = tree_tasks.POLICY | {"value_weight": 1, "critic_learning_rate": 0.02, "max_steps": 40}
    recipe.main(tree_tasks.arguments(tmp_path_factory, run, policy=policy))
    assert tree_tasks.probability(run / "round-2/policy") > 0.4
    tree_tasks.assert_values_the_right_turn(run / "round-1/policy")

    # Q by hand: in the first round an unfinished step is worth 0.
    for tree in read_trees(run / "round-1/trees.jsonl"):
        for node in tree.root.children:
            wins = sum(leaf.samples * (1 if leaf.correct else -1) for leaf in tree.leaves if node in leaf.path)
            assert node.value == pytest.approx(wins / node.visits)
    step = next(read_trees(run / "round-2/trees.jsonl")).root.children[0]
    [score] = rk.load(run / "round-1/policy").score([rk.Sample("Q0", step.text.strip(), finished=False)])
    assert step.estimate == pytest.approx(2 * score.value - 1, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>\n"), ("deepseek_r1_distill", "")])
def test_the_head_reads_steps_inside_reasoning_as_it_learnt_them(tmp_path, template, opening):
    tree, nodes = tree_tasks.tree(("a", {}), ("ab", {}), ("abc", {"value": 1, "correct": True}))
    for node, step in zip(tree.nodes, [f"{opening}One.\n\n", "Two.\n</think>\n\n", "It is 3."], strict=True):
        node.text = node.parent.text + step
    [row] = recipe.solutions(tree, 1)
    model = real_templates.saved_model(template, tmp_path / "start")
    settings = tree_tasks.POLICY | {"max_steps": 2}
    reward = rk.load(rk.align(recipe.AlphaMath, model=model, data=[row], output=tmp_path / "run", **settings))
    [as_trained] = reward.score([rk.Sample("Q", row["response"], meta={"response_prefix": ""})])
    as_searched = reward.score(
        [rk.Sample("Q", node.text.strip(), finished=node.finished) for node in nodes.values()][1:]
    )
    assert [score.value for score in as_searched] == pytest.approx([span.reward for span in as_trained.spans], abs=1e-5)
