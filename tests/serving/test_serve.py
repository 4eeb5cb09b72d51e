"""`rewardkit serve` and its client, on loopback."""

import base64
import http.client
import json
import random
import signal
import socket
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import MappingProxyType

import engines
import launchers
import pytest
import reward_server
import tiny
from judge_server import any_judge
from reward_server import call, metric, serving, until

import rewardkit as rk
from rewardkit.core import event_loop
from rewardkit.core.console import collected_warnings
from rewardkit.core.errors import Unavailable
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import win_probability
from rewardkit.serving.app import Service
from rewardkit.serving.client import ServedSpec
from rewardkit.serving.listening import answer_until_stopped, bound_socket
from rewardkit.serving.servers import Servers
from rewardkit.serving.settings import ServeSettings


def rows(*responses):
    return {"samples": [{"prompt": "Q", "response": response} for response in responses]}


def values(answer):
    assert answer[0] == 200, answer
    return [score["value"] for score in answer[1]["scores"]]


class Held(rk.Reward):
    """Gives a response's length, once it is let go. It raises on "bad"."""

    def __init__(self, is_open=False):
        self.open = threading.Event()
        self.batches = []
        if is_open:
            self.open.set()

    def score(self, samples):
        self.batches.append([sample.response for sample in samples])
        assert self.open.wait(60)
        if "bad" in self.batches[-1]:
            raise RuntimeError("a bad row")
        if "costly" in self.batches[-1]:
            raise rk.BudgetError("the budget is spent.")
        return [rk.Score(len(sample.response)) for sample in samples]


class Longer(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict(0.8 if len(a.response) > len(b.response) else 0.3, critique="so") for a, b in pairs]


def test_every_field_of_a_sample_and_a_score_crosses_the_wire():
    def everything(sample):
        critique = json.dumps([sample.prompt, sample.response, sample.reference, dict(sample.meta)])
        return rk.Score(1 / 3, "why", 0.1, {"a": None, "b": -2.0}, (rk.Span(0, 1, 0.5),), critique, True)

    chat = [{"role": "system", "content": "é\ud83d"}, {"role": "user", "content": "\x00"}]
    samples = [rk.Sample(chat, "007", {"x": [1, None]}, {"task": "a"}), rk.Sample("", "", 0)]
    with serving(everything) as url:
        assert rk.load(url).score(samples) == list(map(everything, samples))
        assert rk.load(url).score([]) == []


def test_a_served_comparator_is_still_a_comparator():
    group = [rk.Sample("Q", response) for response in ("a", "bb", "ccc")]
    with serving(Longer()) as url:
        served = rk.load(url)
        assert isinstance(served, rk.Comparator) and served.relative
        assert served.score_groups([group]) == Longer().score_groups([group])
        [verdict] = served.compare([(group[1], group[0])])
        assert (verdict.probability, verdict.orders) == (0.75, ("first", "first"))
        assert win_probability(served, 0.5) == 0.75
        with pytest.raises(rk.InputError, match="cannot score one alone"):
            served(["Q"], ["a"])
        assert call(f"{url}/score", rows("a"))[0] == 400


def test_single_requests_are_gathered_and_a_bad_row_fails_alone():
    reward = Held()
    responses = ["bad", *("x" * n for n in range(2, 12))]
    with serving(reward) as url, ThreadPoolExecutor(12) as pool:
        first = pool.submit(call, f"{url}/score", rows("x"))
        until(lambda: reward.batches)
        others = [pool.submit(call, f"{url}/score", rows(response)) for response in responses]
        until(lambda: metric(url, "queued_rows") == 12)
        reward.open.set()
        assert [values(future.result()) for future in [first, *others]] == [[1], [None], *([n] for n in range(2, 12))]
        assert others[0].result()[1]["scores"][0]["reason"] == "RuntimeError: a bad row"
        assert sorted(reward.batches[1]) == sorted(responses)
        assert metric(url, "batch_rows_count") == 2
        assert metric(url, 'answers_total{outcome="unscored"}') == 1
        assert metric(url, 'requests_total{route="/score",status="200"}') == 12


