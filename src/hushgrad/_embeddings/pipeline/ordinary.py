"""`SemiSyncPipeline`: the schedule without privacy."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._distributed import ParallelStrategy
from hushgrad._embeddings.pipeline.averaging import Averaging
from hushgrad._embeddings.pipeline.lookahead import Loaded
from hushgrad._embeddings.pipeline.schedule import Schedule
from hushgrad._embeddings.pipeline.settings import Lookups, SemiSync
from hushgrad._embeddings.tables.exchange import deliver
from hushgrad._embeddings.tables.prefetched import PrefetchedTables
from hushgrad._torch.devices import to_device


class SemiSyncPipeline:
    """Ordinary training, with no privacy, on the schedule of `SemiSync`.

    `model(batch)` returns `(losses, output)`. The losses are summed and backpropagated, and gradients are
    averaged over the ranks. Every rank must have as many batches. One is read ahead, so the iterator must
    not reuse a batch's memory.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        lookups: Lookups,
        start_batch: int = 0,
        stash_gradients: bool = True,
    ) -> None:
        self._model = model
        self._strategy = strategy = ParallelStrategy(model)
        self._averaging = Averaging(tables := PrefetchedTables(strategy))
        with strategy.ranks.together():
            if not isinstance(optimizer, Optimizer):
                raise SettingError(
                    f"optimizer is a {type(optimizer).__name__}. Give a torch.optim.Optimizer."
                )
            settings = SemiSync(lookups, start_batch, stash_gradients)
            self._schedule = Schedule(
                tables, optimizer, settings, self._averaging, deliver, lambda batch, ask: [ask(batch)]
            )
            strategy.ranks.require_same({"the pipeline": self._schedule.description})
        strategy.align_replicas()
        self._index = 0
        self._iterator: Callable[[], object] = lambda: None
        # Batches that were read ahead from iterators that have since been put aside.
        self._held: list[tuple[Callable[[], object], Loaded]] = []

    def progress(self, iterator: Iterator[Any]) -> Any:
        """Run the next batch, and return the model's output. Raises StopIteration once all have been applied.

        In eval mode nothing is updated, and the batch sees every earlier update.
        """
        if not isinstance(iterator, Iterator):
            raise SettingError(
                f"progress was given a {type(iterator).__name__}. Give iter() of it, made once."
            )
        try:
            with self._strategy.ranks.together():
                outputs = self._run_next(iterator)
        except (Exception, KeyboardInterrupt, SystemExit):
            self.flush()
            raise
        if not outputs:
            raise StopIteration
        return outputs[0]

    def _run_next(self, iterator: Iterator[Any]) -> list[Any]:
        schedule, training = self._schedule, self._model.training
        if iterator is not self._iterator() or not training:
            self.flush()
            self._switch_to(iterator)
        read = partial(_next_batch, iterator, self._strategy.device)
        loaded = schedule.begin(read)
        (having,) = self._strategy.ranks.total([len(loaded.micro_batches)])
        if not having:
            self.flush()
            return []
        if having < self._strategy.ranks.size:
            raise HushgradError("Some ranks have run out of batches before others. Give every rank as many.")
        self._averaging.clear()
        with (
            schedule.overlapping(self._index if training else -1, loaded, read),
            self._strategy.unreduced(),
        ):
            with torch.set_grad_enabled(training):
                losses, output = _pair(self._model(loaded.micro_batches[0]))
            if training:
                torch.stack([loss.sum() for loss in losses]).sum().backward()
        if training:
            schedule.submit(self._index, self._averaging.collect())
            self._index += 1
        return [output]

    def _switch_to(self, iterator: Iterator[Any]) -> None:
        if self._schedule.ahead:
            self._held.append((self._iterator, self._schedule.ahead))
        self._schedule.ahead = next((loaded for owner, loaded in self._held if owner() is iterator), None)
        self._held = [(owner, loaded) for owner, loaded in self._held if owner() not in (iterator, None)]
        try:
            self._iterator = weakref.ref(iterator)
        except TypeError:  # a built-in one
            self._iterator = lambda: iterator

    def is_semi_sync(self) -> bool:
        """Whether `start_batch` batches have been trained on, so that updates now run behind."""
        return self._index >= self._schedule.settings.start_batch

    def flush(self) -> None:
        """Apply the updates that are waiting, as before a save or an early stop. Every rank calls it."""
        self._schedule.drain()


def _next_batch(iterator: Iterator[Any], device: torch.device) -> list[Any]:
    for batch in iterator:
        return [to_device(batch, device)]
    return []


def _pair(result: object) -> tuple[list[Tensor], Any]:
    if isinstance(result, tuple | list) and len(result) == 2:
        given = result[0].values() if isinstance(result[0], Mapping) else result[0]
        losses = [given] if isinstance(given, Tensor) or given is None else list(given)
        return [loss for loss in losses if loss is not None], result[1]
    raise HushgradError(f"The model returned a {type(result).__name__}. Return a pair: (losses, output).")
