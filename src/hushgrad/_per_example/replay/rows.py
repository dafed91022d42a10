"""Where the examples lie in a batch's tensor, to compare it with theirs and to join theirs into one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushgrad._torch.devices import upload

Rows: TypeAlias = NDArray[np.int64]
# A wider last dimension, such as a vocabulary, is compared by a few projections.
_WIDE, _PROJECTIONS = 256, 4


class Piece(NamedTuple):
    """Some examples, by their rows in the batch, and their tensors [examples, *shape]."""

    rows: Rows
    values: Tensor


def gathered(pieces: Sequence[Piece], rows: Rows) -> Tensor:
    """The tensors of these examples, which must have one shape."""
    for piece in pieces:
        if np.array_equal(piece.rows, rows):
            return piece.values
    places = {row: (piece.values, at) for piece in pieces for at, row in enumerate(piece.rows.tolist())}
    return torch.stack([values[at] for values, at in map(places.__getitem__, rows.tolist())])


def taken(tensor: Tensor, rows: Rows) -> Tensor:
    is_all = np.array_equal(rows, np.arange(len(tensor)))
    return tensor if is_all else tensor[upload(torch.from_numpy(rows), tensor.device)]


class Placement(NamedTuple):
    """Dimension `dim` runs over (outer, examples, inner). Without one, each example has the whole tensor.

    Tokens flattened from [examples, tokens] have `outer=1`, and two views of a batch, one after the other, `outer=2`.
    Tokens flattened from [tokens, examples] have `outer=None`: any number, with an inner size of 1.
    """

    dim: int | None
    outer: int | None = 1
    left: bool = False  # the side of any padding
    is_squeezed: bool = False  # whether an example alone lacks the dimension

    def split(self, tensor: Tensor, size: int) -> Tensor:
        """[examples, *shape]: each one's part of a batch of `size`."""
        if (dim := self.dim) is None:
            return tensor.expand(size, *tensor.shape)
        unfolded: Tensor = tensor.unflatten(dim, (self.outer, size, -1) if self.outer else (-1, size, 1))
        parts = unfolded.movedim(dim + 1, 0).flatten(dim + 1, dim + 2)
        return parts.squeeze(dim + 1) if self.is_squeezed else parts

    def joined(self, pieces: Sequence[Piece], shape: Sequence[int], fill: float = 0) -> Tensor:
        """The batch's tensor, in which each example's part is cut or filled up to `shape`."""
        dim, (rows, parts) = self.dim or 0, pieces[0]
        if len(pieces) > 1 or parts.shape[1:] != tuple(shape) or (rows != np.arange(len(rows))).any():
            parts = parts.new_full((sum(len(piece.rows) for piece in pieces), *shape), fill)
            for rows, values in pieces:
                place = self.overlap(parts, values)
                place[upload(torch.from_numpy(rows), parts.device)] = self.overlap(values, parts)
        parts = parts.unsqueeze(dim + 1) if self.is_squeezed else parts
        unfolded: Tensor = parts.unflatten(dim + 1, (self.outer, -1) if self.outer else (-1, 1))
        return unfolded.movedim(0, dim + 1).flatten(dim, dim + 2)

    def overlap(self, parts: Tensor, others: Tensor) -> Tensor:
        """`parts` without the padding that `others` lack."""
        for dim in range(1, parts.dim()):
            if (extra := parts.shape[dim] - others.shape[dim]) > 0:
                parts = parts.narrow(dim, extra if self.left else 0, others.shape[dim])
        return parts

    def filled(self, parts: Tensor, shape: Sequence[int]) -> Tensor:
        """`parts` with their last dimensions cut, or filled up with zeros, to `shape`."""
        extras = [new - old for new, old in zip(reversed(shape), reversed(parts.shape), strict=False)]
        widths = [width for extra in extras for width in ((extra, 0) if self.left else (0, extra))]
        return torch.nn.functional.pad(parts, widths) if any(extras) else parts

    def distance(self, tensor: Tensor, pieces: Sequence[Piece], size: int) -> float:
        """How far the batch's `tensor` is from the examples' own, on average."""
        parts = self.split(tensor, size)
        pairs = (
            (self.overlap(taken(parts, rows), values), self.overlap(values, parts)) for rows, values in pieces
        )
        return float(
            torch.cat([(one.float() - other.float()).abs().flatten() for one, other in pairs]).nanmean()
        )

    def matches(self, tensor: Tensor, pieces: Sequence[Piece], size: int, tolerance: float) -> bool:
        """Whether the batch's `tensor` holds the examples' own, as far as both reach."""
        parts = self.split(tensor, size)
        return all(
            are_close(self.overlap(taken(parts, rows), values), self.overlap(values, parts), tolerance)
            for rows, values in pieces
        )


