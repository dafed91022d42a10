"""Turns examples into tensors. Each is encoded alone, and truncated but never split, so that it stays one unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hushgrad._cli.files import Examples, InputError
from hushgrad._cli.finetune.chats import Tokens, encode_answer, encode_chat

IGNORE = -100

Item: TypeAlias = dict[str, Tensor]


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
        prompt, tools = row.get("prompt", ""), row.get("tools")
        if task == "preference":
            sides = [
                encode_answer(
                    self.tokenizer,
                    prompt,
                    row[side],
                    self.max_length,
                    tools,
                    learn_prompts=self.learn_prompts,
                )
                for side in ("chosen", "rejected")
            ]
            pair = self.collate(list(map(self._tensors, sides)))
            return {name: tensor.T.contiguous() for name, tensor in pair.items()}, max(
                len(ids) for ids, _ in sides
            )
        if task == "chat":
            tokens = encode_chat(
                self.tokenizer, row["messages"], self.max_length, tools, learn_prompts=self.learn_prompts
            )
        else:
            answer = row["text" if task == "text" else "completion"]
            tokens = encode_answer(
                self.tokenizer, prompt, answer, self.max_length, tools, learn_prompts=self.learn_prompts
            )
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

    def _tensors(self, tokens: Tokens) -> Item:
        ids, learnt = (torch.tensor(part[: self.max_length]) for part in tokens)
        return {"input_ids": ids, "labels": ids.where(learnt, IGNORE)}
