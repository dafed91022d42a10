"""Reads a file's rows. Blank rows are skipped. Any other is read, or named in a notice, or stops the run."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hushgrad._cli.files.cells import label_of
from hushgrad._cli.files.row import InputError, Row, check_length
from hushgrad._cli.files.tables import find_header, from_table, require_no_table
from hushgrad._core.extras import require

LARGEST_FILE = 1 << 31  # bytes
DEEPEST = 32  # levels of JSON
_LABEL_THEN_TEXT = re.compile(r"\s*(?:__label__(\S+)|([+-]?\d+))\s+(?!__label__)(\S[^\t]*)")


def read_rows(
    path: Path, names: Collection[str], encoding: str | None = None, *, labelled: bool = True
) -> list[Row]:
    """The rows of a CSV, TSV, JSON, JSON Lines, Parquet or text file. Errors do not name the file.

    Args:
        names: the folded names by which a header is known.
        labelled: whether a text file's lines may be a label, a space and the text.
    """
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".zst"):
        raise InputError("it is a workbook or an archive. Save it as CSV, or unpack it.")
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"it has more than {LARGEST_FILE >> 30} GiB. Give a part of it.")
        if suffix == ".parquet":
            rows = _from_parquet(path)
        else:
            rows = _from_text(path, _lines(path, encoding or "utf-8"), names, labelled)
    except OSError as error:
        raise InputError(f"{error.strerror or error}. Give the path of a readable file.") from None
    if not rows:
        raise InputError("it holds no examples. Give a file with at least one row.")
    return rows


def read_labels(path: Path, encoding: str | None = None) -> list[str]:
    """The labels in a file, one on each line. An error's message is written to follow the option's name."""
    try:
        return [label_of(line) for line in _lines(path, encoding or "utf-8") if line.strip()]
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(
            f"needs two or more names, or a file with one on each line, and {path} is not that: {cause}."
        ) from None


def _lines(path: Path, encoding: str) -> list[str]:
    try:
        text = path.read_text(encoding)
    except LookupError:
        raise InputError(f"there is no text encoding called {encoding!r}. Check --encoding.") from None
    except UnicodeError as error:
        line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"line {line} is not {encoding}. Save the file as UTF-8, or give --encoding: cp1252 for a "
            'spreadsheet\'s "CSV", or utf-16 for its "Unicode text".'
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"line {line} holds NUL bytes. If it is text, give --encoding (such as utf-16-le).")
    # Files that were joined end to end have a byte-order mark at the start of each part.
    return [line.removeprefix("\ufeff") for line in text.removesuffix("\x1a").split("\n")]


def _from_text(path: Path, lines: list[str], names: Collection[str], labelled: bool) -> list[Row]:
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise InputError("it is empty. Give a file with at least one row.")
    suffix, start = path.suffix.lower(), "".join(line[:100] for _, line in filled[:3])
    is_json = suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', start)
    if is_json and re.match(r"\s*\[", start):
        entries = parse_json("\n".join(lines), 1)
        return [_from_object(f"entry {number}", entry) for number, entry in enumerate(entries, 1)]
    for number, line in filled:
        check_length(f"line {number}", len(line))
    if is_json:
        return [_from_object(f"line {number}", parse_json(line, number)) for number, line in filled]
    if header := find_header(filled, names, suffix in (".csv", ".tsv")):
        return list(from_table(path, lines, *header))
    matches = {number: _LABEL_THEN_TEXT.fullmatch(line.rstrip()) for number, line in filled if labelled}
    if 2 * sum(map(bool, matches.values())) < len(filled):
        require_no_table([line for _, line in filled])
        return [Row(f"line {number}", [("text", line)]) for number, line in filled]
    if stray := next((number for number, match in matches.items() if not match), None):
        raise InputError(
            f"line {stray} is not a label, a space and a text, as the other lines are. Mend it; or, if the lines "
            "are plain text, give --task text."
        )
    return [Row(f"line {n}", [("text", m[3]), ("label", m[1] or m[2])]) for n, m in matches.items() if m]


class _Object(dict[str, Any]):
    """A JSON object that keeps its pairs, as a dict alone has only the last value of a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def parse_json(source: str, line: int) -> Any:
    """Parse JSON that begins on `line`. pandas would turn large ids into floats, and name no line in an error."""
    try:
        return json.loads(source, object_pairs_hook=_Object)
    except RecursionError:
        raise InputError(f"line {line} is nested more than {DEEPEST} levels deep. Flatten it.") from None
    except ValueError as error:
        raise InputError(
            f"line {line + getattr(error, 'lineno', 1) - 1} is not JSON ({getattr(error, 'msg', 'a huge number')}). "
            "Give one object on each line, or one array of objects."
        ) from None


def _from_object(place: str, entry: object) -> Row:
    if not isinstance(entry, dict):
        raise InputError(f"{place} is not a JSON object. Give one object for each example.")
    check_length(place, _length(place, entry, 1))
    return Row(place, entry.pairs if isinstance(entry, _Object) else list(entry.items()))


def _length(place: str, value: object, depth: int) -> int:
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 1
    if depth > DEEPEST:
        raise InputError(f"{place} is nested more than {DEEPEST} levels deep. Flatten it.")
    return sum(
        _length(place, child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)
    )


def _from_parquet(path: Path) -> list[Row]:
    pandas, _ = (require(name, extra="finetune", purpose="Reading Parquet") for name in ("pandas", "pyarrow"))
    try:
        table = pandas.read_parquet(path, dtype_backend="pyarrow")
    except ValueError as error:
        raise InputError(f"it is not a Parquet file ({error}). Export it again.") from None
    entries = table.reset_index(drop=not any(table.index.names)).rename(columns=str).to_dict("records")
    return [_from_object(f"row {number}", entry) for number, entry in enumerate(entries, 1)]
