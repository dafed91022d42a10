"""Bringing records together: those of one parameter, and the small ones of many parameters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from hushgrad._kernels import TorchProducts
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors, Patches, Rows, join
from hushgrad._torch.precision import round_to_tf32, widen
from hushgrad._torch.private import present_value

Form: TypeAlias = Literal["auto", "ghost", "fast"]

# A record of fewer elements than this, over the whole batch, costs more in calls than in arithmetic.
_SMALL_ON_CPU, _SMALL_ON_GPU = 1 << 17, 1 << 20


def wants_dense(tokens: int, rows: int, columns: int, form: Form) -> bool:
    """Whether to multiply an outer product out. Left to choose, do so when that takes less memory."""
    return form == "fast" or (form == "auto" and present_value(tokens) * (rows + columns) >= rows * columns)


def sum_densely(records: Sequence[Factors]) -> Dense:
    first, *others = sorted(records, key=lambda record: isinstance(record, Rows))
    total = first.dense()
    for record in others:
        if isinstance(record, Rows) and total.values.dtype is not torch.float16:  # which could overflow
            total = record.plus(total)
        else:
            total = Dense(widen(total.values) + record.dense().values)
    return total


def combine(records: Sequence[Factors], form: Form) -> Sequence[Factors]:
    """Reduce one parameter's `records` to a single one, or to an outer product and then a set of rows."""
    if len(records) == 1 and not isinstance(records[0], Rows):
        return records
    records = [record.outer() if isinstance(record, Patches) else record for record in records]
    outers = [record for record in records if isinstance(record, GhostFactors)]
    rows = [record for record in records if isinstance(record, Rows)]
    if (
        len(outers) + len(rows) < len(records)
        or len({record.split for record in outers} | {record.split for record in rows}) > 1
        or (outers and not all(record.even for record in rows))
    ):
        return [sum_densely(records)]
    combined: list[Factors] = []
    if outers:
        outer = GhostFactors(join([r.left for r in outers], 1), join([r.right for r in outers], 1))
        if wants_dense(outer.tokens, *outer.split, form):
            return [sum_densely([outer, *rows])]
        combined.append(outer)
    if rows:
        owners, ids, vectors = (
            join(part, 0) for part in zip(*((r.owners, r.ids, r.vectors) for r in rows), strict=True)
        )
        even = all(record.even for record in rows)
        combined.append(Rows(owners, ids, vectors, rows[0].height, rows[0].batch, even).merged())
    return combined


@dataclass(frozen=True)
class Bundle:
    """The small records of one clipping group, side by side, so that they share one norm and one sum."""

    group: int
    sizes: dict[str, int]  # each parameter's number of columns, in order
    record: Dense

    def apart(self) -> dict[str, Sequence[Factors]]:
        """Each parameter's record, as a view."""
        columns = self.record.values.split([*self.sizes.values()], 1)
        return {name: (Dense(own),) for name, own in zip(self.sizes, columns, strict=True)}


def bundle_small(
    records: Mapping[str, Sequence[Factors]],
    groups: Mapping[str, int],
    form: Form,
    products: Mapping[torch.device, TorchProducts],
) -> list[Bundle]:
    """From combined records. Unless `form` asks for ghosts, small ones of one shape are multiplied out together.

    What is small depends on the batch's size, so a bundle rounds nothing that its records alone would not.
    """
    dense: dict[tuple[Any, ...], dict[str, Tensor]] = defaultdict(dict)
    ghosts: dict[tuple[Any, ...], dict[str, GhostFactors]] = defaultdict(dict)
    for name, kept in records.items():
        if isinstance(first := kept[0], Dense):
            if _is_small(values := first.values, values.numel()):
                dense[groups[name], values.dtype, values.device][name] = values
        elif isinstance(first, GhostFactors) and form == "auto" and len(kept) == 1:
            left, right = first.left, first.right
            shape, columns = left.shape, right.shape[2]
            if _is_small(left, shape[0] * shape[2] * columns):
                # In a trace the number of tokens may be a symbol, which has no hash.
                ghosts[groups[name], str(shape[1]), shape[2], columns, left.dtype, right.dtype, left.device][
                    name
                ] = first

    bundles = [
        Bundle(group, {name: own.shape[1] for name, own in parts.items()}, Dense(join([*parts.values()], 1)))
        for (group, *_), parts in dense.items()
    ]
    for (group, _, rows, columns, *_), alike in ghosts.items():
        batch, tokens, _ = next(iter(alike.values())).left.shape
        count = batch * len(alike)
        left = join([own.left for own in alike.values()], 1).reshape(count, tokens, rows)
        right = join([own.right for own in alike.values()], 1).reshape(count, tokens, columns)
        if products[left.device].uses_tf32(left, right):
            left, right = round_to_tf32(left), round_to_tf32(right)
        values = GhostFactors(left, right).dense().values.view(batch, len(alike) * rows * columns)
        bundles.append(Bundle(group, dict.fromkeys(alike, rows * columns), Dense(values)))
    return bundles


def _is_small(held: Tensor, elements: int) -> bool:
    return present_value(elements) < (_SMALL_ON_CPU if held.is_cpu else _SMALL_ON_GPU)
