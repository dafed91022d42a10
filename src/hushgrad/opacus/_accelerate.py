"""Support for loaders and optimizers that Accelerate has prepared. Nothing here imports Accelerate."""

import sys
from typing import Any, NamedTuple

import torch.distributed as dist

from hushgrad._core.errors import SettingError


def is_from_accelerate(thing: object) -> bool:
    return type(thing).__module__.startswith("accelerate.")


class Unwrapped(NamedTuple):
    """The loader inside one of Accelerate's, and how its batches are split among the processes."""

    loader: Any
    batch_sampler: Any
    processes: int | None
    batches_per_step: int


def unwrap_loader(loader: Any) -> Unwrapped:
    """Look inside a loader that Accelerate has prepared. Any other is returned as it is."""
    if not is_from_accelerate(loader):
        return Unwrapped(loader, loader.batch_sampler, None, 1)
    batches = loader.base_dataloader.batch_sampler
    if hasattr(batches, "num_processes"):  # each process reads its own batches
        batches, processes, is_split = batches.batch_sampler, batches.num_processes, batches.split_batches
    elif hasattr(loader, "split_batches"):  # the first process reads for all
        processes, is_split = loader.state.num_processes, loader.split_batches
    else:
        return Unwrapped(loader.base_dataloader, batches, None, 1)
    return Unwrapped(loader.base_dataloader, batches, processes, 1 if is_split else processes)


def on_device(batch: Any) -> Any:
    """Move a batch to the Accelerator's device, as a prepared loader does."""
    accelerate = sys.modules["accelerate"]
    return accelerate.utils.send_to_device(batch, accelerate.PartialState().device)


def is_distributed() -> bool:
    """Whether the program has an Accelerator, and that has several processes."""
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized() and state.PartialState().num_processes > 1)


def replica_group(is_spread: bool) -> dist.ProcessGroup | None:
    """The processes over which `prepare` replicates a model, unless that `is_spread` over them already."""
    state = sys.modules["accelerate.state"]
    if (steps := state.GradientState().num_steps) > 1:
        raise SettingError(
            f"The Accelerator has gradient_accumulation_steps={steps}, which would join batches that may hold the "
            "same example. Leave it at 1, raise the loader's batch_size, and use BatchMemoryManager."
        )
    if not state.is_initialized():
        return None
    kind = state.AcceleratorState().distributed_type.value
    if not (kind == "NO" or kind.startswith("MULTI_") or (kind == "FSDP" and is_spread)):
        raise SettingError(
            f"Under {kind}, Accelerate takes over the gradients before they are clipped. Use its plain data "
            "parallelism, or shard the model with FSDP2 before make_private."
        )
    return dist.group.WORLD if is_distributed() else None
