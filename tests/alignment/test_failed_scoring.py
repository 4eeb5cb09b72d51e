"""A response gains nothing by making its own scoring fail, and a reward's error costs a run none of its steps."""

import random
from itertools import count
from statistics import fmean

import launchers
import pytest
import tiny

import rewardkit as rk
from rewardkit.integrations.trl import reward_function
from rewardkit.rollouts.rewards import with_lowest_rewards

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(24)]
REFUSED = rk.Score(None, "refused", response_fault=True)
OUTAGE = rk.Score(None, "the server is down")
SAMPLE = rk.Sample("Q", "A")


def scores(*values):
    return [value if isinstance(value, rk.Score) else rk.Score(value) for value in values]


def constant(score):
    return rk.load(lambda sample: score)


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm, name="run", **settings):
        usual = {"model": models.get(), "data": PROMPTS[:16], "max_new_tokens": 4, "learning_rate": 5e-3}
        return rk.align(algorithm, output=tmp_path / name, **usual | {"max_steps": 2, "batch_size": 4} | settings)

    return run


@pytest.mark.parametrize(
    ("groups", "within_groups", "rewards"),
    [
        ([[3, REFUSED, 5, OUTAGE], [-1, 0, 1]], True, [[3, 3, 5, None], [-1, 0, 1]]),
        ([[3, REFUSED, 5, OUTAGE], [-1, 0, 1]], False, [[3, -1, 5, None], [-1, 0, 1]]),
        ([[3, REFUSED], [-1, 0]], True, [[3, -1], [-1, 0]]),
        ([[REFUSED], [OUTAGE], [2], [4]], False, [[2], [None], [2], [4]]),
        ([[REFUSED, REFUSED], [1, 2]], False, [[None, None], [1, 2]]),
        ([[REFUSED], [REFUSED]], False, [[None], [None]]),
        ([[rk.Score(3, spans=[rk.Span(0, 1, -2)]), REFUSED, 2]], True, [[3, 1, 2]]),
    ],
)
def test_the_lowest_reward_by_hand(groups, within_groups, rewards):
    assert with_lowest_rewards([scores(*group) for group in groups], within_groups) == rewards


def is_bad(sample):
    return sum(map(ord, sample.response)) % 3 == 0


class Refusing(rk.Reward):
    """Fails on bad responses, or else gives them what a trainer should: the lowest of their group."""

    def __init__(self, failure):
        self.failure = failure

    def score(self, samples):
        return [self.failure if is_bad(sample) else rk.Score(tiny.vowels(sample)) for sample in samples]

    def score_groups(self, groups):
        if self.failure:
            return super().score_groups(groups)
        lowest = [min(tiny.vowels(sample) for sample in group if not is_bad(sample)) for group in groups]
        return [
            [rk.Score(low if is_bad(sample) else tiny.vowels(sample)) for sample in group]
            for group, low in zip(groups, lowest, strict=True)
        ]


@pytest.mark.parametrize("algorithm", ["grpo", "p3o", "trpa"])
def test_a_refused_response_is_trained_on_as_the_lowest_of_its_group(align, algorithm):
    refused = align(algorithm, reward=Refusing(REFUSED), group_size=8)
    rated = align(algorithm, "rated", reward=Refusing(None), group_size=8)
    assert tiny.largest_difference(refused.output, rated.output) == 0
    lines = tiny.read_jsonl(refused.output / "rollouts.jsonl")
    marked = sum(line.get("response_fault", False) for line in lines)
    assert refused.sampled["penalised"] == refused.sampled["failed"] == marked > 0
    assert sum(line["penalised"] for line in refused.metrics) == marked
    assert "got the lowest reward" in repr(refused)


def test_an_outage_is_left_out_and_so_is_a_refusal_when_asked(align):
    outage = align("grpo", reward=Refusing(OUTAGE))
    skipped = align("grpo", "skipped", reward=Refusing(REFUSED), response_faults="skip")
    penalised = align("grpo", "penalised", reward=Refusing(REFUSED))
    assert outage.sampled["penalised"] == skipped.sampled["penalised"] == 0
    assert tiny.largest_difference(outage.output, skipped.output) == 0
    assert tiny.largest_difference(outage.output, penalised.output) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("grpo", {"batch_size": 8}), ("ppo", {}), ("p3o", {}), ("nash-md", {})],
)
def test_a_policy_unlearns_what_the_judge_refuses(align, algorithm, settings):
    """The ratings of the other responses are noise, so only the refusals can teach."""
    noise = random.Random(0)

    def judge(sample):
        return REFUSED if "\ufffd" in sample.response else rk.Score(noise.random())

    longer = {"max_steps": 40, "batch_size": 16, "max_new_tokens": 1, "max_failure_rate": 0.9, "beta": 0}
    run = align(algorithm, reward=judge, **longer | settings)
    refused = [line["reason"] == "refused" for line in tiny.read_jsonl(run.output / "rollouts.jsonl")]
    assert fmean(refused[:64]) > 0.25
    assert fmean(refused[-256:]) < 0.1


def test_a_refused_response_is_never_imitated_or_raised_where_all_others_pass(align, models):
    class Verifier(rk.Reward):
        bounds = (0.0, 1.0)

        def __init__(self, failure):
            self.failure = failure

        def score(self, samples):
            return [self.failure if is_bad(sample) else rk.Score(1) for sample in samples]

    for algorithm, settings in [("rejection-sampling", {}), ("grpo", {"advantage": "signed"})]:
        refused = align(algorithm, f"{algorithm}-refused", reward=Verifier(REFUSED), **settings)
        wrong = align(algorithm, f"{algorithm}-wrong", reward=Verifier(rk.Score(0)), **settings)
        assert tiny.largest_difference(refused.output, wrong.output) == 0


