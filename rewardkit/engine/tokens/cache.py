"""A cache of tokenised texts, which processes and runs share through files.

An entry is the result of one call, such as a renderer's for one row. Its key is a hash of all that the call reads:
the tokenizer, the renderer's settings and the text. Rows are selected, truncated and counted afresh on every run, so
an entry cannot be stale, and one that is missing is just computed.
"""

import hashlib
import io
import json
import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from rewardkit.core.console import log
from rewardkit.core.storage.files import digest, replacing
from rewardkit.preference.disk_dataset import DiskDataset, chunks

T = TypeVar("T")
#: A file is a header with a checksum, and then a line for each entry: its key in hex, a space, and its value as JSON.
FORMAT_VERSION = 1
BYTES_IN_A_FILE = 1 << 25
_ACTIVE: ContextVar["TokenCache | None"] = ContextVar("token_cache", default=None)


class TokenCache:
    """Its entries lie in a temporary file. Only their keys are in memory."""

    def __init__(self, data_fingerprint: str) -> None:
        #: The name of the folder for its files. Each data set has one, so that a run reads only what it may need.
        self.name = f"{digest([FORMAT_VERSION, code_fingerprint(), data_fingerprint]):016x}"
        #: How many entries this process has computed.
        self.computed = 0
        self._lines = DiskDataset[bytes]()
        self._indices: dict[bytes, int] = {}
        self._files_seen: set[Path] = set()
        #: By id. The tokenizer is held too, so that no other object can take its id.
        self._tokenizers: dict[int, tuple[Any, str]] = {}

    def __len__(self) -> int:
        return len(self._lines)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, `cached` uses this cache, and tokenizers must not be changed."""
        try:
            with _using(self):
                yield
        finally:
            self._tokenizers.clear()

    def lookup(self, tokenizer: Any, inputs: Any, compute: Callable[[], T]) -> T:
        if id(tokenizer) not in self._tokenizers:
            self._tokenizers[id(tokenizer)] = (tokenizer, _tokenizer_fingerprint(tokenizer))
        try:
            key = _key([self._tokenizers[id(tokenizer)][1], inputs])
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a lambda among a template's variables
            return compute()
        if key in self._indices:
            return json.loads(self._lines[self._indices[key]].partition(b" ")[2])
        with _using(None):  # the calls inside need no entries of their own
            value = compute()
        self._add(key + b" " + json.dumps(value, separators=(",", ":")).encode())
        self.computed += 1
        return value

    def read(self, root: Path) -> None:
        """Add the entries of the files that it has not yet read or written."""
        for file in sorted(set((root / self.name).glob("*.tokens")) - self._files_seen):
            self._files_seen.add(file)
            if (lines := _checked_lines(file)) is None:
                log.warning(f"{file} is damaged, so what it held is tokenised again. It can be removed")
            for line in lines or ():
                self._add(line)

    def write(self, root: Path, start: int) -> None:
        """The entries from the `start`th on. Each file has a name of its own, so writers need no lock."""
        lines = (self._lines[index] for index in range(start, len(self)))
        for chunk in chunks(lines, BYTES_IN_A_FILE, weight=lambda line: len(line) / BYTES_IN_A_FILE):
            body = b"\n".join(chunk)
            file = root / self.name / f"{uuid.uuid4().hex}.tokens"
            with replacing(file) as partial:
                partial.write_bytes(_header(body) + b"\n" + body)
            self._files_seen.add(file)

    def _add(self, line: bytes) -> None:
        if self._indices.setdefault(line.partition(b" ")[0], len(self)) == len(self):
            self._lines.append(line)


def cached(tokenizer: Any, inputs: Callable[[], Any], compute: Callable[[], T]) -> T:
    """`compute()`, which gives JSON data and reads nothing but the tokenizer and `inputs()`."""
    active = _ACTIVE.get()
    # The code of a user's own class of tokenizer is in no fingerprint.
    if active is None or not type(tokenizer).__module__.startswith(("transformers.", "transformers_modules.")):
        return compute()
    return active.lookup(tokenizer, inputs(), compute)


@cache
def code_fingerprint() -> str:
    """Of this package's source, which can change without its version, and of the libraries that make tokens."""
    package = Path(__file__).parents[2]
    sources = [file.read_bytes() for file in sorted(package.rglob("*.py"))]
    return _key([sources, *map(metadata.version, ("transformers", "tokenizers", "jinja2"))]).decode()


@contextmanager
def _using(active: TokenCache | None) -> Iterator[None]:
    token = _ACTIVE.set(active)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def _key(inputs: Any) -> bytes:
    """The pickle is only hashed. Unlike JSON with sorted keys, it keeps all that a template could print."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=5)
    pickler.fast = True  # equal values give equal bytes, even if they are not the same object
    pickler.dump(inputs)
    return hashlib.blake2b(stream.getvalue(), digest_size=16).hexdigest().encode()


def _tokenizer_fingerprint(tokenizer: Any) -> str:
    """Of the files that it saves: vocabulary, special tokens, chat templates and any code of its own."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        contents = [(file.name, file.read_bytes()) for file in files]
    return _key([contents, type(tokenizer).__name__, tokenizer.split_special_tokens]).decode()


def _header(body: bytes) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, "checksum": hashlib.sha256(body).hexdigest()}).encode()


def _checked_lines(file: Path) -> list[bytes] | None:
    """None if the file is damaged."""
    with suppress(OSError):
        header, _, body = file.read_bytes().partition(b"\n")
        if header == _header(body):
            return body.split(b"\n")
    return None
