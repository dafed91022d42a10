"""The loss that TRL gives an example in a batch of its own, for all of a batch's examples at once."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from trl.trainer.utils import use_adapter

from hushgrad._data import Collate
from hushgrad._torch.precision import widen
from hushgrad._training.language_models import IGNORE, TokenLosses

_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


def supervised(config: Any, token_losses: TokenLosses, model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each example's loss for supervised fine-tuning, [batch]."""
    inputs = {name: value for name, value in batch.items() if name != "labels"} | {"use_cache": False}
    if config.loss_type == "nll":
        return token_losses.mean(model, inputs, batch["labels"], smoothing=config.label_smoothing_factor)
    losses, labelled = token_losses(model, inputs, batch["labels"])
    return (losses * (-losses.detach()).exp()).sum(1) / labelled.sum(1).clamp(min=1)  # "dft"


def paired(collate: Collate, items: list[Any]) -> dict[str, Tensor]:
    """Collate so that an example's two rows are together, [batch, 2, tokens]. TRL puts all the chosen rows first."""
    return {
        name: value if name in _REFERENCE else torch.stack(value.chunk(2), 1)
        for name, value in collate(items).items()
    }


@dataclass(frozen=True)
class _Pairs:
    """What the DPO losses are computed from. Each tensor is [batch, 2], with the chosen answer first."""

    config: Any
    ratios: Tensor  # the log of the answer's probability over the reference model's
    scores: Tensor  # the derivative of the divergence at that ratio
    lengths: Tensor
    mean_log_probability: Tensor

    @property
    def margin(self) -> Tensor:
        return _difference(self.config.beta * self.scores)

    @property
    def margin_per_token(self) -> Tensor:
        return _difference(self.scores / self.lengths)

    @property
    def rewards(self) -> Tensor:
        """Signed, so that each is better the higher it is."""
        return _signed(self.config.beta * self.ratios)


