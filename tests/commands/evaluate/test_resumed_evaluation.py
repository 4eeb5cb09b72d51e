"""`eval` and `winrate` after an outage, and telling a reward that has changed from one that has not."""

import json
import sys
from dataclasses import dataclass
from functools import partial

import pytest
from judge_server import between, completion

import rewardkit as rk
from rewardkit.commands.evaluate import scoring
from rewardkit.core.loading.identity import fingerprint, matches
from rewardkit.core.storage.files import digest

#: The longer response is always the better, so a reward for length earns 1.
ROWS = [{"prompt": f"p{n}", "chosen": "a a", "rejected": "b"} for n in range(10)]
OUTAGE = {"p2", "p3", "p4"}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(scoring, "AT_ONCE", 2)


def remote_length(errors, asked):
    def length(sample):
        asked.append(sample.prompt)
        if sample.prompt in errors:
            raise errors[sample.prompt]
        return len(sample.response)

    return length


def as_first_release_wrote_it(journal, described):
    """One digest for the reward, and no cause beside a failure."""
    header, *batches = map(json.loads, journal.read_text().splitlines())
    header["settings"] = {"the reward": f"{digest([described, {}, []]):016x}"}
    for batch in batches:
        for _, result in batch:
            del result["response_fault"]
    journal.write_text("".join(json.dumps(line) + "\n" for line in [header, *batches]))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("error", [ConnectionError("down"), KeyError("choices")])
def test_a_resumed_eval_asks_again_what_failed_in_an_outage(tmp_path, error, is_old):
    errors = dict.fromkeys(OUTAGE, error) | {"p8": KeyboardInterrupt()}
    asked = []
    reward = remote_length(errors, asked)
    with pytest.raises(KeyboardInterrupt):
        rk.evaluate(reward, ROWS, tmp_path)
    if is_old:
        as_first_release_wrote_it(tmp_path / "scores.unfinished", rk.load(reward).describe())
    errors.clear()
    asked.clear()
    result = rk.evaluate(reward, ROWS, tmp_path)
    assert (result.score, result.failed, result.resumed) == (1, 0, 10)
    assert set(asked) == OUTAGE | {"p8", "p9"}
    assert not (tmp_path / "scores.unfinished").exists()


def test_an_eval_that_ends_after_an_outage_says_so_and_can_be_completed(tmp_path):
    errors = dict.fromkeys(OUTAGE, ConnectionError("down"))
    asked = []
    reward = remote_length(errors, asked)
    first = rk.evaluate(reward, ROWS, tmp_path)
    assert (first.score, first.without_failed, first.unanswered) == (0.7, 1, 3)
    assert "3 rows got no answer" in repr(first)
    assert "3 rows got no answer" in (tmp_path / "report.html").read_text()
    assert any(
        "no answer on 3 rows" in warning for warning in rk.compare([first, rk.evaluate("length", ROWS)]).warnings
    )
    with pytest.raises(rk.InputError, match="an evaluation of other data"):
        rk.evaluate(reward, ROWS[1:], tmp_path)
    errors.clear()
    asked.clear()
    second = rk.evaluate(reward, ROWS, tmp_path)
    assert (second.score, second.unanswered, set(asked)) == (1, 0, OUTAGE)
    with pytest.raises(rk.InputError, match="holds an evaluation"):
        rk.evaluate(reward, ROWS, tmp_path)


@pytest.mark.parametrize("in_a_sum", [False, True])
def test_a_row_that_a_function_of_trls_declines_is_not_taken_for_an_outage(tmp_path, in_a_sum):
    def declines(prompts, completions, **columns):
        return [None if prompt in OUTAGE else len(text) for prompt, text in zip(prompts, completions, strict=True)]

    result = rk.evaluate([declines, declines] if in_a_sum else declines, ROWS, tmp_path)
    assert (result.failed, result.unanswered) == (3, 0)
    assert not (tmp_path / "scores.unfinished").exists()


