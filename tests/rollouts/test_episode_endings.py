"""How episodes end: their budgets, their faults, and their clean-up."""

import asyncio
import threading

import pytest
from episodes import call, play, renderer_of, running

import rewardkit as rk
from rewardkit.preference.rows import Row
from rewardkit.rollouts.episodes.session import Seat


async def forever(row, policy):
    messages = [{"role": "user", "content": row["prompt"]}]
    while True:
        try:
            messages.append(await policy.chat(messages))
        except Exception:
            continue
        policy.reward(0.5)
        messages.append({"role": "user", "content": "more"})


def lengths(played):
    return [turn.length for turn in played.trajectory.turns]


def test_an_episode_that_runs_out_of_turns_keeps_what_they_earned():
    played = play(["no"], environment=forever, max_turns=3)
    assert (played.trajectory.ending, played.episode.outcome.value, played.episode.is_interrupted) == (
        "truncated",
        1.5,
        True,
    )


def test_the_limits_of_a_turn_and_of_an_episode_are_apart():
    long = [[50] * 100]
    assert lengths(play(long, environment=forever, max_turns=3, max_new_tokens=10)) == [10, 10, 10]
    assert lengths(play(long, environment=forever, max_new_tokens=10, max_episode_tokens=25)) == [10, 10, 5]


def test_no_turn_overflows_the_context():
    played = play([[50] * 100], renderer=renderer_of(max_length=64), environment=forever, max_new_tokens=25)
    trajectory = played.trajectory
    assert lengths(played)[0] == 25 > lengths(played)[1]
    assert (len(trajectory.prompt_ids + trajectory.token_ids), trajectory.ending) == (64, "truncated")


def test_a_result_too_long_for_the_context_ends_the_episode_at_the_turn_before():
    def flood() -> str:
        return "x" * 5000

    trajectory = play([call("flood")], renderer=renderer_of(max_length=1024), tools=[flood]).trajectory
    assert (trajectory.ending, len(trajectory.turns), trajectory.loss_mask[-1]) == ("truncated", 1, True)


def test_a_prompt_too_long_for_a_first_turn_is_unscored_with_its_row_and_cure():
    played = play(["no"], prompt="x" * 100, renderer=renderer_of(max_length=64), environment=forever)
    assert played.trajectory.ending == "failed"
    assert "row 1" in played.episode.outcome.reason and "--max-length" in played.episode.outcome.reason


def test_a_limit_that_the_environment_chose_is_no_truncation():
    async def brief(row, policy):
        await policy.chat("Go", max_tokens=2)
        return policy.truncated

    played = play([[50] * 9], environment=brief)
    assert (lengths(played), played.trajectory.ending, played.episode.outcome.value) == ([2], "finished", 1)


def test_an_environment_can_score_an_episode_that_ran_out():
    async def strict(row, policy):
        try:
            await forever(row, policy)
        except rk.EpisodeOver:
            return -3

    played = play(["no"], environment=strict, max_turns=2)
    assert (played.trajectory.ending, played.episode.outcome.value) == ("truncated", -2)


@pytest.mark.parametrize(
    ("error", "turns", "ending", "response_fault"),
    [
        (ValueError("not a number"), 1, "policy_error", True),
        (KeyError("column"), 0, "failed", False),
        (ConnectionError("reset"), 1, "failed", False),
        (RuntimeError("the sandbox died"), 1, "failed", False),
        (rk.InfrastructureError("down"), 1, "failed", False),
        (SystemExit(1), 1, "failed", False),
    ],
)
def test_an_error_in_an_environment_is_never_a_score(error, turns, ending, response_fault):
    async def broken(row, policy):
        for _ in range(turns):
            await policy.chat("Go")
        raise error

    played = play(["no"], environment=broken)
    outcome = played.episode.outcome
    assert (played.trajectory.ending, outcome.value, outcome.response_fault) == (ending, None, response_fault)
    assert type(error).__name__ in outcome.reason and "test_episode_endings.py, line" in outcome.reason


