"""A model's chat template. What it expects, and what it writes around a turn, is found by rendering made-up chats."""

import contextlib
import functools
import json
from dataclasses import dataclass
from typing import Any

import jinja2

from hushgrad._cli.files import InputError
from hushgrad._cli.files.turns import REASONING
from hushgrad._cli.finetune.marks import TAG, Tools, Turns, aligned, mark, shared_length
from hushgrad._core.errors import SettingError

_QUESTION, _ANSWER, _SECOND_QUESTION = map(mark, range(3))
_THINK_END, _HIDDEN_THINK_END = "</think>", f"</think{mark(9_999_999)}>"
_CHAT: Turns = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _SECOND_QUESTION},
]
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "find", "arguments": {"city": _ANSWER}}}
_TOOL = {"name": "find", "description": "Finds.", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class _Form:
    """A way to hand turns to a template."""

    content_as_parts: bool = False
    arguments_as_json: bool = False

    def of(self, given: dict[str, Any]) -> dict[str, Any]:
        turn, calls = dict(given), given.get("tool_calls")
        if "reasoning" in turn:
            turn |= dict.fromkeys(REASONING, turn["reasoning"])
        if calls and self.arguments_as_json:
            turn["tool_calls"] = [
                call | {"function": _with_json_arguments(call["function"])} for call in calls
            ]
        if self.content_as_parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        return turn


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}


def template_of(tokenizer: Any, tools: Tools = None) -> "Template":
    if not tokenizer.chat_template:
        raise SettingError(
            f"The data has chats, but {tokenizer.name_or_path} has no chat template. Give a model that has one, "
            "such as an instruction-tuned one, or give prompts and completions as plain text."
        )
    return _cached(tokenizer, tokenizer.get_chat_template(tools=tools), bool(tools))


@functools.lru_cache(maxsize=4)
def _cached(tokenizer: Any, source: str, has_tools: bool) -> "Template":
    return Template(tokenizer, source, has_tools)


class Template:
    """Renders turns, and knows the template's ways. It owes nothing to the data.

    Attributes:
        writes_arguments: whether a tool call's arguments reach the text, escaped once.
        unfed: the end of the generation prompt that a plain answer does not follow, token for token.
        lead: what the template writes between the rest of that prompt and a plain answer, such as empty reasoning.
        closes: whether anything follows the last answer. If not, the next turn's first tag ends an answer.
        closes_alike: whether the last answer and the earlier ones end in the same way.
        opening: the text before the user's first words.
        ends: for "user" and "assistant", the texts that end such a turn. An empty one ends nothing.
    """

    def __init__(self, tokenizer: Any, source: str, has_tools: bool) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._made_up_tools = [{"type": "function", "function": _TOOL}] if has_tools else None
        self._form, self._trailer, self._cuts_reasoning = _Form(), "", False
        if _QUESTION not in self._probe(_CHAT[:2]):
            self._form = _Form(content_as_parts=True)
        self.writes_arguments = self._choose_form_of_calls()
        thought = {"role": "assistant", "content": f"<think>\n{_ANSWER}\n{_THINK_END}\n\nYes."}
        self._cuts_reasoning = _ANSWER not in self._probe([_CHAT[0], thought])
        self._trailer = self._unasked_generation_prompt()

        asked, answered, continued = self._probe(_CHAT[:1], True), self._probe(_CHAT[:2]), self._probe(_CHAT)
        self.unfed, self.lead = self._around_answer(asked, answered)
        last, earlier = answered.partition(_ANSWER)[2], _between(continued, _ANSWER, _SECOND_QUESTION)
        self.closes = bool(last.strip())
        self.closes_alike = bool(last[: shared_length(last, earlier)].strip())
        self.opening = asked.partition(_QUESTION)[0]
        answer_ends = [_to_first_tag(last), earlier.rstrip()] if self.closes else [_to_first_tag(earlier)]
        self.ends = {
            "user": [_to_first_tag(_between(answered, _QUESTION, _ANSWER))],
            "assistant": answer_ends,
        }

    def render(self, turns: Turns, tools: Tools, *, to_answer: bool = False) -> str:
        *earlier, last = turns
        # Some templates cut the reasoning even from a last answer. The model does write it, so it must be learnt.
        if self._cuts_reasoning and last["role"] == "assistant":
            last = last | {"content": last["content"].replace(_THINK_END, _HIDDEN_THINK_END)}
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(self._form.of, [*earlier, last])),
                tools=tools,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=to_answer,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"does not fit the model's chat template ({error}). Mend the row, or give another model."
            ) from None
        whole = str(text).replace(_HIDDEN_THINK_END, _THINK_END)
        return whole if to_answer else whole.removesuffix(self._trailer)

    def _probe(self, turns: Turns, to_answer: bool = False) -> str:
        """A made-up chat's text, or "" if the template takes no such chat."""
        for system in ([], [{"role": "system", "content": "Help."}]):
            with contextlib.suppress(InputError):
                return self.render(system + turns, self._made_up_tools, to_answer=to_answer)
        return ""

    def _choose_form_of_calls(self) -> bool:
        """Some templates encode the arguments as JSON, and others paste in a string that already is."""
        plain = self._form
        chat: Turns = [_CHAT[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        for as_json in (False, True):
            self._form = _Form(plain.content_as_parts, as_json)
            text = self._probe(chat)
            if _ANSWER in text and "{'city'" not in text and '\\"city' not in text:
                return True
        self._form = plain
        return False

    def _unasked_generation_prompt(self) -> str:
        """What follows the last turn's closing tag, in a template that always opens another answer."""
        last = self._probe(_CHAT[:2]).partition(_ANSWER)[2]
        tags = list(TAG.finditer(last))
        always_opens = len(tags) > 1 and self._probe(_CHAT[:1], True).endswith(_QUESTION + last)
        return last[tags[0].end() :] if always_opens else ""

    def _around_answer(self, asked: str, answered: str) -> tuple[str, str]:
        in_asked, in_answered = aligned(asked, answered)
        fed = len(without_last_space(answered[:in_answered]))
        # A token may join the prompt's end to what follows, as where two line breaks are one token.
        found = self._tokenizer(answered, add_special_tokens=False, return_offsets_mapping=True)
        fed = max((end for start, end in found["offset_mapping"] if max(end, start + 1) <= fed), default=0)
        if _QUESTION not in answered[:fed]:
            return "", ""
        return asked[in_asked - (in_answered - fed) :], answered[fed:].partition(_ANSWER)[0]


def without_last_space(prompt: str) -> str:
    """Most tokenizers join a space or a tab to the word after it. So one that ends a prompt counts as the answer's."""
    return prompt[:-1] if prompt.endswith((" ", "\t")) else prompt


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _to_first_tag(gap: str) -> str:
    """Of the text between two turns, the part up to the end of its first tag; or all, such as a new line's "User:"."""
    return gap[: tag.end()].strip() if (tag := TAG.search(gap)) else gap.rstrip()