def test_a_broken_reward_stops_its_own_caller_as_it_would_here():
    held = Held()
    reward = rk.gate(held, must_pass=[rk.load(lambda sample: 1)], otherwise=2)
    with serving(reward) as url, ThreadPoolExecutor(3) as pool:
        served = rk.load(url)
        first = pool.submit(served, ["Q"], ["first"])
        until(lambda: held.batches)
        too_low, sound = (pool.submit(served, ["Q"], [response]) for response in ("a", "abc"))
        until(lambda: metric(url, "queued_rows") == 3)
        held.open.set()
        assert (first.result(), sound.result()) == ([5], [3])
        with pytest.raises(rk.ScoringError, match="would learn to fail"):
            too_low.result()


@pytest.mark.parametrize("parts", [Counter("aab"), defaultdict(int, a=2, b=1), MappingProxyType({"a": 2, "b": 1})])
def test_parts_cross_from_any_mapping(parts):
    with serving(lambda sample: rk.Score(1, parts=parts)) as url:
        assert rk.load(url).score([rk.Sample("Q", "a")])[0].parts == {"a": 2, "b": 1}


def test_a_malformed_row_fails_alone():
    valid = {"prompt": "Q", "response": "abc"}
    faults = [7, {"prompt": "Q"}, {"prompt": "Q", "response": 7}]
    faults += [valid | {"answer": 1}, valid | {"meta": [1]}]
    with serving(Held(is_open=True)) as url:
        assert values(call(f"{url}/score", {"samples": [*faults, valid]})) == [None] * 5 + [3]
        groups = call(f"{url}/score", {"groups": [[7, valid], [7], [], [valid]]})[1]["scores"]
        assert [[answer["value"] for answer in group] for group in groups] == [[None, 3], [None], [], [3]]
        verdicts = call(f"{url}/compare", {"pairs": [[7, valid], [valid, valid]]})[1]["verdicts"]
        assert [answer["probability"] for answer in verdicts] == [None, 0.5]


def test_malformed_oversized_and_cross_origin_requests_are_refused():
    reward = Held(is_open=True)
    with serving(reward, max_rows=2, max_body_mb=0.01) as url:
        for body, status in [
            (rows("a") | {"reward": "rules.py:f"}, 400),
            (b"{", 400),
            (b"[" * 9000, 400),
            ([], 400),
            ({}, 400),
            ({"samples": "a"}, 400),
            ({"groups": [7]}, 400),
            (rows("a", "b", "c"), 413),
            (rows("a" * 20000), 413),
            (iter([b" " * 6000] * 2), 413),
        ]:
            assert call(f"{url}/score", body)[0] == status
        assert call(f"{url}/score", rows("a"), Origin="http://127.0.0.1:1")[0] == 403
        assert not reward.batches and values(call(f"{url}/score", rows("ab"))) == [2]


def test_a_full_queue_answers_429_and_a_caller_that_leaves_frees_its_place():
    reward = Held()
    with serving(reward, max_queue=3) as url, ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, f"{url}/score", rows("a"))
        until(lambda: reward.batches)
        leaving = http.client.HTTPConnection(url.removeprefix("http://"))
        leaving.request("POST", "/score", json.dumps(rows("gone", "gone")))
        until(lambda: metric(url, "queued_rows") == 3)
        assert call(f"{url}/score", rows("b"))[0] == 429
        assert call(f"{url}/health") == (200, {"status": "ok"})
        patient = pool.submit(rk.load(url), ["Q"], ["four"])
        leaving.close()
        until(lambda: metric(url, "queued_rows") == 2)
        reward.open.set()
        assert (values(first.result()), patient.result()) == ([1], [4])
        assert reward.batches == [["a"], ["four"]]


def test_a_token_guards_all_but_health(monkeypatch):
    token = "a-long-secret-token"
    with serving("length", token) as url:
        assert [call(url + path)[0] for path in ("/health", "/info", "/metrics")] == [200, 401, 401]
        basic = f"Basic {base64.b64encode(f'me:{token}'.encode()).decode()}"
        for header, status in [("", 401), ("Bearer é", 401), ("Basic !", 401), (f"Bearer {token}", 200), (basic, 200)]:
            assert call(f"{url}/score", rows("a"), Authorization=header)[0] == status
        with pytest.raises(rk.InputError, match="REWARDKIT_TOKEN"):
            rk.load(url)
        monkeypatch.setenv("REWARDKIT_TOKEN", token)
        assert rk.load(url)(["Q"], ["a b"]) == rk.load("length")(["Q"], ["a b"])
        assert token not in str(rk.load(url).describe())


