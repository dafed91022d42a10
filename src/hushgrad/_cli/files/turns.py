"""Converts a file's cell to a chat's turns, or to the tools that it may call, in the one form that templates get.

An error's message is written to follow the cell's place, such as "line 5".
"""

import json
from typing import Any

from hushgrad._cli.files.row import InputError, checked_row, folded, whole_text

# ShareGPT's names, Gemini's, and an older one of OpenAI's.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
}
# The names under which files give, and templates look for, a turn's reasoning.
REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


def turns_of(value: object, role: str = "messages") -> list[dict[str, Any]]:
    """A conversation's turns, from a list or from the JSON string that a table holds.

    Each has strings as its `role` and its `content`, and perhaps its `reasoning`. Any `tool_calls` are in
    OpenAI's form, but with an object as their `arguments`.
    """
    turns = _decoded(value, f"{role} that are not JSON. Save the file as JSON Lines.")
    if not (turns and _is_objects(turns)):
        raise InputError(f'needs a list of {{"role": ..., "content": ...}} as its {role}. Mend the row.')
    return _whole(list(map(_turn, turns)))


def chat_of(value: object, role: str = "messages") -> list[dict[str, Any]]:
    """The turns of a conversation that has something to learn."""
    turns = turns_of(value, role)
    if not any(turn["role"] == "assistant" for turn in turns):
        raise InputError(
            f"has no assistant turn in its {role}, so nothing to learn. Add one, or remove the row."
        )
    if not any(map(is_learnt, turns)):
        raise InputError('has "weight": 0 on every assistant turn, so nothing to learn. Remove the row.')
    return turns


def is_learnt(turn: dict[str, Any]) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def tools_of(value: object) -> list[dict[str, Any]] | None:
    """The descriptions of the tools, in OpenAI's form; or None for an empty cell."""
    tools = _decoded(value or None, "tools that are not JSON. Give a list of objects.")
    if not tools:
        return None
    if not _is_objects(tools):
        raise InputError("needs a list of objects as its tools. Mend the row.")
    return _whole([{"type": "function", "function": _function(tool, "tool")} for tool in tools])


def _turn(given: dict[str, Any]) -> dict[str, Any]:
    turn = {folded(key): value for key, value in given.items() if value is not None}
    speaker, content = turn.pop("from", turn.get("role")), turn.pop("value", turn.get("content"))
    if speaker == "function_call":  # ShareGPT's way
        speaker, content, turn["tool_calls"] = "assistant", None, content
    calls = _decoded(
        turn.pop("tool_calls", None) or turn.pop("function_call", None),
        "tool calls that are not JSON. Mend them.",
    )
    if calls:
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if thoughts := [text for text in (turn.pop(name, None) for name in REASONING) if text]:
        turn["reasoning"] = _text(thoughts[0], "reasoning")
    if content is None:
        content = turn.pop("refusal", "" if calls else None)
    speaker = folded(_text(speaker, "role"))
    if turn.get("weight", 1) not in (0, 1):
        raise InputError(f'has a turn whose "weight" is {turn["weight"]!r:.40}. Give the number 0 or 1.')
    return turn | {"role": _ROLES.get(speaker, speaker), "content": _text(content, "content")}


def _text(value: object, name: str) -> str:
    text = "".join(map(_part, value)) if isinstance(value, list) else value
    if not isinstance(text, str):
        raise InputError(f'has a turn without a string as its "{name}". Mend the row.')
    return text


def _part(part: Any) -> str:
    """The text of one of OpenAI's content parts."""
    part = part if isinstance(part, dict) else {"text": part}
    kind = part.get("type", "text")
    text = part.get("refusal") if kind == "refusal" else part.get("text") if kind in _TEXT_PARTS else None
    if not isinstance(text, str):
        raise InputError(
            f"has a content part of type {kind!r:.40} without text. Only text is read: remove it."
        )
    return text


def _call(call: Any) -> dict[str, Any]:
    function = _function(call, "tool call")
    given = function.get("arguments", function.get("parameters"))
    arguments = _decoded(given or {}, "a tool call whose arguments are not JSON. Mend them.")
    if not isinstance(arguments, dict):
        raise InputError("has a tool call whose arguments are not a JSON object. Mend them.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(entry: Any, what: str) -> dict[str, Any]:
    """The part of a tool or of a call that has the name. OpenAI's form wraps it in another object."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise InputError(f'has a {what} without a "name". Mend the row.')
    return dict(function)


def _decoded(value: object, fault: str) -> Any:
    """The value, or what it stands for if it is a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        decoded = json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"has {fault}") from None
    checked_row("has a cell that", [("", decoded)])
    return decoded


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) for entry in value)


def _whole(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    whole_text(json.dumps(entries, ensure_ascii=False, default=str))
    return entries
