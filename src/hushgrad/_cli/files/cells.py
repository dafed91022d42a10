"""Converts a file's cell to a text, a label, a person or a conversation.

An error's message is written to follow the cell's place, such as "line 5".
"""

import json
import math
import re
import unicodedata
from typing import Any

from hushgrad._cli.files.row import InputError, folded

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(value: object, role: str = "text") -> str:
    if not isinstance(value, str | None):
        raise InputError(f"needs a string as its {role}, and has {value!r:.40}. Put it in double quotes.")
    if not value or not value.strip():
        raise InputError(f"has no {role}. Fill it in, or remove the row.")
    return _whole(value)


def _whole(text: str) -> str:
    if _SURROGATE.search(text):
        raise InputError("holds half of a UTF-16 pair, as where an emoji was cut in two. Remove it.")
    return text


def label_of(value: object) -> str:
    label = _name(value, "label")
    if folded(label) in _MISSING:
        raise InputError(
            f"has no label (it reads {label!r}). Label the row or remove it; if that is a class, rename it."
        )
    # A spreadsheet or a data frame may have written 1 as 1.0, 1,00 or 1.00E+00.
    if re.fullmatch(r"[+-]?\d{1,9}([.,]0{1,2}|\.\d+[eE][+-]\d\d)", label):
        return f"{float(label.replace(',', '.')):.12g}"
    return label


def person_of(value: object) -> str:
    """A person's id, normalised. Two spellings count as one person, which can only protect them more."""
    # Spaces go, and so do the characters that cannot be seen, such as a zero-width space.
    person = "".join(
        c for c in folded(_name(value, "person")) if c != " " and unicodedata.category(c) != "Cf"
    )
    if not person:
        raise InputError("names no person. Fill that in, or remove the row.")
    return re.sub(r"^(\d+)\.0+$", r"\1", person)


def _name(value: object, role: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"needs a single {role}, and has {value!r:.40}. Give a string or a number.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    name = json.dumps(value) if isinstance(value, bool) else str(value)
    return " ".join(unicodedata.normalize("NFC", _whole(name)).split())


def turns_of(value: object, role: str = "messages") -> list[dict[str, Any]]:
    """A conversation's turns, from a list or from the JSON string that a table holds."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"has {role} that are not JSON. Save the file as JSON Lines.") from None
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value)):
        raise InputError(f'needs a list of {{"role": ..., "content": ...}} as its {role}. Mend the row.')
    return list(map(_turn, value))


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    turn = {folded(key): value for key, value in turn.items() if value is not None}
    speaker, content = turn.pop("from", turn.get("role")), turn.pop("value", turn.get("content"))
    content = "" if content is None and "tool_calls" in turn else content
    if not (isinstance(speaker, str) and isinstance(content, str)):
        raise InputError('has a turn without a string as its "role" and its "content". Mend the row.')
    return turn | {"role": _SPEAKERS.get(folded(speaker), folded(speaker)), "content": _whole(content)}


def chat_of(value: object, role: str = "messages") -> list[dict[str, Any]]:
    turns = turns_of(value, role)
    if not any(turn["role"] == "assistant" for turn in turns):
        raise InputError(
            f"has no assistant turn in its {role}, so nothing to learn. Add one, or remove the row."
        )
    return turns
