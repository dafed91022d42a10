# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The Triton kernels for noise and Adam. A program takes one chunk of one task, and follows `formulas.adam`."""

import triton
import triton.language as tl

from hushgrad._kernels import tasks
from hushgrad._kernels.cuda.gaussian import normals

_GRAD, _PARAM, _MEAN = map(tl.constexpr, (tasks.GRAD, tasks.PARAM, tasks.MEAN))
_SQUARE, _MASTER, _ROWS, _WIDTH = map(tl.constexpr, (tasks.SQUARE, tasks.MASTER, tasks.ROWS, tasks.WIDTH))
_SIZE, _FIRST_CHUNK, _END_CHUNK = map(tl.constexpr, (tasks.SIZE, tasks.FIRST_CHUNK, tasks.END_CHUNK))
_FIRST_BLOCK, _SKEW, _STD, _SCALE = map(tl.constexpr, (tasks.FIRST_BLOCK, tasks.SKEW, tasks.STD, tasks.SCALE))
_DECAY, _SLOTS = map(tl.constexpr, (tasks.DECAY, tasks.SLOTS))
_COUPLED, _DECOUPLED, _BETA1, _REST1, _BETA2, _REST2, _STEP_SIZE, _EPS, _VARIANCE, _FLOOR = map(
    tl.constexpr, range(tasks.COEFFICIENTS, tasks.SLOTS)
)
_ABSENT, _FLOAT32, _FLOAT64 = map(tl.constexpr, (tasks.ABSENT, tasks.FLOAT32, tasks.FLOAT64))
_BFLOAT16 = tl.constexpr(tasks.BFLOAT16)


