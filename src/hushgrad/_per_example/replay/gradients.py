"""The loss's gradient at the model's outputs for each example alone, and its comparison with the loop's own."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hushgrad._per_example.guards.fixed_randomness import tolerances_at
from hushgrad._per_example.lockstep.stack import Stack
from hushgrad._per_example.replay.calls import Call
from hushgrad._per_example.replay.operands import Reading, readings
from hushgrad._per_example.replay.outputs import Output
from hushgrad._per_example.replay.replay import Refused, Replay, Source, replayed
from hushgrad._per_example.replay.rows import Piece, Placement, Rows, is_small, norms, projection, taken

Place: TypeAlias = tuple[Call, int]  # a call of the model, and the position of a tensor among its results

_COUPLED = (
    "the loss couples the examples: its gradient is not that of each example's loss alone. That is so for contrastive "
    "and ranking terms, any function of the mean, the batch's token count or class weights, and a loss that reads "
    "padded positions or divides by the padded length. End with a plain {reduction} of terms that each stem from one "
    "example. If the loss has an autograd.Function with a gradient of its own, apply that within the model"
)
_OTHER_REDUCTION = {
    "mean": "the loss is a sum over the examples. Take their mean, as with .mean() or / len(x). If you mean a sum, "
    "which the number of examples does not divide, give make_private loss_reduction='sum'",
    "sum": "the loss is a mean over the examples. Take their sum, or give make_private loss_reduction='mean'",
}


class Written(NamedTuple):
    """The gradient that the loop's own backward pass has given one of the model's outputs."""

    gradient: Tensor | None
    output: Output
    order: Rows  # each example's row in it


@dataclass
class Replayed:
    """Each example's own loss, with its gradients."""

    reading: Reading
    losses: list[Piece] = field(default_factory=list)
    gradients: dict[Place, list[Piece]] = field(default_factory=dict)
    shares: list[Tensor] = field(default_factory=list)  # as in `Replay`, in the first such mean
    factors: dict[Hashable, float] = field(default_factory=dict)  # as in `Replay`


def matching_replay(
    source: Source,
    end: Call,
    batches: Sequence[Stack],
    written: Mapping[Place, Written],
    reduction: str,
    is_finite: bool,
) -> Replayed:
    """The first reading of the loss under which the loop's gradient is the examples' own. Without one, it refuses.

    A mean over the terms that count is each example's own, which the loop's is not, and allowance is made for that.
    """
    agree = partial(_agree, written, tolerances_at(source.recording.rounding)[1], is_finite)
    scales, refusals = {"mean": source.size, "sum": 1}, []
    [other] = scales.keys() - {reduction}
    for reading in readings():
        replay = partial(replay_loss, source, end, batches, list(written), reading)
        try:
            candidates, factor = [alone := replay()], scales[reduction]
            if agree(alone, factor) or (alone.shares and agree(alone, factor, alone.shares)):
                return alone
            if alone.shares:
                candidates.append(replay(is_as_batch=True))
                if agree(candidates[1], factor):
                    return alone
        except Refused as refusal:
            refusals.append(refusal)
            continue
        is_other = any(agree(candidate, scales[other]) for candidate in candidates)
        refusals.append(
            Refused(_OTHER_REDUCTION[reduction] if is_other else _COUPLED.format(reduction=reduction))
        )
    raise refusals[0]


def replay_loss(
    source: Source,
    end: Call,
    batches: Sequence[Stack],
    places: Sequence[Place],
    reading: Reading,
    *,
    is_as_batch: bool = False,
) -> Replayed:
    """With `is_as_batch`, a mean over the terms that count is divided as the batch's was."""
    result = Replayed(reading)
    for batch in batches:
        for replay, losses, gradients in replayed(
            source, end, batch, reading, partial(_backward, places), is_as_batch
        ):
            result.losses.append(Piece(replay.rows, losses))
            result.shares += replay.shares[:1]
            result.factors |= replay.factors
            for place, gradient in gradients.items():
                result.gradients.setdefault(place, []).append(Piece(replay.rows, gradient))
    return result


def _backward(
    places: Sequence[Place], replay: Replay, operands: Any
) -> tuple[Replay, Tensor, dict[Place, Tensor]]:
    [[loss], _], leaves = (
        operands,
        {place: replay.leaves[place] for place in places if place in replay.leaves},
    )
    losses, gradients = replay.lockstep.stacked(loss).reshape(-1), {}
    if losses.requires_grad and leaves:
        with (
            torch.autocast(losses.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            found: Sequence[Tensor | None] = torch.autograd.grad(
                losses.sum(), [*leaves.values()], allow_unused=True
            )
        gradients = {
            place: gradient for place, gradient in zip(leaves, found, strict=True) if gradient is not None
        }
    return replay, losses.detach(), gradients


def _agree(
    written: Mapping[Place, Written],
    tolerance: float,
    is_finite: bool,
    replayed: Replayed,
    factor: float,
    weights: Sequence[Tensor] | None = None,
) -> bool:
    """Whether the loop's gradients times `factor` are the examples' own times `weights`.

    Unless the loop's loss `is_finite`, the examples whose own is not are left out: they add nothing.
    """
    counts = torch.cat([losses.isfinite() | is_finite for _, losses in replayed.losses])
    for place, (gradient, output, order) in written.items():
        pieces = replayed.gradients.get(place, [])
        if gradient is None or len(pieces) != len(replayed.losses):
            if any(
                bool(found.any())
                for found in (gradient, *(values for _, values in pieces))
                if found is not None
            ):
                return False
            continue
        has_rows = output.placement and output.placement.dim != gradient.dim() - 1
        project = projection(gradient, [values for _, values in pieces]) if has_rows else torch.clone
        pieces = [Piece(rows, project(values)) for rows, values in pieces]
        if weights:
            pieces = [
                Piece(rows, _weighted(values, weight))
                for (rows, values), weight in zip(pieces, weights, strict=True)
            ]
        if output.placement:
            errors, sizes = _differences(project(gradient) * factor, output.placement, order, pieces)
            errors, sizes = errors[counts.to(errors.device)], sizes[counts.to(errors.device)]
        else:  # a mean or a sum hands each example the same gradient, and a shared tensor gathers theirs
            found = torch.cat([values for _, values in pieces])[counts.to(gradient.device)]
            expected = gradient[None] * (factor / len(order) if output.reduction == "mean" else factor)
            errors, sizes = norms(found.mean(0) - expected), norms(expected)
        if counts.any() and not is_small(errors, sizes, tolerance):
            return False
    return True


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    return values * weights.to(values).view(-1, *[1] * (values.dim() - 1))


def _differences(
    gradient: Tensor, placement: Placement, order: Rows, pieces: Sequence[Piece]
) -> tuple[Tensor, Tensor]:
    """For each example, the norm of the difference and of its own. Each must be zero where the other has no padding.

    A gradient that is not finite on both sides adds nothing, and counts as equal.
    """
    parts, errors, sizes = placement._replace(is_squeezed=False).split(gradient, len(order)), [], []
    for rows, values in pieces:
        shape, theirs = list(map(max, values.shape[1:], parts.shape[1:])), taken(parts, order[rows])
        is_lost = ~((size := norms(values)).isfinite() | norms(theirs).isfinite())
        errors.append(
            norms(placement.filled(theirs, shape) - placement.filled(values, shape)).masked_fill(is_lost, 0)
        )
        sizes.append(size.nan_to_num(0, 0))
    return torch.cat(errors), torch.cat(sizes)
