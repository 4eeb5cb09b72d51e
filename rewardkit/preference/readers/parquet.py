"""Records out of a Parquet file."""

import json
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError, first_line
from rewardkit.preference import limits
from rewardkit.preference.readers import arrow_nulls, opening
from rewardkit.preference.rows import Records

#: Small, as a batch is decompressed before its size is known.
BATCH_SIZE = 16
BYTES_PER_VALUE = 8


def read(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    with opening.open_bytes(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=opening.CHUNK, pre_buffer=False)
            yield from arrow_nulls.restored(_rows(file, path), _features(file, path), json_is_text=True)
        except MemoryError:
            raise
        except pyarrow.ArrowException as error:
            raise InputError(f"{path} is not a whole Parquet file ({first_line(error)}). Copy it again.") from error


def _features(file: Any, path: Path) -> dict[str, Any]:
    """What `datasets` recorded of the columns, if it wrote the file."""
    metadata = file.schema_arrow.metadata or {}
    try:
        return json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} has damaged metadata ({first_line(error)}). Copy it again.") from error


def _rows(file: Any, path: Path) -> Records:
    stored = path.stat().st_size
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    limits.check_expansion(path, stored, sum(chunk.total_uncompressed_size for chunk in chunks))
    max_ratio = limits.MAX_EXPANSION_WITH_REPEATS
    limits.check_expansion(path, stored, BYTES_PER_VALUE * sum(chunk.num_values for chunk in chunks), max_ratio)
    may_be_deep = any(chunk.path_in_schema.count(".") >= limits.MAX_DEPTH for chunk in chunks)
    row_number = 0
    decompressed = 0
    for batch in file.iter_batches(batch_size=BATCH_SIZE, use_threads=False):
        size = batch.get_total_buffer_size()
        limits.check_expansion(path, stored, decompressed := decompressed + size, max_ratio)
        for index in range(len(batch)) if size > limits.MAX_ROW_SIZE else ():
            if batch.slice(index, 1).nbytes > limits.MAX_ROW_SIZE:
                raise limits.too_large(f"{path}, row {row_number + index + 1}")
        for record in batch.to_pylist():
            row_number += 1
            if may_be_deep and limits.is_too_deep(record):
                raise limits.too_deep(f"{path}, row {row_number}")
            yield f"row {row_number}", record
