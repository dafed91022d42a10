"""The backend for any device: the formulas as ordinary torch operations."""

import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hushgrad._kernels import formulas
from hushgrad._kernels.formulas import BLOCK, Lanes
from hushgrad._kernels.guard import Guard
from hushgrad._kernels.products.plain import TorchProducts
from hushgrad._kernels.tasks import Kind, Noise, Task

NAME = "torch"
# Bounds the memory of the temporaries.
_SLICE = 1 << 22


class _Operations:
    """Words are int32, since torch has little arithmetic on uint32."""

    def rotate(self, words: Lanes, bits: int) -> Lanes:
        return (words << bits) | ((words >> (32 - bits)) & ((1 << bits) - 1))

    def signed_to_float(self, words: Lanes) -> Lanes:
        return words.float()

    def unsigned_to_float(self, words: Lanes) -> Lanes:
        return (words.long() & 0xFFFFFFFF).float()

    def to_bits(self, floats: Lanes) -> Lanes:
        return floats.view(torch.int32)

    def from_bits(self, words: Lanes) -> Lanes:
        return words.view(torch.float32)

    def sqrt(self, floats: Lanes) -> Lanes:
        # The CPU's vector library can miss the last bit of an fp32 root.
        return floats.double().sqrt().to(floats.dtype) if floats.is_cpu else floats.sqrt()

    def pin(self, floats: Lanes) -> Lanes:
        return floats

    def where(self, condition: Lanes, yes: Lanes, no: Lanes) -> Lanes:
        return torch.where(condition, yes, no)

    def if_set(self, coefficient: Lanes, change: Callable[[], Lanes], unchanged: Lanes) -> Lanes:
        return change() if coefficient else unchanged


_OPS = _Operations()


def words(noise: Noise, blocks: Tensor) -> Tensor:
    """The ChaCha20 output, int32 [n, 16], of `blocks` [n]."""
    low, high = blocks.int(), (blocks >> 32).int()
    fixed = struct.pack("<4I32s2I", *formulas.CONSTANT_WORDS, noise.key, noise.stream, noise.step)
    start = [torch.full_like(low, word) for word in struct.unpack("<14i", fixed)]
    start[12:12] = low, high
    state = start
    for _ in range(formulas.DOUBLE_ROUNDS):
        state = formulas.double_round(_OPS, state)
    return torch.stack([mixed + word for mixed, word in zip(state, start, strict=True)], dim=1)


def normals(noise: Noise, blocks: Tensor) -> Tensor:
    # Asking whether any word is coarse would wait for the device, so the twin blocks are always made.
    main, tail = words(noise, torch.cat([blocks, blocks | formulas.TAIL_BLOCKS])).chunk(2)
    radius, angle = main[:, 0::2], main[:, 1::2]
    fraction = torch.where(formulas.is_coarse(radius), formulas.fine_fraction(_OPS, tail[:, 0::2]), 0.5)
    return torch.stack(formulas.box_muller(_OPS, radius, fraction, angle), dim=2).flatten(1)


def products(guard: Guard) -> TorchProducts:
    return TorchProducts()


def prepare(kind: Kind, tasks: Sequence[Task]) -> Callable[[], None]:
    return functools.partial(_run, tasks)


@torch.no_grad()
def _run(tasks: Sequence[Task]) -> None:
    for task in tasks:
        grad = task.tensors[0]
        if task.rows is not None:
            grad = grad.new_zeros(task.size // grad.shape[1], grad.shape[1]).index_copy_(0, task.rows, grad)
        for start in range(0, task.size, _SLICE):
            _run_slice(task, grad, start)


def _run_slice(task: Task, whole: Tensor, start: int) -> None:
    grad, *held = (tensor.view(-1)[start : start + _SLICE] for tensor in (whole, *task.tensors[1:]))
    dtype = torch.promote_types(grad.dtype, torch.float32)
    g = grad.to(dtype)
    if (noise := task.noise) is not None:
        block, skew = divmod(noise.offset + start, BLOCK)
        blocks = torch.arange((skew + len(g) + BLOCK - 1) // BLOCK, device=g.device) + block
        z = normals(noise, blocks).to(dtype)
        if noise.decay:
            before = dataclasses.replace(noise, step=noise.step - 1, decay=0.0)
            z = z - normals(before, blocks).to(dtype) * noise.decay
        g = g + z.flatten()[skew : skew + len(g)] * noise.std
    g = g * task.scale
    if not held:
        grad.copy_(g)
        return
    p, m, v, *master = (tensor.to(dtype) for tensor in held)
    if master:
        p = torch.where(master[0].to(held[0].dtype) == held[0], master[0], p)
    p, m, v = formulas.adam(_OPS, task.coefficients, p, g, m, v)
    for tensor, value in zip(held, (p, m, v, p), strict=False):
        tensor.copy_(value)
