# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for per-example gradients that are held whole, as `values` [batch, size]."""

import triton
import triton.language as tl

from hushgrad._kernels.cuda.launching import UNSPECIALISED


@triton.jit(do_not_specialize=UNSPECIALISED)
def squares(values, out, first, pieces, size, values_b, values_c, BLOCK: tl.constexpr, TURNS: tl.constexpr):
    """The sum of squares of one piece of one example, into `out` [batch, pieces] from column `first` on."""
    per_example = tl.cdiv(size, BLOCK * TURNS)
    example = (tl.program_id(0) // per_example).to(tl.int64)
    piece = (tl.program_id(0) % per_example).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for turn in tl.static_range(TURNS):
        index = (piece * TURNS + turn) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(values + example * values_b + index * values_c, index < size, 0.0).to(tl.float32)
        total += value * value
    tl.store(out + example * pieces + first + piece, tl.sum(total))


@triton.jit(do_not_specialize=UNSPECIALISED)
def weighted_sum(
    values, clip_factors, out, batch, accumulate, size, values_b, values_c,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One block of Σᵢ clip_factors[i]·values[i]. An example whose clip factor is zero is not read."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + tl.arange(0, ROWS)
        clip_factor = tl.load(clip_factors + rows, rows < batch, 0.0).to(tl.float32)[:, None]
        pointers = values + rows[:, None].to(tl.int64) * values_b + index[None, :] * values_c
        counts = (clip_factor != 0) & (index < size)[None, :]
        total += clip_factor * tl.load(pointers, counts, 0.0).to(tl.float32)
    result = tl.sum(total, 0)
    if accumulate != 0:
        result += tl.load(out + index, index < size)
    tl.store(out + index, result, index < size)
