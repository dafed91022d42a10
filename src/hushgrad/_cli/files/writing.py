"""Writes rows as CSV, TSV or JSON Lines. A file appears whole or not at all, and never replaces another."""

import contextlib
import csv
import json
import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from hushgrad._cli.files import arrow
from hushgrad._cli.files.formats import PACKED
from hushgrad._core.errors import SettingError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet runs a cell that begins so, unless it is a number, an amount or a sign alone.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r" *[+-]([$€£¥]?[\d.,]+([eE][+-]?\d+)?( ?[%€])?)? *")


def check_output(path: Path) -> None:
    """Refuse a path that `write_rows` would refuse, before the rows have been made."""
    with _draft(path):
        pass


def is_delimited(path: Path) -> bool:
    """Whether `write_rows` writes every cell of `path` as text."""
    return path.suffix.lower() in _DELIMITERS


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> int:
    """Write `rows` to a new file, and return their number. Unless it is a .csv or a .tsv, it holds JSON Lines."""
    delimiter, count = _DELIMITERS.get(path.suffix.lower()), 0
    with _draft(path) as file:
        table = csv.writer(file, delimiter=delimiter) if delimiter else None
        if table:
            table.writerow(map(_cell, columns))
        for row in rows:
            if table:
                table.writerow(_cell(row.get(name)) for name in columns)
            else:
                file.write(_json({name: row[name] for name in columns if name in row}) + "\n")
            count += 1
        file.flush()
        os.fsync(file.fileno())
        file.close()
        _require_new(path)
        os.replace(file.name, path)
    return count


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[TextIO]:
    """A file beside `path`, which is removed afterwards. Its name is random, so a kill leaves none in the way."""
    if path.suffix.lower() in (*PACKED, *arrow.SUFFIXES):
        raise SettingError(
            f"--output {path} is not a format that is written. Give a .csv, .tsv or .jsonl file."
        )
    draft = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        _require_new(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
    except BrokenPipeError:  # the console's, while the rows were being made
        raise
    except OSError as error:
        raise SettingError(
            f"--output {path} cannot be written ({error.strerror or error}). Make room, or give another place."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise SettingError(f"--output {path} exists. Give a new file, or remove it.")


def _cell(value: Any) -> str:
    value = _finite(value)
    text = "" if value is None else _json(value) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def _json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity. The first is a missing cell, and the second is written as text."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, dict):
        return {key: _finite(child) for key, child in value.items()}
    return list(map(_finite, value)) if isinstance(value, list) else value
