"""Running an untrusted program in bubblewrap: no network, no view of the user's files, and resource limits."""

import json
import os
import re
import selectors
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rewardkit.verifiers.code.metering import Meter, Usage, usages

MEGABYTE = 1 << 20
MAX_OUTPUT_BYTES = 16 * MEGABYTE
#: For one file, and for each folder that a program can write to.
MAX_FILE_BYTES = 128 * MEGABYTE
#: Processes and threads together.
MAX_TASKS = 128
_POLL_SECONDS = 0.05
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")


class SandboxError(Exception):
    """The program never started, through no fault of its own."""


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str
    #: The limit that ended the program, as words that follow "the program".
    stopped: str | None

    @property
    def failure(self) -> str | None:
        if self.stopped or self.status == 0:
            return self.stopped
        lines = [line[:500] for line in self.stderr.strip().splitlines()] or ["it gave no message"]
        errors = [line for line in lines if re.search(r"(?i:error|exception)\b.*:", line)]
        return f"ended with status {self.status}: {(errors or lines)[-1].strip()[:200]}"


@dataclass(frozen=True)
class Sandbox:
    #: The path of bubblewrap. With None, programs keep the limits of one process and are not confined at all.
    bwrap: str | None
    memory: int
    mounts: Sequence[str] = ()

    def run(
        self,
        command: str,
        folder: Path,
        *,
        timeout: float,
        stdin: str = "",
        keep: bool = False,
        renews: bool = False,
        as_init: bool = False,
    ) -> Outcome:
        """Run a shell command among the files of `folder`. What it writes is thrown away, unless `keep`.

        `timeout` is CPU time; with `renews`, it starts again whenever something is printed on stdout.
        With `as_init`, the command is process 1, and no shell stays behind with its descriptors.
        """
        try:
            with ExitStack() as stack:
                stdin_file = stack.enter_context(tempfile.TemporaryFile())
                stdin_file.write(stdin.encode(errors="replace"))
                stdin_file.seek(0)
                if not self.bwrap and not keep:
                    copy = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                    folder = Path(shutil.copytree(folder, Path(copy, "job"), symlinks=True))
                meter = Meter(timeout, renews)
                script = self._script(command, meter, stdin_file.fileno(), as_init)
                return self._run(script, folder, meter, stdin_file.fileno(), keep)
        except OSError as error:
            raise SandboxError(str(error)) from error

    def _run(self, script: str, folder: Path, meter: Meter, stdin: int, keep: bool) -> Outcome:
        info_reader, info_writer = os.pipe()
        # The shell signals on this pipe that setup is done. On stdout, the program could consume that signal first.
        start_reader, start_writer = os.pipe()
        with open(info_reader, "rb") as info, open(start_reader, "rb", buffering=0) as start:
            try:
                process = subprocess.Popen(
                    [*self._bwrap_command(folder, keep, info_writer), "/bin/sh", "-c", script],
                    stdin=start_writer,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=folder,
                    env=self._environment(folder),
                    pass_fds=[stdin, info_writer] if self.bwrap else [stdin],
                    start_new_session=True,
                )
            finally:
                os.close(info_writer)
                os.close(start_writer)
            with process:
                init_pid = None
                try:
                    init_pid = json.loads(info.read() or "{}").get("child-pid")
                    has_started = start.read(1)
                    stdout, stderr, stopped = self._watch(process, init_pid, meter)
                finally:
                    self._kill(process, init_pid)
        if not has_started:
            raise SandboxError(stderr.decode(errors="replace").strip()[-300:] or f"it {stopped or 'did not start'}")
        return Outcome(process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"), stopped)

    def _bwrap_command(self, folder: Path, keep: bool, info_fd: int) -> list[str]:
        if not self.bwrap:
            return []
        supported = _options_of(self.bwrap)
        # As process 1, the shell cannot be reaped until all else in the sandbox is dead.
        arguments = [self.bwrap, "--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session"]
        arguments += ["--cap-drop", "ALL"]
        arguments += ["--unshare-user", "--disable-userns"] if "--disable-userns" in supported else []
        arguments += ["--info-fd", str(info_fd), "--proc", "/proc", "--dev", "/dev"]
        for scratch in ("/tmp", "/dev/shm", "/job"):
            arguments += [*(["--size", str(MAX_FILE_BYTES)] if "--size" in supported else []), "--tmpfs", scratch]
        readable = [*_SYSTEM, *map(str, Path("/etc").glob("java*")), *_interpreter_paths(), *self.mounts]
        anchors = _anchors(readable)
        arguments += [word for anchor in anchors for word in ("--tmpfs", anchor)]
        for path in readable:
            arguments += ["--ro-bind-try", path, path]
        arguments += [word for anchor in anchors for word in ("--remount-ro", anchor)]
        if keep:
            arguments += ["--bind", str(folder), "/job"]
        else:
            # Links, because binding each file would follow, on the host, a link that the build left there.
            arguments += ["--ro-bind", str(folder), "/program"]
            for name in os.listdir(folder):
                arguments += ["--symlink", f"/program/{name}", f"/job/{name}"]
        return [*arguments, "--chdir", "/job", "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/"]

    def _script(self, command: str, meter: Meter, stdin: int, as_init: bool) -> str:
        """The shell script that sets the kernel's limits, signals the start, and runs `command`."""
        # The limit is on data, not on addresses, of which Node and Java reserve far more than they use.
        steps = ["set -e", "ulimit -c 0", f"ulimit -f {MAX_FILE_BYTES // 512}"]
        steps += [f"ulimit -d {self.memory // 1024}"] if sys.platform == "linux" else []
        if not self.bwrap:  # in case we are killed first
            steps.append(f"ulimit -t {int(meter.wall_limit)}")
        elif tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14):
            # Older kernels would count the user's other processes too. Root is exempt, and has only `_excess`.
            steps.append(f"ulimit -u {2 * MAX_TASKS} 2>/dev/null || ulimit -p {2 * MAX_TASKS}")
        program = shlex.quote(shlex.split(command)[0])
        steps.append(f"command -v {program} >/dev/null || {{ echo there is no command {program} >&2; exit 127; }}")
        steps += ["printf + >&0", f"exec </dev/fd/{stdin}"]
        return "\n".join([*steps, f"exec {command}" if as_init else f"/bin/sh -c {shlex.quote(command)}", "exit"])

    def _environment(self, folder: Path) -> dict[str, str]:
        tools = [os.path.dirname(sys.executable), *(f"{path}{end}" for path in self.mounts for end in ("/bin", ""))]
        return {
            "PATH": os.pathsep.join([*tools, "/usr/local/bin", "/usr/bin", "/bin"]),
            "HOME": "/tmp" if self.bwrap else str(folder),
            "LANG": "C.UTF-8",
            "PYTHONUTF8": "1",
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
        }

    def _watch(
        self, process: subprocess.Popen[bytes], init_pid: int | None, meter: Meter
    ) -> tuple[bytes, bytes, str | None]:
        assert process.stdout and process.stderr
        stdout = bytearray()
        stderr = bytearray()
        stopped = None
        next_poll = time.monotonic() + _POLL_SECONDS
        with selectors.DefaultSelector() as pipes:
            pipes.register(process.stdout, selectors.EVENT_READ, stdout)
            pipes.register(process.stderr, selectors.EVENT_READ, stderr)
            while not stopped:
                ended = process.poll() is not None
                ready = pipes.select(0 if ended else _POLL_SECONDS if pipes.get_map() else 0.001)
                if ended and not ready:
                    break
                for pipe, _ in ready:
                    pipe.data.extend(chunk := os.read(pipe.fd, MEGABYTE))
                    if not chunk:
                        pipes.unregister(pipe.fd)
                if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
                    stopped = f"printed more than {MAX_OUTPUT_BYTES // MEGABYTE} MB"
                elif not ended and time.monotonic() > next_poll:
                    processes = (
                        usages(Path(f"/proc/{init_pid}/root/proc")) if init_pid else usages(Path("/proc"), process.pid)
                    )
                    stopped = meter.excess(processes, printed=len(stdout))
                    if init_pid and not stopped:
                        stopped = self._excess(processes)
                    next_poll = time.monotonic() + _POLL_SECONDS
        return bytes(stdout), bytes(stderr), stopped

    def _excess(self, processes: list[Usage]) -> str | None:
        """The exceeded limit on all processes together, or None. The kernel's limits are for each process."""
        if sum(usage.threads for usage in processes) > MAX_TASKS:
            return f"started more than {MAX_TASKS} processes and threads"
        if sum(usage.memory for usage in processes) > self.memory:
            return f"used more than {self.memory // MEGABYTE} MB of memory"
        return None

    def _kill(self, process: subprocess.Popen[bytes], init_pid: int | None) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if not init_pid:
                os.killpg(process.pid, signal.SIGKILL)
            elif process.poll() is None:
                os.kill(init_pid, signal.SIGKILL)
        process.wait()


def _anchors(readable: list[str]) -> list[str]:
    """The folders in /tmp that lead to a read-only path. A program could swap any that is not a mount."""
    tops = {Path(*parts[:3]) for path in readable if (parts := Path(path).parts)[:2] == ("/", "tmp")}
    return [str(top) for top in sorted(tops) if not any(map(top.is_relative_to, readable))]


@cache
def _options_of(bwrap: str) -> list[str]:
    return subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout.split()


@cache
def _interpreter_paths() -> list[str]:
    """What this Python needs, and not whole prefixes: one may be the user's project or home."""
    prefixes = [Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_exec_prefix)]
    link = Path(sys.executable)
    links = [link]
    while link.is_symlink():
        links.append(link := Path(os.path.normpath(link.parent / link.readlink())))
    prefixes += [link.parent.parent for link in (link, link.resolve())]
    paths = [prefix / part for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
    paths += [link for link in links if link.parent not in paths]
    return [str(path) for path in dict.fromkeys(paths) if not any(map(path.is_relative_to, _SYSTEM))]
