# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Triton kernels for norm layers: each example's gradients of the weight and the bias, in one pass."""

import triton
import triton.language as tl

from hushgrad._kernels.cuda.launching import UNSPECIALISED


@triton.jit(do_not_specialize=[*UNSPECIALISED, "tokens"])
def layer_norm(
    x, gradient, out, batch, tokens, width, eps, x_b, x_t, x_c, gradient_b, gradient_t, gradient_c,
    CENTRED: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`SPAN` tokens of one example, into `out` [2, batch, spans, width]. RMS norm is not `CENTRED`."""
    spans = tl.cdiv(tokens, SPAN)
    example, first = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * SPAN
    columns = tl.arange(0, WIDTH)
    x += example * x_b + columns[None, :].to(tl.int64) * x_c
    gradient += example * gradient_b + columns[None, :].to(tl.int64) * gradient_c
    of_weight, of_bias = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(first, tl.minimum(first + SPAN, tokens), ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        inside = (rows < tokens) & (columns < width)[None, :]
        value = tl.load(x + rows * x_t, inside, 0.0).to(tl.float32)
        g = tl.load(gradient + rows * gradient_t, inside, 0.0).to(tl.float32)
        if CENTRED:
            value = tl.where(inside, value - tl.sum(value, 1)[:, None] / width, 0.0)
        normalised = value * tl.rsqrt(tl.sum(value * value, 1)[:, None] / width + eps)
        of_weight += tl.where(inside, g * normalised, 0.0)  # at eps = 0, a row past the end gives 0/0
        of_bias += g
    out += tl.program_id(0).to(tl.int64) * width + columns
    tl.store(out, tl.sum(of_weight, 0), columns < width)
    tl.store(out + batch.to(tl.int64) * spans * width, tl.sum(of_bias, 0), columns < width)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm(
    x, gradient, out, images, groups, size, pixels, eps, x_b, x_c, x_p, gradient_b, gradient_c, gradient_p,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    """One group, of `size` channels, of one image, into `out` [2, images, channels]."""
    image, in_group = (tl.program_id(0) // groups).to(tl.int64), tl.arange(0, CHANNELS)
    channels = ((tl.program_id(0) % groups).to(tl.int64) * size + in_group)[:, None]
    x += image * x_b + channels * x_c
    gradient += image * gradient_b + channels * gradient_c

    # Sums are taken about the mean of the first pixels, so that the variance does not cancel.
    place = tl.arange(0, PIXELS)[None, :].to(tl.int64)
    first = tl.load(x + place * x_p, (in_group < size)[:, None] & (place < pixels), 0.0).to(tl.float32)
    shift = tl.sum(first) / (size * tl.minimum(pixels, PIXELS))
    values, squares = tl.zeros((CHANNELS, PIXELS), tl.float32), tl.zeros((CHANNELS, PIXELS), tl.float32)
    products, gradients = tl.zeros((CHANNELS, PIXELS), tl.float32), tl.zeros((CHANNELS, PIXELS), tl.float32)
    for start in range(0, pixels, PIXELS):
        inside = (in_group < size)[:, None] & (start + place < pixels)
        value = tl.where(inside, tl.load(x + (start + place) * x_p, inside, 0.0).to(tl.float32) - shift, 0.0)
        g = tl.load(gradient + (start + place) * gradient_p, inside, 0.0).to(tl.float32)
        values += value
        squares += value * value
        products += g * value
        gradients += g

    mean, of_bias = tl.sum(values) / size / pixels, tl.sum(gradients, 1)
    variance = tl.maximum(tl.sum(squares) / size / pixels - mean * mean, 0.0)
    out += tl.program_id(0).to(tl.int64) * size + in_group
    tl.store(out, (tl.sum(products, 1) - mean * of_bias) * tl.rsqrt(variance + eps), in_group < size)
    tl.store(out + images.to(tl.int64) * groups * size, of_bias, in_group < size)
