"""The results folder. A result counts only while the code, packages and device that gave it are unchanged."""

import hashlib
import json
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STACK = ("torch", "triton", "transformers", "accelerate", "peft")


def describe_device(rehearse):
    """None if a GPU is needed and there is none."""
    if rehearse:
        return "CPU rehearsal with tiny shapes"
    import torch

    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def versions(*extras):
    """Of Python, the stack, and those of the `extras` that are installed."""
    installed = {"Python": platform.python_version()}
    for package in (*STACK, *extras):
        with suppress(metadata.PackageNotFoundError):
            installed[package] = metadata.version(package)
    return installed


def describe_versions(packages):
    return ", ".join(f"{package} {version}" for package, version in packages.items())


def fingerprint(folders, *conditions):
    """Of the source files' contents, as a copy of a checkout has other paths and times, and may have no history."""
    digest = hashlib.sha256(json.dumps(conditions).encode())
    for folder in folders:
        for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.jinja")]):
            digest.update(file.relative_to(folder).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()[:12]


class Results:
    """Each case's latest result: a dict whose `status` is passed, failed or skipped."""

    def __init__(self, folder, fingerprints):
        """`fingerprints` has an entry for each case."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._fingerprints = fingerprints
        self._file = self.folder / "results.json"
        self._stored = json.loads(self._file.read_text()) if self._file.exists() else {}

    def get(self, case):
        result = self._stored.get(case)
        return result if result and result["fingerprint"] == self._fingerprints[case] else None

    def status(self, case):
        if result := self.get(case):
            return result["status"]
        return "out of date" if case in self._stored else "not run"

    def pending(self, cases):
        return [case for case in cases if not self.get(case)]

    def add(self, case, result):
        self._stored[case] = {**result, "fingerprint": self._fingerprints[case]}
        self._save()

    def discard(self, cases):
        for case in cases:
            self._stored.pop(case, None)
        self._save()

    def _save(self):
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps(self._stored, indent=1))
        partial.replace(self._file)
