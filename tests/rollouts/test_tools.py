"""Tools: their schemas, their limits, and whose fault an error is."""

import asyncio
import errno
import os
import runpy
import shutil
import socket
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import httpx
import pytest
from episodes import call, play

import rewardkit as rk
from rewardkit.rollouts.episodes.tools.calls import is_outage

SOURCE = """
import os
import time
from pathlib import Path
from shutil import which


def calculate(expression: str) -> float:
    return eval(expression)


def meet(folder: str, count: int) -> str:
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return "met"


async def process() -> int:
    return os.getpid()


def _helper(untyped):
    pass
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tools.py").write_text(SOURCE)
    return str(tmp_path / "tools.py")


def calculations(*expressions):
    return [*(call("calculate", expression=expression) for expression in expressions), "done"]


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_files_own_public_functions_are_its_tools(file):
    played = play([call("process"), "done"], tools=file)
    assert [tool["function"]["name"] for tool in played.episode.tools] == ["calculate", "meet", "process"]
    assert played.episode.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"expression": {"type": "string"}},
        "required": ["expression"],
    }
    assert played.results == [str(os.getpid())]


def test_a_call_that_hangs_or_ends_its_process_costs_only_itself(file):
    turns = calculations("9**9**9", "__import__('os')._exit(1)", "exit()", "1+1", "os.getpid()")
    played = play(turns, tools=f"{file}:calculate", tool_timeout=2)
    assert played.results[:2] == [
        "Error: the call took more than 2 seconds, and was stopped",
        "Error: the call ended the tool's process",
    ]
    assert (played.results[3], played.episode.tool_errors, played.trajectory.ending) == ("2", 3, "finished")
    deadline = time.monotonic() + 30
    while is_alive(played.results[4]):
        assert time.monotonic() < deadline


def test_the_calls_of_many_episodes_run_at_once(file, tmp_path):
    (tmp_path / "room").mkdir()
    played = play([call("meet", folder=str(tmp_path / "room"), count=12), "done"], count=12, tools=file)
    assert {trajectory.response[1]["content"] for trajectory in played.all} == {"met"}


def test_a_long_result_keeps_its_ends(file):
    [result] = play(calculations("'a' + 'x' * 10**6 + '\\ud800z'"), tools=file, max_tool_output=200).results
    assert len(result) <= 200 and result.startswith("ax") and result.endswith("?z") and "left out" in result


def test_an_outage_in_a_worker_is_unscored(tmp_path):
    (tmp_path / "search.py").write_text("def search() -> str:\n    raise ConnectionError")
    played = play([call("search")], tools=tmp_path / "search.py")
    assert (played.trajectory.ending, played.episode.outcome.value) == ("failed", None)


def test_a_policy_cannot_escape_its_score_by_raising_an_outage(file):
    scripts = ["__import__('missing_module')", "(_ for _ in ()).throw(ConnectionError())", "open('x' * 300)"]
    played = play(calculations(*scripts), tools=file)
    assert (played.trajectory.ending, played.episode.tool_errors) == ("policy_error", 3)


@pytest.mark.parametrize("listens", [False, True])
@pytest.mark.parametrize("get", [partial(httpx.get, trust_env=False), build_opener(ProxyHandler({})).open])
def test_a_service_that_is_down_or_silent_is_an_outage_under_any_client(get, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        with pytest.raises((OSError, httpx.HTTPError)) as raised:
            get(f"http://127.0.0.1:{server.getsockname()[1]}", timeout=0.1)
    assert is_outage(raised.value)


@pytest.mark.skipif(sys.platform != "linux", reason="CPU time is read from /proc")
@pytest.mark.parametrize("is_named", [False, True])
def test_calls_that_wait_for_each_others_cpu_do_not_time_out(tmp_path, is_named):
    source = "import time\ndef work() -> None:\n    end = time.thread_time() + 0.15\n"
    source += "    while time.thread_time() < end:\n        pass"
    (tmp_path / "work.py").write_text(source)
    tools = tmp_path / "work.py" if is_named else runpy.run_path(tmp_path / "work.py")["work"]
    played = play([call("work"), "done"], count=12, tools=tools, tool_timeout=1)
    assert [trajectory.episode.tool_errors for trajectory in played.all] == [0] * 12


def test_a_function_in_this_process_is_stopped_too():
    stopped = threading.Event()

    def spin() -> None:
        try:
            while True:
                pass
        finally:
            stopped.set()

    async def sleep() -> None:
        await asyncio.sleep(1000)

    played = play([call("spin"), call("sleep"), "done"], tools=[spin, sleep], tool_timeout=1)
    assert played.results == ["Error: the call took more than 1 seconds, and was stopped"] * 2
    assert stopped.wait(30)


def test_arguments_are_cast_or_refused_by_their_types():
    def times(a: int, b: int = 4) -> dict:
        return {"product": a * b}

    turns = [call("times", a="3"), call("times", a="x"), call("times"), call("times", a=1, c=2), call("plus"), "done"]
    results = play(turns, tools=[times]).results
    assert results[0] == '{"product": 12}'
    assert [result.split(":")[1].strip() for result in results[1:4]] == ["a", "a", "c"]
    assert results[4] == "Error: there is no tool `plus`. There are: times"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def search(query): pass", "no type hint for `query`"),
        ("from rewardkit import Sample\ndef reward(sample: Sample): pass", "as a reward does"),
        ("from os import getcwd", "no public function"),
        ("import missing_module", "cannot import"),
    ],
)
def test_a_file_that_holds_no_usable_tools_is_refused_at_the_start(tmp_path, source, message):
    (tmp_path / "tools.py").write_text(source)
    with pytest.raises(rk.InputError, match=message):
        play(["done"], tools=tmp_path / "tools.py")


@pytest.mark.parametrize(("status", "expected"), [(404, False), (400, False), (401, True), (429, True), (503, True)])
def test_a_services_status_says_whose_fault_it_is(status, expected):
    error = OSError("as requests raises")
    error.response = SimpleNamespace(status_code=status)
    assert is_outage(error) is expected


def test_a_path_that_the_policy_named_or_a_call_that_it_made_slow_is_its_own_fault():
    assert not is_outage(FileNotFoundError("notes.txt"))
    assert not is_outage(OSError(errno.ENAMETOOLONG, "File name too long"))
    assert not is_outage(TimeoutError("the tool's own guard"))
    assert is_outage(OSError(28, "No space left on device"))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap: `apt-get install bubblewrap`")
def test_the_python_tool_runs_in_the_sandbox(tmp_path):
    (tmp_path / "private.txt").write_text("private")
    scripts = ["print(6 * 7)", f"print(open({str(tmp_path / 'private.txt')!r}).read())", "while True: pass", "6 * 7"]
    results = play([*(call("python", code=code) for code in scripts), "done"], tools="python", tool_timeout=1).results
    assert results[0] == "42"
    assert results[1].startswith("Error: the script ended with status 1") and "FileNotFoundError" in results[1]
    assert results[2].startswith("Error: the script") and "CPU" in results[2]
    assert results[3] == "The script printed nothing."


def test_the_python_tool_is_refused_without_a_sandbox(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(rk.InputError, match="Install bubblewrap"):
        play(["done"], tools="python")
