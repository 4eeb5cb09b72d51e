"""Whether the program in a response passes the row's tests."""

import json
import marshal
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.settings import PathText
from rewardkit.core.types import Sample, Score, as_messages
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.code.blocks import code_blocks, likely_program, without_quotes
from rewardkit.verifiers.code.harness.conventions import COLLECTED, COLLECTED_TEXT, LEETCODE_NODES, PRELUDE
from rewardkit.verifiers.code.harness.outputs import same_text
from rewardkit.verifiers.code.program_tests import Calls, Cases, UnitTests, find_tests, stated_tolerance
from rewardkit.verifiers.code.sandbox import MEGABYTE, Outcome, Sandbox, SandboxError
from rewardkit.verifiers.workers import cores

BUILD_SECONDS = 60
_PYTHON = f"{shlex.quote(sys.executable)} -s"
_WITH_PRELUDE = f"{_PYTHON} -c " + shlex.quote(f"{PRELUDE}\nexec(compile(open('main.py').read(), 'main.py', 'exec'))")
_HARNESS = Path(__file__).with_name("harness")
_SANDBOX_HINT = (
    "Install bubblewrap (`apt-get install bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge "
    "bubblewrap`); it needs Linux with user namespaces, which a container may forbid. Or set "
    "`unsafe_run_without_sandbox: true` to let model-written code read, change and send all that you can."
)


