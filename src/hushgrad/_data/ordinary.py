"""Loading for the user's own loop: an ordinary batch, beside the same items each collated alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._data.padding import Ladder, Padding
from hushgrad._data.reader import Load, Reader
from hushgrad._data.table import Table, form_of, kept
from hushgrad._per_example.guards.fixed_randomness import probing, tolerances_at
from hushgrad._per_example.lockstep.stack import Bucket, Flat, Stack, is_stackable
from hushgrad._per_example.replay.collated import Collated
from hushgrad._per_example.replay.rows import Piece, Placement, order_in, placements_for
from hushgrad._torch.private import tree_leaves_with_path
from hushgrad._torch.randomness import generator_rewinder, host_states
from hushgrad._torch.trees import leaves, put_together, taken_apart

_Placed = dict[int, tuple[Tensor, list[Piece], list[Placement]]]


class Loaded(NamedTuple):
    """What a worker reads. The tables' indices are the items' places in the batch, and they hold tensors only."""

    structure: bytes
    leaves: list[Any]  # with the structure, the batch that collate_fn gives for all items
    tables: list[Table]
    columns: list[int | None]
    holds_values: bool
    has_statistic: bool


def load_both(reader: Reader, load: Load) -> Loaded:
    tables, batch = reader.with_batch(load)
    structure, found = kept(batch)
    places = {index: place for place, index in enumerate(load.indices.tolist())}
    firsts = [[column[0] for column in table.columns] for table in tables]
    of_tensors = []
    for table, first in zip(tables, firsts, strict=True):
        tensors = [column for column, leaf in zip(table.columns, first, strict=True) if is_stackable(leaf)]
        rows = np.array([places[index] for index in table.indices.tolist()])
        of_tensors.append(Table(rows, taken_apart([torch.empty(0) for _ in tensors])[0], tensors))
    is_converted = len({form_of(filter(is_stackable, first)) for first in firsts}) > 1  # to one item's dtype
    holds_values = not all(leaf is None or is_stackable(leaf) for leaf in leaves(batch))
    columns = _columns(
        batch, put_together(tables[0].structure, firsts[0]), {len(table.columns) for table in of_tensors}
    )
    return Loaded(
        structure,
        found,
        of_tensors,
        columns,
        holds_values,
        is_converted or (holds_values and _has_statistic(found, tables)),
    )


def _columns(batch: Any, alone: Any, counts: set[int]) -> list[int | None]:
    """For each of the batch's tensors, its place among an example's own; None for a later one of a list of them."""
    count = sum(map(is_stackable, taken_apart(batch)[1]))
    if counts == {count}:
        return list(range(count))
    paths, item_paths = (
        [path for path, leaf in tree_leaves_with_path(tree) if is_stackable(leaf)] for tree in (batch, alone)
    )
    if len(paths) != count or counts != {len(item_paths)}:
        raise HushgradError(
            "The batch has other tensors than each of its items has when it is collated alone. Let collate_fn give "
            "the same fields for every item, each stacked or padded, or use PrivateTrainer."
        )
    return [item_paths.index(path) if path in item_paths else None for path in paths]


def _has_statistic(found: Sequence[Any], tables: Sequence[Table]) -> bool:
    """Whether the batch has a Python number or an array that is not made of its items' own, such as a token count."""

    def numbers(values: Sequence[Any]) -> Counter[Any]:
        arrays = (
            value
            for value in values
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        )
        plain = [value for value in values if type(value) in (int, float)]
        return Counter(
            map(repr, [*plain, *(number for array in arrays for number in array.ravel().tolist())])
        )

    each = [
        numbers([column[row] for column in table.columns if not isinstance(column, Tensor)])
        for table in tables
        for row in range(len(table.indices))
    ]
    together, shared = numbers(found), Counter(each[0])
    for of_item in each:
        shared &= of_item
    varying = sum((of_item - shared for of_item in each), Counter[Any]())
    return not (varying <= together and together.keys() <= {*varying, *shared, repr(len(each))})


