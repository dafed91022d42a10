"""`matmul` and `einsum` with parameters among their operands."""

import math
import string
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.causes import Remedy, Unsupported
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors
from hushgrad._per_example.rules.registry import COMPOSITES, rule, spellings
from hushgrad._per_example.rules.stacking import Inputs, Rule
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain
from hushgrad._torch.precision import autocast_input, product_dtype
from hushgrad._torch.vmap import is_batched


def _stack_matmul(inputs: Inputs, matmul: Rule, *args: Any, **kwargs: Any) -> Tensor | None:
    if len(args) != 2 or len(inputs.batched) != 1:
        return None
    [batched] = inputs.batched
    is_left = batched is args[0]
    examples, other = inputs.stack(batched), args[is_left]
    if batched.dim() < 2:  # a vector
        if not batched.dim() or other.dim() > 2:
            return None
        return matmul(examples, other) if is_left else matmul(other, examples[..., None])[..., 0]
    examples = examples[(slice(None), *[None] * (other.dim() - batched.dim()))]
    return matmul(examples, other) if is_left else matmul(other, examples)


@rule(*spellings("matmul", "__matmul__", "mm", "bmm", "mv"), stacking=_stack_matmul)
def _matmul(context: OperatorContext, input: Tensor, other: Tensor) -> Tensor:
    first, second = "...ij" if input.dim() > 1 else "j", "...jk" if other.dim() > 1 else "j"
    result = "..." + "i" * (input.dim() > 1) + "k" * (other.dim() > 1)
    operands = _cast([input, other])
    return _hooked(context, f"{first},{second}->{result}", operands, plain(operands[0]) @ plain(operands[1]))


def _stack_einsum(inputs: Inputs, einsum: Rule, equation: Any, *given: Any) -> Tensor | None:
    if not isinstance(equation, str):
        return None
    operands = given[0] if isinstance(given[0], list | tuple) else given
    subscripts, result = _with_result(equation)
    letter = next(letter for letter in string.ascii_letters if letter not in equation)
    pairs = [
        (letter + term, inputs.stack(operand)) if is_batched(operand) else (term, operand)
        for term, operand in zip(subscripts, operands, strict=True)
    ]
    return einsum(
        f"{','.join(term for term, _ in pairs)}->{letter}{result}", *(operand for _, operand in pairs)
    )


@rule(torch.einsum, stacking=_stack_einsum)
def _einsum(context: OperatorContext, equation: str, *given: Any) -> Tensor:
    operands = _cast(given[0] if isinstance(given[0], list | tuple) else given)
    return _hooked(context, equation, operands, torch.einsum(equation, *map(plain, operands)))


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (input1[..., :, None] * input2[..., None, :]).flatten(-2)
    return F.linear(pairs, weight.flatten(1), bias)


COMPOSITES[F.bilinear] = _bilinear


def _cast(operands: Sequence[Tensor]) -> list[Tensor]:
    return [operand if is_tracked(operand) else autocast_input(operand) for operand in operands]


def _hooked(context: OperatorContext, equation: str, operands: Sequence[Tensor], output: Tensor) -> Tensor:
    terms, result, spare = _spell_out(equation, [operand.dim() for operand in operands])
    tracked = [position for position, operand in enumerate(operands) if is_tracked(operand)]
    # An operand is needed for the gradients of the others only.
    needed = [position for position in range(len(operands)) if tracked != [position]]
    examples = result[0]

    def factors_of(position: int, shape: torch.Size, gradient: Tensor, *saved: Tensor) -> Factors:
        factors = [(result, gradient)]
        factors += [(terms[i], tensor) for i, tensor in zip(needed, saved, strict=True) if i != position]
        # A dimension of size 1 is broadcast, so its letter is summed over like any other.
        letters = "".join(letter for letter, size in zip(terms[position], shape, strict=True) if size != 1)
        factors = [_by_example(context, term, tensor, examples, spare) for term, tensor in factors]
        present = {letter for term, _ in factors for letter in term}
        if examples in letters or len(set(letters)) < len(letters) or not present.issuperset(letters):
            raise Unsupported(
                f"is used by {context.site.operation} in a form that has no rule ({equation})",
                Remedy.ADD_RULE,
            )
        return _outer(letters, factors, spare) or _dense(letters, factors, spare)

    shapes = {i: operands[i].shape for i in tracked}
    saved, tensors = [operands[i] for i in needed], [operands[i] for i in tracked]
    return context.on_backward(
        output, saved, tensors, lambda *given: [factors_of(*operand, *given) for operand in shapes.items()]
    )


def _with_result(equation: str) -> tuple[list[str], str]:
    """The subscripts of each operand, and those of the result, which an equation may leave implicit."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        result = ("..." if "..." in operands else "") + "".join(once)
    return operands.split(","), result


def _spell_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str, str]:
    """One letter for each dimension of the operands and the result, and a letter that is not in use."""
    terms, result = _with_result(equation)
    spare, *free = [letter for letter in string.ascii_letters if letter not in equation]
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    dots = "".join(free[: max(hidden)])
    terms = [
        term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    return terms, result.replace("...", dots), spare


def _by_example(
    context: OperatorContext, term: str, tensor: Tensor, examples: str, spare: str
) -> tuple[str, Tensor]:
    """Give the examples a leading dimension of their own, named `spare`, and drop dimensions of size 1."""
    if examples in term and tensor.shape[dim := term.index(examples)] != 1:
        tensor = tensor.unflatten(dim, (context.batch, -1)).movedim(dim, 0)
    else:
        tensor = tensor.expand(context.batch, *tensor.shape)
    kept = [dim for dim in range(len(term)) if tensor.shape[dim + 1] != 1]
    return spare + "".join(term[dim] for dim in kept), tensor.reshape(
        -1, *(tensor.shape[d + 1] for d in kept)
    )


def _outer(letters: str, factors: list[tuple[str, Tensor]], spare: str) -> GhostFactors | None:
    """The ghost form, if the parameter's first letters come from one factor and the rest from the other."""
    if len(factors) != 2:
        return None
    for (left_term, left), (right_term, right) in (factors, factors[::-1]):
        tokens = "".join(letter for letter in left_term[1:] if letter not in letters)
        cut = len(left_term) - 1 - len(tokens)
        left_order, right_order = spare + tokens + letters[:cut], spare + tokens + letters[cut:]
        if sorted(left_term) == sorted(left_order) and sorted(right_term) == sorted(right_order):
            left = left.permute([left_term.index(letter) for letter in left_order])
            right = right.permute([right_term.index(letter) for letter in right_order])
            count = math.prod(left.shape[1 : 1 + len(tokens)])
            return GhostFactors(
                left.reshape(left.shape[0], count, -1), right.reshape(left.shape[0], count, -1)
            )
    return None


def _dense(letters: str, factors: list[tuple[str, Tensor]], spare: str) -> Dense:
    dtype = product_dtype(*(tensor for _, tensor in factors))
    equation = ",".join(term for term, _ in factors) + "->" + spare + letters
    return Dense.of(torch.einsum(equation, *(tensor.to(dtype) for _, tensor in factors)))
