"""How many examples one pass may take, where the user has not said."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from hushgrad._core.errors import PeerOutOfMemoryError
from hushgrad._data import MicroBatchLoader
from hushgrad._torch.devices import free_bytes, is_out_of_memory
from hushgrad._torch.private import TorchDispatchMode, tree_leaves
from hushgrad._torch.randomness import seeded
from hushgrad._torch.shards import local
from hushgrad._training.step import Step

# Of the free memory. The rest is for the backward pass, for longer items than were measured, and for the allocator.
_SHARE = 0.5


class MemoryFit:
    """Fits the micro-batch size to memory, alike on all ranks. `forward(batch)` runs the loss and leaves no trace.

    An estimate comes first, since Linux kills a process that fills the CPU's memory, and raises no error in it.
    """

    def __init__(self, loader: MicroBatchLoader, step: Step, forward: Callable[[Any], object]) -> None:
        self._loader, self._step, self._forward = loader, step, forward
        self._has_estimated = False

    def estimate(self) -> None:
        """Set the limit by measuring, on the first call only. A pass keeps no more than its forward half allocates."""
        step = self._step
        if not self._has_estimated and len(sample := step.mechanism.sample(step.keys, step.number)):
            with seeded(step.keys.seed("memory"), step.strategy.device):
                self._measure(self._loader.long_item(sample))
            self._has_estimated = True

    def _measure(self, item: int) -> None:
        step, strategy, ranks = self._step, self._step.strategy, self._step.strategy.ranks
        room = int(_SHARE * (free_bytes(strategy.device) - step_bytes(strategy.parameters().values())))
        of_two = self._allocated_bytes([item, item])
        if ranks.any(of_two * step.mechanism.batch_size > room * ranks.size):
            # What is made from the weights alone, such as a copy in bf16, is there only once.
            each = max(1, of_two - self._allocated_bytes([item]))
            fitting = max(1, ranks.least(2 + (room - of_two) // each))
            self._loader.limit = 1 << (fitting.bit_length() - 1)  # so that it is the same from run to run

    def halve_after(self, error: Exception) -> bool:
        """Whether the step that raised `error` can be tried again, in smaller micro-batches."""
        step, ranks = self._step, self._step.strategy.ranks
        if ranks.is_severed or not (is_out_of_memory(error) or isinstance(error, PeerOutOfMemoryError)):
            return False
        shard_size = -(-len(step.mechanism.sample(step.keys, step.number)) // ranks.size)
        if (size := min(shard_size, self._loader.limit or shard_size)) <= 1:
            self._loader.limit, self._has_estimated = None, False  # so the size was not the cause
            return False
        self._loader.limit, self._has_estimated = -(-size // 2), True
        return True

    def _allocated_bytes(self, items: list[int]) -> int:
        batch = self._loader.batch(items)
        with (allocations := _Allocations()):  # type: ignore[no-untyped-call]
            self._forward(batch)
        return allocations.bytes


def step_bytes(parameters: Iterable[Tensor], whole_sums: bool = True) -> int:
    """What a step needs beside its passes: the sums in fp32, and for this rank's shard a gradient and two moments."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return sum(4 * (p if whole_sums else local(p)).numel() + 12 * local(p).numel() for p in trained)


class _Allocations(TorchDispatchMode):
    """Adds up the sizes of the operators' results, less those that are views."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not getattr(func, "is_view", False):
            made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in made)
        return result
