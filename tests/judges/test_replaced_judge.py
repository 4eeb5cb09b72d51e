"""A judge's cache answers only for the model that the server runs."""

import pytest
from scripted_judge import running

import rewardkit as rk

RATINGS = {"one": 1, "two": 2, "m": 3, None: 4}


@pytest.fixture
def server():
    with running(lambda texts: f"[[{RATINGS[started.model]}]]") as started:
        yield started


@pytest.fixture
def run(server, tmp_path):
    def values_and_calls(model, count=3, **options):
        """A new judge rates `count` responses, one batch each, while the server names `model`."""
        server.model = model
        server.bodies.clear()
        judge = server.judge(cache=tmp_path, **options)
        values = [judge(["Q"], [str(n)])[0] for n in range(count)]
        assert judge.describe()["usage"]["calls"] == len(server.bodies)
        return values, len(server.bodies)

    return values_and_calls


@pytest.mark.parametrize("listed", [None, ["m"], ["m", "one", "two"]])
def test_an_alias_is_checked_with_one_call_and_each_model_keeps_its_answers(server, run, listed):
    server.listed = listed
    assert run("one") == ([1] * 3, 3)
    assert run("one") == ([1] * 3, 1)
    assert run("two") == ([2] * 3, 1 + 3)
    assert run("one") == ([1] * 3, 1)
    assert run("two") == ([2] * 3, 1)


@pytest.mark.parametrize(("model", "listed"), [("one", ["one"]), ("m", ["other", "m"])])
def test_an_unambiguous_list_of_models_makes_the_check_free(server, run, model, listed):
    server.listed = listed
    first, _ = run(model)
    assert run(model) == (first, 0)
    server.listed = ["two"]
    assert run("two")[0] == [2] * 3


def test_a_new_question_makes_the_check_free(server, run, tmp_path):
    run("one")
    server.model = "two"
    server.bodies.clear()
    assert server.judge(cache=tmp_path)(["Q"] * 4, list("0123")) == [2] * 4
    assert len(server.bodies) == 4


@pytest.mark.parametrize("answer", [(503, {}), (401, {}), "OK"])
def test_the_cache_serves_when_the_server_is_down_or_names_no_model(server, run, answer):
    run("one")
    server.answer = lambda texts: answer
    assert run(None) == ([1] * 3, 1)


def test_two_models_answers_are_not_mixed_when_the_server_is_down(server, run):
    run("one")
    run("two", count=2)
    server.answer = lambda texts: (503, {})
    assert run(None)[0] == [2, 2, None]


def test_entries_with_no_model_are_found_and_then_follow_the_servers(server, run, tmp_path):
    assert run(None) == ([4] * 3, 3)
    assert run("one") == ([4] * 3, 0)
    assert server.judge(cache=tmp_path)(["Q"] * 4, list("0123")) == [4, 4, 4, 1]
    assert run("one") == ([4] * 3, 1)
    assert run("two")[0] == [2] * 3


def test_a_model_that_is_replaced_during_a_run_is_noticed_by_its_next_answer(server, tmp_path):
    judge = server.judge(cache=tmp_path)
    server.model = "one"
    assert judge(["Q"], ["a"]) == [1]
    server.model = "two"
    assert judge(["Q", "Q"], ["a", "b"]) == [2, 2]


def test_the_check_is_paid_from_the_budget(server, run):
    run("one")
    with pytest.raises(rk.BudgetError):
        run("two", budget_calls=2)
    assert len(server.bodies) == 2
