"""Episodes on real OpenEnv servers, on loopback."""

import engines
import pytest
from episodes import call, play

import rewardkit as rk

pytestmark = pytest.mark.slow


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
    pytest.importorskip("openenv", reason="needs OpenEnv: pip install '.[openenv]'")
    import openenv_servers

    return openenv_servers.serving


def test_a_turns_text_is_the_action_and_more_episodes_than_sessions_all_finish(serving):
    with serving("text") as url:
        played = play(["3", "many", "7"], count=7, meta={"secret": 7}, environment=url)
    assert played.episode.opening == [{"role": "user", "content": "Go\n\nGuess my number."}]
    texts = [message["content"] for message in played.trajectory.response]
    assert texts[:2] == ["3", "Higher"] and texts[3].startswith("Error:") and texts[4:] == ["7"]
    assert [turn.reward for turn in played.trajectory.turns] == [-0.25, 0, 1]
    assert [(trajectory.ending, trajectory.episode.outcome.value) for trajectory in played.all] == [
        ("finished", 0.75)
    ] * 7


def test_episodes_that_run_out_of_turns_leak_no_session(serving):
    with serving("text") as url:
        played = play(["3"], count=6, meta={"secret": 7}, environment=url, max_turns=2, environment_timeout=60)
    assert [(trajectory.ending, trajectory.episode.outcome.value) for trajectory in played.all] == [
        ("truncated", -0.5)
    ] * 6


def test_a_step_that_the_policy_made_slow_is_its_error(serving):
    with serving("text") as url:
        played = play(["-1"], environment=url, tool_timeout=0.5)
    assert (played.trajectory.ending, played.episode.outcome.response_fault) == ("policy_error", True)


def test_a_structured_action_is_a_tool(serving):
    turns = [call("step", steps="far"), call("step", steps=9), call("step", steps=7)]
    with serving("structured") as url:
        played = play(turns, environment=url, environment_options={"secret": 7})
    assert list(played.episode.tools[0]["function"]["parameters"]["properties"]) == ["steps"]
    assert played.results[0].startswith("Error:") and played.results[1] == "Lower"
    assert (played.episode.outcome.value, played.episode.tool_errors) == (0.75, 1)


def test_an_mcp_servers_tools_are_the_policys(serving):
    with serving("mcp") as url:
        played = play([call("add", a="x", b=2), call("add", a=1, b=2), "3"], environment=url)
    assert played.episode.tools[0]["function"]["description"] == "Add two numbers."
    assert played.results[0].startswith("Error:") and played.results[1] == "3"
    assert played.trajectory.ending == "finished"


def test_another_kind_of_server_is_refused_at_the_start(serving):
    with engines.serving(lambda *_: (404, {})) as url, pytest.raises(rk.InputError, match="found no OpenEnv server"):
        play(["3"], environment=url)
