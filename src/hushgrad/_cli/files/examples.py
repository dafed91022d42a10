"""Each row of a file as an example of a task."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hushgrad._cli.files import cells, targets
from hushgrad._cli.files.formats import read_lines, read_rows
from hushgrad._cli.files.images import read_images
from hushgrad._cli.files.roles import FORMS, ROLES, TASKS, columns_for, first_fit, listed, option_for
from hushgrad._cli.files.row import LARGEST_FILE, InputError, Row, folded
from hushgrad._cli.files.tagged import is_tagged, read_tagged

_SAID = ("messages", "prompt", "completion", "chosen", "rejected")  # each is a text, or a list of turns
_MOST_NUMBERED_CLASSES = 20  # unless the numbers are whole


@dataclass(frozen=True)
class Examples:
    """A file's rows, checked."""

    path: Path
    task: str
    columns: dict[str, str]  # from each role to its name in the file
    unused: list[str]
    places: list[str]
    rows: list[dict[str, Any]]  # from each role to its value
    # Those that the user has named, in the user's spelling. `columns` shows one row's spelling.
    named_columns: dict[str, str]
    file_rows: list[Row]  # with every cell, as it was read

    @property
    def has_chats(self) -> bool:
        """Whether the rows hold lists of turns. All rows have the same form."""
        return _has_turns(self.rows[0])


def read_examples(
    path: Path | str,
    tasks: tuple[str, ...] = tuple(TASKS),
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    *,
    answered: bool = True,
) -> Examples:
    """Read the file as the first of `tasks` that it fits. `columns` gives the names of any roles.

    Unless the rows are `answered`, only what a model is given is read of them, and not their labels or the like.
    """
    path, given = Path(path), {role: name for role, name in (columns or {}).items() if name}
    forms = {task: FORMS[task] if answered else FORMS[task]._replace(answers=()) for task in tasks}
    try:
        known = {name for names in ROLES.values() for name in names} | set(map(folded, given.values()))
        rows = _rows(path, tasks, known, encoding, answered)
        header = list(dict.fromkeys(name for row in rows for name, _ in row.cells))
        found = columns_for(header, given)
        task = first_fit(forms, found, given, f"{rows[0].place} has {listed(header)}")
        used = {role: found[role] for role in forms[task].roles if role in found}
        if task in ("completion", "preference") and not any(
            isinstance(cell, list) for name, cell in rows[0].cells if name not in used.get("tools", ())
        ):
            used.pop("tools", None)  # plain text goes through no template
        if task == "classification" and "multilabel" in tasks:
            task = _kind_of_labels(
                [value for row in rows for name, value in row.cells if name in used["label"]]
            )
        examples = [_example(row, task, used, path if path.is_dir() else path.parent) for row in rows]
        placed = [(row.place, example) for row, example in zip(rows, examples, strict=True)]
        cells.require_one_spelling((place, label) for place, example in placed for label in _labels(example))
        _require_one_form(placed)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    taken = {name for spellings in used.values() for name in spellings}
    unused = [name for name in header if name.strip() and name not in taken]
    first_names = {role: spellings[0] for role, spellings in used.items()}
    return Examples(path, task, first_names, unused, [row.place for row in rows], examples, given, rows)


def _rows(
    path: Path, tasks: tuple[str, ...], known: set[str], encoding: str | None, answered: bool
) -> list[Row]:
    if "images" in tasks and path.is_dir() and (rows := read_images(path, answered)):
        return rows
    lines = []
    with contextlib.suppress(OSError, InputError):  # `read_rows` explains those
        if "entities" in tasks and path.is_file() and path.stat().st_size <= LARGEST_FILE:
            lines = read_lines(path, encoding)
    if is_tagged(lines):
        return read_tagged(lines)
    return read_rows(path, known, encoding, labelled=not {"classification", "regression"}.isdisjoint(tasks))


def _kind_of_labels(values: list[Any]) -> str:
    """The task that a column of labels stands for. Where they could be meant in two ways, the user must say."""
    if 2 * sum(targets.as_list(value) is not None for value in values) > len(values):
        return "multilabel"
    names = {str(value).strip() for value in values}
    for name in sorted(names):
        if len(parts := re.split(r"\s*[;|,]\s*", name)) > 1 and names.issuperset(parts):
            raise InputError(
                f"the label {name!r:.60} joins other labels. Give --task multilabel if a row has several, or --task "
                "classification if that is a class."
            )
    numbers = [number for name in names if (number := targets.as_number(name)) is not None]
    if len(numbers) == len(names) > _MOST_NUMBERED_CLASSES and not all(map(float.is_integer, numbers)):
        raise InputError(
            f"its labels are {len(names):,} different numbers. Give --task regression to predict a number, or "
            "--task classification if they are codes of unordered classes."
        )
    return "classification"


def _example(row: Row, task: str, columns: Mapping[str, list[str]], folder: Path) -> dict[str, Any]:
    values = {}
    try:
        for role, names in columns.items():
            candidates = [value for name, value in row.cells if name in names]
            if len(candidates) > 1:
                raise InputError(
                    f"has {len(candidates)} columns that could be the {role}, among {names}. Name one with "
                    f"{option_for(role)}; its name must occur once."
                )
            values[role] = _value(candidates[0] if candidates else None, role, task)
        if "tags" in values and len(values["tags"]) != len(values["tokens"]):
            raise InputError(
                f"has {len(values['tokens'])} words and {len(values['tags'])} tags. Give each word one."
            )
    except InputError as error:
        raise InputError(f"{row.place} {error}") from None
    if "image" in values:
        values["image"] = folder / values["image"]
    context = values.pop("context", "")
    if isinstance(values.get("prompt"), str) and (
        "context" in columns or folded(columns["prompt"][0]) == "instruction"
    ):
        values["prompt"] = "".join(f"{part.strip()}\n\n" for part in (values["prompt"], context) if part)
    elif context:
        raise InputError(
            f"{row.place} has a context, and no prompt of plain text to put it after. Join them."
        )
    return values


def _value(value: object, role: str, task: str) -> Any:
    match role:
        case "label":
            return {"multilabel": targets.labels_of, "regression": targets.number_of}.get(
                task, cells.label_of
            )(value)
        case "person":
            return cells.person_of(value)
        case "tools":
            return cells.tools_of(value)
        case "tokens":
            return targets.words_of(value)
        case "tags":
            return targets.tags_of(value)
        case "context" if cells.is_missing(value):
            return ""
    if role not in _SAID:
        return cells.text_of(value, role).strip()
    if role != "messages" and not isinstance(value, list):
        return cells.text_of(value, role)
    return (
        cells.turns_of(value, role) if role == "prompt" or task == "open chat" else cells.chat_of(value, role)
    )


def _labels(example: dict[str, Any]) -> list[str]:
    label = example.get("label")
    return label if isinstance(label, list) else [label] if isinstance(label, str) else []


def _has_turns(example: dict[str, Any]) -> bool:
    return any(isinstance(example.get(role), list) for role in _SAID)


def _require_one_form(placed: list[tuple[str, dict[str, Any]]]) -> None:
    places = {_has_turns(example): place for place, example in reversed(placed)}
    if len(places) > 1:
        raise InputError(
            f"{places[True]} has a list of turns, and {places[False]} only text. Give all rows one form."
        )
