"""Whole rows of a parameter, picked by their ids as from an embedding table."""

from torch import Tensor

from hushgrad._grads.recording.tape import Use, plain
from hushgrad._grads.records.kinds import Rows
from hushgrad._grads.rules.registry import rule, spellings


@rule(Tensor.__getitem__)
def _pick(use: Use, table: Tensor, ids: Tensor) -> Tensor:
    return _tap(use, plain(table)[ids], table, ids)


@rule(*spellings("index_select"))
def _index_select(use: Use, table: Tensor, dim: int, ids: Tensor) -> Tensor:
    return _tap(use, plain(table).index_select(0, ids), table, ids)


def _tap(use: Use, output: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    height, features = len(table), table.dim() - 1

    def record(gradient: Tensor, ids: Tensor) -> list[Rows]:
        return [Rows.of(use.tokens(ids, 0)[..., 0] % height, use.tokens(gradient, features), height)]

    return use.tap(output, [ids], [table], record)
