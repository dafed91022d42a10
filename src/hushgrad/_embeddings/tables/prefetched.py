"""The tables that a pass never reads directly, and the rows that it gets in their place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._distributed import ParallelStrategy
from hushgrad._embeddings.tables import exchange
from hushgrad._embeddings.tables.exchange import Arriving, Table
from hushgrad._embeddings.tables.stand_in import read_directly, stand_in, with_padding
from hushgrad._per_example.lockstep.level import current
from hushgrad._per_example.lookups import Fetched
from hushgrad._torch.private import own_parameters
from hushgrad._torch.shards import is_dtensor, is_sharded_table, local


class PrefetchedTables:
    """Answers a pass's lookups from fetched rows: for sharded tables, and those that a pipeline or lazy noise adds."""

    def __init__(self, strategy: ParallelStrategy) -> None:
        self.strategy = strategy
        self._model = strategy.module
        strategy.hiding_tables = self.standing_in
        self._names = {id(parameter): name for name, parameter in strategy.parameters().items()}
        self.modules: dict[str, Table] = {}
        self.weights: dict[str, nn.Parameter] = {}
        # Rows that were looked up ahead, which passes get in place of the present ones.
        self.ahead: Mapping[str, Fetched] = {}
        self._places: dict[str, list[tuple[nn.Module, str]]] = {}
        self.proxies: dict[str, nn.Parameter] = {}
        for module in filter(is_sharded_table, self._model.modules()):
            self.add(module)

    def add(self, table: object) -> str:
        """Answer the lookups of `table` from now on, and return its weight's name."""
        name = self._names.get(id(getattr(table, "weight", None)))
        if not isinstance(table, Table) or name is None:
            raise SettingError(
                f"A {type(table).__name__} is given as a table. Give an nn.Embedding, an nn.EmbeddingBag or a "
                "ShardedEmbeddingBag that is part of the model and has a plain weight."
            )
        weight = table.weight
        assert isinstance(weight, nn.Parameter)
        if is_dtensor(weight) and not is_sharded_table(table):
            raise SettingError(
                f"Table {name!r} is under fully_shard, which gathers it whole. Make it a ShardedEmbeddingBag, "
                "and give its weight to fully_shard as ignored_params."
            )
        self.modules[name], self.weights[name] = table, weight
        self.strategy.prefetched_tables.add(name)
        self._places[name] = [
            (module, attribute)
            for module in self._model.modules()
            for attribute, held in own_parameters(module).items()
            if held is weight
        ]
        return name

    def is_tied(self, name: str) -> bool:
        return len(self._places[name]) > 1

    @contextmanager
    def standing_in(self) -> Iterator[dict[str, nn.Parameter]]:
        """Hide the weights for one pass, and yield the proxies that get their gradients, as sparse rows."""
        with ExitStack() as undo:
            for name, weight in self.weights.items():
                if name not in self.proxies:
                    blank = torch.zeros((), dtype=weight.dtype, device=weight.device)
                    self.proxies[name] = nn.Parameter(blank.expand(weight.shape))
                proxy = self.proxies[name].requires_grad_(weight.requires_grad)
                substitute = stand_in(name, proxy, partial(self._supply, name))
                for module, attribute in self._places[name]:
                    own_parameters(module)[attribute] = substitute
                    undo.callback(own_parameters(module).__setitem__, attribute, weight)
                if weight.requires_grad:
                    undo.callback(weight.register_hook(partial(_refuse_gradient, name)).remove)
            yield self.proxies

    def _supply(self, name: str, ids: Tensor, fault: str | None) -> Fetched:
        if name not in self.ahead:
            return self.fetch({name: [] if fault else [ids]}, fault)()[name]
        if fault:
            raise HushgradError(fault)
        ahead, lockstep = self.ahead[name], current()
        if lockstep is None or (lockstep.counts and 4 * ids.numel() > len(ahead.ids)):
            return ahead
        # A small pass gets just its own rows. One whose gradient does not count may be given others in their place.
        slots = ahead.slots(needed := self.needed(name, [ids]))
        if lockstep.counts and not ahead.holds(needed, slots):
            return ahead
        return Fetched(
            needed,
            (ahead.values if len(ahead.ids) else ahead.values.new_ones(1, ahead.values.shape[1]))[slots],
        )

    def needed(self, name: str, ids: Sequence[Tensor]) -> Tensor:
        """The distinct rows that lookups of all `ids` need."""
        weight = self.weights[name]
        flat = [part.flatten().to(weight.device, torch.int64) for part in ids]
        joined = (
            flat[0] if len(flat) == 1 else torch.cat([local(weight).new_empty(0, dtype=torch.int64), *flat])
        )
        return with_padding(joined, self.modules[name].padding_idx, len(weight))

    def fetch(
        self, ids: Mapping[str, Sequence[Tensor]], fault: str | None = None
    ) -> Arriving[dict[str, Fetched]]:
        wanted = [
            (self.modules[name], self.weights[name], self.needed(name, of_table))
            for name, of_table in ids.items()
        ]
        arriving = exchange.fetch(wanted, fault)
        return lambda: dict(zip(ids, arriving(), strict=True))


def _refuse_gradient(name: str, gradient: Tensor) -> NoReturn:
    raise read_directly(name, "a reference to its weight")
