"""Bringing terms together: those of one parameter, and the small ones of many parameters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from hushgrad._kernels import TorchProducts
from hushgrad._per_example.factors.chunked import Chunked
from hushgrad._per_example.factors.grouped import Grouped
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors, Patches, Rows, join
from hushgrad._torch.precision import round_to_tf32, widen
from hushgrad._torch.private import present_value

Form: TypeAlias = Literal["auto", "ghost", "fast"]

# A term of fewer elements than this, over the whole batch, costs more in calls than in arithmetic.
_SMALL_ON_CPU, _SMALL_ON_GPU = 1 << 17, 1 << 20


def wants_dense(tokens: int, rows: int, columns: int, form: Form) -> bool:
    """Whether to multiply an outer product out. Left to choose, do so when that takes less memory."""
    return form == "fast" or (form == "auto" and present_value(tokens) * (rows + columns) >= rows * columns)


def sum_densely(terms: Sequence[Factors]) -> Dense:
    first, *others = sorted(terms, key=lambda term: isinstance(term, Rows))
    total = first.dense()
    for term in others:
        if isinstance(term, Rows) and total.values.dtype is not torch.float16:  # which could overflow
            total = term.plus(total)
        else:
            total = Dense(widen(total.values) + term.dense().values)
    return total


def combine(terms: Sequence[Factors], form: Form) -> Sequence[Factors]:
    """Reduce one parameter's `terms` to a single one, or to an outer product and then a set of rows."""
    if len(terms) == 1 and not isinstance(terms[0], Rows):
        return terms
    grouped = [term for term in terms if isinstance(term, Grouped)]
    if len(grouped) == len(terms) and len({term.shape for term in grouped}) == 1:
        return [Grouped.joined(grouped)]
    heads = [term for term in terms if isinstance(term, Chunked)]
    if len(heads) == 1 and heads[0].tied is None:
        table, *others = combine([term for term in terms if term is not heads[0]], form)
        if isinstance(table, Rows) and table.even and table.split == heads[0].split and not others:
            return [replace(heads[0], tied=table)]
    terms = [term.outer() if isinstance(term, Patches) else term for term in terms]
    outers = [term for term in terms if isinstance(term, GhostFactors)]
    rows = [term for term in terms if isinstance(term, Rows)]
    if (
        len(outers) + len(rows) < len(terms)
        or len({term.split for term in outers} | {term.split for term in rows}) > 1
        or (outers and not all(term.even for term in rows))
    ):
        return [sum_densely(terms)]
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
        even = all(term.even for term in rows)
        combined.append(Rows(owners, ids, vectors, rows[0].height, rows[0].batch, even).merged())
    return combined


@dataclass(frozen=True)
class Bundle:
    """The small terms of one clipping group, side by side, so that they share one norm and one sum."""

    group: int
    sizes: dict[str, int]  # each parameter's number of columns, in order
    term: Dense

    def apart(self) -> dict[str, Sequence[Factors]]:
        """Each parameter's term, as a view."""
        columns = self.term.values.split([*self.sizes.values()], 1)
        return {name: (Dense(values),) for name, values in zip(self.sizes, columns, strict=True)}


def bundle_small(
    terms: Mapping[str, Sequence[Factors]],
    groups: Mapping[str, int],
    form: Form,
    products: Mapping[torch.device, TorchProducts],
) -> list[Bundle]:
    """From combined terms. Unless `form` asks for ghosts, small ones of one shape are multiplied out together.

    What is small depends on the batch's size, so a bundle rounds nothing that its terms alone would not.
    """
    dense: dict[tuple[Any, ...], dict[str, Tensor]] = defaultdict(dict)
    ghosts: dict[tuple[Any, ...], dict[str, GhostFactors]] = defaultdict(dict)
    for name, kept in terms.items():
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
        Bundle(
            group,
            {name: values.shape[1] for name, values in parts.items()},
            Dense(join([*parts.values()], 1)),
        )
        for (group, *_), parts in dense.items()
    ]
    for (group, _, rows, columns, *_), alike in ghosts.items():
        batch, tokens, _ = next(iter(alike.values())).left.shape
        count = batch * len(alike)
        left = join([ghost.left for ghost in alike.values()], 1).reshape(count, tokens, rows)
        right = join([ghost.right for ghost in alike.values()], 1).reshape(count, tokens, columns)
        if products[left.device].uses_tf32(left, right):
            left, right = round_to_tf32(left), round_to_tf32(right)
        values = GhostFactors(left, right).dense().values.view(batch, len(alike) * rows * columns)
        bundles.append(Bundle(group, dict.fromkeys(alike, rows * columns), Dense(values)))
    return bundles


def _is_small(held: Tensor, elements: int) -> bool:
    return present_value(elements) < (_SMALL_ON_CPU if held.is_cpu else _SMALL_ON_GPU)
