"""`F.linear` and `addmm`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.causes import Unsupported
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors
from hushgrad._per_example.rules.registry import COMPOSITES, rule, spellings
from hushgrad._per_example.rules.stacking import Inputs, Rule, by_channels
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain
from hushgrad._torch.precision import autocast_input, wide_dtype

_torch_linear = F.linear  # which a pass replaces


def summed_over_tokens(gradient: Tensor) -> Dense:
    """A bias's term, from its output's gradient [batch, tokens, width]."""
    return Dense.of(gradient if gradient.shape[1] == 1 else gradient.sum(1, dtype=wide_dtype(gradient.dtype)))


@rule(F.linear)
def _linear(context: OperatorContext, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2 or (bias is not None and is_tracked(bias) and bias.shape != weight.shape[:1]):
        raise Unsupported("goes through linear with a weight that is no matrix, or a bias that is broadcast")
    input = autocast_input(input)
    return _hooked(
        context, _torch_linear(input, plain(weight), plain(bias)), input, weight, bias, transposed=False
    )


def _stack_addmm(inputs: Inputs, addmm: Rule, *args: Any, **kwargs: Any) -> Tensor | None:
    if len(args) != 3:
        return None
    return by_channels(inputs, lambda rows: addmm(args[0], rows, args[2]), args[1])


@rule(*spellings("addmm"), stacking=_stack_addmm)
def _addmm(context: OperatorContext, input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    mat1 = autocast_input(mat1)
    return _hooked(context, torch.addmm(plain(input), mat1, plain(mat2)), mat1, mat2, input, transposed=True)


def _hooked(
    context: OperatorContext, output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    """The weight is [outputs, inputs], or the other way round if `transposed`."""
    has_bias = is_tracked(bias)

    def factors_of(gradient: Tensor, x: Tensor | None = None) -> tuple[Factors | None, Factors | None]:
        gradient, of_weight = context.tokens(gradient), None
        if x is not None:
            of_weight = (
                GhostFactors(context.tokens(x), gradient)
                if transposed
                else GhostFactors(gradient, context.tokens(x))
            )
        return of_weight, summed_over_tokens(gradient) if has_bias else None

    return context.on_backward(
        output, [x] if is_tracked(weight) else [], (weight, bias), factors_of, fresh=True
    )


def _unusual_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: float) -> object:
    """Any `addmm` but `bias + x @ weight` is taken apart into a product and a sum."""
    if not scales and not is_tracked(mat1) and input.shape == mat2.shape[1:]:
        return NotImplemented
    product = (mat1 @ mat2) * scales.get("alpha", 1)
    return product if scales.get("beta") == 0 else product + input.to(product.dtype) * scales.get("beta", 1)


COMPOSITES.update(dict.fromkeys(spellings("addmm"), _unusual_addmm))
