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

from hushgrad import losses
from hushgrad._data import Collate

_IGNORE = -100
_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


def _logits(model: Any, batch: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the labels padded to their length: prompt tuning puts tokens of its own first."""
    logits = model(**batch, use_cache=False).logits
    return logits, F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=_IGNORE)


def _log_probabilities(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probabilities of every next token, [batch, tokens, vocabulary], and of the label or 0; and a label mask."""
    following = F.pad(labels[:, 1:], (0, 1), value=_IGNORE)
    all_logps = F.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
    label_logps = -F.nll_loss(all_logps.flatten(0, 1), following.flatten(), reduction="none")
    return all_logps, label_logps.view(following.shape), following != _IGNORE


def supervised(config: Any, model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each example's loss for supervised fine-tuning, [batch]."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    logits, labels = _logits(model, inputs, batch["labels"])
    if config.loss_type == "nll":
        return losses.causal_lm(logits, labels, label_smoothing=config.label_smoothing_factor)
    _, label_logps, labelled = _log_probabilities(logits, labels)
    return -(label_logps * label_logps.detach().exp()).sum(1) / labelled.sum(1).clamp(min=1)  # "dft"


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


def preference(config: Any, reference: Any, model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each pair's DPO loss, [batch]."""
    inputs = {name: value.flatten(0, 1) for name, value in batch.items() if name not in _REFERENCE}
    labels = inputs["input_ids"].masked_fill(inputs.pop("completion_mask") == 0, _IGNORE)
    labels = F.pad(labels[:, 1:], (1, 0), value=_IGNORE)

    def run(model: Any) -> tuple[Tensor, ...]:
        all_logps, label_logps, labelled = (
            x.unflatten(0, (-1, 2)) for x in _log_probabilities(*_logits(model, inputs, labels))
        )
        total = label_logps.sum(2)
        if config.ld_alpha is not None:  # the longer answer's excess counts for less
            beyond = labelled.cumsum(2) > labelled.sum(2, keepdim=True).amin(1, keepdim=True)
            total = total + (config.ld_alpha - 1) * (label_logps * beyond).sum(2)
        return total, all_logps, label_logps, labelled

    if config.precompute_ref_log_probs:
        before = torch.stack([batch[name] for name in _REFERENCE], 1)
    else:
        with torch.no_grad(), _as_reference(model, reference) as frozen:
            before = run(frozen)[0]
    total, all_logps, label_logps, labelled = run(model)
    counts, ratios = labelled.sum(2).clamp(min=1), total - before
    lengths = batch["completion_mask"].sum(2).clamp(min=1)
    pairs = _Pairs(config, ratios, _scores(config, ratios), lengths, label_logps.sum(2) / counts)
    weights = config.loss_weights or [1.0] * len(config.loss_type)
    loss = torch.stack(
        [w * PAIR_LOSSES[kind](pairs) for kind, w in zip(config.loss_type, weights, strict=True)]
    ).sum(0)
    if config.use_weighting:  # WPO
        aligned = (label_logps.detach() - (2 * all_logps.detach()).logsumexp(3)) * labelled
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
