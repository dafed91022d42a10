"""Any number of labels for each text."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._cli.finetune.tasks.metrics import Matches
from hushgrad._cli.finetune.tasks.pooled import HeadSettings, Pooled
from hushgrad._cli.finetune.tasks.task import Encoded, Infer, Row


class MultiLabel(Pooled):
    """An item's `label` has a 1 for each of its labels, [labels]."""

    title = "classification, with several labels a row"
    problem_type = "multi_label_classification"
    fewest_labels = 2

    @staticmethod
    def labels_in(row: Row) -> list[str]:
        return list(row["label"])

    def target(self, label: list[str] | None) -> Tensor:
        held = set(filter(self.known, label or ()))
        return torch.tensor([float(name in held) for name in self.labels])

    def loss_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (F.softplus(outputs) - targets * outputs).sum(1)

    @property
    def max_loss(self) -> float:
        return 4 * math.log(len(self.labels) + 1)

    @property
    def head_settings(self) -> HeadSettings:
        count = len(self.labels)
        return HeadSettings(10.0, -math.log(count), 5.0, 3 + count / 3)

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        found, wanted = (
            {(label, at) for at, row in enumerate(rows) for label in row[role]}
            for rows, role in ((self.predictions(encoded, infer), "prediction"), (encoded.rows, "label"))
        )
        return Matches(found, wanted).scores("micro-F1")

    def predictions(self, encoded: Encoded, infer: Infer) -> list[Row]:
        return [
            {"prediction": [name for name, logit in zip(self.labels, row.tolist(), strict=True) if logit > 0]}
            for row in infer(self.logits)
        ]
