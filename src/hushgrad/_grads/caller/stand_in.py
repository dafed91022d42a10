"""The probe and the trials cannot run the program's loss. They run the model with a loss that stands in for any."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hushgrad._errors import HushgradError
from hushgrad._grads.caller.inputs import Inputs
from hushgrad._grads.caller.outputs import Place, Places, sealed_in, tensors_in
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.proof.owners import along, code
from hushgrad._grads.recording.tape import is_tracked
from hushgrad._precision import widen
from hushgrad._trees import spelled


def mark_inputs(runner: object, flow: Flow, inputs: Inputs, items: Callable[[], Sequence[Any]]) -> None:
    """Give the arguments their owners."""
    found = inputs.leaves
    _note_python_data(flow, [found[path] for path in inputs.dims])
    for path, dim in inputs.dims.items():
        # Rows that share their memory, as expanded position ids do, are the same for all.
        if isinstance(value := found[path], Tensor) and (
            flow.size == 1 or value.is_sparse or value.stride(dim)
        ):
            flow.assign(value, along(code(inputs.examples_of(path)), dim, value.dim()))


def stand_in_losses(output: Any, inputs: Inputs, places: Places | None, device: torch.device) -> Tensor:
    """[batch]. Without `places`, nothing is known of the outputs, and all of them go to every example."""
    size = inputs.size
    total = torch.zeros(size, device=device)
    for path, value in tensors_in(output).items():
        if value.requires_grad and places is None:
            total = total + _loss_of(value.reshape(1, -1)).to(device)
        elif value.requires_grad and places and (place := places.get(path)):
            total = total + _losses_of(value, place, inputs).to(device)
    if not total.requires_grad and size > 1:
        found = ", ".join(f"output{spelled(path)}" for path in places or ()) or "no tensor"
        raise HushgradError(
            sealed_in(output)
            or f"The model returns {found}, and nothing that has a gradient and a row for each example. Return "
            "such tensors, alone or in a tuple, a list, a dict or a dataclass."
        )
    return total


def _losses_of(value: Tensor, place: Place, inputs: Inputs) -> Tensor:
    size = inputs.size
    if place.reduction and not value.dim():
        if place.is_alone_idle or is_tracked(value):
            return value.reshape(1)  # the probe is to see that it is no mean over the examples
        return _Reduced.apply(value, size, size if place.reduction == "mean" else 1)  # type: ignore[no-untyped-call,no-any-return]
    rows = place.axis.split(place.unsqueezed(value), size)
    if not place.padded:
        return _loss_of(rows)
    return torch.cat(
        [_loss_of(place.own_part(own, row, inputs.groups)[None]) for row, own in enumerate(rows)]
    )


def _loss_of(rows: Tensor) -> Tensor:
    """[batch, ...] → [batch]: a loss to which every value matters in a way of its own.

    It is not linear, so the gradient also shows a change in the values. Masked logits do not drown the rest.
    """
    flat = widen(rows.reshape(len(rows), -1))
    values = flat.masked_fill(flat.isinf(), 0).asinh() + 0.5
    weights = 1 + 0.5 * (2.4 * torch.arange(flat.shape[1], device=flat.device)).sin()
    return (values.square() * weights).sum(1) / math.sqrt(max(1, flat.shape[1]))


class _Reduced(torch.autograd.Function):
    """A scalar that the model has reduced by itself, as `size` losses of zero.

    The scalar gets the gradient `scale`, which is shared, as the program's own will be. If it is truly a mean or a sum
    over the examples, each one's rows then get the gradient of its own loss.
    """

    @staticmethod
    def forward(ctx: Any, scalar: Tensor, size: int, scale: int) -> Tensor:
        ctx.gradient = scalar.new_full((), scale)
        return scalar.new_zeros(size)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient, None, None


def _note_python_data(flow: Flow, values: Sequence[Any]) -> None:
    """Data that is in no tensor cannot be followed."""
    for value in values:
        if not isinstance(value, Tensor):
            flow.has_python_data = True
            flow.doubts[f"the batch's data of type {type(value).__name__}, which is in no tensor"] = None
