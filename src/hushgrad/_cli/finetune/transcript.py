"""A chat as the model's template writes it, with the place of each answer. Every row's rendering is checked."""

import contextlib
from collections.abc import Collection
from typing import Any

from hushgrad._cli.files import InputError
from hushgrad._cli.finetune.marks import (
    TAG,
    Marker,
    Part,
    Span,
    Tools,
    Turns,
    aligned,
    marks_in,
    unmarked,
    unmarked_spans,
)
from hushgrad._cli.finetune.templates import template_of

_PLAIN_TEXT = "Give another model, or write the chats out as prompts and completions in plain text."
_REMEDIES = {
    "tool": "Give a model whose template takes tools, or describe them in a system turn and remove the column.",
    "tool call": "Give a model whose template writes such calls, or write them in the turn's content.",
    "reasoning": "Give a model whose template writes reasoning, or remove it.",
    "text": "Move it to a turn that the template writes, or give another model.",
}


def transcript(
    tokenizer: Any, turns: Turns, tools: Tools, learnt: Collection[int], others: Collection[int] = ()
) -> tuple[str, dict[int, Span]]:
    """The chat's text, and the span of each turn whose number is in `learnt` or in `others`.

    An answer's span is what the model would write after the generation prompt, up to its closing tag.

    Raises:
        InputError: if a part of a turn does not reach the text, or a learnt span holds another turn's words.
    """
    draft = _Draft(tokenizer, turns, tools)
    # The last turn comes first, as it decides the context. Then each change leaves the earlier places as they are.
    spans: dict[int, Span] = {}
    for number in sorted({*learnt, *others}, reverse=True):
        length = len(draft.text)
        span = draft.locate(number, number in learnt)
        growth = len(draft.text) - length
        spans = {later: (start + growth, end + growth) for later, (start, end) in spans.items()} | {
            number: span
        }
    draft.check({number: spans[number] for number in learnt})
    return unmarked(draft.text), dict(
        zip(spans, unmarked_spans(draft.text, list(spans.values())), strict=True)
    )


class _Draft:
    """A chat's text with the marks still in it."""

    def __init__(self, tokenizer: Any, turns: Turns, tools: Tools) -> None:
        self._template, self._eos, marker = template_of(tokenizer, tools), tokenizer.eos_token, Marker()
        self._turns = [marker.turn(number, turn) for number, turn in enumerate(turns)]
        self._tools, self._parts = marker.tools(tools), marker.parts
        for number, turn in enumerate(turns):
            if "tool_calls" in turn and not self._template.writes_arguments:
                raise self._dropped(Part(number, "tool call"))
        plain, self.text = (
            self._template.render(turns, tools),
            self._template.render(self._turns, self._tools),
        )
        if unmarked(self.text) != plain:
            raise InputError(f"has words that the model's chat template rewrites. {_PLAIN_TEXT}")

    def locate(self, number: int, is_learnt: bool) -> Span:
        """Find a turn. An answer that the template has shortened is put back as it writes a last one."""
        if self._turns[number]["role"] != "assistant":
            return self._between_marks(number)
        template, is_last = self._template, number == len(self._turns) - 1
        opened = self._beginning(number, to_answer=True).removesuffix(template.unfed)
        closed = self.text if is_last else self._beginning(number + 1)
        if opened and closed:  # as the model meets it when it is asked for this answer
            fed, answer = aligned(opened, closed)
            closed = opened[:fed] + closed[answer:]
            self.text = closed if is_last else self.text
        closed = closed.rstrip()
        first, last = self._between_marks(number)
        closed_start, start = aligned(opened, self.text) if opened else (0, first)
        closed_end, end = aligned(closed, self.text) if closed else (0, last)
        # Templates for reasoning models keep the reasoning of the last answer alone.
        if is_learnt and opened and self._marks_of(number, closed) - self._marks_of(number, self.text):
            restored = closed[closed_start:closed_end]
            self.text, end = self.text[:start] + restored + self.text[end:], start + len(restored)
        is_closed = closed and template.closes and (template.closes_alike or closed_end == len(closed))
        if is_closed and self.text[start:end].strip():
            return start, len(self.text[:end].rstrip())
        return start, self._past_next_tag(max(start, end), is_last)

    def check(self, learnt: dict[int, Span]) -> None:
        """Each part must be in the text, and a learnt span must hold all of its own turn and none of another."""
        reached = {found[0] for found in marks_in(self.text)}
        for mark, part in self._parts.items():
            if mark not in reached and (part.turn in learnt or not self._is_past_reasoning(part)):
                raise self._dropped(part)
        for number, (start, end) in learnt.items():
            inside = {found[0] for found in marks_in(self.text[start:end])}
            if start >= end or inside != self._marks_of(number, self.text):
                raise InputError(
                    f"has an answer in turn {number + 1} that the model's chat template mixes with other turns, so "
                    f"that it cannot be learnt alone. {_PLAIN_TEXT}"
                )

    def _beginning(self, count: int, *, to_answer: bool = False) -> str:
        """The text of the first turns, or "" if the template does not take them alone."""
        with contextlib.suppress(InputError):
            if count:
                return self._template.render(self._turns[:count], self._tools, to_answer=to_answer)
        return ""

    def _marks_of(self, number: int, text: str) -> set[str]:
        return {found[0] for found in marks_in(text) if self._parts[found[0]].turn == number}

    def _between_marks(self, number: int) -> Span:
        found = [mark for mark in marks_in(self.text) if self._parts[mark[0]].turn == number]
        return (found[0].start(), found[-1].end()) if found else (0, 0)

    def _past_next_tag(self, end: int, is_last: bool) -> int:
        """The end of an answer that has no closing tag of its own, and must still teach the model to stop."""
        rest = self.text[end:].lstrip()
        if is_last and not rest:
            self.text += self._eos
            return len(self.text)
        return len(self.text) - len(rest) + tag.end() if (tag := TAG.match(rest)) else end

    def _is_past_reasoning(self, part: Part) -> bool:
        """Whether a template may leave this out of the context, as it does when the model is used."""
        turn = {} if part.turn is None else self._turns[part.turn]
        is_reasoning = part.kind == "reasoning" or (part.kind == "text" and "tool_calls" in turn)
        return is_reasoning and turn["role"] == "assistant"

    def _dropped(self, part: Part) -> InputError:
        what = "tools"
        if part.turn is not None:
            kind = "a tool call" if part.kind == "tool call" else part.kind
            what = f"{kind} in turn {part.turn + 1} ({self._turns[part.turn]['role']!r})"
        return InputError(f"has {what} that the model's chat template leaves out. {_REMEDIES[part.kind]}")
