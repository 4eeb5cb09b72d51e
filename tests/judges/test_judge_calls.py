"""Faulty servers, the cache, budgets and keys."""

import http.server
import json
import sys
import threading
import time
from collections import Counter

import launchers
import pytest
import tiny
from judge_server import between, by_quality, completion

import rewardkit as rk
from rewardkit.generation.hosted.chat import MAX_CONSECUTIVE_FAILURES

S = rk.Sample
SAMPLES = [S("Q", str(n)) for n in range(40)]
VALUES = [n % 5 + 1 for n in range(40)]


def grade(prompt):
    return f"[[{int(between('reply', prompt)) % 5 + 1}]]"


def values(judge, samples=SAMPLES):
    return [score.value for score in judge.score(samples)]


def test_retries_order_and_bounded_concurrency(serve):
    tries = Counter()
    now = set()
    most = []
    full = threading.Event()

    def flaky(prompt):
        tries[prompt] += 1
        now.add(prompt)
        most.append(len(now))
        if len(now) == 4:
            full.set()
        full.wait(30)
        time.sleep(0.002 * (-len(tries) % 5))
        now.remove(prompt)
        return {1: (429, {}), 2: (500, {})}.get(tries[prompt]) or grade(prompt)

    assert values(serve(flaky).judge(concurrency=4)) == VALUES
    assert (set(tries.values()), max(most)) == ({3}, 4)


def test_a_request_that_never_succeeds_fails_alone(serve):
    released = threading.Event()

    def answer(prompt):
        if between("reply", prompt) == "2":
            released.wait(60)
        return (503, {}) if between("reply", prompt) == "1" else grade(prompt)

    server = serve(answer)
    scores = server.judge(retries=1, request_timeout=3).score(SAMPLES[:3])
    released.set()
    assert [score.value for score in scores] == [1, None, None]
    assert ("503" in scores[1].reason, "timed out" in scores[2].reason, len(server.bodies)) == (True, True, 5)


def test_a_wrong_key_or_a_dead_server_stops_the_work(serve):
    server = serve((401, {"error": "bad key"}))
    with pytest.raises(rk.GenerationError, match="401"):
        server.judge(concurrency=2).score(SAMPLES)
    assert len(server.bodies) <= 2
    server = serve((500, {}))
    with pytest.raises(rk.GenerationError, match="in a row"):
        server.judge(concurrency=1, retries=0).score(SAMPLES)
    assert len(server.bodies) == MAX_CONSECUTIVE_FAILURES


def score_command(server, folder, name, **options):
    data = tiny.write_jsonl(
        folder / f"{name}.jsonl", [{"prompt": "Q", "response": sample.response} for sample in SAMPLES]
    )
    spec = json.dumps(server.spec(cache=str(folder / "cache"), **options))
    return launchers.start([sys.executable, "-m", "rewardkit", "score", "--reward", spec, "--data", data])


def test_the_cache_survives_a_kill_and_serves_several_processes(serve, tmp_path):
    def answer(prompt):
        if len(server.bodies) == 11:
            killed.kill()
        return grade(prompt)

    server = serve(answer)
    killed = score_command(server, tmp_path, "killed", concurrency=1)
    launchers.finish(killed, -9)
    for process in [score_command(server, tmp_path, name, concurrency=4) for name in "ab"]:
        assert [json.loads(line)["score"] for line in launchers.finish(process)[0].splitlines()] == VALUES
    assert min(int(between("reply", prompt)) for prompt in server.prompts[11:]) == 10
    server.bodies.clear()
    assert (values(server.judge(cache=tmp_path / "cache")), server.bodies) == (VALUES, [])


def test_each_change_misses_the_cache(serve, tmp_path):
    server = serve("[[1]]")

    def calls(sample=SAMPLES[0], host=server, **options):
        before = len(host.bodies)
        assert values(host.judge(cache=tmp_path, **options), [sample]) == [1]
        return len(host.bodies) - before

    changes = [
        *({}, {"model": "other"}, {"rubric": "r"}, {"scale": [1, 3]}, {"temperature": 0.5}, {"seed": 1}),
        *({"max_new_tokens": 9}, {"template": "{response}"}, {"reasoning": False}, {"extra_body": {"top_k": 1}}),
        *({"sample": S("Q", "0", reference=reference)} for reference in "ab"),
        *({"sample": S("R", "0")}, {"host": serve("[[1]]")}),
    ]
    assert [calls(**change) for change in changes] == [1] * len(changes)
    assert [calls(**change) for change in [*changes, {"concurrency": 3, "name": "n"}]] == [0] * (len(changes) + 1)


