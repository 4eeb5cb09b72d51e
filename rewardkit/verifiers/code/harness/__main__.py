"""Splits into the tester and the runner, before anything secret is in memory."""

import ctypes
import os
import signal
import sys
from functools import partial
from importlib.machinery import FileFinder

_PR_SET_DUMPABLE = 4


def main() -> None:
    # The working folder is the response's to write, and holds only a link to this package.
    package = sys.modules[__package__]
    package.__path__ = [os.path.realpath(package.__path__[0])]
    del sys.path[0]
    from .runner import serve
    from .tester import test

    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
    is_sandboxed = os.getpid() == 1
    mounted = os.listdir("/tmp") if is_sandboxed else []
    _set_traceable(False)
    requests = os.pipe()
    answers = os.pipe()
    if os.fork() == 0:
        os.close(requests[1])
        os.close(answers[0])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the tests
        os.dup2(2, 1)  # the report
        _set_traceable(True)
        if is_sandboxed and _can_read_tester():
            sys.exit("this kernel does not keep the tests' memory from the program")
        serve(requests[0], answers[1])
    else:
        os.close(requests[0])
        os.close(answers[1])
        # Process 1 gets only the signals that it handles.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if is_sandboxed:
            sys.path_importer_cache.clear()
            sys.path_hooks.insert(0, partial(_skip_writable, mounted))
        test(answers[0], requests[1])
    os._exit(0)  # without waiting for threads that were left running


def _set_traceable(allowed: bool) -> None:
    """Without this flag, Linux refuses ptrace and the process's memory and descriptors in /proc to its own user."""
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(allowed)):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def _can_read_tester() -> bool:
    try:
        os.close(os.open("/proc/1/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def _skip_writable(mounted: list[str], folder: str) -> FileFinder:
    """Tests often put their working folder on `sys.path`, where the response could leave a `fractions.py`."""
    top, _, rest = os.path.abspath(folder).lstrip("/").partition("/")
    is_writable = top in ("job", "dev", "proc") or (top == "tmp" and rest.partition("/")[0] not in mounted)
    if is_writable or ".." in folder.split("/"):
        return FileFinder(folder)  # with no loaders
    raise ImportError  # on to the usual hooks


if __name__ == "__main__":
    main()
