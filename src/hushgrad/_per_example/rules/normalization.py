"""Layer, RMS, group and instance norm, and batch norm with frozen statistics.

Each computes `weight * normalised + bias`, so the weight's gradient is the output's gradient times
the normalised input. That is computed again in the backward pass, which costs less than keeping it.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._kernels import products_for
from hushgrad._per_example.causes import Unsupported
from hushgrad._per_example.factors.kinds import Dense
from hushgrad._per_example.rules.linear import summed_over_tokens
from hushgrad._per_example.rules.registry import rule
from hushgrad._per_example.rules.stacking import by_channels
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain
from hushgrad._torch.precision import wide_dtype, widen

Affine = Tensor | None
# From the input and the output's gradient, both [images, channels, pixels], to the gradients [images, channels]
# of the weight and the bias.
ByChannel = Callable[[Tensor, Tensor], Sequence[Tensor]]


def _tap_features(
    context: OperatorContext,
    output: Tensor,
    input: Tensor,
    affine: Sequence[Affine],
    features: int,
    eps: float,
) -> Tensor:
    """The parameters span the last `features` dimensions. They are a weight and a bias, or RMS norm's weight."""
    if not is_tracked(affine[0]):
        return context.on_backward(
            output, [], affine[1:], lambda gradient: [summed_over_tokens(context.tokens(gradient, features))]
        )
    centred = len(affine) == 2

    def factors_of(gradient: Tensor, x: Tensor) -> list[Dense]:
        x, gradient = context.tokens(x, features), context.tokens(gradient, features)
        return list(map(Dense, products_for(x.device).layer_norm_gradients(x, gradient, eps, centred)))

    return context.on_backward(output, [input], affine, factors_of, fresh=True)


def _tap_channels(
    context: OperatorContext, output: Tensor, input: Tensor, weight: Affine, bias: Affine, both: ByChannel
) -> Tensor:
    """The parameters span dimension 1."""

    def factors_of(gradient: Tensor, x: Tensor | None = None) -> list[Dense | None]:
        gradient = gradient.reshape(*gradient.shape[:2], -1)
        if x is None:
            return [None, by_example(gradient.sum(2, dtype=wide_dtype(gradient.dtype)))]
        return list(map(by_example, both(x.reshape(gradient.shape), gradient)))

    def by_example(by_image: Tensor) -> Dense:
        return (
            Dense(by_image)
            if by_image.shape[0] == context.batch
            else summed_over_tokens(context.tokens(by_image))
        )

    return context.on_backward(output, [input] if is_tracked(weight) else [], (weight, bias), factors_of)


def _in_groups(groups: int, eps: float) -> ByChannel:
    return lambda x, gradient: products_for(x.device).group_norm_gradients(x, gradient, groups, eps)


@rule(F.layer_norm, torch.layer_norm)
def _layer_norm(
    context: OperatorContext,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Affine = None,
    bias: Affine = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    shape = list(normalized_shape)
    output = torch.layer_norm(input, shape, plain(weight), plain(bias), eps, cudnn_enable)
    return _tap_features(context, output, input, (weight, bias), len(shape), eps)


@rule(F.rms_norm, torch.rms_norm)
def _rms_norm(
    context: OperatorContext,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Affine = None,
    eps: float | None = None,
) -> Tensor:
    shape = list(normalized_shape)
    output = F.rms_norm(input, shape, plain(weight), eps)
    eps = torch.finfo(wide_dtype(input.dtype)).eps if eps is None else eps
    return _tap_features(context, output, input, (weight,), len(shape), eps)


@rule(F.group_norm, torch.group_norm, stacking=by_channels)
def _group_norm(
    context: OperatorContext,
    input: Tensor,
    num_groups: int,
    weight: Affine = None,
    bias: Affine = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    output = torch.group_norm(input, num_groups, plain(weight), plain(bias), eps, cudnn_enabled)
    return _tap_channels(context, output, input, weight, bias, _in_groups(num_groups, eps))


def _with_frozen(mean: Affine, variance: Affine, eps: float) -> ByChannel:
    assert mean is not None and variance is not None

    def both(x: Tensor, gradient: Tensor) -> Sequence[Tensor]:
        x = widen(x)
        normalised = F.batch_norm(x, mean.to(x.dtype), variance.to(x.dtype), eps=eps)
        return normalised.mul_(gradient).sum(2), gradient.sum(2, dtype=x.dtype)

    return both


@rule(F.instance_norm, stacking=by_channels)
def _instance_norm(
    context: OperatorContext,
    input: Tensor,
    running_mean: Affine = None,
    running_var: Affine = None,
    weight: Affine = None,
    bias: Affine = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    statistics = (running_mean, running_var)
    output = F.instance_norm(input, *statistics, plain(weight), plain(bias), use_input_stats, momentum, eps)
    if use_input_stats:
        return _tap_channels(context, output, input, weight, bias, _in_groups(input.shape[1], eps))
    return _tap_channels(context, output, input, weight, bias, _with_frozen(*statistics, eps))


@rule(F.batch_norm, stacking=by_channels)
def _batch_norm(
    context: OperatorContext,
    input: Tensor,
    running_mean: Affine,
    running_var: Affine,
    weight: Affine = None,
    bias: Affine = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        raise Unsupported("is normalised with the batch's statistics")
    output = F.batch_norm(input, running_mean, running_var, plain(weight), plain(bias), False, momentum, eps)
    return _tap_channels(context, output, input, weight, bias, _with_frozen(running_mean, running_var, eps))
