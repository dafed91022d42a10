"""Padding that follows from an item's own length, and never from its neighbours'.

Each length is rounded up to a rung of a public ladder, and the items of one rung run together. Where and with what
each tensor is padded is learnt from the user's `collate_fn`.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad._data.table import Table, form_of
from hushgrad._per_example.lockstep.stack import (
    Bucket,
    Column,
    Flat,
    Shared,
    Stack,
    Values,
    identity,
    is_stackable,
    rows_by_key,
)

_SHORTEST_RUNG = 16
# Texts are commonly cut to a power of two of at least this.
_COMMON_LIMIT = 64


def rung(length: int, bits: int) -> int:
    """Round `length` up to the next number with at most `bits` significant bits.

    Libraries ask whether a mask has any padding, so all the items of a rung get some. Those at a common limit get
    none, and so form a group of their own.
    """
    if length >= _COMMON_LIMIT and length & (length - 1) == 0:
        return length
    unit = 1 << max(0, length.bit_length() - bits)
    return max(_SHORTEST_RUNG, (length // unit + 1) * unit)


def bits_for(batch_size: int) -> int:
    """The significant bits of the padded lengths. A larger batch can afford a finer ladder."""
    return 1 if batch_size < 64 else 2 if batch_size < 1024 else 3


class Padding(NamedTuple):
    """How `collate_fn` treats one of the batch's tensors."""

    sides: Mapping[int, bool] = {}  # for each dimension that it pads, whether on the left
    fill: Any = 0
    rows_dim: int | None = None  # along which it puts the items
    is_flat: bool = False  # whether it joins the items' 1-D tensors end to end
    repeats: bool = True  # whether the rows that fill up a person's are copies of the first, and not `fill`


def learn_padding(collate: Callable[[list[int]], Sequence[Tensor]], count: int) -> dict[int, Padding]:
    """Find how each of a batch's tensors is padded, by its place. `collate` gives them for some of `count` items."""
    alone = [collate([item]) for item in range(count)]
    pair = functools.cache(lambda *both: collate(list(both)))
    items = [item for item in range(count) if form_of(alone[item]) == form_of(alone[0])]
    paddings = {}
    for place, first in enumerate(alone[0]):
        padding, tensors = Padding({}), {item: alone[item][place] for item in items}
        for dim in range(first.dim()):
            lengths = {item: tensor.shape[dim] for item, tensor in tensors.items()}
            long, short = max(lengths, key=lengths.__getitem__), min(lengths, key=lengths.__getitem__)
            both = pair(long, short)
            if form_of(both) == form_of(alone[0]):
                padding = _with_dimension(padding, dim, tensors[long], tensors[short], both[place])
        paddings[place] = padding
    return paddings


def _with_dimension(padding: Padding, dim: int, long: Tensor, short: Tensor, both: Tensor) -> Padding:
    length, width = short.shape[dim], both.shape[dim]
    if long.shape[dim] == length:
        return padding._replace(rows_dim=dim) if (length, width) == (1, 2) else padding
    if both.dim() == 1:
        return padding._replace(is_flat=width == len(long) + length)
    stacked = [
        d for d in range(both.dim()) if d != dim and both.shape[d] == 2 * long.shape[d] == 2 * short.shape[d]
    ]
    if not stacked or width <= length:
        return padding
    # How well the short item fits each place in which it could lie, with the side and the fill.
    found: list[tuple[int, bool, int, Any]] = []
    short_row = short.narrow(stacked[0], 0, 1)
    rows = both.split(1, stacked[0])
    for row in [row for row in rows if not any(map(row.equal, long.split(1, stacked[0])))] or rows:
        for is_left in (True, False):
            # Shifted inputs, such as a decoder's, have one more token where there is room for it.
            count = max(1, width - length - 1)
            filled = row.narrow(dim, 0 if is_left else width - count, count).flatten()
            content = row.narrow(dim, width - length if is_left else 0, length)
            if len(filled) and ((filled == filled[0]) | (filled != filled)).all():
                fit = int((content == short_row).sum()) if content.shape == short_row.shape else 0
                found.append((fit, not is_left, len(found), filled[0].item()))
    if not found:
        return padding
    _, is_right, _, fill = max(found)
    return padding._replace(sides={**padding.sides, dim: not is_right}, fill=fill)


