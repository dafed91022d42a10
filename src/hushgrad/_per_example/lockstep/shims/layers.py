"""Layers that `vmap` runs slowly or not at all, and those that no clipping can cover."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.lockstep.intercept import Tracked
from hushgrad._per_example.lockstep.level import Lockstep, in_level, in_user_code
from hushgrad._per_example.lockstep.ragged import flattened, is_per_example, joined_offsets
from hushgrad._per_example.lockstep.shims.patches import patch
from hushgrad._per_example.lockstep.tracking import stacked
from hushgrad._per_example.lookups import fault_in_bags, fault_in_ids
from hushgrad._per_example.rules import COMPOSITES, RULES
from hushgrad._per_example.tape import OperatorContext, Site, is_tracked, tracked_as
from hushgrad._torch.private import is_tracing, own_buffers, own_parameters, without_interception
from hushgrad._torch.vmap import RECURRENT_FUNCTIONS, is_batched

_PLAIN, _PARAMETERS, _LINEAR_RULE = (nn.Parameter, Tensor), (nn.Parameter, Tracked), RULES[F.linear]


@patch(F, "linear", in_level)
def _linear(
    lockstep: Lockstep, original: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    """A frozen layer stays one operator, with its bias. One that trains goes straight to its rule."""
    if type(weight) in _PARAMETERS and (bias is None or type(bias) in _PARAMETERS) and is_batched(input):
        with without_interception():
            if (
                input.dim()
                and weight.dim() == 2
                and (bias is None or bias.shape == weight.shape[:1])
                and not is_tracing()
            ):
                tracked = torch.is_grad_enabled() and (tracked_as(weight) or tracked_as(bias))
                with lockstep:
                    if not tracked:
                        return lockstep.apart(original(lockstep.stacked(input), weight, bias))
                    context = OperatorContext(tracked.tape, Site("linear", tracked.parameters, False))
                    return lockstep.apart(_LINEAR_RULE(context, lockstep.stacked(input), weight, bias))
    return original(input, weight, bias)


@patch(F, "dropout", in_level)
def _dropout(
    lockstep: Lockstep,
    original: Any,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    """It keeps its fused kernel, and can be traced for any size."""
    if not (training and p and is_batched(input)):
        return original(input, p, training, inplace) if training and p else input
    with lockstep:
        output = original(lockstep.stacked(input), p, training, inplace)
    return input if inplace else lockstep.apart(output)


def _refuse(
    lockstep: Lockstep, held: list[Tensor | None], message: str, kinds: tuple[type[nn.Module], ...] = ()
) -> None:
    """`message` names the module that holds one of these tensors, or else one of these `kinds` in training mode."""
    modules, wanted = (
        dict(lockstep.model.named_modules()) if lockstep.model else {},
        set(map(id, held)) - {id(None)},
    )
    names = [
        name
        for name, module in modules.items()
        if wanted & set(map(id, [*own_parameters(module).values(), *own_buffers(module).values()]))
    ] or [name for name, module in modules.items() if isinstance(module, kinds) and module.training]
    place = f"module {names[0]!r}" if names and names[0] else "the forward pass"
    lockstep.failure = HushgradError(message.replace("{}", place, 1))
    raise lockstep.failure


@patch(F, "batch_norm", in_user_code)
def _batch_norm(
    lockstep: Lockstep,
    original: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Weight standardisation normalises a weight, and keeps no statistics.
    if training and (running_mean is not None or is_batched(input)):
        _refuse(
            lockstep,
            [running_mean, weight],
            "BatchNorm in {} is in training mode, where it mixes examples and keeps their statistics without noise. "
            "Call hushgrad.replace_batch_norm(model) before you build the optimizer, or put the layer in eval mode "
            "to use its stored statistics.",
            (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
        )
    return original(input, running_mean, running_var, weight, bias, training, *args, **kwargs)


def _check_lookup(
    lockstep: Lockstep, ids: Tensor, table: Tensor, max_norm: object, fault: str | None = None
) -> None:
    """On a GPU the check of the ids would make the host wait. A table's stand-in makes its own, for all ranks."""
    if max_norm is not None:
        _refuse(
            lockstep,
            [table],
            "The embedding in {} has max_norm set, which rescales the rows that the batch reads, without noise. "
            "Set max_norm=None.",
        )
    with without_interception():
        if (
            isinstance(table, nn.Parameter)
            and ids.is_cpu
            and not (ids.is_nested or is_batched(ids) or is_tracing())
        ):
            fault = fault_in_ids(ids, len(table)) or fault
    if fault:
        _refuse(lockstep, [table], f"The table in {{}} {fault}")


@contextmanager
def _folded(lockstep: Lockstep) -> Iterator[None]:
    """Outside the level, where plain tensors hold all examples' rows, also for a tracked table."""
    lockstep.is_folded = True
    try:
        with lockstep:
            yield
    except (
        Exception
    ) as error:  # one example's id or label may be the cause, so no handler must act on it for all
        lockstep.failure = lockstep.failure or error
        raise
    finally:
        lockstep.is_folded = False


def _can_fold(lockstep: Lockstep, ids: object, table: Tensor, by_frequency: bool) -> bool:
    if not (in_level() and isinstance(ids, Tensor)) or is_batched(table) or by_frequency:
        return False
    return is_per_example(ids) or type(table) not in _PLAIN


