"""The update of a model whose tables are sharded, pipelined or lazily noised."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from hushgrad._core.errors import SettingError
from hushgrad._distributed import ParallelStrategy
from hushgrad._embeddings.tables.exchange import Arriving, Table, deliver
from hushgrad._embeddings.tables.lazy import OwedNoise, learning_rate
from hushgrad._embeddings.tables.prefetched import ServedTables
from hushgrad._optim import PendingNoise, Update
from hushgrad._torch.shards import is_dtensor


class TableUpdate(Update):
    """Sends sharded tables' rows to their owners, and leaves the rest to `inner`.

    Given `lazy_sgd`, the run's optimizer, it updates every table that trains by itself, and puts off its noise.
    A pipeline chooses when rows are sent, and turns `delivers` off.
    """

    def __init__(
        self,
        inner: Update,
        strategy: ParallelStrategy,
        lazy_sgd: Optimizer | None = None,
        delivers: bool = True,
    ) -> None:
        super().__init__(inner)
        self.tables, self._sgd, self._delivers = ServedTables(strategy), lazy_sgd, delivers
        self.defers_noise = lazy_sgd is not None
        self._owed = _lazy_tables(strategy, self.tables) if self.defers_noise else {}
        self._check()

    def _check(self) -> None:
        for weight, owed in self._owed.items():
            if self._sgd and weight.requires_grad:
                learning_rate(self._sgd, owed.name, weight)

    def prepare(self, parameters: Mapping[str, nn.Parameter]) -> None:
        super().prepare(parameters)
        self._check()
        for owed in self._owed.values():
            owed.open()

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        rest = dict(deliver_sums(pending)() if self._delivers else pending)
        for weight, owed in self._owed.items():
            if self._sgd and weight in rest:
                owed.update(*rest.pop(weight), learning_rate(optimizer or self._sgd, owed.name, weight))
        super().apply(rest, optimizer)

    def stash(self, pending: PendingNoise) -> PendingNoise:
        eager = {parameter: own for parameter, own in pending.items() if parameter not in self._owed}
        return {**pending, **super().stash(eager)}

    def flush(self) -> None:
        for owed in self._owed.values():
            owed.close()


def deliver_sums(pending: PendingNoise) -> Arriving[PendingNoise]:
    """Send the rows of sharded tables to their owners. Each rank's noise is already that of its own shard."""
    arriving = deliver({parameter: total for parameter, (total, _) in pending.items()})
    return lambda: {parameter: (total, pending[parameter][1]) for parameter, total in arriving().items()}


def _lazy_tables(strategy: ParallelStrategy, tables: ServedTables) -> dict[nn.Parameter, OwedNoise]:
    owed = {}
    for table in strategy.module.modules():
        if isinstance(table, Table) and table.weight.requires_grad:
            name = tables.add(table)
            if tables.is_tied(name):
                raise SettingError(
                    f"lazy_noise cannot follow the reads of {name!r}, which is tied. Untie it."
                )
            if strategy.ranks.size > 1 and not is_dtensor(table.weight):
                raise SettingError(
                    f"lazy_noise needs one owner for each row, but every rank holds a copy of {name!r}. "
                    "Make it a hushgrad.ShardedEmbeddingBag."
                )
            owed[tables.weights[name]] = OwedNoise(name, table, table.weight)
    if not owed:
        raise SettingError(
            "lazy_noise is set, but the model has no embedding table that trains. Leave it out."
        )
    return owed
