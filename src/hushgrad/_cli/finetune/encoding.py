"""Turns examples into tensors. Each is encoded alone, and truncated but never split, so that it stays one unit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jinja2
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hushgrad._cli.files import Examples, InputError
from hushgrad._core.errors import SettingError

IGNORE = -100

Item: TypeAlias = dict[str, Tensor]
Turns: TypeAlias = list[dict[str, Any]]
# Token ids, and for each whether it is to be learnt.
_Tokens: TypeAlias = tuple[list[int], list[bool]]


@dataclass(frozen=True)
class Encoded:
    """A file's items, and counts that have no noise and so must not be saved."""

    items: list[Item]
    truncated: int
    unlearnt: int  # of those, with nothing left to learn


@dataclass(frozen=True)
class Encoder:
    """Makes items with `input_ids` and `labels`, [tokens]. A preference's are [tokens, 2], the chosen side first."""

    tokenizer: Any
    max_length: int
    labels: Sequence[str] = ()
    learn_prompts: bool = False
    knows_all_labels: bool = True  # if not, a held-out row with another label counts as a wrong answer

    def encode(self, examples: Examples) -> Encoded:
        items, truncated = [], 0
        for place, row in zip(examples.places, examples.rows, strict=True):
            try:
                item, length = self._item(examples.task, row)
            except InputError as error:
                raise InputError(f"{examples.path}: {place} {error}") from None
            items.append(item)
            truncated += length > self.max_length
        unlearnt = sum(not (item["labels"][1:] != IGNORE).any() for item in items if "labels" in item)
        if unlearnt == len(items):
            raise InputError(
                f"{examples.path}: no answer begins within {self.max_length} tokens. Raise --max-length."
            )
        return Encoded(items, truncated, unlearnt)

    def made_up(self, task: str) -> Item:
        """An item of the greatest length, which owes nothing to the data."""
        ids = torch.full(
            (self.max_length, 2) if task == "preference" else (self.max_length,), len(self.tokenizer) // 2
        )
        if task == "classification":
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "label": torch.tensor(0)}
        return {"input_ids": ids, "labels": ids}

    def collate(self, items: Sequence[Item]) -> Item:
        padding = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 0, "labels": IGNORE}
        return {
            name: pad_sequence([item[name] for item in items], True, padding[name])
            if name in padding
            else torch.stack([item[name] for item in items])
            for name in items[0]
        }

    def _item(self, task: str, row: dict[str, Any]) -> tuple[Item, int]:
        """The row's item, and its length before truncation."""
        if task == "classification":
            return self._labelled(row["text"], row["label"])
        if task == "preference":
            sides = [self._answered(row.get("prompt", ""), row[side]) for side in ("chosen", "rejected")]
            pair = self.collate(list(map(self._tensors, sides)))
            return {name: tensor.T.contiguous() for name, tensor in pair.items()}, max(
                len(ids) for ids, _ in sides
            )
        if task == "chat":
            tokens = self._chat(row["messages"], 0)
        else:
            tokens = self._answered(row.get("prompt", ""), row["text" if task == "text" else "completion"])
        return self._tensors(tokens), len(tokens[0])

    def _labelled(self, text: str, label: str) -> tuple[Item, int]:
        if label not in self.labels and self.knows_all_labels:
            raise InputError(
                f"has the label {label!r}, not one of {list(self.labels[:20])}. Mend it, or check --labels."
            )
        ids = self.tokenizer(text)["input_ids"] or [self.tokenizer.pad_token_id]
        if (length := len(ids)) > self.max_length:  # the tokenizer's truncation keeps its closing token
            ids = self.tokenizer(text, truncation=True, max_length=self.max_length)["input_ids"]
        input_ids = torch.tensor(ids)
        number = torch.tensor(self.labels.index(label) if label in self.labels else IGNORE)
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "label": number}, length

    def _tensors(self, tokens: _Tokens) -> Item:
        ids, learnt = (torch.tensor(part[: self.max_length]) for part in tokens)
        return {"input_ids": ids, "labels": ids if self.learn_prompts else ids.where(learnt, IGNORE)}

    def _answered(self, prompt: str | Turns, answer: str | Turns) -> _Tokens:
        """Two strings are joined as they are. If either is a list of turns, they make a chat."""
        if isinstance(prompt, str) and isinstance(answer, str):
            ids, learnt = self._spans(prompt + answer, [(len(prompt), len(prompt + answer))])
            return [start_token(self.tokenizer), *ids, self.tokenizer.eos_token_id], [False, *learnt, True]
        before, after = as_turns(prompt, "user"), as_turns(answer, "assistant")
        if after[0]["role"] != "assistant":  # the answer brings its own copy of the prompt
            return self._chat(after, 0)
        return self._chat(before + after, len(before))

    def _chat(self, turns: Turns, first: int) -> _Tokens:
        """The assistant's turns from `first` on are learnt, each with its closing token."""
        turns = turns[: self.max_length + 1]  # each has a token, so the others would be cut anyway
        text = render(self.tokenizer, turns)
        answers = [n for n in range(first, len(turns)) if turns[n]["role"] == "assistant"]
        return self._spans(text, [self._span(text, turns, number) for number in answers])

    def _span(self, text: str, turns: Turns, number: int) -> tuple[int, int]:
        content = turns[number]["content"].strip()
        opened = (
            render(self.tokenizer, turns[:number], to_answer=True)
            if number
            else text.partition(content or " ")[0]
        )
        closed = render(self.tokenizer, turns[: number + 1]).rstrip()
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

    def _spans(self, text: str, spans: list[tuple[int, int]]) -> _Tokens:
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        places = found["offset_mapping"][: self.max_length]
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