class Code(Verifier):
    """Runs the response's code in a sandbox, and scores it by the row's tests."""

    kind: ClassVar[str] = "code"
    timeout: float = Field(10, gt=0, le=86400, description="CPU seconds for all unit tests, or for one input or call.")
    memory_mb: int = Field(1024, ge=64, description="Megabytes of memory for one run of the program.")
    partial: bool = Field(False, description="Score the fraction of tests passed, instead of all or nothing.")
    run: str | None = Field(None, description="The shell command that runs a program which is not Python.")
    build: str | None = Field(None, description="A shell command to run once before `run`.")
    file: str | None = Field(None, pattern=r"^\w[\w.-]*$", description="The name under which `run` finds the code.")
    mounts: list[PathText] = Field([], description="Folders that programs may read, such as a compiler's.")
    unsafe_run_without_sandbox: bool = Field(False, description="Run model-written code with all your rights.")

    @model_validator(mode="after")
    def _check_commands(self) -> Self:
        if self.run is None:
            self.refuse_unused(["build", "file"], "without `run`")
        elif not self.file:
            raise ValueError("`run` needs `file`, the name to save the code under, such as main.cpp.")
        if any(command is not None and not shlex.split(command) for command in (self.run, self.build)):
            raise ValueError("`run` and `build` cannot be empty. Give a command, or remove the setting.")
        return self

    def builder(self, origin: Origin) -> Builder:
        self.mounts = [os.path.abspath(origin.locate(path)) for path in self.mounts]
        if missing := [path for path in self.mounts if not os.path.exists(path)]:
            raise InputError(f"`mounts` names {missing[0]}, which does not exist. Correct or remove it.")
        try:
            if failure := self._probe(f"{_PYTHON} -c pass").failure:
                raise SandboxError(f"Python {failure}")
        except SandboxError as error:
            raise InputError(f"the `code` verifier has no working sandbox: {error}. {_SANDBOX_HINT}") from None
        for program in [shlex.split(command)[0] for command in (self.build, self.run) if command]:
            is_built = self.build and "/" in program and not os.path.isabs(program)
            if not is_built and self._probe(f"command -v {shlex.quote(program)}").failure:
                raise InputError(f"the sandbox has no command {program}. Install it, or add its folder to `mounts`.")
        return super().builder(origin)

    def threads(self) -> int:
        return cores()

    def check(self, sample: Sample) -> Score:
        try:
            tests = find_tests(sample)
            if isinstance(tests, Cases):
                return self._cases(sample, tests)
            return self._unit_tests(sample, tests)
        except (SandboxError, OSError) as fault:
            return Score(None, f"the sandbox failed: {fault}")

    def _unit_tests(self, sample: Sample, tests: UnitTests | Calls) -> Score:
        if self.run:
            raise InputError("unit tests are Python, and `run` is set. Remove it, or give input/output cases")
        prompt = _prompt_text(sample)
        prompt_blocks = code_blocks(prompt, "main.py")
        if isinstance(starter := sample.meta.get("starter_code"), str) and starter.strip() not in prompt:
            prompt_blocks.append(starter)
        job: dict[str, Any]
        if isinstance(tests, Calls):
            job = {"function": tests.function, "calls": tests.calls, "tolerance": stated_tolerance(prompt)}
            is_leetcode = True
        else:
            job = {"tests": tests.source, "entry_point": tests.entry_point}
            is_leetcode = (
                "Solution(" in f"{tests.source} {tests.entry_point}" or "class Solution" in f"{prompt}{starter}"
            )
        if is_leetcode:
            prompt_blocks.insert(0, LEETCODE_NODES)
        job |= {"prompt_blocks": prompt_blocks, "has_prelude": is_leetcode}
        response = sample.answer
        code = {"response": response, "blocks": code_blocks(response, "main.py"), "prompt_blocks": prompt_blocks}
        with _harness_folder() as folder:
            # The program can read this folder. The tests go by stdin, which its process does not keep.
            (folder / "response.json").write_text(json.dumps(code))
            outcome = self._sandbox().run(
                f"{_PYTHON} -m _harness",
                folder,
                timeout=self.timeout,
                stdin=json.dumps(job),
                renews=isinstance(tests, Calls),
                as_init=True,
            )
        return self._from_report(outcome)

    def _from_report(self, outcome: Outcome) -> Score:
        """Score the tester's events. Only it can write to stdout, and it sends `planned` before the response loads."""
        events = [json.loads(line) for line in outcome.stdout.split("\n")[:-1]]
        latest = {name: value for event in events for name, value in event.items()}
        if "bad_tests" in latest:
            raise InputError(latest["bad_tests"])
        if "planned" not in latest:
            raise SandboxError(f"before the response's code was loaded, Python {outcome.failure or 'ended'}")
        failed = {event["test"]: event["error"] for event in events if event.get("error")}
        passed = len({event["test"] for event in events if "test" in event} - failed.keys())
        failure = next(iter(failed.values()), latest.get("aborted"))
        if not failure and "checks" not in latest:
            failure = f"the program {outcome.failure or 'exited'}, with tests still to run"
        if not failure and not latest["checks"]:
            if latest["consulted"]:  # as when they loop over an empty result
                return Score(None, "the tests ran no check on what the program gave", response_fault=True)
            raise InputError("the tests ran no check. Call the function that holds them, or start its name with `test`")
        if not failure and not latest["planned"]:  # the text as a whole was the test
            passed = 1
        if not failure and passed < latest["planned"]:
            failure = "the others never ran"
        return self._score(passed, max(latest["planned"], passed + bool(failure)), failure)

    def _cases(self, sample: Sample, tests: Cases) -> Score:
        file = self.file or "main.py"
        blocks = without_quotes(code_blocks(sample.answer, file))
        if not blocks:
            return self._score(0, len(tests.cases), "the response holds no code")
        with _folder() as folder:
            (folder / file).write_bytes(self._program(blocks, file).encode(errors="replace") + b"\n")
            if not self.build:
                return self._run_cases(sample, tests, folder)
            if failure := self._sandbox().run(self.build, folder, timeout=BUILD_SECONDS, keep=True).failure:
                return self._score(0, len(tests.cases), f"the build {failure}")
            try:
                return self._run_cases(sample, tests, folder)
            except SandboxError as fault:  # the response decides what the build leaves
                return Score(None, f"what was built could not be run: {fault}", response_fault=True)

    def _program(self, blocks: list[str], file: str) -> str:
        if len(blocks) == 1 or not file.endswith(".py"):
            return likely_program(blocks)
        with _harness_folder() as folder:  # even parsing a hostile text can take all memory
            command = f"{_PYTHON} -m _harness.assembly"
            outcome = self._sandbox().run(command, folder, timeout=self.timeout, stdin=json.dumps(blocks))
        return likely_program(blocks) if outcome.failure else outcome.stdout

    def _run_cases(self, sample: Sample, tests: Cases, folder: Path) -> Score:
        command = self.run or (_WITH_PRELUDE if tests.is_livecodebench else f"{_PYTHON} main.py")
        tolerance = stated_tolerance(_prompt_text(sample))
        passed = 0
        failures = []
        for number, case in enumerate(tests.cases, 1):
            outcome = self._sandbox().run(command, folder, timeout=self.timeout, stdin=case.stdin)
            if not outcome.failure and same_text(outcome.stdout, case.stdout, tolerance, tests.is_livecodebench):
                passed += 1
                continue
            failure = outcome.failure or f"printed {outcome.stdout[:60]!r}, not {case.stdout[:60]!r}"
            failures.append(f"on input {number} the program {failure}")
            if outcome.stopped:  # or one endless loop would cost the time limit for every input
                break
        return self._score(passed, len(tests.cases), failures[0] if failures else None)

    def _score(self, passed: int, total: int, failure: str | None) -> Score:
        fraction = passed / total
        reason = failure and f"{passed} of {total} tests passed: {failure}".encode(errors="replace").decode()
        return Score(fraction if self.partial else float(not failure), reason, parts={"tests_passed": fraction})

    def _sandbox(self) -> Sandbox:
        bwrap = None if self.unsafe_run_without_sandbox else shutil.which("bwrap")
        if not bwrap and not self.unsafe_run_without_sandbox:
            raise SandboxError("bwrap is not on the PATH")
        return Sandbox(bwrap, self.memory_mb * MEGABYTE, self.mounts)

    def _probe(self, command: str) -> Outcome:
        with _folder() as folder:
            return self._sandbox().run(command, folder, timeout=BUILD_SECONDS)


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rewardkit-", ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextmanager
def _harness_folder() -> Iterator[Path]:
    with _folder() as folder:
        (folder / "_harness").mkdir()
        for name, content in _harness_files().items():
            (folder / "_harness" / name).write_bytes(content)
        yield folder


@cache
def _harness_files() -> dict[str, bytes]:
    """As bytecode, since compiling it would take longer than most tests."""
    header = MAGIC_NUMBER + bytes(12)
    files = {COLLECTED: COLLECTED_TEXT.encode()}
    for path in _HARNESS.glob("*.py"):
        files[f"{path.stem}.pyc"] = header + marshal.dumps(compile(path.read_bytes(), f"<{path.name}>", "exec"))
    return files


def _prompt_text(sample: Sample) -> str:
    turns = as_messages(sample.prompt, "user")
    return str(turns[-1].get("content") or "") if turns else ""