def _difference(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


def _signed(pairs: Tensor) -> Tensor:
    return torch.stack([pairs[:, 0], -pairs[:, 1]], 1)


def _exo(pairs: _Pairs) -> Tensor:
    """The KL divergence from the smoothed label to the model's preference."""
    flipped = float(pairs.config.label_smoothing)
    right, wrong = F.logsigmoid(pairs.margin), F.logsigmoid(-pairs.margin)
    return right.exp() * (right - math.log1p(-flipped)) + wrong.exp() * (wrong - math.log(flipped))


def _robust(pairs: _Pairs) -> Tensor:
    flipped = float(pairs.config.label_smoothing)
    return ((1 - flipped) * F.softplus(-pairs.margin) - flipped * F.softplus(pairs.margin)) / (
        1 - 2 * flipped
    )


def _discopop(pairs: _Pairs) -> Tensor:
    blend = torch.sigmoid(pairs.margin / pairs.config.discopop_tau)
    return torch.lerp(F.softplus(-pairs.margin), torch.exp(-pairs.margin), blend)


def _udpo(pairs: _Pairs) -> Tensor:
    odds = pairs.config.label_smoothing / (1 - pairs.config.label_smoothing)
    right, wrong = F.logsigmoid(pairs.margin), F.logsigmoid(-pairs.margin)
    mixed = torch.logaddexp(right, wrong + math.log(odds)) if odds else right
    return mixed * (math.sqrt(odds) + 1) / (math.sqrt(odds) - 1)


PAIR_LOSSES: dict[str, Callable[[_Pairs], Tensor]] = {
    "sigmoid": lambda p: F.softplus(-p.margin),
    "sigmoid_norm": lambda p: F.softplus(-p.config.beta * p.margin_per_token),
    "hinge": lambda p: F.relu(1 - p.margin),
    "ipo": lambda p: (p.margin_per_token - 0.5 / p.config.beta).square(),
    "exo_pair": _exo,
    "nca_pair": lambda p: F.softplus(-p.rewards[:, 0]) + F.softplus(p.config.beta * p.ratios).mean(1),
    "robust": _robust,
    "bco_pair": lambda p: F.softplus(-p.rewards).sum(1),
    "sppo_hard": lambda p: (_signed(p.ratios) - 0.5 / p.config.beta).square().sum(1),
    "apo_zero": lambda p: torch.sigmoid(-p.rewards).sum(1),
    "apo_down": lambda p: torch.sigmoid(p.rewards[:, 0]) + torch.sigmoid(-p.rewards.sum(1)),
    "discopop": _discopop,
    "udpo": _udpo,
    "sft": lambda p: -p.mean_log_probability[:, 0],
}


def _scores(config: Any, ratios: Tensor) -> Tensor:
    if config.f_divergence_type == "js_divergence":
        return math.log(2) + F.logsigmoid(ratios)
    alphas = {"reverse_kl": 1.0, "forward_kl": 0.0, "alpha_divergence": config.f_alpha_divergence_coef}
    power = float(alphas[config.f_divergence_type]) - 1
    return ratios if abs(power) < 1e-6 else torch.expm1((power * ratios).clamp(max=80)) / power


def token_losses_for(config: Any, *models: Any) -> TokenLosses:
    """For a model and any reference. WPO's weights need the logits."""
    needs_logits = getattr(config, "use_weighting", False)
    return TokenLosses(
        not needs_logits and all(TokenLosses.of(model).fuses_head for model in models if model is not None)
    )


def preference(
    config: Any, token_losses: TokenLosses, reference: Any, model: Any, batch: Mapping[str, Tensor]
) -> Tensor:
    """Each pair's DPO loss, [batch]."""
    inputs: dict[str, Any] = {
        name: value.flatten(0, 1) for name, value in batch.items() if name not in _REFERENCE
    }
    labels = inputs["input_ids"].masked_fill(inputs.pop("completion_mask") == 0, IGNORE)
    labels, inputs["use_cache"] = F.pad(labels[:, 1:], (1, 0), value=IGNORE), False

    def run(model: Any) -> tuple[Tensor, ...]:
        losses, labelled = (x.unflatten(0, (-1, 2)) for x in token_losses(model, inputs, labels))
        total = -losses.sum(2)
        if config.ld_alpha is not None:  # the longer answer's excess counts for less
            beyond = labelled.cumsum(2) > labelled.sum(2, keepdim=True).amin(1, keepdim=True)
            total = total - (config.ld_alpha - 1) * (losses * beyond).sum(2)
        return total, -losses, labelled

    if config.precompute_ref_log_probs:
        before = torch.stack([batch[name] for name in _REFERENCE], 1)
    else:
        with torch.no_grad(), _as_reference(model, reference) as frozen:
            before = run(frozen)[0]
    outputs = []

    def keeping_logits(**given: Any) -> Any:
        outputs.append(model(**given))
        return outputs[-1]

    total, label_logps, labelled = run(keeping_logits if config.use_weighting else model)
    counts, ratios = labelled.sum(2).clamp(min=1), total - before
    lengths = batch["completion_mask"].sum(2).clamp(min=1)
    pairs = _Pairs(config, ratios, _scores(config, ratios), lengths, label_logps.sum(2) / counts)
    weights = config.loss_weights or [1.0] * len(config.loss_type)
    loss = torch.stack(
        [w * PAIR_LOSSES[kind](pairs) for kind, w in zip(config.loss_type, weights, strict=True)]
    ).sum(0)
    if config.use_weighting:  # WPO
        all_logps = widen(outputs[0].logits.detach()).log_softmax(-1).unflatten(0, (-1, 2))
        aligned = (label_logps.detach() - (2 * all_logps).logsumexp(3)) * labelled
        loss = loss * (aligned.sum(2) / counts).sum(1).exp()
    return loss


@contextmanager
def _as_reference(model: Any, reference: Any) -> Iterator[Any]:
    """The reference model; or else this one with TRL's frozen copy of its adapter, or with none."""
    if reference is not None:
        yield reference
    else:
        with use_adapter(model, "ref" if "ref" in model.peft_config else None):
            yield model
