"""From a model's built-in loss, which is a mean over the batch, to one loss for each example.

A class's name does not tell which loss it computes: some causal decoders shift their labels and some do
not, and some models add terms of their own. So each formula is tried against the built-in loss instead.
With one that matches, all of a person's rows take one call of the model, and an example without labels has no loss.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hushgrad import losses
from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._data import Collate, rows_of
from hushgrad._distributed import ParallelStrategy
from hushgrad._per_example import Runner
from hushgrad._torch.devices import to_device
from hushgrad._torch.precision import widen
from hushgrad._torch.randomness import seeded
from hushgrad._training.language_models import TokenLosses

# From logits, labels and the label smoothing to losses, [batch]; or None if the shapes do not fit.
Formula = Callable[[Tensor, Tensor, float], Tensor | None]

_IGNORE = -100
# How many examples are read in search of one that has a label.
_TRIES = 32


def _on_tokens(loss: Callable[..., Tensor]) -> Formula:
    def formula(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor | None:
        if (logits.ndim, labels.ndim) != (3, 2) or labels.is_floating_point():
            return None
        # Prompt tuning puts tokens of its own first.
        added = logits.shape[1] - labels.shape[1]
        labels = F.pad(labels, (added, 0), value=_IGNORE)
        return loss(logits, labels, label_smoothing=smoothing) if added >= 0 else None

    return formula


def _one_class(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor | None:
    if (
        logits.ndim != 2
        or logits.shape[1] == 1
        or labels.numel() != len(logits)
        or labels.is_floating_point()
    ):
        return None
    return F.cross_entropy(
        widen(logits), labels.flatten().long(), reduction="none", label_smoothing=smoothing
    )


def _on_each_output(loss: Callable[..., Tensor]) -> Formula:
    def formula(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor | None:
        if logits.ndim != 2 or labels.numel() != logits.numel():
            return None
        logits = widen(logits)
        return loss(logits, labels.reshape(logits.shape).to(logits.dtype), reduction="none").mean(1)

    return formula


_NEXT_TOKEN, _SAME_TOKEN = _on_tokens(losses.causal_lm), _on_tokens(losses.token_classification)
_FORMULAS = (
    _NEXT_TOKEN,
    _SAME_TOKEN,
    _one_class,
    _on_each_output(F.mse_loss),
    _on_each_output(F.binary_cross_entropy_with_logits),
)


@dataclass(frozen=True)
class _FromLogits:
    """A `loss_fn` that applies `formula` to the model's logits."""

    formula: Formula
    smoothing: float
    token_losses: TokenLosses | None = None  # the same formula, without logits

    def __call__(self, model: Any, batch: Mapping[str, Any]) -> Tensor:
        inputs = dict(batch)
        # Only a decoder's inputs are ever made from the labels. Otherwise the built-in loss is wasted time.
        needed = getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" not in inputs
        labels = inputs["labels"] if needed else inputs.pop("labels")
        if self.token_losses and not needed:
            return self.token_losses.mean(
                model, inputs, labels, shift=self.formula is _NEXT_TOKEN, smoothing=self.smoothing
            )
        per_example = self.formula(model(**inputs)["logits"], labels, self.smoothing)
        if per_example is None:
            raise HushgradError(
                f"A batch has labels of shape {list(labels.shape)} and dtype {labels.dtype}, unlike the first "
                "example's. Give every example the same kind of label."
            )
        return per_example


def default_loss(trainer: Any, collate: Collate) -> Callable[[Any, Any], Tensor]:
    """A loss that gives each row what the model would compute for it alone."""
    formula, smoothing = _matching_formula(trainer, collate), trainer.args.label_smoothing_factor
    if formula is None:
        return partial(_built_in, trainer)
    if formula in (_NEXT_TOKEN, _SAME_TOKEN) and (token_losses := TokenLosses.of(trainer.model)).fuses_head:
        return _FromLogits(formula, smoothing, token_losses)
    return _FromLogits(formula, smoothing)


def _built_in(trainer: Any, model: Any, batch: Mapping[str, Any]) -> Tensor:
    """Each row's built-in loss, computed on a batch of one. Only a person has several rows."""
    rows = len(next(value for value in batch.values() if isinstance(value, Tensor)))

    def row(index: int) -> dict[str, Any]:
        return {
            name: value[index : index + 1]
            if isinstance(value, Tensor | list) and len(value) == rows
            else value
            for name, value in batch.items()
        }

    each = [dict(batch)] if rows == 1 else map(row, range(rows))
    return torch.stack([trainer.compute_loss(model, inputs) for inputs in each])


def _matching_formula(trainer: Any, collate: Collate) -> Formula | None:
    """The formula with the built-in loss's value and gradient, on the first example that can tell."""
    model, dataset, device = trainer.model, rows_of(trainer.train_dataset), trainer.args.device
    runner = Runner(
        ParallelStrategy(model.train()), partial(trainer.compute_loss, model, return_outputs=True), None
    )
    for index in range(min(_TRIES, len(dataset))):
        with seeded(index, device), torch.enable_grad():
            batch = to_device(collate([dataset[index]]), device)
            _require_labels(trainer, batch)
            if not (_is_stock(model) and "labels" in batch):
                return None
            loss, outputs = cast(Any, runner.forward_aside(dict(batch)))
            logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
            if not (
                isinstance(logits, Tensor) and logits.requires_grad and (edge := _only_path(loss, logits))
            ):
                return None
            [gradient] = torch.autograd.grad(loss, [edge])
            if not (loss.isfinite() and gradient.any()):
                continue
            tolerance = 1e-4 if gradient.element_size() >= 4 else 3e-2
            for formula in _FORMULAS:
                candidate = formula(logits, batch["labels"], trainer.args.label_smoothing_factor)
                fits = (
                    candidate is not None and candidate.shape == (1,) and _close(candidate, loss, tolerance)
                )
                if fits and _close(
                    torch.autograd.grad(cast(Tensor, candidate), logits)[0], gradient, tolerance
                ):
                    return formula
            return None
    return None


def _require_labels(trainer: Any, batch: Any) -> None:
    if not isinstance(batch, Mapping):
        raise SettingError(
            f"data_collator returned a {type(batch).__name__}. Return a dict of the model's arguments, or give "
            "loss_fn=."
        )
    if trainer.label_names and not any(name in batch for name in trainer.label_names):
        raise SettingError(
            f"The batches have {list(batch)} but no {' or '.join(trainer.label_names)}, so the model has no loss. "
            "Give the dataset a column of that name, or use a collator that makes one."
        )


def _is_stock(model: Any) -> bool:
    """Whether the loss is transformers'. A user's may match a formula on one example only, as with class weights."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    functions = type(base).forward, vars(base).get("_loss_function", type(base).forward)
    return all(getattr(function, "__module__", "").startswith("transformers.") for function in functions)


def _only_path(loss: Tensor, logits: Tensor) -> GradientEdge | None:
    """Where the logits were made, unless the loss also reaches a parameter by another path, however faintly."""
    edge = get_gradient_edge(logits)
    while edge.node.name() == "ToCopyBackward0":  # under autocast, Accelerate returns a wider copy
        edge = GradientEdge(*edge.node.next_functions[0])  # type: ignore[arg-type]
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node is not edge.node:
                if not node.next_functions:
                    return None
                waiting += [following for following, _ in node.next_functions]
    return edge if edge.node in seen else None


def _close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    error = (found.detach().double() - wanted.detach().double()).norm()
    return bool(error <= tolerance * wanted.detach().double().norm())
