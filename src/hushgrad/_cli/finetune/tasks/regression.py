"""A number for each text, or for each pair of texts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hushgrad._cli.finetune.tasks.pooled import HeadSettings, Pooled
from hushgrad._cli.finetune.tasks.task import Encoded, Infer, Row


class Regression(Pooled):
    """The task's two `labels` are the ends of the range. A value outside it is learnt as the nearer end."""

    title = "regression"
    problem_type = "regression"

    @staticmethod
    def outputs(labels: Sequence[str]) -> Sequence[str]:
        return ["value"]

    def target(self, label: float | None) -> Tensor:
        return torch.tensor(label or 0.0)

    def loss_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        low, high = map(float, self.labels)
        return ((outputs[:, 0] - targets.clamp(low, high)) / ((high - low) / 2)) ** 2 / 2

    @property
    def max_loss(self) -> float:
        return 0.5

    @property
    def head_settings(self) -> HeadSettings:
        low, high = map(float, self.labels)
        return HeadSettings((high - low) / 2, (low + high) / 2, 1.0, 3.0)

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        found = torch.cat(infer(self.logits)).double()
        wanted = torch.tensor([row["label"] for row in encoded.rows], dtype=torch.float64)
        errors = found - wanted
        yield "RMSE", f"{errors.square().mean().sqrt():.4g}"
        yield "MAE", f"{errors.abs().mean():.4g}"
        yield "R squared", f"{1 - errors.square().sum() / (wanted - wanted.mean()).square().sum():.3f}"
        centred = torch.stack([found - found.mean(), wanted - wanted.mean()])
        yield "correlation", f"{centred.prod(0).sum() / centred.norm(dim=1).prod():.3f}"

    def predictions(self, encoded: Encoded, infer: Infer) -> list[Row]:
        return [{"prediction": float(f"{float(value):.6g}")} for value in infer(self.logits)]
