# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels on the two factors of each example's gradient, left.T @ right.

A factor is [batch, tokens, width], with any strides. The right one may instead be windows of an image, which are
read in place: `token_table` and `column_table` then hold the offset of each token and of each column, and the
columns come in aligned runs of `RUN` elements. Products of 16-bit or TF32 numbers are exact in fp32.
"""

import triton
import triton.language as tl

from hushgrad._kernels.cuda.launching import UNSPECIALISED

# Tensor cores truncate as they add, so a long sum comes out low. A Gram sum restarts after this many columns.
_RESTART = tl.constexpr(1024)
# Rows of tiles that run at about the same time, and so share the L2 cache.
_BAND = tl.constexpr(8)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit(do_not_specialize=UNSPECIALISED)
def gram(
    left, right, token_table, column_table, tokens, m, n, left_b, left_t, left_c, right_b, right_t, right_c,
    out, first, stride, underflow, drift,
    PRECISION: tl.constexpr, RUN: tl.constexpr, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One square tile, on or below the diagonal, of one example's (L·Lᵀ) ∘ (R·Rᵀ).

    Its shares of the three Gram sums go to `out` [..., stride, 3], in row `first` + the example.
    """
    side = tl.cdiv(tokens, M)
    tiles = side * (side + 1) // 2
    example, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    i = ((tl.sqrt(8.0 * tile + 2.0) - 1.0) * 0.5).to(tl.int32)
    i += ((i + 1) * (i + 2) // 2 <= tile).to(tl.int32) - (i * (i + 1) // 2 > tile).to(tl.int32)
    j = tile - i * (i + 1) // 2
    rows, columns = i * M + tl.arange(0, M), j * M + tl.arange(0, M)
    on_diagonal = rows[:, None] == columns[None, :]

    of_left = _gram_tile(
        left + example * left_b, None, None, rows, columns, tokens, m, left_t, left_c, PRECISION, 1, M, DEPTH
    )  # fmt: skip
    of_right = _gram_tile(
        right + example * right_b, token_table, column_table, rows, columns, tokens, n, right_t, right_c,
        PRECISION, RUN, M, DEPTH,
    )  # fmt: skip
    lengths = tl.sqrt(tl.sum(tl.where(on_diagonal, of_left, 0.0), 1) + underflow * m)
    lengths *= tl.sqrt(tl.sum(tl.where(on_diagonal, of_right, 0.0), 1) + underflow * n)
    terms = of_left * of_right
    copies = tl.where(i == j, 1.0, 2.0)  # a tile below the diagonal stands for its mirror image too
    out += ((first + example) * stride + tile) * 3
    tl.store(out, copies * tl.sum(terms))
    tl.store(out + 1, copies * drift * tl.sum(tl.abs(terms)))
    tl.store(out + 2, tl.sum(tl.where((i == j) & (rows < tokens), lengths, 0.0)))


@triton.jit
def _gram_tile(
    base, token_table, column_table, rows, columns, tokens, width, token_stride, column_stride,
    PRECISION: tl.constexpr, RUN: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    upper = base + _token_offsets(rows, tokens, token_stride, token_table, RUN)[:, None]
    lower = base + _token_offsets(columns, tokens, token_stride, token_table, RUN)[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    for restart in range(0, width, _RESTART):
        part = tl.zeros((TILE, TILE), tl.float32)
        for start in range(restart, tl.minimum(restart + _RESTART, width), DEPTH):
            k = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
            offsets = _column_offsets(k, width, column_stride, column_table, RUN)[None, :]
            a = _operand(upper + offsets, (rows < tokens)[:, None] & (k < width)[None, :], PRECISION)
            b = _operand(lower + offsets, (columns < tokens)[:, None] & (k < width)[None, :], PRECISION)
            part = tl.dot(a, b.T, part, input_precision=PRECISION)
        total += part
    return total


@triton.jit(do_not_specialize=UNSPECIALISED)
def weighted_product(
    left, right, token_table, column_table, tokens, m, n, left_b, left_t, left_c, right_b, right_t, right_c,
    out, clip_factors, batch, each, ACCUMULATE: tl.constexpr,
    PRECISION: tl.constexpr, RUN: tl.constexpr, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of Σᵢ clip_factors[i]·leftᵢᵀ·rightᵢ over a part of `each` examples, into `out` [parts, m, n]."""
    across, down = tl.cdiv(n, N), tl.cdiv(m, M)
    band, within = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    height = tl.minimum(down - band, _BAND)
    rows, columns = (band + within % height) * M + tl.arange(0, M), within // height * N + tl.arange(0, N)
    left += _column_offsets(rows, m, left_c, None, 1)[None, :]
    right += _column_offsets(columns, n, right_c, column_table, RUN)[None, :]
    first = tl.program_id(1) * each

    # `total` is kept in units of the current example's clip factor, so that no operand is scaled or rounded.
    total, unit = tl.zeros((M, N), tl.float32), tl.full((), 1.0, tl.float32)
    for index in range(first, tl.minimum(first + each, batch)):
        clip_factor, example = tl.load(clip_factors + index).to(tl.float32), tl.cast(index, tl.int64)
        if clip_factor != 0:
            total *= tl.div_rn(unit, clip_factor)
            unit = clip_factor
            total = _add_tokens(
                total, left + example * left_b, right + example * right_b, token_table, rows < m, columns < n,
                tokens, left_t, right_t, PRECISION, RUN, DEPTH,
            )  # fmt: skip
    total *= unit

    inside = (rows < m)[:, None] & (columns < n)[None, :]
    out += (tl.program_id(1).to(tl.int64) * m + rows[:, None]) * n + columns[None, :]
    if ACCUMULATE:  # no other program has these elements, but a load would need registers that are not there
        tl.atomic_add(out, total, inside, sem="relaxed")
    else:
        tl.store(out, total, inside)


@triton.jit
def example_products(
    left, right, token_table, column_table, tokens, m, n, left_b, left_t, left_c, right_b, right_t, right_c,
    out, groups, group_stride,
    PRECISION: tl.constexpr, RUN: tl.constexpr, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of `out` [batch, groups, m, n]. Each group has m of left's columns, and n of right's."""
    across, down = tl.cdiv(n, N), tl.cdiv(m, M)
    matrix, tile = (tl.program_id(0) // (across * down)).to(tl.int64), tl.program_id(0) % (across * down)
    example, group = matrix // groups, matrix % groups
    rows, columns = tile // across * M + tl.arange(0, M), tile % across * N + tl.arange(0, N)
    left += example * left_b + group * m * left_c + _column_offsets(rows, m, left_c, None, 1)[None, :]
    right += example * right_b + group * group_stride
    right += _column_offsets(columns, n, right_c, column_table, RUN)[None, :]
    total = _add_tokens(
        tl.zeros((M, N), tl.float32), left, right, token_table, rows < m, columns < n, tokens, left_t, right_t,
        PRECISION, RUN, DEPTH,
    )  # fmt: skip
    out += (matrix * m + rows[:, None]) * n + columns[None, :]
    tl.store(out, total.to(out.dtype.element_ty), (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit
def _add_tokens(
    total, left, right, token_table, real_rows, real_columns, tokens, left_t, right_t,
    PRECISION: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`total` + leftᵀ·right for one example. `left` [1, M] and `right` [1, N] point at its first token."""
    for start in range(0, tokens, DEPTH):
        k = start + tl.arange(0, DEPTH)
        real = (k < tokens)[:, None]
        a = left + _token_offsets(k, tokens, left_t, None, 1)[:, None]
        b = right + _token_offsets(k, tokens, right_t, token_table, RUN)[:, None]
        a, b = (
            _operand(a, real & real_rows[None, :], PRECISION),
            _operand(b, real & real_columns[None, :], PRECISION),
        )
        total = tl.dot(a.T, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _token_offsets(indices, count, stride, table, RUN: tl.constexpr):
    if table is None:
        offsets = indices.to(tl.int64) * stride
    else:
        offsets = tl.multiple_of(tl.load(table + indices, indices < count, 0), RUN)
    return offsets


@triton.jit
def _column_offsets(indices, count, stride, table, RUN: tl.constexpr):
    if table is None:
        offsets = indices.to(tl.int64) * stride
    else:
        offsets = tl.max_contiguous(tl.multiple_of(tl.load(table + indices, indices < count, 0), RUN), RUN)
    return offsets


@triton.jit
def _operand(pointers, inside, PRECISION: tl.constexpr):
    values = tl.load(pointers, inside, 0.0)
    if PRECISION == "tf32":
        # Rounded here and not by the hardware, so that the norm and the sum see the same numbers.
        rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    elif _INTERPRETED:  # the interpreter would multiply bf16's bits as integers
        values = values.to(tl.float32)
    return values