@dataclass(frozen=True)
class Ladder:
    """Sorts a table's items into buckets."""

    bits: int
    form: tuple[Hashable, ...] = ()  # of the tensors that `paddings` are for
    paddings: Mapping[int, Padding] = field(default_factory=dict)
    most_rows: int | None = None  # where an item is a person, whose rows are filled up to a power of two
    # The Python values that differ from item to item, as names do.
    varying: frozenset[tuple[bytes, int]] = frozenset()

    def buckets(self, table: Table, *, pads: bool = True) -> list[Bucket]:
        places = [
            p
            for p, column in enumerate(table.columns)
            if isinstance(column, Tensor) or is_stackable(column[0])
        ]
        known = dict(enumerate(places)) if self._applies([table.columns[p][0] for p in places]) else {}
        paddings = {known[number]: padding for number, padding in self.paddings.items() if known}
        flat = {place for place, padding in paddings.items() if padding.is_flat}
        shapes = {
            place: [tensor.shape for tensor in column]
            for place in places
            if place not in flat and not isinstance(column := table.columns[place], Tensor)
        }
        varying = {place: dims for place, padding in paddings.items() if (dims := self._padded_dims(padding))}
        everyone = range(len(table.indices))
        item_shapes: Sequence[Any] = (
            list(zip(*shapes.values(), strict=True)) if shapes else [()] * len(everyone)
        )
        # Whether a value is hidden must not depend on the sample, so items are grouped by any other.
        others = [
            column
            for place, column in enumerate(table.columns)
            if place not in places
            and (table.structure, place) not in self.varying
            and len(set(map(id, column))) > 1
        ]
        values = list(zip(*(map(identity, column) for column in others), strict=True)) or [()] * len(everyone)
        targets = {
            key: self._target(dict(zip(shapes, key, strict=True)), paddings if pads else {})
            for key in set(item_shapes)
        }

        def stack(rows: Sequence[int], target: Sequence[Sequence[int]]) -> Stack:
            wanted = dict(zip(shapes, target, strict=True))
            columns = [
                self._column(table, place, rows, place in flat, wanted.get(place), paddings.get(place))
                for place in range(len(table.columns))
            ]
            return Stack(table.indices[list(rows)], table.structure, columns, varying)

        def unpadded(rows: Sequence[int]) -> list[Stack]:
            groups = rows_by_key(item_shapes[row] for row in rows)
            return [stack([rows[place] for place in group], item_shapes[rows[group[0]]]) for group in groups]

        buckets = []
        sizes = {key: sum(shape.numel() for shape in key) for key in targets}
        for rows in rows_by_key(zip(map(targets.__getitem__, item_shapes), values, strict=True)):
            target = targets[item_shapes[rows[0]]]
            rows.sort(key=lambda row: sizes[item_shapes[row]])
            is_padded = item_shapes[rows[0]] != target
            buckets.append(
                Bucket(stack(rows, target), target if is_padded else None, functools.partial(unpadded, rows))
            )
        return sorted(buckets, key=lambda bucket: -_elements(bucket.padded))

    def _padded_dims(self, padding: Padding) -> list[int]:
        return [
            *padding.sides,
            *([] if padding.rows_dim is None or not self.most_rows else [padding.rows_dim]),
        ]

    def _applies(self, tensors: Sequence[Tensor]) -> bool:
        return form_of(tensors) == self.form

    def _target(
        self, shapes: Mapping[int, torch.Size], paddings: Mapping[int, Padding]
    ) -> tuple[torch.Size, ...]:
        targets = []
        for place, shape in shapes.items():
            padding, target = paddings.get(place, Padding()), list(shape)
            for dim in padding.sides:
                target[dim] = rung(shape[dim], self.bits)
            if self.most_rows and (dim := padding.rows_dim) is not None:  # type: ignore[assignment]
                target[dim] = max(shape[dim], min(self.most_rows, 1 << (shape[dim] - 1).bit_length()))
            targets.append(torch.Size(target))
        return tuple(targets)

    def _column(
        self,
        table: Table,
        place: int,
        rows: Sequence[int],
        is_flat: bool,
        shape: Sequence[int] | None,
        padding: Padding | None,
    ) -> Column:
        column = table.columns[place]
        if isinstance(column, Tensor):
            return column if list(rows) == list(range(len(column))) else column[list(rows)]
        each = [column[row] for row in rows]
        if is_flat:
            return Flat(each)
        if shape is None:
            return Values(each) if (table.structure, place) in self.varying else Shared(each[0])
        if all(tensor.shape == shape for tensor in each):
            return torch.stack(each)
        assert padding is not None
        return _padded(each, shape, padding)


def _padded(tensors: Sequence[Tensor], shape: Sequence[int], padding: Padding) -> Tensor:
    """Pad and stack. A person's missing rows repeat the first, to give valid input. Their losses count for nothing."""
    stacked = tensors[0].new_full((len(tensors), *shape), padding.fill)
    dim = padding.rows_dim
    for padded, tensor in zip(stacked, tensors, strict=True):
        place = padded
        for axis, length in enumerate(tensor.shape):
            if length != shape[axis]:
                place = place.narrow(axis, shape[axis] - length if padding.sides.get(axis) else 0, length)
        place.copy_(tensor)
        if dim is not None and (rows := tensor.shape[dim]) < shape[dim] and padding.repeats:
            padded.narrow(dim, rows, shape[dim] - rows).copy_(padded.narrow(dim, 0, 1))
    return stacked


def _elements(stack: Stack) -> int:
    return sum(column[0].numel() for column in stack.columns if isinstance(column, Tensor))
