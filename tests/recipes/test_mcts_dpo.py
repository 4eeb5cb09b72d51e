import math

import pytest
import torch
import transformers
import tree_tasks

import rewardkit as rk

recipe = tree_tasks.recipe("mcts_dpo")


def searched(*steps):
    tree, nodes = tree_tasks.tree(*steps)
    for node in reversed(tree.nodes):
        node.estimate = recipe.evaluate(node)
        node.visits = node.visits or 1
    for node in [*reversed(tree.nodes), tree.root]:
        node.value = recipe.backup(node)
    return tree, nodes


def test_q_is_the_gain_in_score_plus_the_visit_weighted_q_below():
    _, nodes = searched(
        ("a", {"score": 0.6}),
        ("ax", {"score": 0.9, "correct": True, "visits": 3}),
        ("ay", {"score": 0.2, "correct": False}),
    )
    assert [nodes[path].value for path in ("ax", "ay", "a")] == pytest.approx([1.3, -1.4, 0.6 + (3 * 1.3 - 1.4) / 4])


def test_pairs_follow_the_moves_and_are_as_sure_as_their_visits_are_unequal():
    outcomes = {"ax": True, "ay": False, "bx": False}
    leaves = [(path, {"score": 0.5, "correct": correct}) for path, correct in outcomes.items()]
    tree, _ = searched(("b", {"score": 0.5}), ("a", {"score": 0.5}), *leaves)
    # With no exploration, the 8 descents from the root and the 2 from `a` all end on `ax`.
    first, second = recipe.step_pairs(tree, simulations=2, exploration=0)
    assert (first["response_prefix"], first["chosen"], first["rejected"]) == ("", "a\n\n", "b\n\n")
    assert (second["response_prefix"], second["chosen"], second["rejected"]) == ("a\n\n", "a\n\nx", "a\n\ny")
    assert (first["p_chosen"], second["p_chosen"]) == pytest.approx((9 / 10, 11 / 12))


@pytest.mark.slow
def test_equal_visits_give_no_gradient_and_the_prefix_has_no_loss(tmp_path_factory, tmp_path):
    tree, nodes = searched(
        ("a", {"score": 0.5}),
        ("ax", {"score": 0.5, "correct": True}),
        ("ay", {"score": 0.5, "correct": False}),
    )
    nodes["a"].text = "Plan: left \n\n"
    nodes["ax"].text, nodes["ay"].text = (f"Plan: left \n\n Solution: {turn}" for turn in ("left", "right"))
    [pair] = recipe.step_pairs(tree, simulations=0, exploration=1)
    model = tree_tasks.policy(tmp_path_factory.getbasetemp())
    run = rk.align("dpo", model=model, data=[pair], output=tmp_path, **tree_tasks.POLICY | {"max_steps": 1})
    assert (run.metrics[0]["loss"], run.metrics[0]["grad_norm"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert not any("Plan" in piece for item in rk.preview_data([pair], model=model).items for piece in item["trained"])


def test_the_policy_scores_a_step_by_its_own_yes_against_no(tmp_path_factory):
    folder = tree_tasks.policy(tmp_path_factory.getbasetemp())
    reward = recipe.SelfEvaluation(str(folder), {})
    sample = rk.Sample("right", "Plan: left\n\nPlan: right", "left left", finished=False)
    question = reward.question(sample)
    assert "<reference>\nleft left\n</reference>" in question.response
    assert "#### 4" in reward.question(rk.Sample("Q", "A", meta={"answer": "#### 4"})).response
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(f"{question.prompt} {question.response} <reply>")])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1]
    yes, no = logits[tokenizer.convert_tokens_to_ids(["Yes", "No"])]
    assert reward.score([sample])[0].value == pytest.approx((yes - no).sigmoid().item(), abs=1e-5)


@pytest.mark.slow
def test_it_learns_to_prefer_the_right_turn_at_each_step(tmp_path_factory, tmp_path):
    """The odds start at 2 to 3. They are what DPO moves: it may also lower both turns' probabilities."""
    policy = tree_tasks.POLICY | {"beta": 0.3, "learning_rate": 1e-3}
    recipe.main(tree_tasks.arguments(tmp_path_factory, tmp_path / "run", policy=policy, rounds=1))
    trained = tmp_path / "run/round-1/policy"
    for wrong in ("Plan: right \n\n Solution: left", "Plan: left \n\n Solution: right"):
        assert tree_tasks.probability(trained) > 2 * tree_tasks.probability(trained, wrong)
