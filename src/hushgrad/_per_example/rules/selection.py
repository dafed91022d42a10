"""Whole rows of a parameter, picked by their ids as from an embedding table."""

from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.factors.kinds import Rows
from hushgrad._per_example.rules.registry import rule, spellings
from hushgrad._per_example.rules.stacking import Inputs, Rule
from hushgrad._per_example.tape import OperatorContext, plain


def _stack_ids(inputs: Inputs, pick: Rule, table: Tensor, ids: Any) -> Tensor | None:
    if not (inputs.differ_only_in(ids) and ids.dtype in (torch.int32, torch.int64)):
        return None
    return pick(table, inputs.stack(ids))


@rule(Tensor.__getitem__, stacking=_stack_ids)
def _pick(context: OperatorContext, table: Tensor, ids: Tensor) -> Tensor:
    return _hooked(context, plain(table)[ids], table, ids)


def _stack_index(inputs: Inputs, select: Rule, *args: Any, **kwargs: Any) -> Tensor | None:
    if len(args) != 3 or args[1] != 0 or not inputs.differ_only_in(args[2]):
        return None
    ids = inputs.stack(args[2])
    return torch.unflatten(select(args[0], 0, ids.flatten()), 0, (ids.shape[0], -1))


@rule(*spellings("index_select"), stacking=_stack_index)
def _index_select(context: OperatorContext, table: Tensor, dim: int, ids: Tensor) -> Tensor:
    return _hooked(context, plain(table).index_select(0, ids), table, ids)


def _hooked(context: OperatorContext, output: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    height, features = len(table), table.dim() - 1

    def factors_of(gradient: Tensor, ids: Tensor) -> list[Rows]:
        return [Rows.of(context.tokens(ids, 0)[..., 0] % height, context.tokens(gradient, features), height)]

    return context.on_backward(output, [ids], [table], factors_of)