def test_no_paid_verdict_is_bought_again_after_an_outage(tmp_path, serve):
    down = set(OUTAGE)

    def rating(prompt):
        return completion(f"[[{len(between('reply', prompt))}]]")

    steady = serve(rating)
    flaky = serve(lambda prompt: (503, {}) if between("prompt", prompt) in down else rating(prompt))

    def panel(concurrency):
        return {"type": "panel", "members": [steady.spec(), flaky.spec(model="f", retries=0, concurrency=concurrency)]}

    assert rk.evaluate(panel(4), ROWS, tmp_path).unanswered == 3
    down.clear()
    flaky.bodies.clear()
    assert rk.evaluate(panel(1), ROWS, tmp_path).score == 1
    assert (len(steady.bodies), len(flaky.bodies)) == (20, 6)


def test_the_scores_of_a_model_that_the_server_has_replaced_are_not_mixed_in(tmp_path, serve):
    down = set(OUTAGE)
    served = ["first"]

    def answer(prompt):
        is_down = prompt != "Say OK." and between("prompt", prompt) in down
        return (503, {}) if is_down else (200, completion("[[3]]")[1] | {"model": served[-1]})

    judge = serve(answer).spec(retries=0)
    assert rk.evaluate(judge, ROWS, tmp_path).unanswered == 3
    down.clear()
    served.append("second")
    with pytest.raises(rk.InputError, match="judged by first, and the server now runs second"):
        rk.evaluate(judge, ROWS, tmp_path)
    served.pop()
    assert rk.evaluate(judge, ROWS, tmp_path).failed == 0


class Refusing(rk.Reward):
    def __init__(self):
        self.asked = []

    def score(self, samples):
        self.asked += [sample.prompt for sample in samples]
        if len(self.asked) == 8:
            raise KeyboardInterrupt
        refusal = rk.Score(None, "refused", response_fault=True)
        return [refusal if sample.prompt == "p0" else rk.Score(len(sample.response)) for sample in samples]


def test_a_failure_that_the_response_caused_is_an_answer(tmp_path):
    reward = Refusing()
    with pytest.raises(KeyboardInterrupt):
        rk.evaluate(reward, ROWS, tmp_path)
    result = rk.evaluate(reward, ROWS, tmp_path)
    assert (result.score, result.failed, result.unanswered, reward.asked.count("p0")) == (0.9, 1, 0, 2)
    assert not (tmp_path / "scores.unfinished").exists()


def test_winrate_asks_again_too(tmp_path):
    errors = dict.fromkeys(OUTAGE, ConnectionError("down"))
    sides = {
        name: [{"prompt": row["prompt"], "response": row[side]} for row in ROWS]
        for name, side in (("replies", "chosen"), ("baseline_replies", "rejected"))
    }
    reward = remote_length(errors, [])
    assert rk.winrate(reward, output=tmp_path, **sides).wins == 7
    errors.clear()
    assert rk.winrate(reward, output=tmp_path, **sides).wins == 10


def test_winrate_keeps_its_sampled_responses_after_an_outage(tmp_path, models):
    errors = dict.fromkeys(OUTAGE, ConnectionError("down"))
    reward = remote_length(errors, [])
    sides = {"model": models.get(), "baseline": models.get(), "max_new_tokens": 2}
    assert rk.winrate(reward, ROWS, tmp_path, **sides).failed == 3
    errors.clear()
    assert rk.winrate(reward, ROWS, tmp_path, **sides).failed == 0


