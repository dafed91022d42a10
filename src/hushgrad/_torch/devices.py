"""Moving tensors between the host and a device without waiting for it, and its free memory."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from hushgrad._torch.trees import put_together, taken_apart


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate. The ranks on one machine share the CPU's memory evenly."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = int(psutil.virtual_memory().available)
    # A container may have a limit of its own. Without one, the file is missing or reads "max".
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - sharing * psutil.Process().memory_info().rss)
    return free // sharing


def is_out_of_memory(error: BaseException) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    is_of_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_of_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy from memory that is not pinned would make the host wait for a GPU."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if device.type == "cuda" and tensor.is_cpu and plain and tensor.is_contiguous():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def upload_numbers(numbers: Sequence[float], device: torch.device) -> Tensor:
    """A float64 column [n, 1] on `device`."""
    return upload(torch.tensor([[number] for number in numbers], dtype=torch.float64, device="cpu"), device)


class Download:
    """A copy to the host that is queued now and waited for later, so that other work can be queued behind it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch`, or a copy of it, with all tensors on `device`."""
    structure, leaves = taken_apart(batch)
    if all(leaf.device == device for leaf in leaves if isinstance(leaf, Tensor)):
        return batch
    return put_together(
        structure, (upload(leaf, device) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    )
