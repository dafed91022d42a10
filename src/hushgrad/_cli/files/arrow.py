"""Reads Parquet, Feather and Arrow files. They are compressed, so each is measured before it is unpacked."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hushgrad._cli.files.row import LARGEST_FILE, InputError, Row, checked_row
from hushgrad._core.extras import require

SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
# A file may unpack to this many bytes, or to this many times its size. Ordinary tables stay far below the second.
_ALWAYS_ALLOWED, _LARGEST_RATIO = 1 << 28, 1000
_CELL_BYTES = 100  # what Python needs for a cell, beside its text


def from_arrow(path: Path, shard_count: int) -> list[Row]:
    """The rows of one of `shard_count` files that are read together."""
    pyarrow = _import("pyarrow")
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    try:
        with path.open("rb") as file:
            allowed = max(_ALWAYS_ALLOWED // shard_count, _LARGEST_RATIO * path.stat().st_size)
            batches, text, cells = [], 0, 0
            for batch in _parquet_batches(file, allowed) if is_parquet else _ipc_batches(file):
                text += sum(map(_unpacked_bytes, batch.columns))
                cells += batch.num_rows * max(1, batch.num_columns)
                _check_size(text, cells, allowed)
                batches.append(batch)
        entries = [entry for batch in batches for entry in _entries(batch)]
        index = _range_index(batches[0].schema) if batches else {}
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        kind = "Parquet" if is_parquet else "Feather"
        raise InputError(f"it is not a {kind} file that can be read ({error}). Export it again.") from None
    return [
        checked_row(f"row {at + 1}", [*((name, values[at]) for name, values in index.items()), *entry])
        for at, entry in enumerate(entries)
    ]


def _import(module: str) -> Any:
    return require(module, extra="finetune", purpose="Reading Parquet or Feather")


def _check_size(text: int, cells: int, allowed: int) -> None:
    if text > LARGEST_FILE or text + _CELL_BYTES * cells > allowed:
        raise InputError(
            f"it unpacks to more than {min(allowed, LARGEST_FILE) >> 20:,} MiB. Remove any repeated rows, or give a "
            "part of it."
        )


def _parquet_batches(file: Any, allowed: int) -> Iterator[Any]:
    parquet = _import("pyarrow.parquet")
    metadata = parquet.read_metadata(file)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    text = sum(chunk.total_uncompressed_size for chunk in chunks)
    _check_size(text, sum(chunk.num_values for chunk in chunks), allowed)
    # A text that many rows repeat is stored once. Read as a dictionary, it stays so until it has been measured.
    repeated = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    reader = parquet.ParquetFile(file, read_dictionary=sorted(repeated))
    for number in range(len(groups)):
        yield from reader.read_row_group(number).to_batches()


def _ipc_batches(file: Any) -> Iterator[Any]:
    ipc = _import("pyarrow.ipc")
    is_stream = file.read(6) != b"ARROW1"  # as `datasets` saves it
    file.seek(0)
    if is_stream:
        yield from ipc.open_stream(file)
    else:
        reader = ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _unpacked_bytes(array: Any) -> int:
    compute, types = _import("pyarrow.compute"), _import("pyarrow.types")
    if types.is_dictionary(array.type) and types.is_primitive(array.type.value_type):
        return int(array.dictionary_decode().nbytes)
    if types.is_dictionary(array.type):
        return int(compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if hasattr(array, "values") else int(array.nbytes)


def _entries(batch: Any) -> Iterator[list[tuple[str, Any]]]:
    """Each row's cells. pandas stores an index without a name, or with a column's, under a name that it makes up."""
    names = [name for name in batch.schema.names if not re.fullmatch(r"__index_level_\d+__", name)]
    columns = [
        batch.column(at).to_pylist() for at, name in enumerate(batch.schema.names) if name in set(names)
    ]
    for cells in zip(*columns, strict=True):
        yield list(zip(names, map(_without_nulls, cells), strict=True))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _range_index(schema: Any) -> dict[str, range]:
    """A data frame's named index of evenly spaced numbers, which pandas stores only in the metadata."""
    return {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", [])
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