FILES = {
    "own_helper.py": "SIGN = 1\n",
    "own_base.py": (
        "import os\nimport rewardkit as rk\n"
        "class Base(rk.Reward):\n"
        "    def score(self, samples):\n"
        "        from own_helper import SIGN\n"
        "        if samples[0].prompt == os.environ.get('STOP_AT'):\n"
        "            raise KeyboardInterrupt\n"
        "        return [rk.Score(SIGN * len(sample.response)) for sample in samples]\n"
    ),
    "mine.py": "from own_base import Base\nclass Mine(Base):\n    bounds = None\n",
}
SPECS = [
    "mine.py:Mine",
    {"type": "gate", "reward": {"type": "sum", "members": ["length", "mine.py:Mine"]}, "must_pass": ["length"]}
    | {"otherwise": -9},
    {"type": "calibrated", "reward": {"type": "ensemble", "members": ["length", "mine.py:Mine"]}},
]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("edited", FILES)
def test_eval_is_not_resumed_once_a_file_of_the_reward_has_changed(tmp_path, monkeypatch, spec, edited):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
        sys.modules.pop(name.removesuffix(".py"), None)
    monkeypatch.setenv("STOP_AT", "p4")
    with pytest.raises(KeyboardInterrupt):
        rk.evaluate(spec, ROWS, "out")
    monkeypatch.delenv("STOP_AT")
    (tmp_path / edited).write_text(FILES[edited] + "SIGN = -1\n")
    with pytest.raises(rk.InputError, match="unfinished work, but the reward"):
        rk.evaluate(spec, ROWS, "out")
    (tmp_path / edited).write_text(FILES[edited])
    assert rk.evaluate(spec, ROWS, "out").resumed == 8


class Above(rk.Reward):
    def __init__(self, least, banned=()):
        self.limit = least
        self.banned = banned
        self.calls = 0
        self.cache = {}

    def score(self, samples):
        self.calls += 1
        limit = self.limit
        self.cache.update({sample.response: len(sample.response) for sample in samples})
        return list(map(lambda sample: rk.Score(self.cache[sample.response] > limit), samples))  # noqa: C417


@dataclass
class Scaled:
    weight: float

    def __call__(self, sample):
        return self.weight * len(sample.response)


class Wrapping(rk.Reward):
    def __init__(self, inner):
        self.parts = {"inner": inner}

    def score(self, samples):
        return self.parts["inner"].score(samples)


def above(least, sample):
    return len(sample.response) > least


def closure(least):
    calls = 0

    def reward(sample):
        nonlocal calls
        calls += 1
        return len(sample.response) > least

    return reward


def from_a_notebook(text):
    cell = {"__name__": "a_notebook", "rk": rk}
    exec(text, cell)
    return cell["reward"]


MAKERS = {
    "option": Above,
    "list option": lambda n: Above(1, ["word"] * n),
    "callable object": Scaled,
    "partial": lambda n: partial(above, n),
    "closure": closure,
    "default": lambda n: lambda sample, least=n: above(least, sample),
    "in a sum": lambda n: rk.load("length") + Above(n),
    "in a user's class": lambda n: Wrapping(Above(n)),
    "built-in in a user's class": lambda n: Wrapping(n * rk.load("length")),
    "notebook function": lambda n: from_a_notebook(f"def reward(sample): return {n}"),
    "notebook global": lambda n: from_a_notebook(f"N = {n}\ndef helper(): return N\nreward = lambda s: helper()"),
    "notebook class": lambda n: from_a_notebook(
        f"class reward(rk.Reward):\n  def score(self, samples): return [rk.Score({n}) for _ in samples]"
    ),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_fingerprint_changes_with_code_and_options_but_not_with_use(name):
    used, same, other = (rk.load(MAKERS[name](n)) for n in (1, 1, 2))
    used(["p"], ["a response"])
    assert fingerprint(used, ()) == fingerprint(same, ())
    assert not matches(fingerprint(same, ()), fingerprint(other, ()))


def test_a_fingerprint_that_the_first_release_stored_still_matches(tmp_path):
    """The digests are those that rewardkit 0.1.0 gave."""
    file = tmp_path / "mine.py"
    file.write_text("import rewardkit as rk\nclass R(rk.Reward):\n    score = list\n")
    assert fingerprint(rk.load("length"), ()) == "3fab79979f8a1264"
    assert matches("173c7bd63225f15e", fingerprint(rk.load(f"{file}:R") + rk.load("length"), ()))
