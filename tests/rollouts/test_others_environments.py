"""TRL's environment classes, and agents that are written against the OpenAI client."""

import json
import sqlite3
import time

import openai
import pytest
from episodes import call, play

import rewardkit as rk
from rewardkit.rollouts.records import decoded_sequences

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


class Counter:
    """As TRL wants it."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")  # which only its own thread may use

    def reset(self, target, **kwargs):
        self._target = target
        self._count = 0
        return f" to {target}."

    def increment(self, step: int) -> int:
        """Raise the counter.

        Args:
            step: By how much.
        """
        [[self._count]] = self._database.execute("select ? + ?", (self._count, step))
        return self._count

    def get_reward(self):
        return float(self._count == self._target)


def test_a_trl_class_runs_unchanged_and_each_episode_has_its_own_state():
    turns = [call("increment", step=2), call("increment", step=3), "done"]
    played = play(turns, count=6, meta={"target": 5}, environment=Counter, concurrent_episodes=3)
    assert played.episode.opening == [{"role": "user", "content": "Go to 5."}]
    assert [tool["function"]["name"] for tool in played.episode.tools] == ["increment"]
    assert played.results == ["2", "5"]
    assert [trajectory.episode.outcome.value for trajectory in played.all] == [1.0] * 6


def test_a_trl_environment_scores_an_episode_that_ran_out_of_turns():
    played = play([call("increment", step=2)], meta={"target": 4}, environment=lambda: Counter(), max_turns=2)
    assert (played.trajectory.ending, played.episode.outcome.value) == ("truncated", 1.0)


def test_a_trl_environment_with_a_close_is_closed_however_its_episode_ends():
    open_ones = set()

    class Fragile(Counter):
        def __init__(self):
            open_ones.add(self)

        def increment(self, step: int) -> int:
            raise ConnectionError

        def close(self):
            open_ones.remove(self)

    played = play([call("increment", step=1)], count=3, meta={"target": 1}, environment=Fragile)
    assert ([trajectory.ending for trajectory in played.all], open_ones) == (["failed"] * 3, set())


def test_a_failure_to_score_is_not_hidden_by_running_out_of_turns():
    class Remote(Counter):
        def get_reward(self):
            raise RuntimeError("the grader is down")

    played = play([call("increment", step=1)], meta={"target": 1}, environment=Remote, max_turns=1)
    assert (played.trajectory.ending, played.episode.outcome.value) == ("failed", None)


def test_an_object_that_a_slow_call_has_broken_is_the_policys_fault():
    class Slow(Counter):
        def stall(self) -> None:
            del self._count
            while True:
                time.sleep(0.01)

    played = play([call("stall"), "done"], meta={"target": 1}, environment=Slow, tool_timeout=1)
    assert (played.trajectory.ending, played.episode.outcome.response_fault) == ("policy_error", True)


def test_a_dict_of_trl_environments_is_chosen_from_by_a_column():
    class Other:
        async def reset(self):
            pass

        async def get_reward(self):
            return 7

    environments = {"counter": Counter, "other": Other}
    assert play(["done"], meta={"environment": "other"}, environment=environments).episode.outcome.value == 7


def test_a_class_without_reset_is_refused():
    with pytest.raises(rk.InputError, match="has no `reset`"):
        play(["done"], environment=dict)


def test_an_agents_own_client_takes_turns_whose_tokens_are_recorded_exactly():
    def agent(row, policy):
        with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            messages = [{"role": "user", "content": row["prompt"]}]
            [choice] = client.chat.completions.create(model="any", messages=messages, tools=[ADD]).choices
            assert choice.finish_reason == "tool_calls"
            [tool_call] = choice.message.tool_calls
            result = sum(json.loads(tool_call.function.arguments).values())
            messages += [choice.message, {"role": "tool", "tool_call_id": tool_call.id, "content": str(result)}]
            chunks = client.chat.completions.create(model="any", messages=messages, tools=[ADD], stream=True)
            return "".join(chunk.choices[0].delta.content for chunk in chunks) == "3"

    first = '<tool_call> {"arguments":{"b":2,"a":1},"name":"add"} </tool_call>'
    played = play([first, "3"], count=4, environment=agent)
    assert [trajectory.episode.outcome.value for trajectory in played.all] == [1.0] * 4
    [sequence] = decoded_sequences(played.trajectory, played.tokenizer)
    assert sequence[1::2] == [f"{first}<end>", "3<end>"]
    assert played.results == ["3"]


def test_a_key_serves_one_episode_and_no_later_one():
    keys = []

    async def agent(row, policy):
        keys.append(policy.api_key)
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=keys[0]) as client:
            await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Go"}])
        return 1

    first, second = play(["yes"], count=2, environment=agent, concurrent_episodes=1).all
    assert (first.ending, second.ending, second.turns) == ("finished", "failed", ())
    assert "AuthenticationError" in second.episode.outcome.reason and keys[0] != keys[1]


def test_an_agent_that_runs_out_of_turns_is_truncated_whatever_its_client_raises():
    async def agent(row, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            while True:
                await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Go"}])

    played = play(["yes"], environment=agent, max_turns=2)
    assert (played.trajectory.ending, played.episode.outcome.value) == ("truncated", 0)


@pytest.mark.parametrize("field", [{"n": 2}, {"stop": [""]}, {"tool_choice": "required"}, {"tools": ["python"]}])
def test_a_request_that_cannot_be_honoured_is_refused(field):
    async def agent(row, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Go"}], **field)

    assert f"`{min(field)}`" in play(["yes"], environment=agent).episode.outcome.reason