def test_each_order_has_its_own_entry(serve, tmp_path):
    server = serve(by_quality(len))
    pair = (S("Q", "xx"), S("Q", "y"))
    verdicts = [server.judge(mode="pairwise", cache=tmp_path).compare([order])[0] for order in (pair, pair[::-1])]
    assert ([verdict.probability for verdict in verdicts], len(server.bodies)) == ([1, 0], 2)


def test_failures_and_damaged_entries_are_asked_again(serve, tmp_path):
    answers = iter(["", "", completion("[[1]]", "length"), "[[2]]", "[[3]] <4>"])
    server = serve(lambda _: next(answers))
    judge = server.judge(cache=tmp_path)
    assert [values(judge, SAMPLES[:1])[0] for _ in range(4)] == [None, None, 2, 2]
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    judge = server.judge(cache=tmp_path)
    assert values(judge, SAMPLES[:1]) == [3]
    assert values(server.judge(cache=tmp_path, pattern=r"<(\d)>"), SAMPLES[:1]) == [4]
    (tmp_path / "later.answers").write_text('{"format_version": 2}\n')
    with pytest.raises(rk.InputError, match="Upgrade rewardkit"):
        values(judge, SAMPLES[:1])


@pytest.mark.parametrize("budget", [{"budget_calls": 25}, {"budget_tokens": 25 * 12, "concurrency": 1}])
def test_a_budget_stops_and_the_next_run_goes_on(serve, tmp_path, budget):
    server = serve(grade)
    with pytest.raises(rk.BudgetError, match="goes on"):
        server.judge(cache=tmp_path, **budget).score(SAMPLES)
    assert len(server.bodies) == 25
    judge = server.judge(cache=tmp_path, **budget)
    assert (values(judge), len(server.bodies)) == (VALUES, 40)
    assert (judge.describe()["usage"]["calls"], judge.describe()["usage"]["cached"]) == (15, 25)


def test_a_budget_of_tokens_needs_a_server_that_counts(serve, tmp_path):
    server = serve((200, {"choices": completion("[[1]]")[1]["choices"]}))
    with pytest.raises(rk.GenerationError, match="does not count tokens"):
        server.judge(cache=tmp_path, budget_tokens=99).score(SAMPLES)


def test_a_key_comes_from_the_environment_and_is_written_nowhere(serve, tmp_path, monkeypatch, capfd):
    key = "sk-a-made-up-secret"
    elsewhere = serve("[[1]]")
    monkeypatch.setenv("JUDGE_KEY", key)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{elsewhere.url}/v1")
    server = serve(lambda prompt: (400, {"error": key}) if "bad" in prompt else f"{key} [[2]]")
    judge = server.spec(api_key_env="JUDGE_KEY", cache=tmp_path / "cache")
    rows = [{"prompt": "Q", "response": response, "label": response == "good"} for response in ("good", "bad")]
    shown = repr(rk.check_judge(judge, rows, tmp_path / "check")) + repr(rk.score(judge, rows, tmp_path / "s.jsonl"))
    written = "".join(file.read_text() for file in tmp_path.rglob("*.*"))
    assert (server.keys, elsewhere.bodies, "[key]" in written) == ({f"Bearer {key}"}, [], True)
    assert key not in written + shown + "".join(capfd.readouterr())
    for misuse in ("api_key", "api_key_env"):
        with pytest.raises(rk.InputError, match="api_key_env") as error:
            server.judge(**{misuse: key})
        assert key not in str(error.value)


def test_a_connection_is_kept_until_the_server_hangs_up():
    ports = []
    answer = json.dumps(completion("[[1]]")[1]).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            ports.append(self.client_address[1])
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))
            self.close_connection = len(ports) % 2 == 0

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        judge = rk.load(
            {"type": "judge", "model": "m", "base_url": f"http://127.0.0.1:{server.server_port}", "retries": 0}
        )
        for _ in range(2):
            (thread := threading.Thread(target=server.handle_request, daemon=True)).start()
            assert [values(judge, [sample]) for sample in SAMPLES[:2]] == [[1], [1]]
            thread.join()
    assert ports[0] == ports[1] != ports[2] == ports[3]


def test_a_served_folder_that_is_trained_again_misses_the_cache(serve, tmp_path):
    server = serve("[[1]]")
    for weights in ("old", "old", "new"):
        (tmp_path / "model.safetensors").write_text(weights)
        values(server.judge(model=str(tmp_path), cache=tmp_path / "cache"), SAMPLES[:1])
    assert len(server.bodies) == 2
