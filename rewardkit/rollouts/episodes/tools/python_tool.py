"""The built-in `python` tool: a script in the sandbox of the `code` verifier."""

import asyncio
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from rewardkit.core.errors import InfrastructureError, InputError
from rewardkit.rollouts.episodes.tools.calls import ToolError
from rewardkit.verifiers.code.sandbox import MEGABYTE, Outcome, Sandbox, SandboxError
from rewardkit.verifiers.workers import cores

MEMORY = 1024 * MEGABYTE
_PROBE_SECONDS = 60


class PythonTool:
    def __init__(self, timeout: float) -> None:
        """`timeout` is CPU time, so a busy machine fails nothing."""
        self.timeout = timeout
        self._slots = asyncio.Semaphore(cores())
        self._sandbox = Sandbox(shutil.which("bwrap"), MEMORY)
        try:
            if not self._sandbox.bwrap:
                raise SandboxError("bwrap is not on the PATH")
            if failure := self._run("pass", _PROBE_SECONDS).failure:
                raise SandboxError(f"Python {failure}")
        except SandboxError as error:
            raise InputError(
                f"the `python` tool has no working sandbox: {error}. Install bubblewrap (`apt-get install "
                "bubblewrap`); it needs Linux with user namespaces, which a container may forbid."
            ) from None

    async def python(self, code: str) -> str:
        """Run a Python script, and return what it prints. Nothing is kept between calls, and there is no network.

        Args:
            code: The script.
        """
        try:
            async with self._slots:
                outcome = await asyncio.to_thread(self._run, code, self.timeout)
        except SandboxError as error:
            raise InfrastructureError(f"the sandbox failed: {error}") from error
        output = (outcome.stdout + outcome.stderr).rstrip()
        if outcome.failure:
            cause = outcome.stopped or f"ended with status {outcome.status}"
            raise ToolError(f"the script {cause}\n{output}".rstrip())
        return output or "The script printed nothing."

    def _run(self, code: str, timeout: float) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="rewardkit-") as folder:
            Path(folder, "main.py").write_text(code, encoding="utf-8")
            return self._sandbox.run(f"{shlex.quote(sys.executable)} -s main.py", Path(folder), timeout=timeout)
