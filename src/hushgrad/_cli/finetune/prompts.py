"""Keeps the training file's prompts out of a synthetic file, into which `generate` copies its prompts."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from hushgrad._cli.files import ROLES, Examples, InputError, folded, read_examples
from hushgrad._core import notes
from hushgrad._storage.report import REPORT_FILE

# A prompt that this many rows share is a template, such as "Write a review:", and tells of none of them.
_TEMPLATE = 20
# Public prompts can agree with this share of the private ones by chance.
_BY_CHANCE = 0.05
_ANSWERS = {name for role in ("completion", "chosen", "rejected") for name in ROLES[role]}


def note_training_file(folder: Path, train: Examples, encoding: str | None) -> None:
    """Note the training file's path on this machine only. A digest of its rows would tell who is in it."""
    note = {"path": os.path.abspath(train.path), "task": train.task, "columns": train.named_columns}
    notes.write("data", _name(folder), {"format": 1, **note, "encoding": encoding})


def require_public(prompts: Examples, folder: Path) -> None:
    """Refuse prompts from the training file; or, where that is out of reach, prompts with answers beside them."""
    if (train := training_file(folder)) is None:
        is_private = any(folded(name) in _ANSWERS for name in prompts.unused)
        cause = "has answers beside its prompts, as the training file had"
    else:
        held = Counter(
            words for row in train.rows for words in _words([row[role] for role in row if role != "person"])
        )
        asked = [_words(list(row.values())) for row in prompts.rows]
        copied = sum(any(0 < held[words] < _TEMPLATE for words in row) for row in asked)
        is_private, cause = (
            copied > _BY_CHANCE * len(asked),
            f"has {copied:,} of its {len(asked):,} prompts from {train.path}",
        )
    if is_private:
        raise InputError(
            f"{prompts.path} {cause}. Prompts are copied to the output word for word, where epsilon does not protect "
            "them. Give a file of public prompts alone, or train with --learn-prompts and leave out --prompts."
        )


def _name(folder: Path) -> str:
    """The run's random names, which go wherever its folder does."""
    lineage = json.loads((folder / REPORT_FILE).read_bytes())["lineage"]
    return hashlib.sha256(repr(sorted(lineage)).encode()).hexdigest()[:32]


def training_file(folder: Path) -> Examples | None:
    """The examples that the model in `folder` was trained on, if this machine still has them."""
    try:
        note = notes.read("data", _name(folder))
        return read_examples(note["path"], (note["task"],), note["columns"], note["encoding"])
    except (OSError, ValueError, KeyError, TypeError, InputError):
        return None


def _words(value: Any) -> set[str]:
    """Each text, number and turn in a cell, apart from letter case and spacing."""
    if isinstance(value, list):
        return set().union(*map(_words, value))
    if isinstance(value, dict):
        return _words(value.get("content", value.get("value")))
    return {folded(str(value))} - {""} if isinstance(value, str | int) else set()
