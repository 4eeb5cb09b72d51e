"""Keys, each service's dialect, and its failures. Every request goes to a loopback stand-in."""

import asyncio
import multiprocessing
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import engines
import hosted_services as services
import pytest
from hosted_services import chat, error, prompt_of, running

import rewardkit as rk
from rewardkit.core.console import collected_warnings
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.hosted.chat import REASONING_TOKENS, ChatGenerator
from rewardkit.generation.hosted.keys import key_for
from rewardkit.judges.spec import JudgeSpec

KEY = "sk-a-made-up-secret"
SAMPLES = [rk.Sample("Q", f"answer {n}") for n in range(300)]
TOO_LONG = error(400, "This model's maximum context length is 4096 tokens.", code="context_length_exceeded")
FLAGGED = error(403, "m requires moderation. Your input was flagged.", code=403)


def values(judge, count=3):
    return [score.value for score in judge.score(SAMPLES[:count])]


def generator_of(service):
    return ChatGenerator("m", JudgeSpec.parse({"model": "m", "base_url": service.url}, "a judge"))


def requests(count):
    return (Request([], 1, (n,), str(n)) for n in range(count))


@pytest.fixture
def credentials(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-secret")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-secret")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "admin-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: gateway-secret\nAuthorization: Bearer other-secret")
    monkeypatch.setenv("OWN_KEY", "own-key")


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443/v1", True),
        ("https://gateway.example/openai", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://myapi.openai.com/v1", False),
        ("https://example.com/api.openai.com/v1", False),
        ("https://gateway.example/groq/v1", False),
        ("http://gateway.example/openai/v1", False),
    ],
)
def test_only_openai_and_the_users_base_url_get_openais_key(credentials, monkeypatch, url, is_sent):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/openai/v1/")
    assert key_for(url, None).headers(url) == ({"Authorization": f"Bearer {KEY}"} if is_sent else {})


@pytest.mark.parametrize("client", ["judge", "generate", "vllm-server", "served", "vllm reward"])
def test_another_server_gets_only_a_named_key_and_a_401_says_so(credentials, models, tmp_path, client):
    seen = []

    def routes(path, body, headers):
        seen.append(headers)
        return (404, {}) if client == "vllm reward" and path == "/info" else (401, {})

    def call(**key):
        common = {"base_url": url, "data": [{"prompt": "Q"}], "output": tmp_path / "out.jsonl", **key}
        if client == "judge":
            values(rk.load({"type": "judge", "model": "m", "base_url": url, **key}))
        elif client == "generate":
            rk.generate(model="m", generator="openai", **common)
        elif client == "vllm-server":
            rk.generate(model=models.get(), generator=client, max_new_tokens=4, **common)
        else:
            rk.load(url, **key)

    with engines.serving(routes) as url:
        with pytest.raises(rk.RewardkitError, match=r"401.*No key was sent.*api_key_env"):
            call()
        assert {headers["Authorization"] for headers in seen} == {None}
        with pytest.raises(rk.RewardkitError, match=r"401.*The key in OWN_KEY was sent"):
            call(api_key_env="OWN_KEY")
    assert seen[-1]["Authorization"] == "Bearer own-key"
    assert "secret" not in "".join(map(str, seen))


def test_the_users_own_base_url_gets_the_key_and_the_organisation(credentials, monkeypatch):
    with running(services.claude) as service:
        monkeypatch.setenv("OPENAI_BASE_URL", service.url)
        values(service.judge(), 1)
    headers = service.requests[-1][1]
    assert (headers["authorization"], headers["openai-organization"]) == (f"Bearer {KEY}", "org-secret")


def test_naming_the_usual_variable_leaves_a_judges_description_alone(credentials):
    with running(services.claude) as service:
        assert service.judge(api_key_env="OPENAI_API_KEY").describe() == service.judge().describe()


@pytest.mark.parametrize("url", ["http://me:SECRET@127.0.0.1:9", "http://127.0.0.1:9/v1?key=SECRET"])
def test_an_address_cannot_hold_a_secret(url):
    for spec in (url, {"type": "judge", "model": "m", "base_url": url}):
        with pytest.raises(rk.InputError, match="api_key_env") as refusal:
            rk.load(spec)
        assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("end", ["", "/", "/chat/completions"])
