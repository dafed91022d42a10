"""The schedule, with or without privacy. From `start_batch` on, iteration i is:

    main thread  send gradient i−1 ─┬─ forward and backward of batch i ──────────────┬─ ask for rows i+1 ─ dense update
    the network                     ├─ gradient i−1 goes to its owners               │                     rows i+1 come
    the worker                      └─ load i+1, update the tables, read local rows ─┘

The main thread issues every collective, at fixed places, so all ranks have them in one order. Else NCCL could deadlock.
The worker touches other parameters than the pass, and all ends within the iteration. So nothing depends on timing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Protocol

from torch import nn
from torch.optim import Optimizer

from hushgrad._embeddings.pipeline.delayed import Delayed, Gradient
from hushgrad._embeddings.pipeline.lookahead import Asked, Loaded, Lookahead
from hushgrad._embeddings.pipeline.settings import SemiSync
from hushgrad._embeddings.pipeline.worker import Worker
from hushgrad._embeddings.tables.exchange import Arriving
from hushgrad._embeddings.tables.prefetched import PrefetchedTables
from hushgrad._per_example.lookups import Fetched
from hushgrad._torch.randomness import host_states

Read = Callable[[], Sequence[Any]]


class Updater(Protocol[Gradient]):
    """What the schedule needs of an update, private or ordinary."""

    def apply(self, gradients: Mapping[nn.Parameter, Gradient], optimizer: Optimizer, /) -> None:
        """Update just these parameters. The rows of sharded tables have reached their owners."""

    def stash(self, gradients: Mapping[nn.Parameter, Gradient], /) -> Mapping[nn.Parameter, Gradient]:
        """The form in which dense gradients wait."""


class Schedule(Generic[Gradient]):
    """Holds the batch that was loaded ahead and the updates that wait, and runs the worker."""

    def __init__(
        self,
        tables: PrefetchedTables,
        optimizer: Optimizer,
        settings: SemiSync,
        updater: Updater[Gradient],
        deliver: Callable[[Mapping[nn.Parameter, Gradient]], Arriving[Mapping[nn.Parameter, Gradient]]],
        asked: Asked,
    ) -> None:
        self.settings = settings
        self._prefetched = tables
        strategy = tables.strategy
        self.lookahead = Lookahead(tables, settings.lookups, asked)
        self.description = [self.lookahead.names, settings.start_batch, settings.stash_gradients]
        self.ahead: Loaded | None = None
        self._strategy, self._optimizer, self._updater = strategy, optimizer, updater
        self._weights = {tables.weights[name] for name in self.lookahead.names}
        self._deliver = deliver
        self._sharded = [name for name in self.lookahead.names if name in strategy.sharded_tables]
        self._local = [name for name in self.lookahead.names if name not in strategy.sharded_tables]
        self._rows: Arriving[dict[str, Fetched]] | None = None  # of the sharded tables, for the batch ahead
        self._tables: Delayed[Gradient] | None = None
        self._dense: Delayed[Gradient] | None = None
        self._worker: Worker | None = None
        self._loads_draw = True

    def begin(self, read: Read) -> Loaded:
        """This iteration's batch with its rows: the one that was loaded ahead, or else what `read` gives.

        Call it inside `Ranks.together`: an error in loading is raised on every rank.
        """
        self.wait()
        loaded, self.ahead = self.ahead or self._load_here(read), None
        if loaded.rows is None:
            loaded.rows = self.lookahead.fetch(loaded, self.lookahead.names)()
        if loaded.error:
            raise loaded.error
        self._strategy.ranks.raise_if_peer_failed()
        return loaded

    def _load_here(self, read: Read) -> Loaded:
        before = host_states()
        loaded = self.lookahead.load(read)
        if loaded.micro_batches:
            self._loads_draw = before != host_states()
        return loaded

    @contextmanager
    def overlapping(self, index: int, loaded: Loaded, read_next: Read) -> Iterator[None]:
        """Run the block on `loaded`'s rows, beside the worker. All ranks must enter it."""
        self._worker = None
        is_behind = index >= self.settings.start_batch
        if is_behind:
            # A load that draws from a global generator would race with dropout, so it stays on this thread.
            self.ahead = self._load_here(read_next) if self._loads_draw else None
            update_tables = self._send_tables()
            self._worker = Worker(partial(self._work, update_tables, read_next), self._strategy.device)
        self._prefetched.ahead = loaded.rows or {}
        try:
            yield
        finally:
            self._prefetched.ahead = {}
            self.wait()
        worker, self._worker = self._worker, None
        if worker and worker.error:
            raise worker.error
        if is_behind and self.ahead and self._sharded:
            self._strategy.ranks.raise_if_peer_failed()
            self._rows = self.lookahead.fetch(self.ahead, self._sharded)

    def _work(self, update_tables: Callable[[], None], read_next: Read) -> None:
        self.ahead = ahead = self.ahead or self.lookahead.load(read_next)
        update_tables()
        ahead.rows = self.lookahead.fetch(ahead, self._local)()

    def wait(self) -> None:
        """Return once the worker has ended, and the rows that were asked for have come."""
        if self._worker:
            self._worker.wait()
        arriving, self._rows = self._rows, None
        if arriving and self.ahead:
            self.ahead.rows = {**(self.ahead.rows or {}), **arriving()}

    def submit(self, index: int, gradients: Mapping[nn.Parameter, Gradient]) -> None:
        """Apply batch `index`'s update, or as much of it as is due."""
        optimizer = self._optimizer
        if index < self.settings.start_batch:
            self._updater.apply(self._deliver(gradients)(), optimizer)
            return
        self._tables = Delayed.of(
            {p: gradient for p, gradient in gradients.items() if p in self._weights}, optimizer
        )
        dense = self._deliver({p: gradient for p, gradient in gradients.items() if p not in self._weights})()
        if self.settings.stash_gradients:
            due, self._dense = self._dense, Delayed.of(self._updater.stash(dense), optimizer)
            # With nothing due the optimizer still steps, as its scheduler expects.
            self._apply_dense(due or Delayed.of({}, optimizer))
        else:
            self._updater.apply(dense, optimizer)
        self.wait()

    def drain(self) -> None:
        """Apply every update that is waiting. The next batch is looked up again, and sees them all."""
        if self._strategy.ranks.is_severed:
            return
        self.wait()
        if self.ahead:
            self.ahead.rows = None
        self._strategy.parameters()  # leaves them sharded
        dense, self._dense = self._dense, None
        self._send_tables()()
        if dense:
            self._apply_dense(dense)

    def _send_tables(self) -> Callable[[], None]:
        """Start the tables' waiting gradients on their way, and return what applies them once they have come."""
        tables, self._tables = self._tables, None
        if not (tables and tables.gradients):
            return lambda: None
        arriving = self._deliver(tables.gradients)

        def update() -> None:
            self._updater.apply(arriving(), tables.apart(self._optimizer))
            for weight in tables.gradients:
                weight.grad = None  # or the dense update would apply it again

        return update

    def _apply_dense(self, dense: Delayed[Gradient]) -> None:
        self._optimizer.zero_grad(set_to_none=True)
        with dense.settings_in(self._optimizer):
            self._updater.apply(dense.gradients, self._optimizer)
