"""Tokenising a run's data once: each process does a part, and they exchange the results through the disk."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.storage.output_lock import current, work_path
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.settings import TrainSettings
from rewardkit.engine.tokens.cache import TokenCache
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

T = TypeVar("T")
#: Turns rows into samples, and counts those that it drops or truncates.
Encoder = Callable[[Iterable[Row], DropCounts], Iterable[T]]


class SharedTokens:
    """The cache is the user's `token_cache`, or else lies beside the checkpoints, and goes when they do.

    Nothing may be stored there before the run has begun. Until then, processes exchange their parts in a hidden work
    folder, like the run's lock. A dry run has none, so it shares the work only with a `token_cache`.
    """

    def __init__(self, settings: TrainSettings, folder: RunFolder, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self.cache = TokenCache(folder.fingerprint)
        self.is_temporary = settings.token_cache is None
        self.root = Path(settings.token_cache or folder.path / "checkpoints" / "tokens")
        command = current.get()  # it knows the run that this one may be a stage of
        if not self.is_temporary and command and any(map(self.root.resolve().is_relative_to, command.runs)):
            raise InputError("`token_cache` lies in the output folder. Choose another place for it.")
        self.work_folder = None if settings.dry_run else work_path(folder.path, "tokens.partial", is_folder=True)
        if not (self.is_temporary and settings.overwrite):
            self.cache.read(self.root)
        #: How many of the cache's entries `root` holds.
        self._stored = len(self.cache)

    def encode(self, encoder: Encoder[T], rows: DiskDataset[Row], drop_counts: DropCounts) -> DiskDataset[T]:
        """Every process runs `encoder` on all rows, with tokens from the cache. So each gets what one alone would."""
        exchange = self.work_folder if self.is_temporary else self.root
        with self.cache.in_use():
            if self.distributed.size > 1 and exchange and len(rows):
                self._share(encoder, rows, DropCounts(skips_bad_rows=drop_counts.skips_bad_rows), exchange)
            samples = DiskDataset(encoder(rows, drop_counts))
        if not self.is_temporary:
            self._store()
        return samples

    def save(self) -> None:
        """Store what is new. Every process calls it, once the run has begun."""
        self._store()
        self._remove_work_folder()
        log.info(f"tokens: {len(self.cache):,} texts, of which this process tokenised {self.cache.computed:,}")

    def _share(self, encoder: Encoder[T], rows: DiskDataset[Row], uncounted: DropCounts, exchange: Path) -> None:
        distributed = self.distributed
        start = len(self.cache)
        local_rows = (rows[index] for index in range(distributed.rank, len(rows), distributed.size))
        try:
            with distributed.failing_together():
                # The pass over all rows raises this again, on every process and for the data's first bad row.
                with suppress(InputError):
                    for _ in encoder(local_rows, uncounted):
                        pass
                self.cache.write(exchange, start)
            self.cache.read(exchange)
            distributed.wait()
        finally:
            self._remove_work_folder()
        distributed.wait()
        if not self.is_temporary:
            self._stored = len(self.cache)

    def _store(self) -> None:
        with self.distributed.failing_together():
            if self.distributed.is_main:
                self.cache.write(self.root, self._stored)
        self._stored = len(self.cache)

    def _remove_work_folder(self) -> None:
        if self.work_folder and self.distributed.is_main:
            shutil.rmtree(self.work_folder, ignore_errors=True)
