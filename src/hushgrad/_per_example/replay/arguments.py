"""The model's arguments for each example alone, from a replay of the calls that lead to the batch's."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad._per_example.guards.fixed_randomness import tolerances_at
from hushgrad._per_example.lockstep.checks import PaddingCheck
from hushgrad._per_example.lockstep.ragged import Ragged
from hushgrad._per_example.lockstep.stack import Bucket, Flat, Shared, Stack, Values, identity, rows_by_key
from hushgrad._per_example.replay.calls import Call
from hushgrad._per_example.replay.operands import Reading
from hushgrad._per_example.replay.recording import plain
from hushgrad._per_example.replay.replay import Refused, Replay, Source, replayed
from hushgrad._per_example.replay.rows import Piece, Placement, Rows, order_in, placements_for
from hushgrad._torch.trees import taken_apart

_MIXED = (
    "the model's arguments are not those that each example gives alone, as with mixup, scaling by the batch's "
    "statistics, or a part of the batch. Pass the whole batch, with each row made from its own example alone. For "
    "anything else, use PrivateTrainer"
)
_NO_EXAMPLES = (
    "none of the model's arguments has a row for each of the batch's {size} examples. Pass the whole batch, or call "
    "disable_hooks() first for a call that is not to train"
)


class Arguments:
    """Those of one `call` of the model, under one reading. It refuses unless they are what the loop has `given`.

    `batches` has the examples' own batches, if an earlier call has settled their padding.
    """

    def __init__(
        self,
        source: Source,
        call: Call,
        given: Any,
        reading: Reading,
        batches: Sequence[Stack],
        padding: PaddingCheck,
    ) -> None:
        self._source, self._call, self._reading, self.given = source, call, reading, given
        self.batches, self.is_padded = list(batches), False
        buckets = [] if batches else source.collated.buckets
        self.stacks = self._alone(batches) + self._padded(buckets, padding)
        # For each row, by a tensor's position and a dimension: how much longer the loop's is than the example's.
        self.shortfalls: dict[int, dict[Hashable, int]] = defaultdict(dict)
        self.order, placements = self._compared() if source.size > 1 else (np.arange(1), [])
        columns = self.stacks[0].columns
        has_one_row = source.size == 1 and any(
            isinstance(column, Tensor) and 1 in column.shape[1:] for column in columns
        )
        if not (call.needs or call.has_rows or has_one_row):
            raise Refused(_NO_EXAMPLES.format(size=source.size))
        # All that the form of the model's result may depend on. Numbers are left out, as a schedule would change them.
        self.form: Hashable = (
            self.stacks[0].structure,
            *map(_kind_of, columns),
            *placements,
            bool(source.collated.sides),
            (len(reading.doubts), reading.ruled_out, call.has_grad),
        )

    def _alone(self, batches: Sequence[Stack]) -> list[Stack]:
        """The examples of one of `batches` stay together if their arguments have one form."""
        stacks = []
        for batch in batches:
            found = replayed(self._source, self._call, batch, self._reading, _stack_of)
            stacks += [_joined([found[row] for row in rows]) for rows in rows_by_key(map(_exact_form, found))]
        return stacks

    def _padded(self, buckets: Sequence[Bucket], padding: PaddingCheck) -> list[Stack]:
        """On the rungs of the ladder where that changes nothing, and else at the examples' own lengths."""
        at_own_lengths = [cache(partial(self._unpadded, bucket)) for bucket in buckets]
        on_rungs = {}
        for place, bucket in enumerate(buckets):
            if bucket.rung and self._source.size > 1:
                with suppress(Refused):
                    if len(found := self._alone([bucket.padded])) == 1:
                        on_rungs[place] = Bucket(found[0], bucket.rung, at_own_lengths[place])
        allowed, stacks = set(map(id, padding.stacks([*on_rungs.values()]))), []
        for place, bucket in enumerate(buckets):
            is_padded = place in on_rungs and id(on_rungs[place].padded) in allowed
            stacks += [on_rungs[place].padded] if is_padded else at_own_lengths[place]()
            self.batches += [bucket.padded] if is_padded else bucket.at_own_lengths()
            self.is_padded |= is_padded
        return stacks

    def _unpadded(self, bucket: Bucket) -> list[Stack]:
        return self._alone(bucket.at_own_lengths())

    def _compared(self) -> tuple[Rows, list[Placement]]:
        """Each example's row in the loop's arguments, which it may have sorted, and where each tensor has its rows."""
        size, sides = self._source.size, self._source.collated.sides
        tolerance = tolerances_at(self._source.recording.rounding)[0]
        tensors = [plain(leaf) for leaf in taken_apart(self.given)[1] if isinstance(leaf, Tensor)]
        each = [
            list(filter(None, (_piece_of(column, stack) for column in stack.columns)))
            for stack in self.stacks
        ]
        if any(len(pieces) != len(tensors) for pieces in each):
            return np.arange(size), []  # flat ids, or a list with a tensor for each example
        candidates = []
        for tensor, pieces in zip(tensors, zip(*each, strict=True), strict=True):
            possible = placements_for(tensor.shape, pieces, size, sides)
            if all(values.dim() == tensor.dim() + 1 for _, values in pieces):
                is_whole = all(values.shape[1:] == tensor.shape for _, values in pieces)
                possible = (
                    [Placement(None)]
                    if is_whole
                    else possible + [Placement(None, left=left) for left in sides]
                )
            candidates.append((tensor, pieces, possible))

        def placed(order: Rows) -> list[Placement]:
            found = []
            for tensor, pieces, possible in candidates:
                moved = [Piece(order[rows], values) for rows, values in pieces]
                found += [
                    *filter(lambda placement: placement.matches(tensor, moved, size, tolerance), possible)
                ][:1]
            return found

        if len(placements := placed(order := np.arange(size))) < len(tensors):
            order = order_in(
                [(tensor, pieces, possible[0]) for tensor, pieces, possible in candidates if possible], size
            )
            if len(placements := placed(order)) < len(tensors):
                raise Refused(_MIXED)
        for position, ((tensor, pieces, _), placement) in enumerate(zip(candidates, placements, strict=True)):
            shape = placement.split(tensor, size).shape
            for rows, values in pieces:
                found = {(position, dim): shape[dim] - values.shape[dim] for dim in range(1, len(shape))}
                for row in rows.tolist():
                    self.shortfalls[row] |= found
        return order, placements


