"""Converts a file's cell to a text, a label or a person.

An error's message is written to follow the cell's place, such as "line 5".
"""

import json
import math
import re
import unicodedata
from collections.abc import Iterable

from hushgrad._cli.files.row import InputError, folded, whole_text
from hushgrad._cli.files.turns import chat_of as chat_of
from hushgrad._cli.files.turns import tools_of as tools_of
from hushgrad._cli.files.turns import turns_of as turns_of

# What databases, data frames and spreadsheets write for a missing value. The first two are never a text either.
_NEVER_TEXT = (r"\N", "<NA>")
_MISSING = {
    *_NEVER_TEXT,
    *("", "?", "NA", "na", "N/A", "n/a", "NaN", "nan", "NAN", "-nan", "NaT"),
    *("NULL", "Null", "null", "(null)", "<null>", "[NULL]"),
    *("#N/A", "#NA", "#NULL!", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"),
}
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)([.,]0+([eE]\+00)?)?")


def is_missing(cell: object) -> bool:
    """Whether a cell is empty, or holds a mark such as NA or NULL."""
    if isinstance(cell, str):
        return cell.strip() in _MISSING
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def text_of(value: object, role: str = "text") -> str:
    if not isinstance(value, str | None):
        raise InputError(f"needs a string as its {role}, and has {value!r:.40}. Put it in double quotes.")
    if not value or value.strip() in ("", *_NEVER_TEXT):
        raise InputError(f"has no {role}. Fill it in, or remove the row.")
    return whole_text(value)


def label_of(value: object) -> str:
    """A label's name as it was typed, apart from spacing and Unicode form: "250.0" and "250.00" are two codes."""
    label = _name(value, "label")
    if is_missing(label):
        raise InputError(
            f"has no label (it reads '{label}'). Label the row or remove it; if that is a class, rename it."
        )
    return label


def require_one_spelling(placed_labels: Iterable[tuple[str, str]]) -> None:
    """Refuse labels that differ only in letter case or a full stop; and, among whole numbers, 1 beside 1.0."""
    places: dict[str, str] = {}
    for place, label in placed_labels:
        places.setdefault(label, place)
    numbers = {label: match[1] for label in places if (match := _WHOLE_NUMBER.fullmatch(label))}
    firsts: dict[str, str] = {}
    for label, place in places.items():
        is_padded = len(numbers) == len(places) and numbers[label] in places
        first = firsts.setdefault(numbers[label] if is_padded else folded(label).rstrip("."), label)
        if first != label:
            raise InputError(
                f"{places[first]} has the label {first!r} and {place} has {label!r}. Spell each label one way."
            )


def person_of(value: object) -> str:
    """A person's id, normalised. Two spellings count as one person, which can only protect them more."""
    name = _name(value, "person")
    # Spaces go, and so do the characters that cannot be seen, such as a zero-width space.
    person = "".join(c for c in folded(name) if c != " " and unicodedata.category(c) != "Cf")
    if not person or is_missing(name):
        raise InputError("names no person. Fill that in, or remove the row.")
    return re.sub(r"^(\d+)\.0+$", r"\1", person)


def _name(value: object, role: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"needs a single {role}, and has {value!r:.40}. Give a string or a number.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # a data frame may have made 1 a float
        return str(int(value))
    name = json.dumps(value) if isinstance(value, bool) else str(value)
    return " ".join(unicodedata.normalize("NFC", whole_text(name)).split())
