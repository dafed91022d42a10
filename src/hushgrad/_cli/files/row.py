"""What the readers of all formats share."""

import unicodedata
from typing import Any, NamedTuple

from hushgrad._core.errors import HushgradError

LONGEST_LINE = 1_000_000  # characters


class InputError(HushgradError):
    """A file that cannot be read without guessing."""


class Row(NamedTuple):
    """One row of a file."""

    place: str  # such as "line 5"
    cells: list[tuple[str, Any]]  # the column's name, which a file may repeat, and the value


def folded(name: str) -> str:
    """What is left of a name without its letter case, its Unicode form and its spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def check_length(place: str, length: int) -> None:
    if length > LONGEST_LINE:
        raise InputError(f"{place} has more than {LONGEST_LINE:,} characters. Shorten it, or remove it.")
