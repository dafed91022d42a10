"""Finds a chat's words in what a template makes of them.

A template may move, drop or repeat what it is given, and a short answer such as "a" also occurs in "assistant". So
the chat is rendered with a numbered mark on either side of each of its parts, and the marks are removed afterwards.
"""

import bisect
import os
import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Turns: TypeAlias = list[dict[str, Any]]
Tools: TypeAlias = list[dict[str, Any]] | None
Span: TypeAlias = tuple[int, int]

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
# A mark is all digits, which no template escapes, trims or capitalises.
_PREFIX, _DIGITS = "9081726354170", 7
_MARK = re.compile(rf"{_PREFIX}\d{{{_DIGITS}}}")
# Templates look for tags such as </think> and for switches such as /no_think, so marks go between those.
_SIGNAL = re.compile(rf"({TAG.pattern}|(?<!\S)/[a-z_]+(?!\S))")


def mark(number: int) -> str:
    return f"{_PREFIX}{number:0{_DIGITS}}"


@dataclass(frozen=True)
class Part:
    """What a mark belongs to."""

    turn: int | None  # None for the tools' descriptions
    kind: str  # "text", "reasoning", "tool call" or "tool"


@dataclass
class Marker:
    """Marks turns and tools, and keeps what each mark belongs to."""

    parts: dict[str, Part] = field(default_factory=dict)

    def turn(self, number: int, turn: dict[str, Any]) -> dict[str, Any]:
        thoughts, end, said = turn["content"].rpartition("</think>")
        reasoning = Part(number, "reasoning")
        marked = {"reasoning": self._text(turn["reasoning"], reasoning)} if "reasoning" in turn else {}
        marked["content"] = self._text(thoughts, reasoning) + end + self._text(said, Part(number, "text"))
        calls = [self._named(call, Part(number, "tool call")) for call in turn.get("tool_calls", ())]
        return turn | marked | ({"tool_calls": calls} if calls else {})

    def tools(self, tools: Tools) -> Tools:
        return tools and [self._named(tool, Part(None, "tool")) for tool in tools]

    def _named(self, entry: dict[str, Any], part: Part) -> dict[str, Any]:
        return entry | {"function": entry["function"] | {"name": entry["function"]["name"] + self._new(part)}}

    def _text(self, text: str, part: Part) -> str:
        pieces = _SIGNAL.split(text)
        for at in range(0, len(pieces), 2):
            if words := pieces[at].strip():
                pieces[at] = pieces[at].replace(words, self._new(part) + words + self._new(part), 1)
        if part.kind == "text" and (tags := text.strip()) and not "".join(pieces[::2]).strip():
            return text.replace(tags, self._new(part) + tags + self._new(part), 1)
        return "".join(pieces)

    def _new(self, part: Part) -> str:
        self.parts[new := mark(len(self.parts))] = part
        return new


def marks_in(text: str) -> list[re.Match[str]]:
    return list(_MARK.finditer(text))


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def unmarked_spans(text: str, spans: list[Span]) -> list[Span]:
    """Where spans of `text` lie once its marks have been removed."""
    ends, width = [found.end() for found in marks_in(text)], len(mark(0))
    return [
        (start - width * bisect.bisect(ends, start), end - width * bisect.bisect(ends, end))
        for start, end in spans
    ]


def aligned(beginning: str, whole: str) -> tuple[int, int]:
    """The last place in the rendering of a chat's first turns that the whole chat's has too: its index in each.

    The two are compared from the last mark that they share, as a template may rewrite earlier turns.
    """
    here = there = 0
    for found in reversed(marks_in(beginning)):
        repeats = beginning.count(found[0], 0, found.end())
        if len(pieces := whole.split(found[0], repeats)) > repeats:
            here, there = found.end(), len(whole) - len(pieces[-1])
            break
    length = shared_length(beginning[here:], whole[there:])
    return here + length, there + length


def shared_length(first: str, second: str) -> int:
    """The length of the start that two texts share. It ends within no tag and no mark."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
    for text in (first, second):
        for pattern in (TAG, _MARK):
            for found in pattern.finditer(text, max(0, length - 50), length + 50):
                if found.start() < length < found.end():
                    length = found.start()
    return length
