"""Each task's loss for each example, and its score on held-out data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._cli.finetune.encoding import IGNORE, Item
from hushgrad._torch.precision import widen
from hushgrad.losses import causal_lm

_BETA = 0.1  # DPO's


@dataclass(frozen=True)
class Objective:
    """What a task minimises and measures."""

    loss: Callable[[Any, Item], Tensor]  # [batch]
    # [batch, 2]: the score is the first column's sum over the second's.
    measure: Callable[[Any, Item], Tensor]
    score: str  # its format
    max_loss: float  # the cap on each loss in the published mean


def objective_for(task: str, classes: int) -> Objective:
    if task == "classification":
        return Objective(_class_loss, _is_right, "accuracy {:.1%}", 2 * math.log(classes))
    if task == "preference":
        return Objective(_preference_loss, _is_preferred, "reward accuracy {:.1%}", 2 * math.log(2))
    return Objective(_token_loss, _summed_loss, "loss {:.4f}", 8.0)


def under_autocast(function: Callable[[Any, Item], Tensor], bf16: bool) -> Callable[[Any, Item], Tensor]:
    def wrapped(model: Any, batch: Item) -> Tensor:
        with torch.autocast(batch["input_ids"].device.type, torch.bfloat16, enabled=bf16):
            return function(model, batch)

    return wrapped


def _class_logits(model: Any, batch: Item) -> Tensor:
    return widen(model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits)


def _class_loss(model: Any, batch: Item) -> Tensor:
    return F.cross_entropy(_class_logits(model, batch), batch["label"], reduction="none")


def _is_right(model: Any, batch: Item) -> Tensor:
    return _counted(_class_logits(model, batch).argmax(1) == batch["label"])


def _token_loss(model: Any, batch: Item) -> Tensor:
    # No token of a causal model sees the padding after it, so that needs no mask.
    return causal_lm(model(input_ids=batch["input_ids"], use_cache=False).logits, batch["labels"])


def _summed_loss(model: Any, batch: Item) -> Tensor:
    tokens = (batch["labels"][:, 1:] != IGNORE).sum(1)
    return torch.stack([_token_loss(model, batch) * tokens, tokens], 1)


def log_likelihoods(model: Any, batch: Item) -> Tensor:
    """The log-likelihoods of the chosen and the rejected answer, [batch, 2]."""
    sides = {name: batch[name].transpose(1, 2).flatten(0, 1) for name in ("input_ids", "labels")}
    return -_summed_loss(model, sides)[:, 0].view(-1, 2)


def _margin(model: Any, batch: Item) -> Tensor:
    gain = log_likelihoods(model, batch) - batch["reference"]
    return gain[:, 0] - gain[:, 1]


def _preference_loss(model: Any, batch: Item) -> Tensor:
    return -F.logsigmoid(_BETA * _margin(model, batch))


def _is_preferred(model: Any, batch: Item) -> Tensor:
    return _counted(_margin(model, batch) > 0)


def _counted(hits: Tensor) -> Tensor:
    return torch.stack([hits, torch.ones_like(hits)], 1)