def _stack_of(replay: Replay, arguments: Any) -> Stack:
    def column(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return Flat(list(leaf.flat.split(leaf.lengths.tolist())))
        if isinstance(leaf, Tensor) and not replay.is_shared(leaf):
            return replay.lockstep.stacked(leaf).detach()
        return Values(replay.entries[id(leaf)]) if id(leaf) in replay.entries else Shared(leaf)

    structure, leaves = taken_apart(arguments)
    return Stack(replay.rows, structure, list(map(column, leaves)))


def _exact_form(stack: Stack) -> Hashable:
    columns = (
        (column.shape, column.dtype) if isinstance(column, Tensor) else identity(column[0])
        for column in stack.columns
    )
    return stack.structure, *columns


def _kind_of(column: object) -> Hashable:
    if isinstance(column, Tensor):
        return column.dim(), column.dtype
    return column.value if isinstance(column, Shared) and type(column.value) is bool else None


def _joined(stacks: Sequence[Stack]) -> Stack:
    if len(stacks) == 1:
        return stacks[0]
    columns: Any = zip(*(stack.columns for stack in stacks), strict=True)
    joined = [torch.cat(column) if isinstance(column[0], Tensor) else column[0] for column in columns]
    return Stack(np.concatenate([stack.indices for stack in stacks]), stacks[0].structure, joined)


def _piece_of(column: object, stack: Stack) -> Piece | None:
    if isinstance(column, Shared) and isinstance(column.value, Tensor):
        column = column.value.expand(len(stack), *column.value.shape)
    return Piece(stack.indices, column) if isinstance(column, Tensor) else None