def test_an_unusable_address_is_refused_before_the_reward_loads(monkeypatch):
    monkeypatch.delenv("REWARDKIT_TOKEN", raising=False)
    with pytest.raises(rk.InputError, match="--allow-no-token"):
        rk.serve("missing.yaml", host="0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(rk.InputError, match="cannot listen"):
        rk.serve("missing.yaml", port=taken.getsockname()[1])


def test_a_port_that_is_taken_while_the_reward_loads_is_a_clear_error():
    listener = bound_socket(ServeSettings(reward="length", port=0), "")
    with listener, socket.create_server(listener.getsockname()), pytest.raises(rk.InputError, match="cannot listen"):
        answer_until_stopped(None, listener, "length")


def test_the_client_keeps_within_the_limits_and_spreads_its_rows():
    rewards = [Held(is_open=True), Held(is_open=True)]
    responses = ["x" * n for n in range(1, 41)]
    with serving(rewards[0], max_rows=3) as first, serving(rewards[1], max_body_mb=0.001) as second:
        served = rk.load(f"{first},{second}")
        assert served(["Q"] * 41, [*responses, "y" * 2000]) == [*range(1, 41), None]
        assert all(reward.batches for reward in rewards)
        [too_many] = served.score_groups([[rk.Sample("Q", "a")] * 2 + [rk.Sample("Q", "b" * 2000)]])
        assert "--max-body-mb" in too_many[0].reason


def test_the_client_goes_on_without_one_server_and_makes_nothing_up_without_any():
    with serving("length") as first:
        with serving("length") as second:
            served = rk.load([first, second], patience=0.1)
        assert served(["Q"] * 4, ["a"] * 4) == rk.load("length")(["Q"] * 4, ["a"] * 4)
    [score] = served.score([rk.Sample("Q", "a")])
    assert score.value is None and "did not answer" in score.reason
    with pytest.raises(rk.InputError, match="did not answer"):
        rk.load(first)


@pytest.mark.parametrize(
    ("statuses", "patience", "error", "warning_count"),
    [
        ([429, 429, 429, 200], 60, None, 0),
        ([502, 503, 503, 200], 60, None, 1),
        ([500, 503, 200], 60, None, 1),
        ([500, 503, 500], 60, Unavailable, 1),
        ([503, 503], 0, Unavailable, 0),
        ([400], 60, rk.GenerationError, 0),
    ],
)
def test_a_fault_uses_up_retries_and_a_full_or_stopped_server_uses_up_patience(
    statuses, patience, error, warning_count
):
    remaining = list(statuses)
    random_state = random.getstate()
    with engines.serving(lambda *_: (remaining.pop(0), {})) as url, collected_warnings() as warnings:
        servers = Servers(ServedSpec(url=[f"{url}/a", f"{url}/b"], retries=1, patience=patience))
        with pytest.raises(error, match=str(statuses[-1])) if error else nullcontext():
            event_loop.run(servers.post("/score", {}))
    assert (remaining, len(warnings)) == ([], warning_count)
    assert random.getstate() == random_state


def test_a_server_that_cannot_be_told_of_reasoning_or_truncation_is_refused():
    info = {"rewardkit": "0.1.0", "protocol": 1}
    with engines.serving(lambda *_: (200, info)) as url, pytest.raises(rk.InputError, match="too old"):
        rk.load(url)


def test_another_reward_at_the_same_address_is_noticed(models):
    port = launchers.free_port()
    with serving(models.classifier(), port=port) as url:
        served = rk.load(url)
        with serving("length") as other, pytest.raises(rk.InputError, match="different rewards"):
            rk.load([url, other])
    with serving(models.classifier(seed=1), port=port), pytest.raises(rk.ScoringError, match="another reward"):
        served(["Q"], ["a"])


def test_the_fingerprint_follows_a_class_of_the_users_and_not_how_a_judge_is_reached(tmp_path, serve):
    def fingerprint(spec):
        return Service(reward_builder(spec), ServeSettings(reward=spec), "").fingerprint

    def with_value(value):
        (tmp_path / "own.py").write_text(
            f"import rewardkit as rk\nclass Own(rk.Reward):\n  def score(self, rows): return [rk.Score({value})]"
        )
        return fingerprint({"type": "calibrated", "reward": {"type": "sum", "members": [f"{tmp_path}/own.py:Own"]}})

    assert with_value(1) == with_value(1) != with_value(2)
    judge = serve(any_judge)
    reached = judge.spec(cache=str(tmp_path / "cache"), budget_calls=9, concurrency=3, retries=1, request_timeout=9)
    assert fingerprint(judge.spec()) == fingerprint(reached) != fingerprint(judge.spec(seed=1))


def test_a_time_out_is_retried_and_then_a_failure_and_a_spent_budget_stops():
    reward = Held()
    with serving(reward) as url:
        [score] = rk.load(url, request_timeout=2, retries=1).score([rk.Sample("Q", "a")])
        assert score.value is None and "timed out" in score.reason
        until(lambda: 'requests_total{route="/score",status="499"} 2' in call(f"{url}/metrics")[1])
        until(lambda: metric(url, "queued_rows") == 0)
        reward.open.set()
        with pytest.raises(rk.BudgetError, match="budget is spent"):
            rk.load(url)(["Q"], ["costly"])


def test_sigterm_lets_accepted_work_finish(tmp_path):
    process, url = reward_server.start("--reward=reward_server.py:held", "--port=0")
    with process, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(call, f"{url}/score", rows(f"{tmp_path}/go", f"{tmp_path}/go"))
        until(lambda: metric(url, "queued_rows") == 2)
        process.send_signal(signal.SIGTERM)
        until(lambda: not reward_server.is_listening(url))
        (tmp_path / "go").touch()
        assert values(answer.result()) == [7, 7]
        assert process.wait(60) == 0


def test_ppo_goes_on_through_a_killed_server_to_the_undisturbed_result(models, tmp_path):
    spec = "--reward=reward_server.py:vowels"
    port = f"--port={launchers.free_port()}"
    process, url = reward_server.start(spec, port)
    servers = [process]
    settings = {"model": models.get(), "data": tiny.pairs(8), "max_steps": 4, "batch_size": 2}
    settings |= {"max_new_tokens": 4, "report_samples": 0}

    def start_again():
        until(lambda: any("Trying again" in warning for warning in warnings))
        servers.append(reward_server.start(spec, port)[0])

    def kill(metrics):
        if metrics["step"] == 2:
            process.kill()
            process.wait()
            pool.submit(start_again)

    try:
        with collected_warnings() as warnings, ThreadPoolExecutor(1) as pool:
            run = rk.align("ppo", reward=url, output=tmp_path / "served", callbacks=[kill], **settings)
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    local = rk.align("ppo", reward=reward_server.vowels, output=tmp_path / "local", **settings)
    assert run.sampled["failed"] == 0 and any("Trying again" in warning for warning in run.warnings)
    assert [line["reward"] for line in run.metrics] == [line["reward"] for line in local.metrics]
    assert tiny.largest_difference(run.output, local.output) == 0


@pytest.mark.parametrize("labels", [1, 2])
def test_vllm_gives_raw_scores(models, labels):
    path = models.classifier(num_labels=labels)
    options = {"label": 1} if labels > 1 else {}
    prompts = [[{"role": "user", "content": "a <end> dog"}], "Q", "Q"]
    responses = [" good", " bad" * 400, ""]
    with reward_server.vllm_classifier(path) as url:
        served = rk.load({"type": "vllm", "url": url, **options}) if options else rk.load(url)
        assert served(prompts, responses) == pytest.approx(rk.load(path, **options)(prompts, responses), abs=1e-5)
    older = reward_server.vllm_classifier(path, honours_activation=False)
    with older as url, pytest.raises(rk.InputError, match="gives probabilities"):
        rk.load({"type": "vllm", "url": url, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp32"}, "has no setting `precision`"),
        ({"micro_batch_tokens": 8}, "has no setting `micro_batch_tokens`"),
        ({"max_length": 1}, "`max_length` cannot be 1"),
        ({"label": 0, "weights": {0: 1}}, "`label` has no effect"),
        ({"chat_template": False, "chat_template_file": "tools"}, "without a chat template"),
    ],
)
def test_a_vllm_spec_is_checked_before_its_server_is_asked(options, message):
    with engines.serving(lambda *_: (404, {})) as url, pytest.raises(rk.InputError, match=message):
        rk.load({"type": "vllm", "url": url, **options})