def test_an_outage_in_a_tool_fails_the_episode_even_if_the_environment_hides_it():
    def search() -> str:
        try:
            raise ConnectionRefusedError
        except OSError as error:
            raise ValueError("no results") from error

    async def hiding(row, policy):
        try:
            await policy.use_tools("Go", [search])
        except Exception:
            return 0.0

    played = play([call("search")], environment=hiding)
    assert (played.trajectory.ending, played.episode.outcome.value) == ("failed", None)


def test_an_episode_whose_last_call_was_at_fault_ends_in_the_policys_error():
    def divide(by: int) -> float:
        return 1 / by

    played = play([call("divide", by=0), "I give up"], tools=[divide])
    assert played.results == ["Error: ZeroDivisionError: division by zero"]
    assert (played.trajectory.ending, played.episode.outcome) == ("policy_error", None)


def test_a_result_that_is_no_number_stops_the_run():
    async def chatty(row, policy):
        return await policy.chat("Go")

    with pytest.raises(rk.ScoringError, match="Return one number"):
        play(["no"], environment=chatty)


def test_a_hung_environment_is_closed_and_gives_its_session_to_the_next():
    session = asyncio.Semaphore(1)
    closed = []

    async def hanging(row, policy):
        async with session:
            try:
                await policy.chat("Go")
                await asyncio.sleep(0 if closed else 1000)
                return 1
            finally:
                await asyncio.sleep(0.01)
                closed.append(True)

    played = play(["no"], count=3, environment=hanging, environment_timeout=2, concurrent_episodes=1)
    assert ([trajectory.ending for trajectory in played.all], len(closed)) == (["failed", "finished", "finished"], 3)


def test_a_run_that_stops_closes_the_environments_under_way():
    started = threading.Semaphore(0)
    closed = []

    async def holding(row, policy):
        try:
            started.release()
            await policy.chat("Go")
        finally:
            await asyncio.sleep(0.01)
            closed.append(True)

    with pytest.raises(KeyboardInterrupt), running(["no"], environment=holding) as (runner, _):
        for member in range(3):
            runner.start(Seat(Row("prompt", "prompts", "Go"), (0,), member, member))
            started.acquire()
        raise KeyboardInterrupt
    assert len(closed) == 3


def test_the_turns_of_all_episodes_are_sampled_together(whole_batches):
    played = play(["no"], count=40, environment=forever, max_turns=3, concurrent_episodes=20)
    assert list(map(len, played.batches)) == [20] * 6


def test_one_slow_episode_does_not_hold_up_the_others():
    others_done = threading.Semaphore(0)
    first = iter([True])

    def uneven(row, policy):
        is_slow = next(first, False)
        if is_slow:
            assert others_done.acquire(timeout=60)
        asyncio.run(policy.chat("Go"))
        others_done.release()
        return 1

    played = play(["no"], count=2, environment=uneven)
    assert [trajectory.ending for trajectory in played.all] == ["finished"] * 2


def test_each_episode_gets_its_own_copy_of_the_row_and_its_groups_seed():
    seen = []

    async def changing(row, policy, *, extra):
        row["items"].append(extra)
        seen.append((row, policy.seed))
        await policy.chat(row["prompt"])

    play(["no"], count=2, meta={"items": [1], "answer": 7}, environment=changing, environment_options="{extra: 2}")
    assert seen[0] == seen[1]
    assert seen[0][0] == {"prompt": "Go", "items": [1, 2], "answer": 7, "reference": 7}


def test_a_transcript_holds_each_message_once_when_the_environment_drops_history():
    async def windowed(row, policy):
        system = {"role": "system", "content": "Rules"}
        last = await policy.chat([system, {"role": "user", "content": "one"}])
        for observation in ("two", "three"):
            last = await policy.chat([system, last, {"role": "user", "content": observation}])

    played = play(["a", "b", "c"], environment=windowed)
    assert [message["content"] for message in played.episode.opening] == ["Rules", "one"]
    assert [message["content"] for message in played.trajectory.response] == ["a", "two", "b", "three", "c"]
