"""Convolutions in one to three dimensions: strided, dilated, grouped and transposed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hushgrad._kernels import Geometry, Windows
from hushgrad._per_example.factors.combining import wants_dense
from hushgrad._per_example.factors.kinds import Dense, Factors, Patches
from hushgrad._per_example.rules.registry import rule
from hushgrad._per_example.rules.stacking import Inputs, Rule, by_channels, by_features
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain
from hushgrad._torch.precision import autocast_input, wide_dtype

Sizes = int | Sequence[int]
Options = tuple[Sizes, Sizes | str, Sizes, int]  # the stride, the padding, the dilation and the groups


def _convolve(
    func: Callable[..., Tensor],
    context: OperatorContext,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    input = autocast_input(input)
    output = func(input, plain(weight), plain(bias), stride, padding, dilation, groups)
    return _tap(context, output, input, weight, bias, (stride, padding, dilation, groups), transposed=False)


def _convolve_transposed(
    func: Callable[..., Tensor],
    context: OperatorContext,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    input = autocast_input(input)
    output = func(input, plain(weight), plain(bias), stride, padding, output_padding, groups, dilation)
    return _tap(context, output, input, weight, bias, (stride, padding, dilation, groups), transposed=True)


def _tap(
    context: OperatorContext,
    output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    options: Options,
    transposed: bool,
) -> Tensor:
    kernel, has_bias = weight.shape, is_tracked(bias)

    def factors_of(gradient: Tensor, x: Tensor | None = None) -> Iterator[Factors | None]:
        if x is None:
            yield None
        else:  # a transposed convolution is the adjoint of one, so its input and its gradient change places
            yield _weight_run(context, *((x, gradient) if transposed else (gradient, x)), kernel, options)
        yield (
            Dense(
                gradient.unflatten(0, (context.batch, -1))
                .flatten(3)
                .sum((1, 3), dtype=wide_dtype(gradient.dtype))
            )
            if has_bias
            else None
        )

    return context.on_backward(output, [x] if is_tracked(weight) else [], (weight, bias), factors_of)


def _each(sizes: Sizes, dims: int) -> tuple[int, ...]:
    given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return given * dims if len(given) == 1 else given


def _weight_run(
    context: OperatorContext, coarse: Tensor, fine: Tensor, kernel: torch.Size, options: Options
) -> Factors:
    """Pair each position of `coarse` [n, out, *positions] with its patch of `fine` [n, in, *pixels]."""
    dims, (stride, padding, dilation, groups) = len(kernel) - 2, options
    strides, dilations = _each(stride, dims), _each(dilation, dims)
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilations, kernel[2:], strict=True)]
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(side, side) for side in _each(0 if isinstance(padding, str) else padding, dims)]
    geometry = Geometry(tuple(kernel[2:]), strides, dilations, tuple(sides), tuple(coarse.shape[2:]))
    patches = Patches(
        coarse.unflatten(0, (context.batch, -1)).transpose(1, 2).flatten(2).mT,
        Windows(fine.unflatten(0, (context.batch, -1)), geometry),
    )
    if groups == 1 and not wants_dense(
        patches.left.shape[1], kernel[0], kernel[1:].numel(), context.tape.form
    ):
        return patches
    return patches.multiplied_out(groups, context.tape.narrow)


def _stack(inputs: Inputs, convolve: Rule, *args: Any, **kwargs: Any) -> Tensor | None:
    has_batch_axis = len(args) < 2 or args[0].dim() == args[1].dim()
    return (by_channels if has_batch_axis else by_features)(inputs, convolve, *args, **kwargs)


for _func in (torch.conv1d, torch.conv2d, torch.conv3d):
    rule(_func, stacking=_stack)(partial(_convolve, _func))
for _adjoint in (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d):
    rule(_adjoint, stacking=_stack)(partial(_convolve_transposed, _adjoint))