@patch(F, "embedding", in_user_code)
def _embedding(
    lockstep: Lockstep,
    original: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    if not _can_fold(lockstep, input, weight, scale_grad_by_freq):
        _check_lookup(lockstep, input, weight, max_norm)
        if not (in_level() and (is_batched(weight) or scale_grad_by_freq)):
            return original(input, weight, *options)
        # Each example has its own table. `vmap` joins them end to end, where an id could reach the next one's.
        ids = (
            torch.arange(weight.shape[0], device=input.device)
            .index_select(0, input.flatten())
            .view(input.shape)
        )
        rows = original(ids, weight, None, *options[1:])
        is_padding = ids == (-1 if padding_idx is None else padding_idx % weight.shape[0])
        return torch.where(is_padding[..., None], rows.detach(), rows)
    with _folded(lockstep):
        _check_lookup(lockstep, ids := lockstep.stacked(input), weight, max_norm)
        return lockstep.apart(original(ids, weight, *options))


@patch(F, "embedding_bag", in_user_code)
def _embedding_bag(
    lockstep: Lockstep,
    original: Any,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """All examples' bags become those of one call."""
    options, shares = (max_norm, norm_type, scale_grad_by_freq, mode, sparse), per_sample_weights
    is_flat = (
        isinstance(offsets, Tensor)
        and (input.dim(), offsets.dim()) == (1, 1)
        and not offsets.is_floating_point()
    )
    if not (
        _can_fold(lockstep, input, weight, scale_grad_by_freq)
        and (is_flat or (offsets, input.dim()) == (None, 2))
    ):
        is_checked = (
            lockstep.level is None
            and isinstance(weight, nn.Parameter)
            and input.is_cpu
            and not input.is_nested
        )
        fault = fault_in_bags(input, offsets, include_last_offset) if is_checked else None
        _check_lookup(lockstep, input, weight, max_norm, fault)
        return original(input, weight, offsets, *options, shares, include_last_offset, padding_idx)
    with _folded(lockstep):
        with without_interception():
            shares = (
                shares
                if shares is None or is_per_example(shares)
                else lockstep.apart(stacked(lockstep, shares))
            )
        if offsets is None:
            ids, shares = lockstep.stacked(input).flatten(0, 1), _rows_of(lockstep, shares)
        else:
            ids, lengths = flattened(lockstep, input)
            offsets, is_well_formed = lockstep.stacked(offsets), True
            if shares is not None:
                shares, counts = flattened(lockstep, shares)
                is_well_formed = is_tracing() or torch.equal(counts, lengths)
            offsets, are_well_formed = joined_offsets(offsets, lengths, include_last_offset)
            if not (is_well_formed and are_well_formed):
                lockstep.refuse("an EmbeddingBag is given malformed offsets or weights")
            offsets = offsets.to(ids.dtype)
        _check_lookup(lockstep, ids, weight, max_norm)
        bags = original(ids, weight, offsets, *options, shares, False, padding_idx)
        return lockstep.apart(bags.unflatten(0, (lockstep.size, -1)))


def _rows_of(lockstep: Lockstep, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else lockstep.stacked(tensor).flatten(0, 1)


def _loss(
    lockstep: Lockstep, original: Any, input: Tensor, target: Tensor, *args: Any, **options: Any
) -> Any:
    """`vmap` would loop over the examples. Here they are folded into the loss's own batch axis."""
    options |= dict(
        zip(
            ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing"),
            args,
            strict=False,
        )
    )
    weight, reduction, ignored = (
        options.get("weight"),
        options.get("reduction", "mean"),
        options.get("ignore_index", -100),
    )
    if lockstep.counts_terms and reduction == "mean" and not target.is_floating_point():
        lockstep.has_counted, total = (
            True,
            _loss(lockstep, original, input, target, **options | {"reduction": "sum"}),
        )
        return total / (target != ignored).sum().clamp(min=1)
    is_usual = (
        in_level()
        and is_batched(input)
        and input.dim() > 1
        and (options.get("size_average"), options.get("reduce")) == (None, None)
    )
    has_own = any(is_tracked(x) for x in (target, weight)) or (weight is not None and is_batched(weight))
    if (
        not is_usual
        or has_own
        or reduction not in ("none", "sum", "mean")
        or target.shape[:1] != input.shape[:1]
    ):
        return original(input, target, **options)
    with _folded(lockstep):
        scores, labels = lockstep.stacked(input), lockstep.stacked(target)
        losses = original(scores.flatten(0, 1), labels.flatten(0, 1), **options | {"reduction": "none"})
        losses = losses.unflatten(0, scores.shape[:2])
        if reduction == "none":
            return lockstep.apart(losses)
        total = losses.flatten(1).sum(1)
        if reduction == "sum" or labels.is_floating_point():
            return lockstep.apart(total if reduction == "sum" else total / losses.shape[1:].numel())
        counts = labels != ignored
        counts = counts if weight is None else weight[labels.where(counts, 0)] * counts
        return lockstep.apart(total / counts.flatten(1).sum(1))


for _name in ("cross_entropy", "nll_loss"):
    patch(F, _name, in_user_code)(_loss)


def _unrolled(steps: Callable[..., Any], lockstep: Lockstep, original: Any, *args: Any) -> Any:
    """Recurrent layers have no batching rule, even frozen ones."""
    result = steps(*args)
    return original(*args) if result is NotImplemented else result


for _name in (cell + form for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell")):
    patch(RECURRENT_FUNCTIONS, _name, in_level)(partial(_unrolled, COMPOSITES[getattr(torch, _name)]))


@patch(nn.RNNBase, "flatten_parameters", in_user_code)
def _flatten_parameters(*_: object) -> None:
    """It would move the weights for cuDNN's sake, in the midst of a pass."""
