"""Lookups in embedding tables: what a valid one is, and tables that are read through a few fetched rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def fault_in_ids(ids: object, height: int) -> str | None:
    """What is wrong with `ids` for a table of `height` rows. It completes "The table ..."."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        return f"is asked for ids of type {kind}. Give a tensor of int64 or int32."
    if ids.numel():
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= height:
            return f"is asked for id {low if low < 0 else high}, out of range. Keep ids in [0, {height})."
    return None


def fault_in_bags(ids: Tensor, offsets: object, include_last_offset: bool) -> str | None:
    """What is wrong with the way `offsets` cut `ids` into bags. It completes "The table ..."."""
    if ids.dim() == 2 and offsets is None:
        return None
    if ids.dim() != 1 or not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.is_floating_point():
        return "is given malformed offsets. Give 2-D ids and no offsets, or 1-D ids and 1-D integer offsets."
    ends = torch.cat([offsets, offsets.new_tensor([len(ids)])])
    wrong = (ends[0] != 0) | (ends.diff() < 0).any()
    if include_last_offset:
        wrong |= ends[-2] != ends[-1] if len(offsets) else True
    if wrong:
        last = "end at" if include_last_offset else "stay within"
        return f"is given malformed offsets. They must start at 0, never fall, and {last} the {len(ids)} ids."
    return None


@dataclass(frozen=True)
class Fetched:
    """Some rows of a table."""

    ids: Tensor  # [rows], ascending and distinct
    values: Tensor  # [rows, width]

    def slots(self, ids: Tensor) -> Tensor:
        """Where each of `ids` is, if it is here at all."""
        return torch.searchsorted(self.ids, ids.long().contiguous()).clamp_(max=len(self.ids) - 1)

    def holds(self, ids: Tensor, slots: Tensor) -> bool:
        return not ids.numel() or (len(self.ids) > 0 and bool((self.ids[slots] == ids).all()))


def rows_of(table: Tensor, fetched: Fetched) -> Tensor:
    """The fetched values, with a sparse gradient for `table`, whose own values are never read."""
    if has_torch_function_unary(table):
        rows: Tensor = handle_torch_function(rows_of, (table,), table, fetched)
    else:
        rows = _RowsOf.apply(table, fetched)  # type: ignore[no-untyped-call]
    return rows


class _RowsOf(torch.autograd.Function):
    """`rows_of` under plain autograd."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, fetched: Fetched) -> Tensor:
        ctx.ids, ctx.shape = fetched.ids, table.shape
        return fetched.values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows = torch.sparse_coo_tensor(
            ctx.ids[None].clone(), gradient, ctx.shape, is_coalesced=True, check_invariants=False
        )
        return rows, None
