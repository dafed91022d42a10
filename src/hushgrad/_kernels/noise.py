"""The ChaCha20 streams: Gaussian noise for sums and for table rows, and raw words for the sampler."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hushgrad._core.errors import SettingError
from hushgrad._kernels import dispatch
from hushgrad._kernels.formulas import BLOCK, SAMPLER_BLOCKS
from hushgrad._kernels.tasks import Kind, Noise, Task


def add_noise(sums: Sequence[Tensor], noises: Sequence[Noise]) -> None:
    """In place, x ← (x + std·z)/divisor, for contiguous plain fp32 or fp64 tensors."""
    launches = defaultdict(list)
    for total, noise in zip(sums, noises, strict=True):
        if total.dtype not in (torch.float32, torch.float64) or total.layout != torch.strided:
            raise SettingError(f"A sum is {total.dtype}, {total.layout}. Give a dense fp32 or fp64 tensor.")
        size = total.numel()
        if size == 0:
            continue
        if not total.is_contiguous() or total.data_ptr() == 0:
            raise SettingError("A sum is not a contiguous plain tensor. Give its contiguous local shard.")
        check_range(noise, size)
        task = Task(size, [total], [total.data_ptr()], 1 / noise.divisor, noise if noise.draws else None)
        launches[total.device, Kind.of([total.dtype], draws=noise.draws)].append(task)
    dispatch.run(launches)
    increment_version(sums)


def check_range(noise: Noise, size: int) -> None:
    if noise.offset + size > 2**64:
        raise SettingError("A sum runs past element 2**64 of its stream. Give it a stream of its own.")


def row_noise(key: bytes, step: int, stream: int, rows: Tensor, width: int) -> Tensor:
    """The standard normals [n, width] that `add_noise` draws for the global `rows` [n] of a table."""
    noise = Noise(key, step, stream, 0, 1.0, 1.0)
    if rows.dtype != torch.int64 or rows.ndim != 1 or width < 0:
        raise SettingError("Give the rows as a 1-D int64 tensor, and a width of at least 0.")
    if len(rows) == 0 or width == 0:
        return torch.empty(len(rows), width, dtype=torch.float32, device=rows.device)
    starts = rows[:, None] * width
    aligned = width % BLOCK == 0
    span = width // BLOCK if aligned else (width + 2 * BLOCK - 2) // BLOCK
    blocks = (starts >> 4) + torch.arange(span, device=rows.device)
    # The mask keeps even a negative row among the blocks of elements.
    blocks = blocks.flatten() & (2**60 - 1)
    z = dispatch.kernels_for(rows.device).normals(noise, blocks).view(len(rows), span * BLOCK)
    return z if aligned else z.gather(1, (starts & (BLOCK - 1)) + torch.arange(width, device=rows.device))


def random_words(key: bytes, step: int, count: int) -> npt.NDArray[np.uint64]:
    """The first `count` 64-bit words of the stream for (key, step). No noise is made from them."""
    blocks = torch.arange(SAMPLER_BLOCKS, SAMPLER_BLOCKS + (count + 7) // 8, device="cpu")
    words = dispatch.kernels_for(blocks.device).words(Noise(key, step, 0, 0, 1.0, 1.0), blocks)
    return words.numpy().reshape(-1).view(np.uint64)[:count]
