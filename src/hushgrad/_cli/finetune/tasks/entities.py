"""A tag for each word, as in named-entity recognition. Tags are B-type, I-type and O, or any others."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hushgrad._cli.finetune.tasks.metrics import Matches
from hushgrad._cli.finetune.tasks.task import IGNORE, Encoded, Infer, Item, Row, Task, without_cache
from hushgrad.losses import token_classification


class Entities(Task):
    """An item's `labels` has a tag for each token. A word's later tokens go on with its entity."""

    title = "classification of words, for entities"
    auto_model = "AutoModelForTokenClassification"
    peft_type = "TOKEN_CLS"
    pipeline = "token-classification"
    fewest_labels = 1
    nothing_left = "no word begins"

    @staticmethod
    def labels_in(row: Row) -> list[str]:
        return [_with_prefix(tag, "B-") for tag in row["tags"] if tag != "O"]

    @staticmethod
    def labels_from(names: list[str]) -> list[str]:
        tags = [_with_prefix(name, prefix) for name in names for prefix in ("B-", "I-")]
        return list(dict.fromkeys(["O", *tags]))

    def item(self, row: Row) -> tuple[Item, int]:
        tags = [tag if self.known(tag) else "O" for tag in row.get("tags") or ["O"] * len(row["tokens"])]
        ids, words, length = self._tokens(row)
        labels = [
            IGNORE if word is None else self._number(tags[word], word == before)
            for before, word in zip([None, *words], words, strict=False)
        ]
        input_ids = torch.tensor(ids)
        item = {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids),
            "labels": torch.tensor(labels),
        }
        return item, length

    def _tokens(self, row: Row) -> tuple[list[int], list[int | None], int]:
        """The ids of the words with spaces between them, the word of each id, and their number before truncation."""
        text, starts = (
            " ".join(row["tokens"]),
            [*accumulate((len(word) + 1 for word in row["tokens"]), initial=0)],
        )
        found, length = self.tokenized(text, return_offsets_mapping=True)
        words = [
            bisect_right(starts, end - 1) - 1 if text[start:end].strip() else None
            for start, end in found["offset_mapping"]
        ]
        return found["input_ids"] or [self.tokenizer.pad_token_id], words or [None], length

    def _number(self, tag: str, goes_on: bool) -> int:
        tag = _with_prefix(tag, "I-") if goes_on else tag
        return self.labels.index(tag) if tag in self.labels else IGNORE

    def teaches(self, item: Item) -> bool:
        return bool((item["labels"] != IGNORE).any())

    def made_up(self, length: int) -> Item:
        ids = super().made_up(length)["input_ids"]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.zeros_like(ids)}

    def loss(self, model: Any, batch: Item) -> Tensor:
        return token_classification(_logits(model, batch), batch["labels"])

    @property
    def max_loss(self) -> float:
        return math.log(len(self.labels))

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        found, wanted = (
            {(kind, (at, start, end)) for at, row in enumerate(rows) for kind, start, end in spans(row[role])}
            for rows, role in ((self.predictions(encoded, infer), "prediction"), (encoded.rows, "tags"))
        )
        return Matches(found, wanted).scores("entity F1")

    def predictions(self, encoded: Encoded, infer: Infer) -> list[Row]:
        """A word has the tag of its first token, and O if it was truncated away."""
        predicted = []
        for row, numbers in zip(encoded.rows, infer(lambda *given: _logits(*given).argmax(2)), strict=True):
            firsts = dict(reversed(list(zip(self._tokens(row)[1], numbers.tolist(), strict=False))))
            tags = [self.labels[firsts[at]] if at in firsts else "O" for at in range(len(row["tokens"]))]
            entities = [[" ".join(row["tokens"][start:end]), kind] for kind, start, end in spans(tags)]
            predicted.append({"prediction": tags, "entities": entities})
        return predicted


def spans(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, first word and end. As in CoNLL's scoring, an I- that follows nothing begins one."""
    found: list[tuple[str, int, int]] = []
    for at, tag in enumerate(tags):
        kind = _with_prefix(tag, "")
        if tag.startswith("I-") and found and found[-1][::2] == (kind, at):
            found[-1] = (kind, found[-1][1], at + 1)
        elif tag != "O":
            found.append((kind, at, at + 1))
    return found


def _with_prefix(tag: str, prefix: str) -> str:
    return prefix + tag[2:] if tag.startswith(("B-", "I-")) else tag


def _logits(model: Any, batch: Item) -> Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    logits: Tensor = model(**inputs, **without_cache(model)).logits
    return logits
