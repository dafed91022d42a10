"""What the readers of all formats share."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hushgrad._core.errors import HushgradError

LARGEST_FILE = 1 << 31  # bytes
LONGEST_LINE = 1_000_000  # characters
DEEPEST = 32  # levels of lists and objects
_MOST_ABSENT = 10_000_000  # cells that a `Table` fills in
_SURROGATE = re.compile("[\ud800-\udfff]")


class InputError(HushgradError):
    """A file that cannot be read without guessing."""


class Row(NamedTuple):
    """One row of a file."""

    place: str  # such as "line 5"
    cells: list[tuple[str, Any]]  # the column's name, which a file may repeat, and the value


@dataclass(frozen=True)
class Table:
    """A file's rows with all their columns, in the file's order. A cell that a row leaves out is None."""

    path: Path
    columns: list[str]
    places: list[str]
    rows: list[dict[str, Any]]

    @classmethod
    def of(cls, path: Path, rows: list[Row]) -> "Table":
        empty = dict.fromkeys(name for row in rows for name, _ in row.cells)
        if len(empty) * len(rows) - sum(len(row.cells) for row in rows) > _MOST_ABSENT:
            raise InputError(
                f"{path}: its rows have {len(empty):,} columns between them, and most lack most. Give all rows "
                "the same columns."
            )
        for place, cells in rows:
            if len(dict(cells)) < len(cells):
                [(name, _)] = Counter(name for name, _ in cells).most_common(1)
                raise InputError(f"{path}: {place} has two columns named {name!r}. Rename one.")
        return cls(path, list(empty), [row.place for row in rows], [empty | dict(row.cells) for row in rows])


def folded(name: str) -> str:
    """What is left of a name without its letter case, its Unicode form and its spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def whole_text(text: str) -> str:
    if _SURROGATE.search(text):
        raise InputError("holds half of a UTF-16 pair, as where an emoji was cut in two. Remove it.")
    return text


def check_length(place: str, length: int) -> None:
    if length > LONGEST_LINE:
        raise InputError(f"{place} has more than {LONGEST_LINE:,} characters. Shorten it, or remove it.")


def checked_row(place: str, cells: list[tuple[str, Any]]) -> Row:
    """A row whose cells may be nested, within the limits on length and depth."""
    check_length(place, _length(place, [value for _, value in cells], 1))
    return Row(place, cells)


def _length(place: str, value: object, depth: int) -> int:
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 1
    if depth > DEEPEST:
        raise InputError(f"{place} is nested more than {DEEPEST} levels deep. Flatten it.")
    children = value.values() if isinstance(value, dict) else value
    return sum(_length(place, child, depth + 1) for child in children)
