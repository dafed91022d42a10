"""Batches with the table rows that they will ask for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from hushgrad._core.errors import HushgradError
from hushgrad._embeddings.pipeline.settings import Lookups
from hushgrad._embeddings.tables.exchange import Arriving
from hushgrad._embeddings.tables.prefetched import PrefetchedTables
from hushgrad._per_example.lookups import Fetched, fault_in_ids

# From a micro-batch and a function that gives a table's ids, to all its results for that micro-batch.
Asked = Callable[[Any, Callable[[Any], Any]], Sequence[Any]]


@dataclass
class Loaded:
    """One logical batch. An error in loading it waits here until the batch is due."""

    micro_batches: Sequence[Any] = ()
    ids: dict[str, list[Tensor]] = field(default_factory=dict)
    rows: dict[str, Fetched] | None = None
    error: Exception | None = None


class Lookahead:
    """Asks the user's `lookups` which rows a batch will need, and fetches them."""

    def __init__(self, tables: PrefetchedTables, lookups: Lookups, asked: Asked) -> None:
        self._tables = tables
        self._asked = asked
        # In one order on every rank. Modules that share a weight are one table.
        self._lookups = sorted(((tables.add(t), ask) for t, ask in lookups.items()), key=lambda pair: pair[0])
        self.names = list(dict.fromkeys(name for name, _ in self._lookups))

    def load(self, read: Callable[[], Sequence[Any]]) -> Loaded:
        loaded = Loaded()
        try:
            loaded.micro_batches = read()
            loaded.ids = self._ids(loaded.micro_batches)
        except Exception as error:
            loaded.error = error
        return loaded

    def fetch(self, loaded: Loaded, names: Sequence[str]) -> Arriving[dict[str, Fetched]]:
        """Start fetching the rows of the tables `names`. Every rank takes part, whether or not it has a batch."""
        return self._tables.fetch({name: loaded.ids.get(name, []) for name in names})

    def _ids(self, micro_batches: Sequence[Any]) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {name: [] for name in self.names}
        for name, ask in self._lookups:
            for ids in (
                ids for batch in micro_batches for ids in self._asked(batch, partial(_input_from, ask))
            ):
                if fault := fault_in_ids(ids, len(self._tables.weights[name])):
                    raise HushgradError(f"By its function in lookups, the table {name!r} {fault}")
                found[name].append(ids)
        return found


def _input_from(ask: Callable[[Any], Any], batch: Any) -> Any:
    given = ask(batch)
    if isinstance(given, Mapping):
        given = given.get("input")
    return given[0] if isinstance(given, tuple | list) and given else given
