"""The model's result for the loop: each example's own, joined into the shapes that an ordinary call would give."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.lockstep.checks import NEEDS_COMPANY
from hushgrad._per_example.lockstep.stack import identity
from hushgrad._per_example.replay.rows import Piece, Placement, Rows, are_close, placements_for


class Results(NamedTuple):
    """What the model has given some examples."""

    rows: Rows
    leaves: list[Any]  # each tensor is stacked
    shortfalls: Mapping[Hashable, int]  # as in `Arguments`


@dataclass
class Output:
    """One leaf of the result. With neither `placement` nor `reduction`, only an ordinary call can give it."""

    placement: Placement | None = None
    # Of a leaf without rows: "mean", "sum", or "same" if it is each example's own too.
    reduction: str | None = None
    # For each dimension of an example's part, the arguments' dimensions that it may follow. None is for a fixed size.
    follows: list[set[Hashable]] = field(default_factory=list)

    def is_enough(self, results: Sequence[Results], place: int) -> bool:
        """Whether the examples' own results tell the batch's."""
        return self._shape(results, place) is not None if self.placement else self.reduction is not None

    def joined(self, results: Sequence[Results], place: int, ordinary: Any) -> Any:
        """The batch's leaf. `ordinary` is an ordinary call's, which is needed unless `is_enough`."""
        first, size = results[0].leaves[place], sum(len(result.rows) for result in results)
        if not isinstance(first, Tensor):
            return ordinary if ordinary is not None else first * size if self.reduction == "sum" else first
        if self.placement:
            shape = self._shape(results, place) if ordinary is None else self.learn(ordinary, results, place)
            return self.placement.joined(pieces_of(results, place), shape or ())
        if self.reduction is None:
            return ordinary
        values = torch.cat([values for _, values in pieces_of(results, place)])
        return (
            values[0]
            if self.reduction == "same"
            else values.mean(0)
            if self.reduction == "mean"
            else values.sum(0)
        )

    def learn(self, ordinary: Tensor, results: Sequence[Results], place: int) -> Sequence[int]:
        """Keep those of `follows` that give an example's part of `ordinary` its shape, and return that."""
        assert self.placement is not None
        shape = self.placement.split(ordinary, sum(len(result.rows) for result in results)).shape[1:]
        follows = self.follows or [{None, *results[0].shortfalls}] * len(shape)
        self.follows = [
            {key for key in follows[dim] if _sizes(results, place, dim, key) == {size}}
            for dim, size in enumerate(shape)
        ]
        return shape

    def _shape(self, results: Sequence[Results], place: int) -> list[int] | None:
        sizes = [
            {size for key in keys for size in _sizes(results, place, dim, key)}
            for dim, keys in enumerate(self.follows)
        ]
        return [size for [size] in sizes] if all(len(found) == 1 for found in sizes) else None


def _sizes(results: Sequence[Results], place: int, dim: int, key: Hashable) -> set[int]:
    return {result.leaves[place].shape[dim + 1] + result.shortfalls.get(key, 0) for result in results}


def differ_in_values(results: Sequence[Results]) -> bool:
    """Whether the examples have given different numbers or arrays, of which the loop can get only one."""
    columns = zip(*(result.leaves for result in results), strict=False)
    return any(
        len(set(map(identity, column))) > 1
        for column in columns
        if isinstance(column[0], Number | np.ndarray | np.generic)
    )


def pieces_of(results: Sequence[Results], place: int) -> list[Piece]:
    return [Piece(result.rows, result.leaves[place].detach()) for result in results]


def outputs_in(
    ordinary: Sequence[Any],
    results: Sequence[Results],
    sides: Sequence[bool],
    tolerance: float,
    reductions: Sequence[str],
) -> tuple[list[Output], list[Tensor]]:
    """Each leaf's form, from an ordinary call and the examples' own with the same draws; and those that differ.

    `reductions` are those that a loss among them may have, the likeliest first.
    """
    if any(len(result.leaves) != len(ordinary) for result in results):
        raise HushgradError(
            "The model's result for one example has other parts than for the batch, as a list with an entry for each "
            "example has. Return tensors with a row for each example, or use PrivateTrainer."
        )
    size, outputs, differing = sum(len(result.rows) for result in results), [], []
    for place, whole in enumerate(ordinary):
        first, is_same = results[0].leaves[place], True
        if not isinstance(whole, Tensor):
            output = Output(reduction="sum" if type(first) is int and whole == first * size != 0 else "same")
        elif all(result.leaves[place].shape[1:] == whole.shape for result in results):
            values = torch.cat([values for _, values in pieces_of(results, place)])
            output, is_same = _without_rows(whole, values, first.requires_grad, tolerance, reductions)
        else:
            output, is_same = _with_rows(whole, pieces_of(results, place), size, sides, tolerance)
            if output.placement:
                output.learn(whole, results, place)
        outputs.append(output)
        if not is_same:
            differing.append(whole)
    return outputs, differing


def _with_rows(
    whole: Tensor, pieces: Sequence[Piece], size: int, sides: Sequence[bool], tolerance: float
) -> tuple[Output, bool]:
    possible = placements_for(whole.shape, pieces, size, sides)
    if found := next(
        (placement for placement in possible if placement.matches(whole, pieces, size, tolerance)), None
    ):
        return Output(found), True
    return Output(
        min(possible, key=lambda candidate: candidate.distance(whole, pieces, size), default=None)
    ), not possible


def _without_rows(
    whole: Tensor, values: Tensor, has_gradient: bool, tolerance: float, reductions: Sequence[str]
) -> tuple[Output, bool]:
    is_constant = bool((values == values[0]).all())
    if not has_gradient:
        return Output(
            reduction="same" if is_constant and are_close(values[:1], whole[None], tolerance) else None
        ), True
    joined = {"mean": values.nanmean(0), "sum": values.nansum(0)}
    fitting = [name for name in reductions if are_close(joined[name][None], whole[None], tolerance)]
    reduction, is_same = (fitting or reductions)[0], bool(fitting) or not whole.isfinite().all()
    if not is_same and (is_constant or values.isnan().all()):
        raise HushgradError(NEEDS_COMPANY)
    return Output(reduction=reduction), is_same
