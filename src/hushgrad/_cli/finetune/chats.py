"""Turns chats, and prompts with their answers, into a language model's tokens, and says which are learnt."""

import os
from typing import Any, TypeAlias

import jinja2

from hushgrad._cli.files import InputError
from hushgrad._core.errors import SettingError

Turns: TypeAlias = list[dict[str, Any]]
Tools: TypeAlias = list[dict[str, Any]] | None
# Token ids, and for each whether it is to be learnt. Both may go on past `max_length`: the caller truncates them.
Tokens: TypeAlias = tuple[list[int], list[bool]]


def encode_chat(tokenizer: Any, turns: Turns, max_length: int, tools: Tools = None) -> Tokens:
    """A chat, of which the assistant's turns are learnt, each with its closing token."""
    return _chat(tokenizer, turns, 0, max_length)


def encode_answer(
    tokenizer: Any, prompt: str | Turns, answer: str | Turns, max_length: int, tools: Tools = None
) -> Tokens:
    """A prompt and its answer. Two strings are joined as they are. If either is a list of turns, they make a chat."""
    if isinstance(prompt, str) and isinstance(answer, str):
        ids, learnt = _spans(tokenizer, prompt + answer, [(len(prompt), len(prompt + answer))], max_length)
        return [start_token(tokenizer), *ids, tokenizer.eos_token_id], [False, *learnt, True]
    before, after = as_turns(prompt, "user"), as_turns(answer, "assistant")
    if after[0]["role"] != "assistant":  # the answer brings its own copy of the prompt
        return _chat(tokenizer, after, 0, max_length)
    return _chat(tokenizer, before + after, len(before), max_length)


def _chat(tokenizer: Any, turns: Turns, first: int, max_length: int) -> Tokens:
    turns = turns[: max_length + 1]  # each has a token, so the others would be cut anyway
    text = render(tokenizer, turns)
    answers = [n for n in range(first, len(turns)) if turns[n]["role"] == "assistant"]
    return _spans(tokenizer, text, [_span(tokenizer, text, turns, number) for number in answers], max_length)


def _span(tokenizer: Any, text: str, turns: Turns, number: int) -> tuple[int, int]:
    content = turns[number]["content"].strip()
    opened = (
        render(tokenizer, turns[:number], to_answer=True) if number else text.partition(content or " ")[0]
    )
    closed = render(tokenizer, turns[: number + 1]).rstrip()
    if text.startswith(opened) and text.startswith(closed):
        return len(opened), len(closed)
    # Some templates write the last turn in another way, with a place for the model's reasoning.
    start = text.find(content, len(os.path.commonprefix([text, opened])))  # noqa: RUF071
    if not content or start < 0 or content not in closed:
        raise InputError(
            "has an assistant turn that the model's chat template rewrites, so that it cannot be found. Give "
            "each turn a row of its own, as a prompt and a completion in plain text."
        )
    return start, start + len(closed) - closed.rindex(content)


def _spans(tokenizer: Any, text: str, spans: list[tuple[int, int]], max_length: int) -> Tokens:
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    places = found["offset_mapping"][:max_length]
    return found["input_ids"], [
        any(a < end and max(b, a + 1) > start for start, end in spans) for a, b in places
    ]


def start_token(tokenizer: Any) -> int:
    """What a text without a template begins with, so that its first word can be learnt and sampled."""
    return int(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)


def as_turns(said: str | Turns, role: str) -> Turns:
    return said if isinstance(said, list) else [{"role": role, "content": said}] if said else []


def render(tokenizer: Any, turns: Turns, *, to_answer: bool = False) -> str:
    if not tokenizer.chat_template:
        raise SettingError(
            f"The data has chats, but {tokenizer.name_or_path} has no chat template. Give a model that has one, "
            "such as an instruction-tuned one, or give prompts and completions as plain text."
        )
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=to_answer))
    except jinja2.TemplateError as error:
        raise InputError(f"does not fit the model's chat template ({error}). Mend the row.") from None
