"""Whole rows of a parameter, picked by their ids as from an embedding table."""

from torch import Tensor

from hushgrad._per_example.factors.kinds import Rows
from hushgrad._per_example.rules.registry import rule, spellings
from hushgrad._per_example.tape import OperatorContext, plain


@rule(Tensor.__getitem__)
def _pick(context: OperatorContext, table: Tensor, ids: Tensor) -> Tensor:
    return _tap(context, plain(table)[ids], table, ids)


@rule(*spellings("index_select"))
def _index_select(context: OperatorContext, table: Tensor, dim: int, ids: Tensor) -> Tensor:
    return _tap(context, plain(table).index_select(0, ids), table, ids)


def _tap(context: OperatorContext, output: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    height, features = len(table), table.dim() - 1

    def factors_of(gradient: Tensor, ids: Tensor) -> list[Rows]:
        return [Rows.of(context.tokens(ids, 0)[..., 0] % height, context.tokens(gradient, features), height)]

    return context.on_backward(output, [ids], [table], factors_of)