def test_an_azure_address_keeps_its_version_and_gets_an_api_key_header(credentials, end):
    with running(services.claude) as service:
        url = service.url.replace("/v1", f"/openai/deployments/d{end}?api-version=2024-10-21")
        assert values(service.judge(base_url=url, api_key_env="OWN_KEY"), 1) == [4]
    path, headers = service.requests[-1]
    assert (path, headers["api-key"]) == ("/openai/deployments/d/chat/completions?api-version=2024-10-21", "own-key")


@pytest.mark.parametrize("answer", [services.claude, services.gemini, services.mistral])
def test_a_judges_default_request_is_accepted_the_first_time(answer):
    with running(answer) as service:
        assert values(service.judge()) == [4] * 3
    assert service.statuses == [200] * 3
    assert service.bodies[0] | {"messages": 0} == {"model": "m", "messages": 0, "temperature": 0, "max_tokens": 512}


@pytest.mark.parametrize("answer", [services.gemini, services.mistral])
def test_a_refused_seed_is_dropped_for_the_run_with_one_warning(tmp_path, answer):
    with running(answer) as service, collected_warnings() as warnings:
        assert service.generate(tmp_path / "out.jsonl", 5, concurrency=1).replies == 5
    assert service.statuses[1:] == [200] * 5
    assert ["`seed`" in warning for warning in warnings] == [True]


def test_a_reasoning_model_gets_the_parameters_it_accepts_and_a_higher_limit():
    with running(services.openai_reasoning) as service, collected_warnings() as warnings:
        judge = service.judge(concurrency=1)
        assert values(judge) == [4] * 3
    assert service.statuses == [400, 400, 200, 200, 200, 200]
    assert [body["max_completion_tokens"] for body in service.bodies[2:]] == [512, *[REASONING_TOKENS] * 3]
    assert (judge.describe()["max_new_tokens"], judge.describe()["usage"]["completion_tokens"]) == (512, 512 + 9000)
    assert len(warnings) == 3


def test_an_explicit_token_limit_holds_and_is_named():
    with running(services.openai_reasoning) as service:
        [score] = service.judge(max_new_tokens=512).score(SAMPLES[:1])
    assert (score.value, "max_new_tokens" in score.reason) == (None, True)
    assert {body.get("max_completion_tokens") for body in service.bodies} == {None, 512}


def test_the_reasoning_limit_shrinks_to_fit_a_small_context():
    with running(services.vllm_reasoning) as service:
        assert values(service.judge(), 1) == [4]
    assert [body["max_tokens"] for body in service.bodies] == [512, 16384, 8192, 4096, 2048]


def test_a_limit_that_is_too_large_is_not_swapped_for_one_that_the_server_ignores():
    def llama_cpp_python(body):
        return services.vllm_reasoning(body, context=500) if "max_tokens" in body else chat()

    with running(llama_cpp_python) as service:
        assert values(service.judge(), 1) == [None]
    assert len(service.bodies) == 1


def test_a_refusal_that_only_quotes_a_parameters_name_changes_nothing(tmp_path):
    def answer(body):
        return error(400, "blocked: the temperature of a seed") if prompt_of(body) == "0" else chat()

    with running(answer) as service:
        assert service.generate(tmp_path / "out.jsonl", 2, concurrency=1).failed == 1
    assert service.bodies[-1].keys() >= {"temperature", "seed"}


def test_log_probs_are_never_dropped():
    with running(lambda body: error(400, "'logprobs' is not supported", param="logprobs")) as service:
        with pytest.raises(rk.GenerationError, match="`weighted` needs"):
            values(service.judge(weighted=True), 1)
        assert len(service.bodies) == 1


