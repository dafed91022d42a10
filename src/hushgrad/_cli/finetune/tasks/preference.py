"""Preferences between two answers, learnt by DPO (Rafailov et al. 2023, arXiv 2305.18290)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._cli.finetune.tasks.language import LanguageModel
from hushgrad._cli.finetune.tasks.task import Encoded, Infer, Item, Row

_BETA = 0.1


class Preference(LanguageModel):
    """Items are [tokens, 2], the chosen side first. `add_references` gives them the starting model's likelihoods."""

    title = "preference, by DPO against the starting model"
    nothing_left = "no two answers differ"

    def item(self, row: Row) -> tuple[Item, int]:
        sides = [self.answered(row, row[side]) for side in ("chosen", "rejected")]
        pair = self.collate(list(map(self.tensors, sides)))
        item = {name: tensor.T.contiguous() for name, tensor in pair.items()}
        return item | {"reference": torch.zeros(2)}, max(len(ids) for ids, _ in sides)

    def teaches(self, item: Item) -> bool:
        return not torch.equal(*item["labels"][1:].T)

    def made_up(self, length: int) -> Item:
        ids = super().made_up(length)["input_ids"][:, None] + torch.arange(2)
        return {"input_ids": ids, "labels": ids, "reference": torch.zeros(2)}

    def add_references(self, encoded: Encoded, infer: Infer) -> None:
        """Note the present model's log-likelihoods in the items, so that no second model is held."""
        for item, sums in zip(encoded.items, infer(self._summed_losses), strict=True):
            item["reference"] = -sums[:, 0].float()

    def loss(self, model: Any, batch: Item) -> Tensor:
        gain = -self._summed_losses(model, batch)[..., 0] - batch["reference"]
        return -F.logsigmoid(_BETA * (gain[:, 0] - gain[:, 1]))

    @property
    def max_loss(self) -> float:
        return 2 * math.log(2)

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        losses, tokens = torch.stack(infer(self._summed_losses)).unbind(2)
        references = torch.stack([item["reference"] for item in encoded.items])
        if references.any():
            yield "reward accuracy", _first_is_less(losses + references)
        yield "chosen is likelier, for each token", _first_is_less(losses / tokens.clamp(min=1))

    def _summed_losses(self, model: Any, batch: Item) -> Tensor:
        """`summed_loss` of both sides, [batch, side, 2]."""
        sides = {name: batch[name].transpose(1, 2).flatten(0, 1) for name in ("input_ids", "labels")}
        return self.summed_loss(model, sides).view(-1, 2, 2)


def _first_is_less(pairs: Tensor) -> str:
    return f"{(pairs[:, 0] < pairs[:, 1]).double().mean():.1%}"
