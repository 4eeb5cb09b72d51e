"""Beam search and MCTS on a tree of three steps, each `a` or `b`, which is small enough to count by hand."""

import math

import pytest
import tiny

import rewardkit as rk
from rewardkit.extend import read_trees
from rewardkit.generation.generator import Completion
from rewardkit.generation.local.generator import LocalGenerator

LEAVES = {"aaa": 0.5, "aab": 0.6, "aba": 0.4, "abb": 0.5, "baa": 0.0, "bab": 0.1, "bba": 0.9, "bbb": 0.2}


def letters(text):
    return "".join(text.split())


def mean_below(sample):
    """The true value of a prefix. It misleads: `a` is worth 0.5 and `b` 0.3, but the best leaf lies under `b`."""
    below = [value for leaf, value in LEAVES.items() if leaf.startswith(letters(sample.response))]
    return sum(below) / len(below)


def is_best(sample):
    assert sample.finished
    return float(letters(sample.response) == sample.reference)


@pytest.fixture
def sampled(monkeypatch):
    """A model whose completions of one request take `a` and `b` in turn. Returns the list of all that it wrote."""
    tokenizer = tiny.tokenizer()
    written = []

    def complete(request, number, sampling):
        left = 3 - len(letters(tokenizer.decode(request.prompt).rpartition("assistant\n")[2]))
        steps = ["ab"[number >> place & 1] for place in range(left)]
        text = f"{steps[0]}\n\n" if request.stop and left > 1 else "\n\n".join(steps) + "<end>"
        ids = tokenizer(text)["input_ids"]
        kept = ids[: request.limited(sampling).max_new_tokens]
        written.append(kept)
        return Completion(kept, [math.log(0.5)] * len(kept), finished=kept == ids)

    def generate(self, requests, sampling):
        return [[complete(request, number, sampling) for number in range(request.count)] for request in requests]

    monkeypatch.setattr(LocalGenerator, "generate", generate)
    return written


@pytest.fixture
def search(models, tmp_path, sampled):
    def run(**settings):
        usual = {"model": models.get(), "data": [{"prompt": "Q", "reference": "bba", "topic": "t"}], "overwrite": True}
        usual |= {"search": "mcts", "reward": mean_below, "branches": 2, "max_new_tokens": 16}
        return rk.generate(output=tmp_path / "out.jsonl", **usual | settings)

    return run


def by_letters(result):
    [tree] = read_trees(result.output)
    return {letters(node.text): node for node in [tree.root, *tree.nodes]}


def test_both_searches_find_the_best_leaf_where_a_greedy_one_does_not(search, sampled):
    def found(**settings):
        sampled.clear()
        [row] = search(**settings).items
        assert row["search_tokens"] == sum(map(len, sampled))
        return dict(zip(map(letters, row["responses"]), row["scores"], strict=True))

    assert found(search=True) == {"aab": 0.6}
    assert list(found(search="beam", beam_width=2).items()) == [("bba", 0.9), ("aab", 0.6)]
    assert found(search="beam", beam_width=2, group_size=1) == {"bba": 0.9}
    assert found() == {"bba": 0.9}
    assert found(group_size=99) == LEAVES


def test_backed_up_values_match_a_hand_count(search):
    # The root, then a (0.5 > 0.3), then aa: a has 0.5 + 0.625 * 2 / 4 = 0.81, and b has 0.3 + 0.625 * 2 / 2 = 0.925.
    # So the third simulation goes to b, unless nothing is explored.
    nodes = by_letters(search(simulations=3, exploration=0, write="trees"))
    assert list(nodes) == ["", "a", "b", "aa", "ab", "aaa", "aab"]
    assert [node.visits for node in nodes.values()] == [6, 5, 1, 3, 1, 1, 1]
    assert nodes["a"].value == pytest.approx((0.5 + 0.55 + 0.45 + 0.5 + 0.6) / 5)
    assert nodes[""].value == pytest.approx((2.6 + 0.3) / 6)
    assert (nodes["aa"].prior, nodes["aa"].step, nodes["aa"].depth) == (0.5, "a\n\n", 2)
    assert list(by_letters(search(simulations=3, write="trees")))[:7] == ["", "a", "b", "aa", "ab", "ba", "bb"]