@pytest.mark.parametrize(
    ("extra_body", "limits"),
    [({"max_completion_tokens": None, "max_tokens": 7}, {"max_tokens": 7}), ({"max_completion_tokens": 7}, None)],
)
def test_a_limit_in_extra_body_replaces_ours(extra_body, limits):
    with running(services.claude) as service:
        values(service.judge(extra_body=extra_body), 1)
    assert {name: value for name, value in service.bodies[0].items() if "tokens" in name} == (limits or extra_body)


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "provider failed", "code": 502}},
        {"error": "overloaded"},
        {"choices": []},
        {"choices": [{"finish_reason": "stop"}]},
        {"choices": [{"message": {"content": "[[1"}, "finish_reason": "error"}]},
        {"choices": [{"message": {"content": 4}, "finish_reason": "stop"}]},
        "<html>Bad gateway</html>",
        None,
    ],
)
def test_a_malformed_200_is_retried_and_then_fails_its_own_row(body):
    tries = Counter()

    def answer(request):
        prompt = prompt_of(request)
        tries[prompt] += 1
        return (200, body) if "answer 0" in prompt or tries[prompt] == 1 else chat()

    with running(answer) as service:
        scores = service.judge(retries=2).score(SAMPLES[:2])
    assert [(score.value, score.response_fault) for score in scores] == [(None, False), (4, False)]
    assert sorted(tries.values()) == [2, 3]


@pytest.mark.parametrize(
    "refusal",
    [
        TOO_LONG,
        FLAGGED,
        (200, FLAGGED[1]),
        chat(None, refusal="I cannot."),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    ],
)
def test_a_run_of_refused_rows_fails_alone_and_blames_their_content(refusal):
    with running(lambda body: refusal if prompt_of(body) in map(str, range(70)) else chat()) as service:
        groups = generator_of(service).generate(list(requests(80)), Sampling(9))
    assert [completion.content_fault for [completion] in groups] == [True] * 70 + [False] * 10
    assert (groups[-1][0].text, groups[-1][0].model) == ("[[4]]", "m-1")
    assert len(service.bodies) <= 81


@pytest.mark.parametrize("refusal", [error(400, "no such model"), error(403, "no access"), FLAGGED, TOO_LONG])
def test_identical_refusals_stop_the_job_within_the_first_batch(tmp_path, refusal):
    for job in (lambda: values(service.judge(), 300), lambda: service.generate(tmp_path / "out.jsonl", 300)):
        with running(lambda body: refusal) as service, pytest.raises(rk.GenerationError, match=str(refusal[0])):
            job()
        assert len(service.bodies) <= 65


def test_an_empty_account_stops_the_job_with_no_retry():
    answer = error(429, "You exceeded your current quota.", code="insufficient_quota")
    with running(lambda body: answer) as service, pytest.raises(rk.GenerationError, match="out of credit"):
        values(service.judge(concurrency=1))
    assert len(service.bodies) == 1


def test_a_stream_draws_only_as_there_is_room_and_yields_what_finishes_after_an_error():
    def three_and_an_error():
        for drawn, request in enumerate(requests(3)):
            assert drawn - len(finished) < 2
            yield request
        raise rk.BudgetError("spent")

    finished = []
    with running(services.claude) as service, pytest.raises(rk.BudgetError):
        for index, _ in generator_of(service).stream(three_and_an_error(), Sampling(9), 2):
            finished.append(index)
    assert sorted(finished) == [0, 1, 2]


def test_a_generator_works_from_threads_inside_an_event_loop_and_after_a_fork():
    def texts(_=None):
        return [completion.text for [completion] in generator.generate(list(requests(4)), Sampling(9))]

    async def in_a_notebook():
        return texts()

    with running(lambda body: chat(prompt_of(body))) as service, ThreadPoolExecutor(4) as threads:
        generator = generator_of(service)
        assert [*threads.map(texts, range(4)), asyncio.run(in_a_notebook())] == [list("0123")] * 5
        context = multiprocessing.get_context("fork")
        results = context.Queue()
        child = context.Process(target=lambda: results.put(texts()), daemon=True)
        child.start()
        assert results.get(timeout=60) == texts() == list("0123")
        child.join()
        assert generator.served_models() == ["m-1"]


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_server(request):
    # A shell starts a background job with this signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    released = threading.Event()

    def answer(body):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)
        return chat()

    with running(answer) as service:
        with pytest.raises(KeyboardInterrupt):
            generator_of(service).generate(list(requests(1)), Sampling(9))
        assert service.statuses == []
        released.set()
