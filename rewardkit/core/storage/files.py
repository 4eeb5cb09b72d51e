"""Writing files that never look finished before they are, and reading them back."""

import errno
import gzip
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rewardkit.core.errors import InputError, RewardkitError
from rewardkit.core.storage import ownership

MANIFEST = "rewardkit.json"  # written last: a run that has it is finished
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_PERMISSION = (errno.EROFS, errno.EACCES, errno.EPERM)
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


def digest(value: Any) -> int:
    """A 64-bit hash that is the same in every process."""
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity, which it cannot hold, become null."""
    return json.dumps(_json_ready(value), ensure_ascii=False, indent=indent, default=str)


def _json_ready(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def explaining_disk_faults(place: Path | Callable[[], str]) -> Iterator[None]:
    """Turn a disk's error into one that names the cure. `place` is the path that is written, or gives a guess at it."""
    try:
        yield
    except RewardkitError:
        raise
    except Exception as error:
        # safetensors and tokenizers give the system's error only as text.
        quoted = re.search(r"\(os error (\d+)\)", str(error))
        code = int(quoted[1]) if quoted else getattr(error, "errno", None)
        file = getattr(error, "filename", None)
        if code in (*_NO_ROOM, errno.EIO):
            where = place if isinstance(place, Path) else file or place()
            cure = "Check the disk" if code == errno.EIO else "Make room"
            raise RewardkitError(
                f"cannot write {where} ({os.strerror(code)}). {cure}, and try again: what was saved is kept."
            ) from error
        if isinstance(place, Path) and code in _NO_PERMISSION + _BAD_PATH:
            raise InputError(f"cannot write {place} ({os.strerror(code)}). Choose another place.") from error
        if file and code in _NO_PERMISSION:
            raise InputError(f"cannot use {file} ({os.strerror(code)}). Check its permissions.") from error
        raise


def beside(path: Path, end: str = "partial") -> Path:
    return path.with_name(f".{path.name}.{end}")


def sync(*paths: Path) -> None:
    """Flush to the disk, or a power cut could keep a rename and lose the contents. It also reveals a full disk."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno in (*_NO_ROOM, errno.EIO):  # the others say that this disk has no such call
                raise
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file beside `path`, and rename it in when it is complete. In an output folder, it is recorded as ours."""
    partial = beside(path)
    try:
        with explaining_disk_faults(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            sync(partial)
            ownership.make_way(path, partial)
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing(path: Path) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with replacing(path) as partial, opener(partial, "wt", encoding="utf-8", errors="backslashreplace") as stream:
        yield stream


def apply_umask(*paths: Path) -> None:
    """Give files the mode that any new file gets. safetensors lets only the owner read what it writes."""
    umask = os.umask(0o077)
    os.umask(umask)
    for path in paths:
        with suppress(OSError):  # some mounts have no modes
            path.chmod(0o666 & ~umask)


def copy_model_file(source: Path, target: Path) -> None:
    """Weights are linked where the disk allows it. Other files are copied, so that an edit of one leaves the other."""
    with replacing(target) as partial:
        partial.unlink(missing_ok=True)
        if source.suffix == ".safetensors":
            with suppress(OSError):
                partial.hardlink_to(source.resolve())
        if not partial.exists():
            shutil.copyfile(source, partial)


def write_text(path: Path, text: str) -> None:
    with writing(path) as stream:
        stream.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_log(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a run's log. A run that is still training, or was killed, may have written part of one."""
    if not path.exists():
        return []
    with path.open("rb") as lines:
        try:
            return [json.loads(line) for line in lines if line.endswith(b"\n")]
        except ValueError as error:
            raise InputError(f"{path} is damaged. Copy it again.") from error


def check_version(stored: Any, supported: int, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so it is damaged or was not written by rewardkit.")
    if version > supported:
        raise InputError(f"{path} has format {version}, and this rewardkit reads up to {supported}. Upgrade rewardkit.")


def read_yaml(path: Path) -> Any:
    """YAML or JSON that a program wrote. What a person wrote is read by `documents.read_document`."""
    import yaml

    try:
        text = path.read_text(encoding="utf-8-sig")
        return json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"cannot read {path}: {reason}.") from error