def test_trl_gets_the_lowest_reward_too():
    answers = {"refused": REFUSED, "outage": OUTAGE, "good": 5, "fair": 2, "poor": 1}
    reward = reward_function(lambda sample: answers[sample.response])
    completions = ["good", "refused", "fair", "outage", "poor", "good", "good", "refused"]
    assert reward(prompts=list("PPPPQQQQ"), completions=completions) == [5, 2, 2, None, 1, 5, 5, 1]


@pytest.mark.parametrize("failure", [REFUSED, OUTAGE])
def test_the_cause_passes_through_every_wrapper(failure):
    failing = constant(failure)
    wrappers = [
        failing + constant(1),
        rk.gate(failing, must_pass=[constant(1)], otherwise=-1),
        rk.gate(constant(1), must_pass=[failing], otherwise=-1),
        rk.load({"type": "ensemble", "members": [failing, constant(1)], "scales": [[0, 1], [0, 1]]}),
        rk.load({"type": "calibrated", "reward": failing}),
    ]
    for wrapper in wrappers:
        [score] = wrapper.score([SAMPLE])
        assert (score.value, score.response_fault) == (None, failure.response_fault)
    assert failing.compare([(SAMPLE, SAMPLE)])[0].response_fault == failure.response_fault


def test_a_failed_check_closes_a_gate_though_another_is_unscored():
    gate = rk.gate(constant(1), must_pass=[constant(REFUSED), constant(0)], otherwise=-1)
    assert gate(["Q"], ["A"]) == [-1]


@pytest.mark.parametrize(
    ("bounds", "threshold", "failing", "passing"),
    [((1, 5), None, 3, 4), ((0, 1), None, 0.5, 0.75), (None, None, 0.4, 0.5), ((1, 5), 2, 1, 2)],
)
def test_a_gates_check_passes_in_the_upper_half_of_its_own_range(bounds, threshold, failing, passing):
    check = rk.load(lambda sample: float(sample.response))
    check.bounds = bounds
    gate = rk.gate(constant(1), must_pass=[check], otherwise=-1, threshold=threshold)
    assert gate(["Q", "Q"], [str(failing), str(passing)]) == [-1, 1]


@pytest.mark.parametrize(
    ("error", "response_fault"),
    [
        (ValueError("invalid literal for int()"), True),
        (IndexError("list index out of range"), True),
        (ConnectionError("refused"), False),
        (RuntimeError("CUDA error"), False),
        (rk.InputError("the row has no tests"), False),
    ],
)
def test_an_exception_in_a_function_is_the_responses_only_if_input_could_cause_it(error, response_fault):
    def reward(sample):
        raise error

    assert rk.load(reward).score([SAMPLE])[0].response_fault == response_fault


@pytest.mark.parametrize(
    ("responses", "refuses", "blamed"),
    [
        ("abc", lambda pair: "c" in pair, "c"),
        ("abc", lambda pair: pair == {"a", "c"}, ""),
        ("ac", lambda pair: "c" in pair, ""),
    ],
)
def test_a_pairwise_failure_blames_only_a_response_that_fails_against_all(responses, refuses, blamed):
    class Judge(rk.Comparator):
        def compare(self, pairs):
            shown = [{first.response, second.response} for first, second in pairs]
            return [rk.Verdict(None, "no", response_fault=True) if refuses(pair) else rk.Verdict(0.5) for pair in shown]

    [group] = Judge().score_groups([[rk.Sample("Q", response) for response in responses]])
    assert "".join(text for text, score in zip(responses, group, strict=True) if score.response_fault) == blamed


class Breaking(rk.Reward):
    def __init__(self, at_call=None, error=None):
        self.calls = count(1)
        self.at_call = at_call
        self.error = error

    def score(self, samples):
        if next(self.calls) == self.at_call:
            raise self.error
        return [rk.Score(tiny.vowels(sample)) for sample in samples]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "at_call", "error", "saved"),
    [
        ("reward", 3, KeyError("typo"), 1),
        ("reward", 4, rk.GenerationError("the judge is down"), 2),  # in the evaluation after step 2
        ("monitor", 2, rk.ScoringError("broken"), 2),
    ],
)
def test_a_rewards_error_saves_the_run_which_ends_as_an_unbroken_one(align, tmp_path, role, at_call, error, saved):
    def run(name, **rewards):
        settings = {"eval_data": PROMPTS[16:], "eval_every": 2, "max_steps": 3}
        return align("ppo", name, **settings, **{"reward": Breaking(), "monitor": Breaking()} | rewards)

    with pytest.raises(rk.ScoringError, match=f"{error.args[0]}.*saved after step {saved}"):
        run("run", **{role: Breaking(at_call, error)})
    resumed = run("run")
    whole = run("whole")
    assert tiny.largest_difference(whole.output, resumed.output) == 0
    launchers.assert_same_logs(whole.output, resumed.output, 0)


def test_too_many_failures_save_the_run_and_the_limit_can_be_raised_on_resuming(align):
    def mostly_fails(sample):
        return tiny.vowels(sample) if is_bad(sample) else None

    settings = {"reward": mostly_fails, "max_steps": 4, "group_size": 8}
    with pytest.raises(rk.ScoringError, match=r"in a row.*saved after step 2"):
        align("grpo", **settings)
    resumed = align("grpo", max_failure_rate=0.95, **settings)
    whole = align("grpo", "whole", max_failure_rate=0.95, **settings)
    assert resumed.sampled == whole.sampled
    assert tiny.largest_difference(whole.output, resumed.output) == 0
    launchers.assert_same_logs(whole.output, resumed.output, 0)
