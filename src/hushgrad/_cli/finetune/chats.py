"""Turns chats, and prompts with their answers, into a language model's tokens, and says which are learnt."""

import itertools
from typing import Any, TypeAlias

from hushgrad._cli.files.turns import is_learnt
from hushgrad._cli.finetune.marks import Span
from hushgrad._cli.finetune.marks import Tools as Tools
from hushgrad._cli.finetune.marks import Turns as Turns
from hushgrad._cli.finetune.templates import without_last_space
from hushgrad._cli.finetune.transcript import transcript

# Token ids, and for each whether it is to be learnt. Both may go on past `max_length`: the caller truncates them.
Tokens: TypeAlias = tuple[list[int], list[bool]]


def encode_chat(
    tokenizer: Any, turns: Turns, max_length: int, tools: Tools = None, *, learn_prompts: bool = False
) -> Tokens:
    """A chat. The assistant's turns are learnt, or all with `learn_prompts`; but never a turn of weight 0."""
    return _chat(tokenizer, _within(turns, max_length), tools, 0, learn_prompts)


def encode_answer(
    tokenizer: Any,
    prompt: str | Turns,
    answer: str | Turns,
    max_length: int,
    tools: Tools = None,
    *,
    learn_prompts: bool = False,
) -> Tokens:
    """A prompt and its answer. Two strings are joined as they are. If either is a list of turns, they make a chat."""
    if isinstance(prompt, str) and isinstance(answer, str):
        start = 0 if learn_prompts else len(without_last_space(prompt))
        ids, learnt = _tokens(tokenizer, prompt + answer, [(start, len(prompt + answer) + 1)])
        return [start_token(tokenizer), *ids, tokenizer.eos_token_id], [learn_prompts, *learnt, True]
    before, after = as_turns(prompt, "user"), as_turns(answer, "assistant")
    if after[0]["role"] != "assistant":  # the answer brings its own copy of the prompt
        before = []
    return _chat(tokenizer, _within(before + after, max_length), tools, len(before), learn_prompts)


def encode_prompt(tokenizer: Any, prompt: str | Turns, tools: Tools = None) -> list[int]:
    """The tokens that come before an answer in training: those of a made-up example, up to the first learnt one."""
    if isinstance(prompt, str):
        ids, learnt = encode_answer(tokenizer, prompt, "a" if prompt[-1:].isspace() else " a", 0)
    else:
        ids, learnt = _chat(tokenizer, prompt + as_turns("a", "assistant"), tools, len(prompt), False)
    return ids[: learnt.index(True)]


def start_token(tokenizer: Any) -> int:
    """What a text without a template begins with, so that its first word can be learnt and sampled."""
    return int(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)


def as_turns(said: str | Turns, role: str) -> Turns:
    return said if isinstance(said, list) else [{"role": role, "content": said}] if said else []


def _within(turns: Turns, max_length: int) -> Turns:
    """Leave out turns that would be truncated anyway, as each answer costs a rendering of all before it."""
    least = itertools.accumulate(1 + len(turn["content"].rpartition("</think>")[2].split()) for turn in turns)
    return turns[: sum(count <= max_length for count in least) + 3]


def _chat(tokenizer: Any, turns: Turns, tools: Tools, first: int, learn_prompts: bool) -> Tokens:
    """The answers from turn `first` on are learnt."""
    answers = [number for number in range(first, len(turns)) if is_learnt(turns[number])]
    if not learn_prompts:
        text, spans = transcript(tokenizer, turns, tools, answers)
        return _tokens(tokenizer, text, list(spans.values()))
    skipped = [number for number, turn in enumerate(turns) if not turn.get("weight", 1)]
    text, spans = transcript(tokenizer, turns, tools, answers, skipped)
    ids, is_skipped = _tokens(tokenizer, text, [spans[number] for number in skipped])
    return ids, [not skip for skip in is_skipped]


def _tokens(tokenizer: Any, text: str, spans: list[Span]) -> Tokens:
    """The text's tokens, and for each whether it touches a span."""
    found, inside = (
        tokenizer(text, add_special_tokens=False, return_offsets_mapping=True),
        bytearray(len(text) + 1),
    )
    for start, end in spans:
        inside[start:end] = b"\1" * (end - start)
    return found["input_ids"], [
        any(inside[start : max(end, start + 1)]) for start, end in found["offset_mapping"]
    ]
