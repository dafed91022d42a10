"""What a task is: how a row becomes tensors, what is minimised, and how the result is scored."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hushgrad._cli.files import Examples, InputError
from hushgrad._training.language_models import IGNORE, TokenLosses

Row: TypeAlias = dict[str, Any]
Item: TypeAlias = dict[str, Any]
# Runs a function of the model and a batch over a file's items, without gradients, and returns each item's row.
Infer: TypeAlias = Callable[[Callable[[Any, Item], Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Encoded:
    """A file's rows and their items, with counts that have no noise and so must not be saved."""

    rows: list[Row]
    items: list[Item]
    truncated: int
    unlearnt: int  # of those, with nothing left to learn


@dataclass(frozen=True)
class Task:
    """A task, for one model's tokenizer. Each row is encoded alone, and truncated but never split."""

    title: ClassVar[str]  # for the plan and the report
    auto_model: ClassVar[str]  # the class of transformers that loads the model
    peft_type: ClassVar[str | None]
    pipeline: ClassVar[str | None]
    problem_type: ClassVar[str | None] = None
    fewest_labels: ClassVar[int] = 0  # 0 for a task without named labels
    nothing_left: ClassVar[str] = "no answer begins"  # within --max-length

    tokenizer: Any  # or an image processor
    max_length: int
    labels: Sequence[str] = ()
    learn_prompts: bool = False
    knows_all_labels: bool = True  # if not, a row with another label is no error
    config: Any = None
    token_losses: TokenLosses = TokenLosses(fuses_head=False)  # noqa: RUF009 (it is frozen)

    @staticmethod
    def labels_in(row: Row) -> Sequence[str]:
        """The labels that a row holds."""
        return ()

    @classmethod
    def vote(cls, row: Row) -> str | None:
        """The one label that a row counts for, when the labels are selected privately.

        The row alone picks it. Always taking the first would hide a label that never stands alone.
        """
        names, text = sorted(set(cls.labels_in(row))), row.get("text") or row.get("tokens")
        return names[zlib.crc32(ascii(text).encode()) % len(names)] if names else None

    @staticmethod
    def labels_from(names: list[str]) -> list[str]:
        """The task's labels, from those that were given or selected."""
        return names

    @staticmethod
    def outputs(labels: Sequence[str]) -> Sequence[str]:
        """The names of the head's outputs."""
        return labels

    def item(self, row: Row) -> tuple[Item, int]:
        """The row's item, and its length before truncation. To be predicted, a row needs no answer."""
        raise NotImplementedError

    def tokenized(self, *texts: str, **options: Any) -> tuple[Any, int]:
        """The tokenizer's result, and its length before truncation, which keeps a closing token."""
        found = self.tokenizer(*texts, **options)
        if (length := len(found["input_ids"])) > self.max_length:
            found = self.tokenizer(*texts, **options, truncation=True, max_length=self.max_length)
        return found, length

    def teaches(self, item: Item) -> bool:
        """Whether truncation has left the item anything to learn."""
        return True

    def made_up(self, length: int) -> Item:
        """An item that owes nothing to the data."""
        ids = torch.full((length,), len(self.tokenizer) // 2)
        return {"input_ids": ids, "labels": ids}

    def loss(self, model: Any, batch: Item) -> Tensor:
        """Each example's loss, [batch]."""
        raise NotImplementedError

    @property
    def max_loss(self) -> float:
        """The cap on each loss in the published mean."""
        return 8.0

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        """The names and values of the usual metrics. The first is the one that `--eval-data` shows."""
        raise NotImplementedError

    def predictions(self, encoded: Encoded, infer: Infer) -> list[Row]:
        """For each row, the cells that `predict` adds."""
        raise NotImplementedError

    def encode(self, examples: Examples) -> Encoded:
        items, truncated = [], 0
        for place, row in zip(examples.places, examples.rows, strict=True):
            try:
                item, length = self.item(row)
            except InputError as error:
                raise InputError(f"{examples.path}: {place} {error}") from None
            items.append(item)
            truncated += length > self.max_length
        if (unlearnt := sum(not self.teaches(item) for item in items)) == len(items):
            raise InputError(
                f"{examples.path}: {self.nothing_left} within {self.max_length} tokens. Raise --max-length."
            )
        return Encoded(examples.rows, items, truncated, unlearnt)

    def shape(self, item: Item) -> tuple[int, ...]:
        """The lengths that `collate` pads."""
        return tuple(len(item[name]) for name in ("input_ids", "labels") if name in item)

    def collate(self, items: Sequence[Item]) -> Item:
        padding = {
            "input_ids": self.tokenizer.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": 0,
            "labels": IGNORE,
        }
        return {
            name: pad_sequence([item[name] for item in items], True, padding[name])
            if name in padding
            else torch.stack([item[name] for item in items])
            for name in items[0]
        }

    def known(self, label: str) -> bool:
        """Whether `label` is one of the task's. If they were given, another is an error."""
        if label not in self.labels and self.knows_all_labels:
            raise InputError(
                f"has the label {label!r}, not one of {list(self.labels[:20])}. Mend it, or check --labels."
            )
        return label in self.labels


def without_cache(model: Any) -> dict[str, bool]:
    """Keywords that keep a decoder from caching keys and values, which a recomputed layer would add to again."""
    return {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
