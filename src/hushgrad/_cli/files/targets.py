"""Converts a cell to a number, to several labels, or to words and their tags.

An error's message is written to follow the cell's place, such as "line 5".
"""

import ast
import contextlib
import json
import re

from hushgrad._cli.files.cells import label_of, text_of
from hushgrad._cli.files.row import InputError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(
    r"[+-]?\d+,(\d{1,2}|\d{4,})", re.ASCII
)  # with three digits, it could be thousands
_LARGEST = 1e18  # its square is finite in fp32
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_IOB2 = {"S-": "B-", "U-": "B-", "E-": "I-", "L-": "I-"}


def as_number(value: object) -> float | None:
    text = str(value).strip().replace("\u2212", "-")
    text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    return float(text) if _NUMBER.fullmatch(text) and abs(float(text)) <= _LARGEST else None


def number_of(value: object) -> float:
    if (number := as_number(value)) is None:
        raise InputError(
            f"needs a number such as 1234.5 as its label, of at most {_LARGEST:g}, and has {value!r:.40}. Mend "
            "it, or remove the row."
        )
    return number


def as_list(value: object) -> list[object] | None:
    """A list, or one that a table holds as JSON, or as Python or NumPy print it. None for any other cell."""
    if not (isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL)):
        return value if isinstance(value, list) else None
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(value))
    inner = value.strip()[1:-1]
    if re.fullmatch(r"[\d\s,]*", inner):
        return [*re.findall(r"\d+", inner)]
    with contextlib.suppress(ValueError, SyntaxError):
        if not _QUOTED.sub("", inner).replace(",", "").strip():
            return list(map(ast.literal_eval, _QUOTED.findall(inner)))
    return None


def labels_of(value: object) -> list[str]:
    """A list of labels, or names between semicolons, bars or commas. An empty cell has none."""
    if (names := as_list(value)) is None:
        text = "" if value is None else str(value)
        separator = next((mark for mark in ";|" if mark in text), ",")
        names = [name for name in text.split(separator) if name.strip()]
    labels = list(map(label_of, names))
    if len(set(labels)) < len(labels) and set(labels) <= {"0", "1"}:
        raise InputError("has a 0 or a 1 for each label. Give the names of the row's labels instead.")
    return sorted(set(labels))


def words_of(value: object) -> list[str]:
    words = as_list(value)
    words = [*text_of(value, "tokens").split()] if words is None else words
    if not words or not all(isinstance(word, str) for word in words):
        raise InputError("needs a list of strings as its tokens. Mend the row.")
    return [text_of(word) if str(word).strip() else str(word) for word in words]


def tags_of(value: object) -> list[str]:
    """The tags, with those of BIOES and BILOU rewritten as B- and I-."""
    tags = as_list(value)
    names = [str(tag).strip() for tag in (text_of(value, "tags").split() if tags is None else tags)]
    if any(name.isdigit() for name in names):
        raise InputError("has numbers as its tags. Give their names, such as B-PER and O.")
    return [_IOB2.get(name[:2], name[:2]) + text_of(name, "tag")[2:] for name in names]
