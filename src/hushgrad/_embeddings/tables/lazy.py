"""Lazy noise (after LazyDP, arXiv 2404.08847): a row gets all its pending noise just before it is read.

Plain SGD adds each step's noise to the weights, and nothing reads a row in between. So the noise of many
steps can be one draw of their summed variance.
"""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._kernels import Noise, row_noise
from hushgrad._per_example.lookups import fault_in_ids
from hushgrad._torch.private import BeforeConversion
from hushgrad._torch.shards import first_row, is_dtensor, local

# Noise is added to this many elements at a time.
_ELEMENTS = 1 << 22
# A variance this much smaller than the running total would lose its digits in it.
_NEGLIGIBLE = 1e-9

# A `LazyNoise` lives as long as the hooks that it has put on its table.
_of_table: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[LazyNoise]]" = weakref.WeakKeyDictionary()


def lazy_noise_of(table: nn.Module) -> "LazyNoise | None":
    reference = _of_table.get(table)
    return reference() if reference else None


def flush_noise(table: nn.Module, rows: Tensor) -> None:
    """Add any pending noise to `rows` of this process's shard of `table`."""
    if lazy := lazy_noise_of(table):
        lazy.flush_rows(rows.unique() if is_dtensor(lazy.weight) else rows)


class LazyNoise:
    """One table's pending noise. While it is open, hooks add it before the table is read, saved or cast."""

    def __init__(self, name: str, table: nn.Module, weight: Tensor) -> None:
        self.name, self.weight = name, weight
        self._total = 0.0  # the variance that is pending for a row that has never been flushed
        self._added = local(weight).new_zeros(len(local(weight)), dtype=torch.float64)
        self._latest: Noise | None = None
        self._hooks: list[Any] = []
        self._table = weakref.ref(table)

    def open(self) -> None:
        if not self._hooks and (table := self._table()) is not None:
            if earlier := lazy_noise_of(table):
                earlier.close()
            _of_table[table] = weakref.ref(self)
            self._hooks = [
                table.register_forward_pre_hook(self._before_forward, with_kwargs=True),
                table.register_state_dict_pre_hook(lambda *_: self._flush_all()),
                table.register_load_state_dict_pre_hook(lambda *_: self._flush_all()),
                BeforeConversion(table, self.close),  # a cast would round small noise away
            ]

    def close(self) -> None:
        """Flush every row, and leave the table an ordinary one."""
        self._flush_all()
        while self._hooks:
            self._hooks.pop().remove()

    def update(self, total: Tensor, noise: Noise, rate: float) -> None:
        """Take one step of SGD on the clipped sum `total`, and note its `noise` as pending for every row."""
        variance = rate**2 * noise.variance
        if 0 < variance < _NEGLIGIBLE * self._total:
            self._flush_all()
        self._total += variance
        self._latest = noise
        local(self.weight).add_(total, alpha=-rate / noise.divisor)

    def flush_rows(self, rows: Tensor) -> None:
        """Add all pending noise to the distinct `rows`. They draw on the latest step's stream, and only once."""
        if (noise := self._latest) is None:
            return
        weight = local(self.weight).data  # a backward pass may be holding rows that were flushed before
        deviations = (self._total - self._added.index_select(0, rows)).sqrt_().to(weight.dtype)
        draws = row_noise(noise.key, noise.step, noise.stream, rows + first_row(self.weight), weight.shape[1])
        weight.index_add_(0, rows, draws.to(weight.dtype).mul_(-deviations[:, None]))
        self._added.index_fill_(0, rows, self._total)

    def _flush_all(self) -> None:
        if self._total:
            height, chunk = len(self._added), max(1, _ELEMENTS // self.weight.shape[1])
            for start in range(0, height, chunk):
                self.flush_rows(torch.arange(start, min(height, start + chunk), device=self._added.device))
            self._total, self._latest = 0.0, None
            self._added.zero_()

    def _before_forward(self, table: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Within a step, and in a sharded table, rows are flushed as they are fetched.
        if table.weight is self.weight and not is_dtensor(self.weight):
            ids = args[0] if args else kwargs.get("input")
            if type(table).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward) and not fault_in_ids(
                ids, len(self._added)
            ):
                self.flush_rows(torch.unique(ids).long())
            else:
                self._flush_all()

    def __reduce__(self) -> NoReturn:
        raise HushgradError(
            "A table still has lazy noise pending, so it cannot be pickled or copied. Call trainer.flush() first."
        )


def learning_rate(optimizer: Optimizer, name: str, weight: Tensor) -> float:
    """Return the table's signed learning rate, and refuse any update but w ← w − rate·gradient."""
    group = next(group for group in optimizer.param_groups if any(p is weight for p in group["params"]))
    extra = next((option for option in ("momentum", "weight_decay") if group.get(option)), None)
    if type(optimizer) is not SGD or extra:
        raise SettingError(
            f"lazy_noise needs plain SGD on the tables, but {name!r} trains with "
            f"{extra if type(optimizer) is SGD else type(optimizer).__name__}, where each step depends on the "
            "noise of those before. Use torch.optim.SGD with neither momentum nor weight_decay in the tables' "
            "group, or set lazy_noise=False."
        )
    if weight.dtype not in (torch.float32, torch.float64):
        raise SettingError(
            f"lazy_noise would round {name!r} to {weight.dtype} before its noise is added. Keep tables in fp32."
        )
    return float(group["lr"]) * (-1 if group["maximize"] else 1)