def test_a_verifier_values_the_leaves_and_the_guide_the_rest(search):
    nodes = by_letters(search(verifier=is_best, write="trees"))
    assert [name for name, node in nodes.items() if node.correct] == ["bba"]
    assert (nodes["bba"].score, nodes["bba"].outcome, nodes["bb"].outcome) == (0.9, 1, None)
    assert nodes["b"].value == pytest.approx((0.3 + 0.05 + 0.55 + 1) / 7)
    [row] = search(verifier=is_best, group_size=2).items
    assert (list(map(letters, row["responses"])), row["scores"]) == (["bba", "aab"], [1, 0])
    assert "steps that the reward scored outside the verifier's range" in search(verifier="math", reward="length").notes
    with pytest.raises(rk.GenerationError, match="candidate steps not scored"):
        search(verifier=is_best, reward=lambda sample: None)


def test_truncated_rollouts_are_counted_without_a_verifier_too(search):
    result = search(reward=lambda sample: float(sample.finished), rollouts=3, simulations=1, max_new_tokens=5)
    assert result.notes["rollouts truncated at max_new_tokens, and scored as they are"]["count"] == 6


def test_rollouts_value_a_step_and_the_reward_then_reads_only_whole_responses(search):
    result = search(reward=is_best, rollouts=4, simulations=1, write="trees")
    nodes = by_letters(result)
    assert sorted(letters(rollout.text) for rollout in nodes["b"].rollouts) == ["baa", "bab", "bba", "bbb"]
    assert {name: node.value for name, node in nodes.items()} == {"": 0.125, "a": 0, "b": 0.25}
    assert search(reward=is_best, rollouts=4, simulations=1).items[0]["scores"] == [1]


def test_equal_steps_are_one_node_that_counts_as_often_as_it_was_drawn(search):
    nodes = by_letters(search(branches=3, simulations=1, write="trees"))
    assert (nodes["a"].samples, nodes["b"].samples) == (2, 1)
    assert nodes["a"].total == pytest.approx(2 * 0.5 + 0.5)  # and the ending, aaa


def test_a_recipe_gives_its_own_rules_and_export(search, tmp_path):
    def best_child(node):
        return max((child.value for child in node.children), default=node.estimate)

    def never_a(node, exploration):
        return -math.inf if node.step.startswith("a") else exploration

    (tmp_path / "mine.py").write_text("def doubled(node):\n    return 2 * node.score\n")
    rules = {"backup": best_child, "select": never_a, "evaluate": f"{tmp_path / 'mine.py'}:doubled"}
    [row] = search(write=lambda tree: [tree.record(best=tree.root.value, nodes=len(tree.nodes))], **rules).items
    assert row == {"prompt": "Q", "best": 1.8, "nodes": 6, "reference": "bba", "topic": "t"}
    with pytest.raises(rk.InputError, match="`backup` returned None"):
        search(backup=lambda node: None)


@pytest.mark.parametrize("settings", [{"search": "beam", "beam_width": 2}, {}, {"rollouts": 2}])
def test_a_budget_is_never_exceeded_and_still_gives_an_answer(search, sampled, settings):
    whole = len(tiny.tokenizer()("a\n\na\n\na<end>")["input_ids"])
    for budget in (3, 2 * whole, 3 * whole, 5 * whole):
        sampled.clear()
        [row] = search(token_budget=budget, **settings).items
        assert row["search_tokens"] == sum(map(len, sampled)) <= budget
        assert row["finished"][0] == (budget >= whole)


def test_a_step_ends_after_its_tokens_and_the_last_runs_to_the_end(search, monkeypatch):
    nodes = by_letters(search(max_depth=2, write="trees"))
    assert [node.depth for node in nodes.values() if node.finished] == [2] * 4
    monkeypatch.undo()
    result = search(reward=tiny.vowels, search="beam", beam_width=4, step_tokens=4, max_new_tokens=10, write="trees")
    [tree] = read_trees(result.output)
    assert {node.tokens - node.parent.tokens for node in tree.nodes} <= {1, 2, 3, 4}
    assert max(node.tokens for node in tree.nodes) == 10


