"""Which files of an output folder a command wrote. Only those are ever deleted; any other in the way is set aside."""

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from rewardkit.core.console import is_main_process, log

FORMAT_VERSION = 1
LEDGER_SUFFIX = ".files"
#: Hidden, so that neither a reader of data nor a loader of models looks into it.
SET_ASIDE = ".set-aside"
#: The fingerprint of a file that is ours whatever it holds, as it is appended to.
GROWING = "growing"
_BLOCK_BYTES = 1 << 12
_TEMPORARY_NAME = re.compile(r"\.(.+)\.(old|going)\.partial")
_owned: ContextVar[dict[Path, "Ledger"] | None] = ContextVar("owned", default=None)


def sampled_blocks(file: Path) -> Iterator[bytes]:
    """All of a file of up to 1 MiB. Of a larger one, blocks spread over it, as reading whole weights would be slow."""
    with file.open("rb") as stream:
        size = file.stat().st_size
        for start in range(0, size, max(_BLOCK_BYTES, size // 256)):
            stream.seek(start)
            yield stream.read(_BLOCK_BYTES)


def fingerprint(file: Path) -> str:
    """A hash of the file's size and sampled content. Of a ledger, only of its first line, which has its id."""
    if file.suffix == LEDGER_SUFFIX:
        content = file.read_bytes().partition(b"\n")[0]
    else:
        content = b"%d " % file.stat().st_size + b"".join(sampled_blocks(file))
    return hashlib.blake2b(content, digest_size=8).hexdigest()


class Ledger:
    """A header, and then a line [name, fingerprint] for each file. A line is added before its file gets its name."""

    def __init__(self, folder: Path, kind: str) -> None:
        """Each `kind` of output has its own ledger, so that two of them can share a folder."""
        self.folder = Path(os.path.abspath(folder))
        self.kind = kind
        self.path = self.folder / ledger_name(kind)

    def entries(self) -> dict[Path, set[str]]:
        """Each fingerprint that each file has had. A line that cannot be read proves nothing, and is passed over."""
        entries = defaultdict(set)
        for line in self.path.read_bytes().splitlines()[1:] if self.path.exists() else ():
            with suppress(ValueError, TypeError):
                name, recorded = json.loads(line)
                if not os.path.isabs(name) and ".." not in Path(name).parts:
                    entries[self.folder / name].add(recorded)
        return dict(entries)

    def owns(self, file: Path, now_at: Path | None = None) -> bool:
        """Whether the file is recorded, and unchanged. `now_at` is where it lies while its folder is renamed."""
        return is_unchanged(now_at or file, self.entries().get(Path(os.path.abspath(file)), set()))

    def add(self, fingerprints: Mapping[Path, str]) -> None:
        if not self.path.exists() or not self.path.stat().st_size:
            self._begin()
        lines = ([os.path.relpath(file, self.folder), recorded] for file, recorded in fingerprints.items())
        # The line break comes first, so that a line which a kill cut short spoils no other.
        self._append("".join(f"\n{json.dumps(line)}" for line in lines))

    def make_way(self, fingerprints: Mapping[Path, str]) -> None:
        """Before files are written: record them, and set aside whatever else has their names."""
        entries = self.entries()
        set_aside(
            file
            for file, new in fingerprints.items()
            if not is_unchanged(file, entries.get(Path(os.path.abspath(file)), set()) | ({new} - {GROWING}))
        )
        self.add(fingerprints)

    def forget(self) -> None:
        """Keep only the header."""
        os.truncate(self.path, len(self.path.read_bytes().partition(b"\n")[0]))

    def _begin(self) -> None:
        header = json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex})
        self.folder.mkdir(parents=True, exist_ok=True)
        self._append(header)
        self.join_parent()

    def join_parent(self, now_at: Path | None = None) -> None:
        """Record this ledger in an enclosing one of its kind, so that a stage goes when its run is replaced."""
        parent = ledger_of(self.folder)
        if parent and parent.kind == self.kind:
            parent.add({self.path: fingerprint(now_at or self.path)})

    def _append(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(text)


def ledger_name(kind: str) -> str:
    return f"rewardkit-{kind}{LEDGER_SUFFIX}"


def is_unchanged(file: Path, fingerprints: set[str]) -> bool:
    if not fingerprints or file.is_symlink() or not file.is_file():
        return False
    return GROWING in fingerprints or fingerprint(file) in fingerprints


@contextmanager
def scope() -> Iterator[None]:
    """Wrap one command, so that it does not own what another writes into its folder, as from a callback."""
    token = _owned.set({})
    try:
        yield
    finally:
        _owned.reset(token)


def own(folder: Path, kind: str) -> Ledger:
    """From here on, what this command writes in `folder` is recorded. Nothing is written yet."""
    ledger = Ledger(folder, kind)
    if (owned := _owned.get()) is not None and is_main_process():
        owned[ledger.folder] = ledger
    return ledger


def _enclosing_ledgers(path: Path) -> list[Ledger]:
    """This command's ledgers above `path`, the innermost first."""
    owned = _owned.get() or {}
    return [owned[folder] for folder in path.parents if folder in owned]


def ledger_of(path: Path) -> Ledger | None:
    """The nearest ledger above `path`. None outside this command's folders, and for work in progress."""
    path = Path(os.path.abspath(path))
    for owned in _enclosing_ledgers(path)[:1]:
        between = path.relative_to(owned.folder).parts
        if any(part.startswith(".") and part.endswith(".partial") for part in between):
            return None
        inner = (Ledger(folder, owned.kind) for folder in path.parents[: len(between) - 1])
        return next((ledger for ledger in inner if ledger.path.exists()), owned)
    return None


def make_way(path: Path, content: Path) -> None:
    """Record the file `content`, before it takes the name `path`, and set aside a stranger's file of that name."""
    if ledger := ledger_of(path):
        ledger.make_way({path: GROWING if path.suffix == ".unfinished" else fingerprint(content)})


def remove(files: Iterable[Path]) -> None:
    """Delete our files, and set the rest aside. Outside this command's folders, the user named each as an output."""
    unknown = []
    for file in files:
        ledger = ledger_of(file)
        if ledger and not ledger.owns(file):
            unknown.append(file)
        else:
            file.unlink(missing_ok=True)
    set_aside(unknown)


def set_aside(files: Iterable[Path]) -> None:
    """Move those that exist to a new folder in the command's output, and say so."""
    present = {file: _final_path(file) for file in files if os.path.lexists(file)}
    if not present:
        return
    first = next(iter(present.values()))
    ledgers = _enclosing_ledgers(first)
    root = ledgers[-1].folder if ledgers else Path(os.path.commonpath([name.parent for name in present.values()]))
    folder = root / SET_ASIDE / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    for file, name in present.items():
        target = folder / name.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)
    others = f" and {len(present) - 1:,} other files" if len(present) > 1 else ""
    log.warning(
        f"{first}{others} stood in the way, and may not be rewardkit's, so nothing was deleted. "
        f"Look in {folder}, and remove what you do not need"
    )


def _final_path(file: Path) -> Path:
    """The path without the temporary names that folders have while they are replaced or removed."""
    parts = Path(os.path.abspath(file)).parts
    return Path(*(match[1] if (match := _TEMPORARY_NAME.fullmatch(part)) else part for part in parts))