@triton.jit(do_not_specialize=["count"])
def run_tasks(
    table,
    count,
    grad: tl.constexpr,
    param: tl.constexpr,
    mean: tl.constexpr,
    square: tl.constexpr,
    master: tl.constexpr,
    draws: tl.constexpr,
    blocks: tl.constexpr,
):
    """`table` has `count` rows, and the constants up to `draws` are their `Kind`."""
    chunk = tl.program_id(0).to(tl.int64)
    row = _find_row(table, count, chunk)
    first = (chunk - tl.load(row + _FIRST_CHUNK)) * blocks
    addresses = tl.load(row + _GRAD) | tl.load(row + _PARAM) | tl.load(row + _MEAN) | tl.load(row + _SQUARE)
    irregular = ((addresses | tl.load(row + _MASTER)) & 15) | tl.load(row + _SKEW) | tl.load(row + _WIDTH)
    if (irregular == 0) & ((first + blocks) * 16 <= tl.load(row + _SIZE)):
        # A whole chunk at aligned addresses needs no mask, and so gets 16-byte loads and stores.
        g = _load(row + _GRAD, first * 16, tl.arange(0, 16 * blocks), None, grad)
        _run_chunk(row, first, first * 16, None, g, grad, param, mean, square, master, draws, blocks)
    else:
        start, offsets = first * 16 - tl.load(row + _SKEW), tl.arange(0, 16 * blocks)
        low, high = tl.maximum(-start, 0), tl.minimum(tl.load(row + _SIZE) - start, 16 * blocks)
        inside = (offsets >= low.to(tl.int32)) & (offsets < high.to(tl.int32))
        width = tl.load(row + _WIDTH)
        if width == 0:
            g = _load(row + _GRAD, start, offsets, inside, grad)
        else:
            index = start + offsets
            place = tl.load(tl.load(row + _ROWS).to(tl.pointer_type(tl.int64)) + index // width, inside, -1)
            g = _load(row + _GRAD, 0, place * width + index % width, place >= 0, grad)
        _run_chunk(row, first, start, inside, g, grad, param, mean, square, master, draws, blocks)


@triton.jit
def _run_chunk(
    row, first, start, inside, g, grad: tl.constexpr, param: tl.constexpr, mean: tl.constexpr,
    square: tl.constexpr, master: tl.constexpr, draws: tl.constexpr, blocks: tl.constexpr,
):  # fmt: skip
    """`g` is the gradient from element `start`, in block `first`, on. `inside` is None for an aligned chunk."""
    offsets = tl.arange(0, 16 * blocks)
    if draws > 0:
        numbers = tl.load(row + _FIRST_BLOCK) + first + tl.arange(0, blocks)
        z = normals(row, numbers, 0).to(g.dtype)
        if draws > 1:
            z -= normals(row, numbers, 1).to(g.dtype) * _scalar(row + _DECAY, g)
        g += z * _scalar(row + _STD, g)
    g *= _scalar(row + _SCALE, g)

    if param == _ABSENT:
        _store(row + _GRAD, start, offsets, inside, g, grad)
    else:
        p = _load(row + _PARAM, start, offsets, inside, param)
        if master != _ABSENT:
            # A weight that was set from outside is no longer its master's rounding, and wins over it.
            exact = _load(row + _MASTER, start, offsets, inside, master)
            p = tl.where(_widen(_narrow(exact, param), param) == p, exact, p)
        m = _load(row + _MEAN, start, offsets, inside, mean)
        v = _load(row + _SQUARE, start, offsets, inside, square)
        p, m, v = _adam(row, p, g, m, v)
        _store(row + _PARAM, start, offsets, inside, p, param)
        _store(row + _MEAN, start, offsets, inside, m, mean)
        _store(row + _SQUARE, start, offsets, inside, v, square)
        if master != _ABSENT:
            _store(row + _MASTER, start, offsets, inside, p, master)


@triton.jit(do_not_specialize=["count"])
def draw_normals(row, numbers, out, count, blocks: tl.constexpr):
    """Fill `out` [count, 16] with the normals of the blocks `numbers` [count]."""
    first = tl.program_id(0).to(tl.int64) * blocks
    place = first + tl.arange(0, blocks)
    index = first * 16 + tl.arange(0, 16 * blocks)
    tl.store(out + index, normals(row, tl.load(numbers + place, place < count, 0), 0), index // 16 < count)


@triton.jit
def _find_row(table, count, chunk):
    low = tl.zeros((), tl.int64)
    high = low + count - 1
    while low < high:
        middle = (low + high) // 2
        later = chunk >= tl.load(table + middle * _SLOTS + _END_CHUNK)
        low = tl.where(later, middle + 1, low)
        high = tl.where(later, high, middle)
    return table + low * _SLOTS


@triton.jit
def _adam(row, p, g, m, v):
    coupled, decoupled = _scalar(row + _COUPLED, p), _scalar(row + _DECOUPLED, p)
    variance, floor = _scalar(row + _VARIANCE, p), _scalar(row + _FLOOR, p)
    g = tl.where(coupled != 0, g + p * coupled, g)
    m = m * _scalar(row + _BETA1, p) + g * _scalar(row + _REST1, p)
    v = v * _scalar(row + _BETA2, p) + (g * _scalar(row + _REST2, p)) * g
    signal = tl.where(v - variance < floor, floor, v - variance)
    step = m * _scalar(row + _STEP_SIZE, p)
    # In fp32, the plain root and quotient are approximations.
    if p.dtype == tl.float32:
        move = tl.div_rn(step, tl.sqrt_rn(signal) + _scalar(row + _EPS, p))
    else:
        move = step / (tl.sqrt(signal) + _scalar(row + _EPS, p))
    return p - tl.where(decoupled != 0, move + p * decoupled, move), m, v


@triton.jit
def _scalar(slot, like):
    return tl.load(slot).to(tl.float64, bitcast=True).to(like.dtype)


@triton.jit
def _load(slot, start, offsets, mask, dtype: tl.constexpr):
    if mask is None:
        stored = tl.load(tl.multiple_of(_pointer(slot, dtype) + start, 16) + offsets)
    else:
        stored = tl.load(_pointer(slot, dtype) + start + offsets, mask, 0)
    return _widen(stored, dtype)


@triton.jit
def _store(slot, start, offsets, mask, value, dtype: tl.constexpr):
    if mask is None:
        tl.store(tl.multiple_of(_pointer(slot, dtype) + start, 16) + offsets, _narrow(value, dtype))
    else:
        tl.store(_pointer(slot, dtype) + start + offsets, _narrow(value, dtype), mask)


@triton.jit
def _pointer(slot, dtype: tl.constexpr):
    address = tl.load(slot)
    if dtype == _FLOAT32:
        pointer = address.to(tl.pointer_type(tl.float32))
    elif dtype == _FLOAT64:
        pointer = address.to(tl.pointer_type(tl.float64))
    elif dtype == _BFLOAT16:
        pointer = address.to(tl.pointer_type(tl.uint16))
    else:
        pointer = address.to(tl.pointer_type(tl.float16))
    return pointer


@triton.jit
def _widen(stored, dtype: tl.constexpr):
    if dtype == _BFLOAT16:
        stored = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif dtype != _FLOAT64:
        stored = stored.to(tl.float32)
    return stored


@triton.jit
def _narrow(value, dtype: tl.constexpr):
    # bf16 is rounded as integers, since the interpreter's cast truncates.
    if dtype == _BFLOAT16:
        bits = value.to(tl.uint32, bitcast=True)
        value = tl.where(value == value, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0).to(tl.uint16)
    elif dtype != _FLOAT32 and dtype != _FLOAT64:
        value = value.to(tl.float16)
    return value