def test_the_exports(search):
    small = {"simulations": 3, "exploration": 0, "verifier": is_best}
    rows = search(write="values", **small).items
    assert [("".join(row["completions"]), row["step_values"], row["label"]) for row in rows] == [
        ("aab", pytest.approx([1.5 / 5, 0.55 / 3, 0]), False),
        ("aaa", [None, None, 0], False),
        ("ab", [None, 0.45], None),
        ("b", [0.3], None),
    ]
    pairs = search(write="step-pairs", simulations=3, exploration=0).items
    assert [(pair["response_prefix"], pair["chosen"], pair["rejected"], pair["chosen_finished"]) for pair in pairs] == [
        ("", "a\n\n", "b\n\n", False),
        ("a\n\n", "a\n\na\n\n", "a\n\nb\n\n", False),
        ("a\n\na\n\n", "a\n\na\n\nb", "a\n\na\n\na", True),
    ]
    prefixes = search(write="prefixes", **small).items
    assert [letters(row["response_prefix"]) for row in prefixes] == ["a", "b", "aa", "ab"]
    assert {row["reference"] for row in prefixes} == {"bba"}
    with pytest.raises(rk.InputError, match="between 0 and 1"):
        search(write="values", reward="length")


def test_a_stopped_search_resumes_unless_its_verifier_or_its_shape_changed(search, sampled, monkeypatch):
    data = [{"prompt": f"Q{n}", "reference": "bba"} for n in range(2)]
    usual = {"data": data, "batch_size": 1, "verifier": is_best, "write": "trees"}
    expected = search(**usual).items
    whole = len(sampled)
    original = LocalGenerator.generate

    def stop_at_the_second_prompt():
        def generate(self, requests, sampling):
            if requests[0].seed[1] == 1:
                raise KeyboardInterrupt
            return original(self, requests, sampling)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(LocalGenerator, "generate", generate)
            search(**usual)
        sampled.clear()

    stop_at_the_second_prompt()
    with pytest.raises(rk.InputError, match="search was"):
        search(**usual, overwrite=False, simulations=2)
    assert search(**usual, overwrite=False).items == expected
    assert len(sampled) == whole / 2
    for change in ({"verifier": mean_below}, {"backup": lambda node: node.total}):
        stop_at_the_second_prompt()
        search(**usual | change, overwrite=False)
        assert len(sampled) == whole


@pytest.mark.parametrize("failure", [rk.Score(None, "no connection"), rk.Score(None, "refused", response_fault=True)])
def test_only_a_search_that_lost_a_score_to_an_outage_is_made_again(search, sampled, tmp_path, failure):
    down = tmp_path / "down"

    def guide(sample):
        return failure if down.exists() and (sample.prompt, sample.response) == ("Q1", "b") else mean_below(sample)

    usual = {"data": [{"prompt": "Q0"}, {"prompt": "Q1"}], "reward": guide}
    expected = search(**usual).items
    whole = len(sampled)
    down.touch()
    result = search(**usual)
    assert [letters(row["responses"][0]) for row in result.items] == ["bba", "aab"]
    assert result.summary["retryable"] == (not failure.response_fault)
    if not failure.response_fault:
        down.unlink()
        sampled.clear()
        assert search(**usual, overwrite=False).items == expected
        assert len(sampled) == whole / 2


class Shorter(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict(0.5)] * len(pairs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beam_width": 2}, "unless `search` is beam"),
        ({"search": "beam", "simulations": 2}, "unless `search` is mcts"),
        ({"search": "beam", "beam_width": 2, "group_size": 3}, "at most `beam_width`"),
        ({"search": "tree"}, "'beam' or 'mcts'"),
        ({"write": "value"}, "Did you mean `values`"),
        ({"select": "uct"}, "no selection rule"),
        ({"reward": Shorter()}, "only compares"),
    ],
)
def test_what_cannot_work_is_refused_before_sampling(search, sampled, settings, message):
    with pytest.raises(rk.InputError, match=message):
        search(**settings)
    assert not sampled
