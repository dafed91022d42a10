"""One label for each text, or for each pair of texts."""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._cli.finetune.tasks.metrics import Matches
from hushgrad._cli.finetune.tasks.pooled import HeadSettings, Pooled
from hushgrad._cli.finetune.tasks.task import IGNORE, Encoded, Infer, Row


class Classification(Pooled):
    """An item's `label` is the number of its class."""

    title: ClassVar[str] = "classification"
    problem_type = "single_label_classification"
    fewest_labels = 2

    @staticmethod
    def labels_in(row: Row) -> list[str]:
        return [row["label"]]

    def target(self, label: str | None) -> Tensor:
        return torch.tensor(0 if label is None else self.labels.index(label) if self.known(label) else IGNORE)

    def loss_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    @property
    def max_loss(self) -> float:
        return 2 * math.log(len(self.labels))

    @property
    def head_settings(self) -> HeadSettings:
        return HeadSettings(10.0, 0.0, 5.0, 3 + len(self.labels) / 3)

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        found = {(row["prediction"], at) for at, row in enumerate(self.predictions(encoded, infer))}
        matches = Matches(found, {(row["label"], at) for at, row in enumerate(encoded.rows)})
        return matches.scores("accuracy")

    def predictions(self, encoded: Encoded, infer: Infer) -> list[Row]:
        chances, numbers = torch.stack(infer(self.logits)).softmax(1).max(1)
        return [
            {"prediction": self.labels[number], "probability": round(chance, 4)}
            for number, chance in zip(numbers.tolist(), chances.tolist(), strict=True)
        ]
