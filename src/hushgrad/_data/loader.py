"""The plain batch source: each step's sample, loaded as micro-batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from hushgrad._data.copying import copy_of_batch
from hushgrad._data.reader import Collated, MicroBatchSpec, Reader, extent
from hushgrad._data.splitting import Indices, split_sample
from hushgrad._devices import to_device
from hushgrad._errors import HushgradError, check_count
from hushgrad._grads.causes import Cause
from hushgrad._layout import Layout
from hushgrad._mechanisms import Keys, Plan
from hushgrad._randomness import reseed, seeded

# Items are sorted by length within this many micro-batches, which are loaded together.
_SORTED_TOGETHER = 16
# The most items that are read to find a long one.
_MEASURED = 256
_UNREAD = Collated(None)


@dataclass(frozen=True)
class MicroBatch:
    """This process's part of one micro-batch, as the engine's `Examples`."""

    spec: MicroBatchSpec
    batch: Any  # None where the items are only ever collated alone
    padded_to: int  # 0 if the items have one size, else a number that grows with the size they are padded to
    fault: Cause | None
    reader: Reader
    device: torch.device
    # Called before the dataset is read again, with whether the item's gradient will count.
    before_reading: Callable[[bool], None] = lambda counts: None

    @property
    def size(self) -> int:
        return len(self.spec.indices)

    @property
    def largest_size(self) -> int:
        return self.spec.largest_size

    @property
    def uneven(self) -> bool:
        return self.padded_to > 0

    def batches(self) -> list[Any]:
        """Those that its passes may run on: the whole one, and each item's own where they must run one at a time."""
        batches = [] if self.batch is None else [self.batch]
        if self.fault or not batches:
            items = self.reader.items(self.spec.indices.tolist() or [0], self.spec.draw)
            batches += [to_device(self.reader.collated([item]).batch, self.device) for item in items]
        return batches

    def again(self) -> "MicroBatch":
        collated = self.reader.collated([self.item(index) for index in range(max(1, self.size))])
        return replace(self, batch=to_device(collated.batch, self.device), fault=collated.fault)

    def all_items(self) -> Sequence[Any]:
        self.before_reading(False)
        return self.reader.items(self.spec.indices.tolist() or [0], self.spec.draw)

    def item(self, index: int) -> Any:
        self.before_reading(index < self.size)
        return self.reader.items([int(self.spec.indices[index]) if index < self.size else 0], self.spec.draw)[
            0
        ]

    def varied_items(self, count: int) -> Sequence[Any]:
        """They include the batch's longest and shortest, and come in neither order of length."""
        self.before_reading(False)
        own, others = self.spec.indices.tolist(), []
        if len(own) < count:
            others += [part * len(self.reader.dataset) // count for part in range(count)]
        if (
            self.uneven and self.spec.shortest is not None
        ):  # so that padding, if it matters, is there to be seen
            others.append(self.spec.shortest)
        others = [index for index in dict.fromkeys(others) if index not in own]
        mine, extra = (self.reader.items(indices, self.spec.draw) for indices in (own, others))
        chosen = _spread(mine, min(len(mine), max(2, count - bool(extra))))
        chosen = sorted(chosen + _spread(extra or mine, count - len(chosen)), key=extent)
        return chosen[1:] + chosen[:1]

    def rewind(self) -> None:
        if self.spec.pass_seed is not None:
            reseed(self.spec.pass_seed, self.device)


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """`count` of the items, from the shortest to the longest."""
    ordered = sorted(items, key=extent)
    return [ordered[round(part * (len(ordered) - 1) / max(1, count - 1))] for part in range(count)]


class BatchSource(Protocol):
    """Where a trainer's batches come from: a `MicroBatchLoader`, or a pipeline around one."""

    def micro_batches(
        self, plan: Plan, keys: Keys, step: int
    ) -> AbstractContextManager[Iterable[MicroBatch]]:
        """The micro-batches of `step`, whose passes run within the block."""


class MicroBatchLoader:
    """Every process draws the same sample from the plan's mechanism, and loads its own share.

    With `one_at_a_time` it loads nothing, and each item is read when its turn comes.
    """

    def __init__(
        self,
        reader: Reader,
        layout: Layout,
        micro_batch_size: int | None,
        num_workers: int,
        one_at_a_time: bool = False,
    ) -> None:
        self.reader, self._layout = reader, layout
        self.limit = None if micro_batch_size is None else check_count("micro_batch_size", micro_batch_size)
        self._workers = check_count("num_workers", num_workers, low=0)
        self._one_at_a_time = one_at_a_time
        self._ahead: tuple[Plan, Keys, int | None, int, Iterator[Any]] | None = None

    def collate(self, items: Sequence[Any]) -> Any:
        """Unchecked: for one item, or for a pass whose gradient does not count."""
        batch = self.reader.collate(items)
        return to_device(batch if self.reader.has_fixed_shapes else copy_of_batch(batch), self._layout.device)

    @contextmanager
    def micro_batches(self, plan: Plan, keys: Keys, step: int) -> Iterator[Iterable[MicroBatch]]:
        """They are read one by one. The global generators follow the secret key, and are put back afterwards."""
        with seeded(keys.seed("step", step, self._layout.ranks.rank), self._layout.device):
            yield self.read(plan, keys, step)

    def read(self, plan: Plan, keys: Keys, step: int, seed_loads: bool = True) -> Iterator[MicroBatch]:
        """Seeding a load moves torch's generator, so a caller beside a running pass must not ask for it."""
        if len(self.reader.dataset) != (size := plan.true_size or plan.dataset_size):
            raise HushgradError(
                f"The dataset has {len(self.reader.dataset)} items, but the plan was made for "
                f"{size}. Keep it as it is during a run."
            )
        if self._one_at_a_time:
            yield from map(self._micro_batch, itertools.chain.from_iterable(self._specs(plan, keys, step)))
            return
        loaded = self._loaded_by_workers(plan, keys, step) if self._workers else None
        for specs in self._specs(plan, keys, step):
            own = specs if seed_loads else [replace(spec, load_seed=None) for spec in specs]
            yield from itertools.starmap(
                self._micro_batch, self.reader[own] if loaded is None else next(loaded)
            )
        if loaded is not None and step + 1 < plan.steps:
            self._ahead = plan, keys, self.limit, step + 1, loaded

    def long_item(self, indices: Indices) -> Any:
        """The longest of some of these items."""
        if self.reader.has_fixed_shapes:
            indices = indices[:1]
        return max((self.reader.items([index])[0] for index in indices[:_MEASURED].tolist()), key=extent)

    def given(self, indices: Indices, one_at_a_time: bool = False) -> MicroBatch:
        """These items as one micro-batch, the same on every rank."""
        spec = MicroBatchSpec(indices, max(1, len(indices)), True)
        if one_at_a_time or self._one_at_a_time:
            return self._micro_batch(spec)
        return self._micro_batch(*self.reader[[spec]][0])

    def _micro_batch(self, spec: MicroBatchSpec, collated: Collated = _UNREAD) -> MicroBatch:
        device = self._layout.device
        batch = to_device(collated.batch, device)
        return MicroBatch(spec, batch, collated.padded_to, collated.fault, self.reader, device)

    def _specs(self, plan: Plan, keys: Keys, step: int) -> list[list[MicroBatchSpec]]:
        """The step's micro-batches, in the lists in which they are loaded."""
        ranks, draw, specs = self._layout.ranks, int.from_bytes(keys.seed("rows", step)), []
        for share in split_sample(plan.mechanism.sample(keys, step), ranks, self.limit, self.reader.ordered):
            load_seed = keys.seed("load", step, share.start, ranks.rank)
            # A sharded model that skips layers at random must make the same collectives on each rank.
            pass_seed = keys.seed(step, share.start, 0 if self._layout.is_sharded else ranks.rank)
            specs.append(
                MicroBatchSpec(share.indices, share.largest_size, share.last, load_seed, pass_seed, draw)
            )
        # Only a collate_fn can pad, and only a batch of several.
        together = _SORTED_TOGETHER if self.reader.collate_fn and self.limit != 1 else 1
        return [specs[first : first + together] for first in range(0, len(specs), together)]

    def _loaded_by_workers(self, plan: Plan, keys: Keys, step: int) -> Iterator[Any]:
        """The workers run ahead across steps. After a step that was cut short, or a load, they start anew."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[:4] == (plan, keys, self.limit, step):
            return ahead[4]
        loader: DataLoader[Any] = DataLoader(
            self.reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=itertools.chain.from_iterable(
                map(partial(self._specs, plan, keys), range(step, plan.steps))
            ),
            num_workers=self._workers,
            collate_fn=_as_it_is,
            pin_memory=self._layout.device.type == "cuda",
            generator=torch.Generator(),  # it leaves the global one alone; each load has a seed of its own
        )
        return iter(loader)


def _as_it_is(loaded: Any) -> Any:
    return loaded