def only_draws(reader: Reader, ladder: Ladder) -> bool:
    """Whether collate_fn draws random numbers, and with the same draws gives a first item what it gives it alone."""
    indices = np.unique(np.linspace(0, len(reader.dataset) - 1, 3).astype(np.int64))
    with probing(nn.Module()) as randomness, reader.aside():
        items = reader.items(indices.tolist())
        randomness.drawn.clear()
        rewind, states = generator_rewinder(torch.device("cpu")), host_states()
        together = kept(reader.collate(items))[1]
        has_drawn = bool(randomness.drawn) or host_states() != states
        rewind()
        alone = kept(reader.collate(items[:1]))[1]
    tensors = list(filter(is_stackable, together))
    first_tensors = [leaf[None] for leaf in alone if is_stackable(leaf)]
    first = Stack(np.zeros(1, np.int64), b"", first_tensors)
    return (
        has_drawn
        and len(first_tensors) == len(tensors)
        and _all_match(_placed(tensors, [first], ladder, len(items)), len(items))
    )


def collated_from(loaded: Loaded, ladder: Ladder) -> tuple[Collated, bool]:
    """Pair a batch with its items, rebuilding it from them if its rows differ. The flag: only padding differed."""
    buckets = _buckets(loaded.tables, ladder)
    found = list(loaded.leaves)
    is_as_written = True
    size = sum(len(table.indices) for table in loaded.tables)
    places = [place for place, leaf in enumerate(found) if is_stackable(leaf)]
    is_flat = any(isinstance(column, Flat) for bucket in buckets for column in bucket.padded.columns)
    if size > 1 and not is_flat and None not in loaded.columns:
        tensors = [found[place] for place in places]
        if not _all_match(
            placed := _placed(tensors, [bucket.padded for bucket in buckets], ladder, size), size
        ):
            order = order_in(
                [(tensor, pieces, possible[0]) for tensor, pieces, possible in placed.values()], size
            )
            in_order = _buckets(
                [replace(table, indices=order[table.indices]) for table in loaded.tables], ladder
            )
            if _all_match(_placed(tensors, [bucket.padded for bucket in in_order], ladder, size), size):
                buckets = in_order
            else:
                stacks = [stack for bucket in buckets for stack in bucket.at_own_lengths()]
                is_as_written = _all_match(placed := _placed(tensors, stacks, ladder, size), size)
                for column, (_, pieces, possible) in placed.items():
                    shape = [
                        max(sizes) for sizes in zip(*(values.shape[1:] for _, values in pieces), strict=True)
                    ]
                    fill = ladder.paddings.get(column, Padding()).fill
                    found[places[column]] = possible[0].joined(pieces, shape, fill).clone()
    sides = {left for padding in ladder.paddings.values() for left in padding.sides.values()}
    sides = sides or ({False} if len(buckets) > 1 else set())
    batch = put_together(loaded.structure, found)
    return Collated(
        batch, buckets, loaded.columns, sorted(sides), loaded.holds_values, loaded.has_statistic
    ), is_as_written


def _buckets(tables: Sequence[Table], ladder: Ladder) -> list[Bucket]:
    return [bucket for table in tables for bucket in ladder.buckets(table)]


def _placed(tensors: Sequence[Tensor], stacks: Sequence[Stack], ladder: Ladder, size: int) -> _Placed:
    """Find the batch's tensors that can have a row for each item, with the items' pieces and their possible places."""
    placed = {}
    for column, tensor in enumerate(tensors):
        pieces = [Piece(stack.indices, cast(Tensor, stack.columns[column])) for stack in stacks]
        sides = sorted(set(ladder.paddings.get(column, Padding()).sides.values())) or [False, True]
        is_whole = all(values.shape[1:] == tensor.shape for _, values in pieces)
        if not is_whole and (possible := placements_for(tensor.shape, pieces, size, sides)):
            placed[column] = tensor, pieces, possible
    return placed


def _all_match(placed: _Placed, size: int) -> bool:
    def tolerance(tensor: Tensor) -> float:
        return (
            tolerances_at(max(1e-7, torch.finfo(tensor.dtype).eps))[0] if tensor.is_floating_point() else 0.0
        )

    return all(
        any(placement.matches(tensor, pieces, size, tolerance(tensor)) for placement in possible)
        for tensor, pieces, possible in placed.values()
    )
