import asyncio
import json
import math

import numpy as np
import pytest

import rewardkit as rk
from rewardkit import Sample, Score, Span

ONE = [Sample("2+2?", "it is 4")]


def fixed(score, name="fixed"):
    return rk.load(lambda sample: score, name=name)


class Longer(rk.Comparator):
    def compare(self, pairs):
        return [
            rk.Verdict(None, "unreadable")
            if "?" in a.response + b.response
            else rk.Verdict(float(len(a.response) > len(b.response)))
            for a, b in pairs
        ]


def values(reward, *groups):
    scored = reward.score_groups([[Sample("p", text) for text in group] for group in groups])
    return [[score.value for score in group] for group in scored]


def test_calling_a_reward_maps_lists_to_values():
    assert rk.load("length")(["a", "b"], ["one two", [{"role": "assistant", "content": "three"}]]) == [2, 1]
    assert rk.load("length", unit="characters")(["a"], ["one two"]) == [7]
    assert rk.load(lambda s: s.response == s.reference)(["a", "b"], ["4", "5"], ["4", "4"]) == [1, 0]
    for prompts, responses in (("ab", "cd"), (["a"], ["b", "c"]), (["a"], [None])):
        with pytest.raises(rk.InputError):
            rk.load("length")(prompts, responses)


def test_a_sum_keeps_parts_spans_and_std():
    first = fixed(Score(2, std=3, parts={"style": 1}, spans=[Span(0, 2, 1.0)], critique="fine"), "first")
    [score] = (2 * first - fixed(Score(1, std=16), "second") / 2 + rk.load("length") + 1).score(ONE)
    assert (score.value, score.std, score.critique) == (4 - 0.5 + 3 + 1, 10, "fine")
    assert score.parts == {"first": 2, "first/style": 1, "second": 1, "length": 3}
    assert list(score.spans) == [Span(0, 2, 2.0)]
    assert sum([fixed(1), fixed(2)]).score(ONE)[0].parts == {"fixed#1": 1, "fixed#2": 2}


@pytest.mark.parametrize("failure", [None, math.nan, math.inf, Score(None, "timed out")])
def test_a_failure_is_never_a_zero(failure):
    broken = fixed(failure, "broken")
    sound = fixed(1)
    gates = [rk.gate(broken, must_pass=[sound], otherwise=-5), rk.gate(sound, must_pass=[broken], otherwise=-5)]
    for reward in (broken + sound, 0 * broken, *gates):
        [score] = reward.score(ONE)
        assert score.value is None
        assert score.reason.startswith("broken: ")


def test_an_exception_fails_its_own_sample_only():
    scores = rk.load(lambda s: 1 / len(s.response)).score([Sample("p", ""), Sample("p", "ab")])
    assert [(s.value, s.reason) for s in scores] == [(None, "ZeroDivisionError: division by zero"), (0.5, None)]


@pytest.mark.parametrize("answer", [[], [Score(1), Score(2)], [1.0], None])
def test_a_broken_contract_is_an_error(answer):
    class Broken(rk.Reward):
        def score(self, samples):
            return answer

    for call in (
        lambda: Broken()(["p"], ["r"]),
        lambda: Broken().score_groups([ONE]),
        lambda: (2 * Broken()).score(ONE),
    ):
        with pytest.raises(rk.ScoringError):
            call()


@pytest.mark.parametrize("answer", ["1", [1.0], np.ones(2)])
def test_a_function_returns_one_number(answer):
    with pytest.raises(rk.ScoringError, match="Return one number"):
        fixed(answer).score(ONE)


def test_a_gate_gives_otherwise_when_a_check_fails():
    gated = rk.gate(-1 * rk.load("length"), must_pass=[rk.load(lambda s: "4" in s.response)], otherwise=-3)
    assert gated(["p", "p"], ["is 4", "no"]) == [-2, -3]
    with pytest.raises(rk.ScoringError, match="Set `otherwise` below every passing score"):
        gated(["p"], ["it may well be 4"])


def test_a_comparator_scores_groups_by_tournament():
    assert values(Longer(), ["a", "ccc", "bb"], ["a", "b"]) == [[0, 1, 0.5], [0.5, 0.5]]
    assert values(Longer(), ["a", "?", "bb"]) == [[0, None, 1]]
    assert values(10 * Longer() + rk.load("length"), ["a", "b c"]) == [[1, 12]]
    for refused in (lambda: Longer().score(ONE), lambda: Longer().score_groups([ONE])):
        with pytest.raises(rk.InputError, match="cannot score one alone"):
            refused()


def test_position_bias_gives_ties():
    class First(rk.Comparator):
        def compare(self, pairs):
            return [rk.Verdict(1.0) for _ in pairs]

    assert values(First(), ["a", "b", "c"]) == [[0.5, 0.5, 0.5]]


def test_any_reward_compares():
    short = Sample("p", "a")
    long = Sample("p", "a b")
    verdicts = rk.load("length").compare([(long, short), (short, long), (short, short)])
    assert [verdict.probability for verdict in verdicts] == [1, 0, 0.5]
    assert fixed(None).compare([(short, long)])[0].probability is None


def test_a_reward_scores_inside_an_event_loop():
    async def both():
        return await rk.load("length").ascore(ONE), rk.load("length").score(ONE)

    assert asyncio.run(both()) == ([Score(3)], [Score(3)])


def test_nested_specs_find_files_beside_them(tmp_path):
    (tmp_path / "rules.py").write_text("def has_four(sample):\n    return '4' in sample.response\n")
    (tmp_path / "sum.json").write_text(
        json.dumps({"type": "sum", "members": ["length", "rules.py:has_four"], "weights": [0.5, 10]})
    )
    (tmp_path / "gate.yaml").write_text(
        "type: gate\nname: safe\nreward: sum.json\nmust_pass: [rules.py:has_four]\notherwise: -1e-1\n"
    )
    reward = rk.load(tmp_path / "gate.yaml")
    assert (reward.name, reward(["p", "p"], ["it is 4", "no"])) == ("safe", [11.5, -0.1])
    assert rk.load("{type: sum, members: [length], weights: [-1]}")(["p"], ["a b"]) == [-2]
    assert rk.load("tiny:vowels")(["p"], ["ae"]) == [2.02]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "lenght"}, "Did you mean `length`"),
        ({"type": "length", "units": "words"}, "no setting `units`. Did you mean `unit`"),
        ({"type": "sum", "members": ["length"], "weights": [1, 2]}, "1 members and 2 weights"),
        ({"type": "gate", "reward": "length", "must_pass": ["length"]}, "needs `otherwise`"),
        ("missing.yaml", "cannot read missing.yaml"),
        ("missing.py:f", "cannot import missing.py"),
        ("rules.py", "names no function"),
        ("tiny:nothing", "has no 'nothing'"),
        ("./no/such/model", "does not exist"),
        (lambda prompt, response: 1, "must take one argument"),
        (rk.Comparator, "Give an instance"),
        ("{type: length, name: [}", "not valid YAML"),
        (3, "neither a function nor a Reward"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(rk.InputError, match=message):
        rk.load(spec)


def test_a_spec_cannot_include_itself(tmp_path):
    (tmp_path / "loop.yaml").write_text("type: sum\nmembers: [loop.yaml]\n")
    with pytest.raises(rk.InputError, match="includes itself"):
        rk.load(tmp_path / "loop.yaml")
