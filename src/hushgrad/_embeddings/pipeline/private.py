"""The schedule in a private run, around the plain batch source and the update."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from hushgrad._core.errors import SettingError
from hushgrad._data import MicroBatches, MicroBatchLoader
from hushgrad._embeddings.pipeline.lookahead import Loaded
from hushgrad._embeddings.pipeline.schedule import Schedule
from hushgrad._embeddings.pipeline.settings import SemiSync
from hushgrad._embeddings.tables.prefetched import PrefetchedTables
from hushgrad._embeddings.tables.update import deliver_sums
from hushgrad._optim import PendingNoise, Update
from hushgrad._per_example.lockstep.checks import Survey
from hushgrad._per_example.lockstep.ids import ids_of
from hushgrad._privacy.mechanisms import Keys, Plan


class PrivatePipeline(Update):
    """A batch source that reads one step ahead of `loader`, and an update that runs one step behind `inner`."""

    def __init__(
        self,
        loader: MicroBatchLoader,
        inner: Update,
        tables: PrefetchedTables,
        optimizer: Optimizer,
        settings: SemiSync,
    ) -> None:
        if not isinstance(settings, SemiSync):
            raise SettingError(f"pipeline is a {type(settings).__name__}. Give a hushgrad.SemiSync, or None.")
        super().__init__(inner)
        self._loader, self._tables = loader, tables
        self.schedule = Schedule(tables, optimizer, settings, inner, deliver_sums, self._asked)
        self._loaded = Loaded()
        self._step = 0
        self._loaded_for: int | None = None  # the step whose sample has been loaded ahead

    @property
    def survey(self) -> Survey:
        return self._loader.survey

    @contextmanager
    def micro_batches(self, plan: Plan, keys: Keys, step: int) -> Iterator[Iterable[MicroBatches]]:
        with self._loader.micro_batches(plan, keys, step):  # for its seeding; the reading is done below
            self.schedule.wait()
            if self._loaded_for != step:  # one sample must never serve two steps
                self.schedule.ahead = None
            self._loaded_for, self._step = None, step
            self._loaded = self.schedule.begin(partial(self._read, plan, keys, step))
            with self.schedule.overlapping(step, self._loaded, partial(self._read, plan, keys, step + 1)):
                yield self._loaded.micro_batches

    def _read(self, plan: Plan, keys: Keys, step: int) -> list[MicroBatches]:
        return list(self._loader.read(plan, keys, step, seed_loads=False)) if step < plan.steps else []

    def _asked(self, micro_batches: MicroBatches, ask: Callable[[Any], Any]) -> list[Any]:
        """The ids that `ask` gives for each example's own batch."""
        content, device = self._loader.reader.content, self._tables.strategy.device
        return [
            ids
            for bucket in micro_batches.buckets
            for ids in ids_of(bucket.padded, lambda batch: ask(content(batch)), device)
        ]

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        self.schedule.submit(self._step, pending)
        self._loaded_for = self._step + 1

    def flush(self) -> None:
        self._drain()
        super().flush()

    def _drain(self) -> None:
        self._loaded_for = None
        self.schedule.drain()

    @contextmanager
    def recovering(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit):  # the other ranks have heard of it, and drain too
            self._drain()
            raise
