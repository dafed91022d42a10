"""Per-example losses for token labels.

A model's built-in `labels=` loss divides by the token count of the whole batch, so each example's
gradient depends on the others. These divide by each example's own count.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._core.errors import SettingError, check_number
from hushgrad._kernels import head
from hushgrad._torch.precision import autocast_input, widen
from hushgrad._torch.vmap import is_batched

__all__ = ["causal_lm", "linear_cross_entropy", "token_classification"]


def causal_lm(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Return each example's mean next-token cross-entropy, `[batch]`.

    `logits` is `[batch, tokens, vocabulary]` and `labels` is `[batch, tokens]`. Give the labels
    unshifted: the input ids, with `ignore_index` at padding and at any token not to be learnt.
    Otherwise this is `token_classification`.
    """
    _check(logits, labels)
    # Slicing the logits instead would copy them, and their gradient too.
    following = torch.full_like(labels, ignore_index, dtype=torch.long)
    following[:, :-1] = labels[:, 1:]
    return _mean_over_labelled(logits, following, ignore_index, label_smoothing)


def token_classification(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Return each example's mean cross-entropy over its labelled tokens, `[batch]`.

    `logits` is `[batch, tokens, classes]` and `labels` is `[batch, tokens]`. This suits tagging, masked
    language models and sequence-to-sequence decoders. An example whose labels are all `ignore_index`
    has zero loss and zero gradient. 16-bit logits give an fp32 loss, computed in fp32.
    `label_smoothing` is as in `F.cross_entropy`.
    """
    _check(logits, labels)
    return _mean_over_labelled(logits, labels.long(), ignore_index, label_smoothing)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return `F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, and hold no logits.

    It takes the arguments of `F.linear_cross_entropy`, which torch has from 2.13. `input` may also be
    `[batch, tokens, width]`, with a `target` of `[batch, tokens]`. 16-bit inputs give an fp32 loss.
    The logits are held after all for a `target` of probabilities, a weight of more than two dimensions, class weights
    together with smoothing, in the loop of `hushgrad.opacus`, and under `torch.compile`.
    """
    smoothing = check_number("label_smoothing", label_smoothing, high=1.0, closed=True)
    ignored = -100 if ignore_index is None else ignore_index
    if reduction not in ("none", "sum", "mean"):
        raise SettingError(f'reduction is {reduction!r}. Give "none", "sum" or "mean".')
    target = target.to(input.device)
    if (
        torch.compiler.is_compiling()
        or type(input) is not Tensor
        or any(is_batched(shared) for shared in (linear_weight, linear_bias) if shared is not None)
        or (linear_weight.dim(), target.dtype, target.shape) != (2, torch.int64, input.shape[:-1])
        or (weight is not None and smoothing)
    ):
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
        logits = widen(logits.movedim(input.dim() - 1, 1) if input.dim() > 2 else logits)
        return F.cross_entropy(
            logits, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
        )
    counts = target != ignored
    # An ignored token gets a class whose logit is finite.
    target = target.where(counts, 0 if linear_bias is None else linear_bias.detach().argmax())
    losses = head.token_losses(autocast_input(input), linear_weight, linear_bias, target, smoothing).where(
        counts, 0
    )
    if weight is not None:
        counts = counts * F.embedding(target, weight[:, None])[..., 0]
        losses = losses * counts
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _mean_over_labelled(logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float) -> Tensor:
    smoothing = check_number("label_smoothing", smoothing, high=1.0, closed=True)
    labels = labels.to(logits.device)
    log_probabilities = F.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
    per_token = F.nll_loss(
        log_probabilities.flatten(0, 1), labels.flatten(), ignore_index=ignore_index, reduction="none"
    )
    per_token, labelled = per_token.view(labels.shape), labels != ignore_index
    if smoothing:
        per_token = (1 - smoothing) * per_token - smoothing * log_probabilities.mean(-1).where(labelled, 0)
    return per_token.sum(1) / labelled.sum(1).clamp(min=1)


def _check(logits: object, labels: object) -> None:
    if not isinstance(logits, Tensor):
        raise SettingError(
            f"logits is a {type(logits).__name__}. Give a tensor: for a Hugging Face model, `output.logits`."
        )
    if not isinstance(labels, Tensor):
        raise SettingError(f"labels is a {type(labels).__name__}. Give a tensor of shape [batch, tokens].")
    if logits.ndim != 3 or labels.shape != logits.shape[:2]:
        raise SettingError(
            f"logits has shape {list(logits.shape)} and labels {list(labels.shape)}. "
            "Give [batch, tokens, classes] and [batch, tokens], neither flattened nor shifted. "
            'For one label per example, use F.cross_entropy(logits, labels, reduction="none").'
        )
    if not logits.is_floating_point():
        raise SettingError(f"logits has dtype {logits.dtype}. Give the model's floating-point scores.")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise SettingError(f"labels has dtype {labels.dtype}. Give class indices, in an integer dtype.")
