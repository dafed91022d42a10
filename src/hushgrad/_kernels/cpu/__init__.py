"""The CPU backend. `drivers` walks the table, `sweep` emits the vector loops, `threads` runs them."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hushgrad._kernels import plain
from hushgrad._kernels.cpu import cache, drivers, threads
from hushgrad._kernels.cpu.sweep import TILE
from hushgrad._kernels.formulas import BLOCK
from hushgrad._kernels.tasks import FLOAT16, Kind, Noise, Task, pack

NAME = "numba"
# Below this many elements, waking a second thread costs more than it saves.
_PARALLEL_SIZE = 1 << 15
# From here on there are enough long chunks to share out evenly.
_LONG_SIZE = 1 << 24

products = plain.products


def prepare(kind: Kind, tasks: Sequence[Task]) -> Callable[[], None]:
    if kind.holds(FLOAT16) and not cache.converts_half():
        return plain.prepare(kind, tasks)
    return functools.partial(_launch, cache.compiled(drivers.for_tasks, kind), tasks)


def words(noise: Noise, blocks: Tensor) -> Tensor:
    """The ChaCha20 output, int32 [n, 16], of `blocks` [n]."""
    return _draw(noise, blocks, gaussian=False)


def normals(noise: Noise, blocks: Tensor) -> Tensor:
    return _draw(noise, blocks, gaussian=True)


def _draw(noise: Noise, blocks: Tensor, *, gaussian: bool) -> Tensor:
    count = len(blocks)
    padded = torch.nn.functional.pad(blocks, (0, -count % (TILE // BLOCK))).contiguous()
    out = blocks.new_empty(len(padded), BLOCK, dtype=torch.float32 if gaussian else torch.int32)
    task = Task(out.numel(), [out], [out.data_ptr()], 1.0, noise, rows=padded)
    _launch(cache.compiled(drivers.for_blocks, gaussian), [task])
    return out[:count]


def _launch(kernel: threads.Kernel, tasks: Sequence[Task]) -> None:
    size = sum(task.size for task in tasks)
    long = size >= _LONG_SIZE and all(task.rows is None for task in tasks)
    length = drivers.LONG_CHUNK if long else drivers.CHUNK
    table, chunks = pack(tasks, length)
    job = bytearray(struct.pack(f"=3q{drivers.HEADER - 24}x", 0, chunks, length)) + table
    threads.run(kernel, job, parallel=size >= _PARALLEL_SIZE)
