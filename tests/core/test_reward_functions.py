"""Reward functions that are async, batched, or both."""

import asyncio
import sys
from functools import partial

import numpy as np
import pytest

import rewardkit as rk
from rewardkit.core import event_loop
from rewardkit.core.loading.functions import MAX_CONCURRENT_CALLS, batched


def samples_of(*responses):
    return [rk.Sample("Q", str(response)) for response in responses]


def values(function, *responses, **options):
    return [score.value for score in rk.load(function, **options).score(samples_of(*responses))]


async def number(sample, scale=1):
    await asyncio.sleep(0)
    return scale * int(sample.response)


def test_async_calls_run_concurrently_up_to_a_bound_and_keep_their_order():
    running = set()
    peaks = []

    async def slow(sample):
        running.add(sample.response)
        peaks.append(len(running))
        await asyncio.sleep(0.01 / (1 + int(sample.response)))
        running.remove(sample.response)
        return int(sample.response)

    assert values(slow, *range(200)) == list(range(200))
    assert max(peaks) == MAX_CONCURRENT_CALLS


def test_anything_that_returns_an_awaitable_is_async():
    class Service:
        async def __call__(self, sample):
            return await number(sample)

    for function in (Service(), partial(number), lambda sample: number(sample)):
        assert values(function, 1, 2) == [1, 2]
    assert values(number, 1, 2, scale=2) == [2, 4]


def test_every_call_uses_one_loop_even_from_inside_another():
    loops = set()

    async def note_loop(sample):
        loops.add(asyncio.get_running_loop())
        return 1

    async def notebook():
        return values(note_loop, 1), await rk.load(note_loop).ascore(samples_of(1))

    assert asyncio.run(notebook()) == (values(note_loop, 1), [rk.Score(1)])
    assert len(loops) == 1


def test_an_async_exception_fails_one_sample():
    async def unreliable(sample):
        errors = {"down": ConnectionError, "cancelled": asyncio.CancelledError}
        if sample.response in errors:
            raise errors[sample.response]
        return await number(sample)

    scores = rk.load(unreliable).score(samples_of(1, "x", "down", "cancelled"))
    assert [score.value for score in scores] == [1, None, None, None]
    assert [score.response_fault for score in scores] == [False, True, False, False]
    assert scores[2].reason == "ConnectionError"


@pytest.mark.filterwarnings("error")
def test_a_spent_budget_or_an_exit_reaches_the_caller():
    async def spend(sample):
        if sample.response == "0":
            raise rk.BudgetError("spent")
        await asyncio.sleep(60)

    async def leave(sample):
        sys.exit(3)

    with pytest.raises(rk.BudgetError):
        values(spend, *range(200))
    with pytest.raises(SystemExit):
        values(leave, 1)
    assert values(number, 1) == [1]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_function_that_calls_another_reward_never_hangs():
    inner = rk.load(number)

    async def awaits(sample):
        return (await inner.ascore([sample]))[0]

    async def waits_for_a_server(sample):
        return event_loop.run(number(sample))

    async def blocks(sample):
        return inner.score([sample])[0]

    assert values(awaits, 1, 2) == values(waits_for_a_server, 1, 2) == [1, 2]
    assert "await reward.ascore" in rk.load(blocks).score(samples_of(1))[0].reason


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batched_function_gets_the_whole_list(is_async):
    sizes = []

    def plain(samples, last):
        sizes.append(len(samples))
        return [1, None, last]

    async def awaited(samples, last):
        return plain(samples, last)

    function = batched(awaited if is_async else plain)
    assert values(function, "a", "b", "c", last=rk.Score(3)) == [1, None, 3]
    assert values(function, last=0) == []
    assert sizes == [3]


def test_methods_and_partials_can_be_batched():
    class Scorer:
        def lengths(self, samples, scale=1):
            return np.array([scale * len(sample.response) for sample in samples])

        @batched
        def __call__(self, samples):
            return self.lengths(samples)

    method = batched(Scorer().lengths)
    for function in (Scorer(), Scorer().__call__, method, partial(method, scale=1)):
        assert values(function, "a", "bb") == [1, 2]


@pytest.mark.parametrize(
    ("results", "message"),
    [([1], "1 results for 2 samples"), (1.0, "Return a list"), ("12", "Return a list"), ([1, "2"], "one number")],
)
def test_a_batch_of_the_wrong_shape_is_an_error(results, message):
    with pytest.raises(rk.ScoringError, match=message):
        values(batched(lambda samples: results), "a", "b")


def test_one_bad_response_does_not_fail_its_batch_but_an_outage_does():
    scores = rk.load(batched(lambda samples: [int(sample.response) for sample in samples])).score(samples_of(1, "x"))
    assert [(score.value, score.response_fault) for score in scores] == [(1, False), (None, True)]
    calls = []

    @batched
    def unreachable(samples):
        calls.append(samples)
        raise ConnectionError

    assert values(unreachable, 1, 2) == [None, None] and len(calls) == 1
