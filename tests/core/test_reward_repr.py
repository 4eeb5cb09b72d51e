"""A reward prints as the expression that would make it, and never shows a key."""

import pytest
import tiny
from judge_server import any_judge

import rewardkit as rk
from rewardkit.core.loading.identity import fingerprint
from rewardkit.core.reward import keyword_texts

SECRET = "sk-secret"


def graded(sample, api_key):
    return 1.0


class Remote(rk.Reward):
    def __init__(self, inner=None):
        self.reward = inner
        self.api_key = SECRET

    def score(self, samples):
        return [rk.Score(1.0)] * len(samples)

    def describe(self):
        return {"name": self.name, "model": SECRET, "inner": self.reward}


def test_sums_gates_and_tasks_show_their_parts():
    math = rk.load("math")
    brief = rk.load("length", max=50, name="brief")
    shown = {
        2 * math - 0.01 * rk.load("length") + 1: "2 * math - 0.01 * length + 1",
        1 - rk.load(tiny.vowels): "-vowels + 1",
        rk.load({"type": "sum", "members": ["math", "json"], "name": "both"}) / 2: "0.5 * both(math + json)",
        rk.gate(math + math, must_pass=[brief], otherwise=-1): (
            "gate(math + math, must_pass=[brief(type='length', max=50)], otherwise=-1)"
        ),
        rk.load({"type": "by-task", "rewards": {"sums": "math"}, "otherwise": "f1"}): (
            "by task(sums: math, otherwise: f1)"
        ),
        Remote(math): "Remote(math)",
    }
    assert [repr(reward) for reward in shown] == [f"<Reward {text}>" for text in shown.values()]


def test_models_and_judges_show_what_they_run_and_call_nothing(models, serve):
    server = serve(any_judge)
    judge = server.spec()
    panel = rk.load({"type": "panel", "members": [judge, server.spec(mode="reference")]})
    model = f"model={judge['model']!r}"
    judges = f"judge({model}, mode='pointwise'), judge({model}, mode='reference')"
    assert repr(panel) == f"<Reward panel({judges}, combine='mean')>"
    ensemble = repr(rk.load({"type": "ensemble", "members": [models.classifier(), "length"], "combine": "worst"}))
    assert models.classifier()[-30:] in ensemble and ensemble.endswith("length, combine='worst')>")
    assert not server.bodies


def test_no_key_is_shown(serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    judge = serve(any_judge).spec(api_key_env="MY_KEY", extra_body={"token": SECRET})
    for reward in (rk.load(judge), rk.load(graded, api_key=SECRET), Remote()):
        assert SECRET not in repr(reward + rk.load("length"))
    address = f"https://me:{SECRET * 20}@host/v1?key={SECRET}"
    assert keyword_texts({"servers": [address]}) == ["servers=['https://host/v1']"]


def test_a_fingerprint_does_not_depend_on_the_repr(monkeypatch):
    reward = Remote(rk.load("length", max=5)) + rk.load("math")
    before = fingerprint(reward, ())
    monkeypatch.setattr(rk.Reward, "__repr__", lambda _: pytest.fail("the repr was read"))
    assert fingerprint(reward, ()) == before