def placements_for(
    shape: Sequence[int], pieces: Sequence[Piece], size: int, sides: Sequence[bool]
) -> list[Placement]:
    """Those that the shapes allow, the likeliest first. `sides` has those on which the batch is padded, if it is."""
    alone, found = [tuple(piece.values.shape[1:]) for piece in pieces], []
    for dim in (dim for dim, length in enumerate(shape) if length and length % size == 0):
        part = (*shape[:dim], shape[dim] // size, *shape[dim + 1 :])
        for is_squeezed in (False, True)[: 1 + (part[dim] == 1)]:
            expected = part[:dim] + part[dim + 1 :] if is_squeezed else part
            if all(len(example_shape) == len(expected) for example_shape in alone):
                misfits = sum(
                    any(example_shape[d] != length for example_shape in alone)
                    for d, length in enumerate(expected)
                )
                for outer, left in ((o, left) for o in _outer_sizes(part[dim]) for left in sides or [False]):
                    found.append(((misfits, part[dim] > 1), Placement(dim, outer, left, is_squeezed)))
    return [placement for _, placement in sorted(found, key=lambda pair: pair[0])]


def _outer_sizes(rows: int) -> Iterator[int | None]:
    yield 1
    if rows > 1:
        yield None
        yield from (outer for outer in range(2, min(rows, 17)) if rows % outer == 0)


def order_in(tensors: Sequence[tuple[Tensor, Sequence[Piece], Placement]], size: int) -> Rows:
    """Each example's row in tensors that have been sorted: the assignment in which the fewest values differ."""
    from scipy.optimize import linear_sum_assignment

    differences = np.full((size, size), 0.5 / size) - np.eye(size) * 0.5 / size  # a tie leaves the order
    for tensor, pieces, placement in tensors:
        parts = placement.split(tensor, size)
        for rows, values in pieces:
            shared, all_rows = (placement.overlap(*pair) for pair in ((values, parts), (parts, values)))
            differences[rows] += torch.cdist(_rounded(shared), _rounded(all_rows), p=0).cpu().numpy()
    order: Rows = linear_sum_assignment(differences)[1]
    return order


def _rounded(values: Tensor) -> Tensor:
    values = values.reshape(len(values), -1)
    return (values.bfloat16() if values.is_floating_point() else values).double().nan_to_num()


def are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """For each example, in relation to its own values and to a typical example's."""
    if not (found.is_floating_point() or found.is_complex()):
        return torch.equal(found, expected.to(found))
    if torch.equal(found, expected := expected.to(found)):
        return True
    found, expected = (tensor.nan_to_num(0, 0, 0) for tensor in (found, expected))
    return is_small(norms(found - expected), norms(expected), tolerance)


def is_small(errors: Tensor, sizes: Tensor, tolerance: float) -> bool:
    """Each is [examples]. Values that are all zero but for rounding are close."""
    return bool((errors <= tolerance * (sizes + sizes.median() + 1e-3)).all())


def norms(parts: Tensor) -> Tensor:
    wide = torch.promote_types(parts.dtype, torch.float32)
    return torch.linalg.vector_norm(parts.reshape(len(parts), parts.shape[1:].numel()), dim=1, dtype=wide)  # type: ignore[no-any-return]


def projection(tensor: Tensor, others: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """A linear map that keeps these tensors' norms roughly, and makes a wide last dimension small."""
    if (
        tensor.dim() < 2
        or (width := tensor.shape[-1]) <= _WIDE
        or any(other.shape[-1] != width for other in others)
    ):
        return lambda parts: parts
    directions = torch.arange(width * _PROJECTIONS, dtype=torch.float64).square().sin().view(width, -1)
    directions = upload(directions.to(tensor.dtype), tensor.device)
    return lambda parts: parts @ directions
