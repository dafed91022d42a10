"""Keeps the training file out of a synthetic file, into which `generate` copies its prompts and their columns."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from hushgrad._cli.files import ROLES, Examples, InputError, Table, folded, read_examples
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


def other_columns(prompts: Examples) -> list[dict[str, Any]]:
    """Each row's cells, apart from its prompt."""
    used = {folded(name) for role, name in prompts.columns.items() if role != "tools"}
    table = Table.of(prompts.path, prompts.file_rows)
    names = [name for name in table.columns if folded(name) not in used]
    return [{name: row[name] for name in names} for row in table.rows]


def require_public(prompts: Examples, folder: Path) -> None:
    """Refuse prompts from the training file; or, where that is out of reach, prompts with answers beside them."""
    train = training_file(folder)
    if cause := _overlap(prompts, train) if train else _answers_beside(prompts):
        raise InputError(
            f"{prompts.path} {cause}. Prompts and their other columns are copied to the output word for word, where "
            "epsilon does not protect them. Give a file of public prompts alone, or train with --learn-prompts and "
            "leave out --prompts."
        )


def _answers_beside(prompts: Examples) -> str | None:
    has_answers = any(folded(name) in _ANSWERS for name in prompts.unused)
    return "has answers beside its prompts, as the training file had" if has_answers else None


def _overlap(prompts: Examples, train: Examples) -> str | None:
    """How the prompts, or the cells beside them, repeat what few rows of the training file hold."""
    held = Counter(words for row in train.file_rows for words in _words([cell for _, cell in row.cells]))
    held |= Counter(words for row in train.rows for words in _words(list(row.values())))
    person, others = folded(train.columns.get("person", "")), other_columns(prompts)
    columns = {"prompts": [_words([row[role] for role in row if role != "tools"]) for row in prompts.rows]}
    for name in others[0].keys() - {prompts.columns.get("tools")}:
        # Two files may number their rows alike, and share dates, without one coming from the other.
        columns[f"cells of {name!r}"] = [
            {words for words in _words(row[name]) if folded(name) == person or any(map(str.isalpha, words))}
            for row in others
        ]
    for what, cells in columns.items():
        copied = sum(any(0 < held[words] < _TEMPLATE for words in cell) for cell in cells)
        if copied > _BY_CHANCE * len(cells):
            return f"has {copied:,} of its {len(cells):,} {what} from {train.path}"
    return _whole_rows(prompts, train)


def _whole_rows(prompts: Examples, train: Examples) -> str | None:
    """How many rows agree with a rare training row in every column that both files have, numbers included."""
    shared = set.intersection(
        *({folded(name) for name, _ in file.file_rows[0].cells} for file in (prompts, train))
    )
    if len(shared) < 2:
        return None
    asked, trained = (
        [
            frozenset(_words([cell for name, cell in row.cells if folded(name) in shared]))
            for row in file.file_rows
        ]
        for file in (prompts, train)
    )
    held = Counter(trained)
    copied = sum(0 < held[row] < _TEMPLATE for row in asked)
    return (
        f"has {copied:,} of its {len(asked):,} rows from {train.path}"
        if copied > _BY_CHANCE * len(asked)
        else None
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
    return {folded(str(value))} - {""} if isinstance(value, str | int | float) else set()
