"""The update of a model whose tables are sharded, pipelined or lazily noised."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from hushgrad._core.errors import SettingError
from hushgrad._distributed import ParallelStrategy
from hushgrad._embeddings.tables.exchange import Arriving, Table, deliver
from hushgrad._embeddings.tables.lazy import LazyNoise, learning_rate
from hushgrad._embeddings.tables.prefetched import PrefetchedTables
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
        self.tables = PrefetchedTables(strategy)
        self._sgd = lazy_sgd
        self._delivers = delivers
        self.defers_noise = lazy_sgd is not None
        self._lazy = _lazy_tables(strategy, self.tables) if self.defers_noise else {}
        self._check()

    def _check(self) -> None:
        for weight, lazy in self._lazy.items():
            if self._sgd and weight.requires_grad:
                learning_rate(self._sgd, lazy.name, weight)

    def prepare(self, parameters: Mapping[str, nn.Parameter]) -> None:
        super().prepare(parameters)
        self._check()
        for lazy in self._lazy.values():
            lazy.open()

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        rest = dict(deliver_sums(pending)() if self._delivers else pending)
        for weight, lazy in self._lazy.items():
            if self._sgd and weight in rest:
                lazy.update(*rest.pop(weight), learning_rate(optimizer or self._sgd, lazy.name, weight))
        super().apply(rest, optimizer)

    def stash(self, pending: PendingNoise) -> PendingNoise:
        eager = {parameter: entry for parameter, entry in pending.items() if parameter not in self._lazy}
        return {**pending, **super().stash(eager)}

    def flush(self) -> None:
        for lazy in self._lazy.values():
            lazy.close()


def deliver_sums(pending: PendingNoise) -> Arriving[PendingNoise]:
    """Send the rows of sharded tables to their owners. Each rank's noise is already that of its own shard."""
    arriving = deliver({parameter: total for parameter, (total, _) in pending.items()})
    return lambda: {parameter: (total, pending[parameter][1]) for parameter, total in arriving().items()}


def _lazy_tables(strategy: ParallelStrategy, tables: PrefetchedTables) -> dict[nn.Parameter, LazyNoise]:
    lazy = {}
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
            lazy[tables.weights[name]] = LazyNoise(name, table, table.weight)
    if not lazy:
        raise SettingError(
            "lazy_noise is set, but the model has no embedding table that trains. Leave it out."
        )
    return lazy
