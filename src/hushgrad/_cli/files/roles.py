"""The tasks, the roles of the columns that each reads, and the names by which those are found."""

from collections.abc import Mapping
from typing import NamedTuple

from hushgrad._cli.files.row import InputError, folded

# A person's column must be named.
_USUAL_NAMES = {
    "text": ("text", "sentence", "review", "message", "comment", "content"),
    "text_pair": ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"),
    "label": ("label", "labels", "class", "category", "sentiment", "target"),
    "summary": ("summary", "highlights"),
    "tokens": ("tokens", "words"),
    "tags": ("ner_tags",),
    "image": ("image", "file_name"),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools",),
    "prompt": ("prompt", "question"),
    "context": (),
    "completion": ("completion", "response", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "person": (),
}
# Where a file has no usual name for a role, the first of these that it has is taken.
_RARER_NAMES = {
    "text": ("sentence1", "premise", "question1", "text1", "text_a", "dialogue", "document", "article"),
    "tags": ("tags", "labels"),
    "prompt": ("instruction", "input"),
    "context": ("input", "context"),
    "completion": ("output",),
}
ROLES = {role: names + _RARER_NAMES.get(role, ()) for role, names in _USUAL_NAMES.items()}


class Form(NamedTuple):
    """The roles of a task's columns."""

    inputs: tuple[str, ...]
    answers: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    @property
    def needed(self) -> tuple[str, ...]:
        return self.inputs + self.answers

    @property
    def roles(self) -> tuple[str, ...]:
        return *self.needed, *self.optional, "person"


_LABELLED = Form(("text",), ("label",), ("text_pair",))
# The first task that fits a file is taken.
TASKS = {
    "preference": Form((), ("chosen", "rejected"), ("prompt", "context", "tools")),
    "chat": Form((), ("messages",), ("tools",)),
    "completion": Form(("prompt",), ("completion",), ("context", "tools")),
    "entities": Form(("tokens",), ("tags",)),
    "classification": _LABELLED,
    "multilabel": _LABELLED,
    "regression": _LABELLED,
    "images": Form(("image",), ("label",)),
    "summarization": Form(("text",), ("summary",)),
    "text": Form((), ("text",)),
}
# The last two are for sampling.
FORMS = TASKS | {
    "prompts": Form(("prompt",), (), ("context", "tools")),
    "open chat": Form(("messages",), (), ("tools",)),
}


def option_for(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def columns_for(header: list[str], given: Mapping[str, str]) -> dict[str, list[str]]:
    """The columns that could have each role. One that the user has named, in `given`, has no other."""
    claimed, found = [folded(name) for name in given.values()], {}
    if len(set(claimed)) < len(claimed):
        raise InputError(f"one column has two roles. Check {' and '.join(map(option_for, given))}.")
    free = [name for name in header if folded(name) not in claimed]
    for role, usual in _USUAL_NAMES.items():
        if role in given:
            found[role] = [name for name in header if folded(name) == folded(given[role])]
            if not found[role]:
                raise InputError(
                    f"it has no column {given[role]!r}, only {listed(header)}. Check {option_for(role)}."
                )
            continue
        for wanted in (usual, *zip(_RARER_NAMES.get(role, ()))):
            if matches := [name for name in free if folded(name) in wanted]:
                found[role] = matches
                break
    # As in Alpaca's and Dolly's files, a context goes with an instruction.
    if "context" not in given and "instruction" not in map(folded, found.get("prompt", ())):
        found.pop("context", None)
    return found


def first_fit(
    forms: Mapping[str, Form], found: Mapping[str, object], given: Mapping[str, str], header: str
) -> str:
    """The first task whose roles have all been `found`, and that has a use for each column that was `given`."""
    possible = {task: form for task, form in forms.items() if set(given) <= set(form.roles)}
    if not possible:
        options = " and ".join(map(option_for, given))
        raise InputError(f"no task among {', '.join(forms)} takes {options}. Check those, and --task.")
    for task, form in possible.items():
        if all(role in found for role in form.needed):
            return task
    wanted = "; or ".join(dict.fromkeys(" and ".join(form.needed) for form in possible.values()))
    missing = next(role for role in form.needed if role not in found)
    raise InputError(
        f"no header names the columns that are needed ({wanted}): {header}. Add a header, or name them with "
        f"options such as {option_for(missing)}."
    )


def listed(header: list[str]) -> str:
    return f"{[name[:40] for name in header[:20]]}"
