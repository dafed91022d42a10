"""Lazy noise (after LazyDP, arXiv 2404.08847): a row gets all the noise that it is owed just before it is read.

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

# Rows are settled this many elements at a time.
_ELEMENTS = 1 << 22
# A variance this much smaller than the running total would lose its digits in it.
_NEGLIGIBLE = 1e-9

# An `OwedNoise` lives as long as the hooks that it has put on its table.
_owed: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[OwedNoise]]" = weakref.WeakKeyDictionary()


def owed_noise_of(table: nn.Module) -> "OwedNoise | None":
    reference = _owed.get(table)
    return reference() if reference else None


def settle_rows(table: nn.Module, rows: Tensor) -> None:
    """Pay the rows of this process's part of `table`, if any noise is owed to them."""
    if owed := owed_noise_of(table):
        owed.pay(rows.unique() if is_dtensor(owed.weight) else rows)


class OwedNoise:
    """The noise that one table is owed. While it is open, hooks pay it before the table is read, saved or cast."""

    def __init__(self, name: str, table: nn.Module, weight: Tensor) -> None:
        self.name, self.weight = name, weight
        self._total = 0.0  # the variance that a row is owed if it has never been paid
        self._paid = local(weight).new_zeros(len(local(weight)), dtype=torch.float64)
        self._latest: Noise | None = None
        self._hooks: list[Any] = []
        self._table = weakref.ref(table)

    def open(self) -> None:
        if not self._hooks and (table := self._table()) is not None:
            if earlier := owed_noise_of(table):
                earlier.close()
            _owed[table] = weakref.ref(self)
            self._hooks = [
                table.register_forward_pre_hook(self._before_forward, with_kwargs=True),
                table.register_state_dict_pre_hook(lambda *_: self._pay_all()),
                table.register_load_state_dict_pre_hook(lambda *_: self._pay_all()),
                BeforeConversion(table, self.close),  # a cast would round small noise away
            ]

    def close(self) -> None:
        """Pay every row, and leave the table an ordinary one."""
        self._pay_all()
        while self._hooks:
            self._hooks.pop().remove()

    def update(self, total: Tensor, noise: Noise, rate: float) -> None:
        """Take one step of SGD on the clipped sum `total`, and note its `noise` as owed to every row."""
        variance = rate**2 * noise.variance
        if 0 < variance < _NEGLIGIBLE * self._total:
            self._pay_all()
        self._total += variance
        self._latest = noise
        local(self.weight).add_(total, alpha=-rate / noise.divisor)

    def pay(self, rows: Tensor) -> None:
        """`rows` are distinct. They draw on the latest step's stream, and owe nothing until there is another."""
        if (noise := self._latest) is None:
            return
        weight = local(self.weight).data  # a backward pass may be holding rows that were paid before
        deviations = (self._total - self._paid.index_select(0, rows)).sqrt_().to(weight.dtype)
        draws = row_noise(noise.key, noise.step, noise.stream, rows + first_row(self.weight), weight.shape[1])
        weight.index_add_(0, rows, draws.to(weight.dtype).mul_(-deviations[:, None]))
        self._paid.index_fill_(0, rows, self._total)

    def _pay_all(self) -> None:
        if self._total:
            height, chunk = len(self._paid), max(1, _ELEMENTS // self.weight.shape[1])
            for start in range(0, height, chunk):
                self.pay(torch.arange(start, min(height, start + chunk), device=self._paid.device))
            self._total, self._latest = 0.0, None
            self._paid.zero_()

    def _before_forward(self, table: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Within a step, and in a sharded table, rows are paid as they are fetched.
        if table.weight is self.weight and not is_dtensor(self.weight):
            ids = args[0] if args else kwargs.get("input")
            if type(table).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward) and not fault_in_ids(
                ids, len(self._paid)
            ):
                self.pay(torch.unique(ids).long())
            else:
                self._pay_all()

    def __reduce__(self) -> NoReturn:
        raise HushgradError(
            "A table is still owed lazy noise, so it cannot be pickled or copied. Call trainer.flush() first."
        )


def learning_rate(optimizer: Optimizer, name: str, weight: Tensor) -> float:
    """The table's signed rate. It refuses any update but w ← w − rate·gradient."""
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
