"""Which task a file's columns stand for, and each row as an example of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hushgrad._cli.files import cells
from hushgrad._cli.files.formats import read_rows
from hushgrad._cli.files.row import InputError, Row, folded

# The names by which each role's column is found. A person's column must be named.
ROLES = {
    "text": ("text", "sentence", "review", "message", "comment", "content"),
    "label": ("label", "labels", "class", "category", "sentiment", "target"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question"),
    "completion": ("completion", "response", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "tools": ("tools",),
    "person": (),
}
# The roles that each task needs. The first task that fits a file is taken.
TASKS = {
    "preference": ("chosen", "rejected"),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "classification": ("text", "label"),
    "text": ("text",),
}
_READABLE = TASKS | {"prompts": ("prompt",), "open chat": ("messages",)}  # the last two are for sampling
_OPTIONAL = {"preference": ("prompt", "tools", "person")} | dict.fromkeys(
    ("chat", "completion", "open chat", "prompts"), ("tools", "person")
)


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
    file_rows: list[Row]

    @property
    def has_chats(self) -> bool:
        """Whether the rows hold lists of turns. All rows have the same form."""
        return _has_turns(self.rows[0])


def read_examples(
    path: Path | str,
    tasks: tuple[str, ...] = tuple(TASKS),
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
) -> Examples:
    """Read the file as the first of `tasks` that it fits. `columns` gives the names of any roles."""
    path, given = Path(path), {role: name for role, name in (columns or {}).items() if name}
    names = ROLES | {role: (folded(name),) for role, name in given.items()}
    try:
        known = {name for spellings in names.values() for name in spellings}
        rows = read_rows(path, known, encoding, labelled="classification" in tasks)
        header = list(dict.fromkeys(name for row in rows for name, _ in row.cells))
        found = _find(header, names, given)
        task = _choose(tasks, found, given, f"{rows[0].place} has {_listed(header)}")
        used = {role: found[role] for role in _roles(task) if role in found}
        if task in ("completion", "preference") and not any(
            isinstance(cell, list) for name, cell in rows[0].cells if name not in used.get("tools", ())
        ):
            used.pop("tools", None)  # plain text goes through no template
        examples = [_example(row, task, used) for row in rows]
        if task == "classification":
            cells.require_one_spelling(
                (row.place, example["label"]) for row, example in zip(rows, examples, strict=True)
            )
        _require_one_form(rows, examples)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    taken = {name for spellings in used.values() for name in spellings}
    unused = [name for name in header if name.strip() and name not in taken]
    return Examples(
        path,
        task,
        {r: spellings[0] for r, spellings in used.items()},
        unused,
        [r.place for r in rows],
        examples,
        given,
        rows,
    )


def _listed(header: list[str]) -> str:
    return f"{[name[:40] for name in header[:20]]}"


def _roles(task: str) -> tuple[str, ...]:
    return *_READABLE[task], *_OPTIONAL.get(task, ("person",))


def _find(
    header: list[str], names: Mapping[str, tuple[str, ...]], given: Mapping[str, str]
) -> dict[str, list[str]]:
    """The columns that could have each role. One that the user has named has no other."""
    claimed, found = [folded(name) for name in given.values()], {}
    if len(set(claimed)) < len(claimed):
        raise InputError(f"one column has two roles. Check {' and '.join(f'--{r}-column' for r in given)}.")
    for role, wanted in names.items():
        matches = [
            name
            for name in header
            if folded(name) in wanted and (role in given or folded(name) not in claimed)
        ]
        if matches:
            found[role] = matches
        elif role in given:
            raise InputError(
                f"it has no column {given[role]!r}, only {_listed(header)}. Check --{role}-column."
            )
    return found


def _choose(
    tasks: tuple[str, ...], found: Mapping[str, object], given: Mapping[str, str], header: str
) -> str:
    possible = [task for task in tasks if set(given) <= set(_roles(task))]
    if not possible:
        options = " and ".join(f"--{role}-column" for role in given)
        raise InputError(f"no task among {', '.join(tasks)} takes {options}. Check those, and --task.")
    for task in possible:
        if all(role in found for role in _READABLE[task]):
            return task
    wanted = "; or ".join(" and ".join(_READABLE[task]) for task in possible)
    missing = next(role for role in _READABLE[possible[-1]] if role not in found)
    raise InputError(
        f"no header names the columns that are needed ({wanted}): {header}. Add a header, or name them with "
        f"options such as --{missing}-column."
    )


def _example(row: Row, task: str, columns: Mapping[str, list[str]]) -> dict[str, Any]:
    values = {}
    try:
        for role, names in columns.items():
            candidates = [value for name, value in row.cells if name in names]
            if len(candidates) > 1:
                raise InputError(
                    f"has {len(candidates)} columns that could be the {role}, among {names}. Name one with "
                    f"--{role}-column; its name must occur once."
                )
            values[role] = _value(candidates[0] if candidates else None, role, task)
    except InputError as error:
        raise InputError(f"{row.place} {error}") from None
    return values


def _value(value: object, role: str, task: str) -> Any:
    if role == "label":
        return cells.label_of(value)
    if role == "person":
        return cells.person_of(value)
    if role == "tools":
        return cells.tools_of(value)
    if role == "text":
        return cells.text_of(value).strip()
    if role != "messages" and not isinstance(value, list):
        return cells.text_of(value, role)
    return (
        cells.turns_of(value, role) if role == "prompt" or task == "open chat" else cells.chat_of(value, role)
    )


def _has_turns(example: dict[str, Any]) -> bool:
    return any(isinstance(value, list) for role, value in example.items() if role != "tools")


def _require_one_form(rows: list[Row], examples: list[dict[str, Any]]) -> None:
    places = {_has_turns(example): row.place for row, example in zip(rows[::-1], examples[::-1], strict=True)}
    if len(places) > 1:
        raise InputError(
            f"{places[True]} has a list of turns, and {places[False]} only text. Give all rows one form."
        )
