"""Rules that users give for their own operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.factors.kinds import Dense
from hushgrad._per_example.rules.linear import summed_over_tokens
from hushgrad._per_example.rules.registry import RULES
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain

# For each of the user's operations, its test. From the arguments for all rows, those for the first few and the
# keywords, that gives what is wrong.
CUSTOM: dict[Callable[..., Any], Callable[..., str | None]] = {}


def register_rule(
    operation: Callable[..., Any], rule: Callable[..., Sequence[Tensor | None]]
) -> Callable[..., Tensor]:
    """Put an operation that `vmap` cannot run, such as a kernel of your own, on the fast path.

    It returns the function to call in the operation's place. An operation that is made of torch's needs no rule.

    `operation` gives one tensor with the batch along dimension 0, and takes its parameters as positional
    arguments. It may be a function, a torch operator or an `autograd.Function` class; the last two need
    no change where they are called.

    `rule(grad_output, *args, **kwargs)` returns one entry for each positional argument. For a parameter
    that is the gradient from each row of `grad_output`, of shape [rows, *parameter.shape]; for anything
    else, None. The operation then gets all examples' rows at once, and you vouch that it keeps them apart. That,
    and the rule, are tested on one example before they are relied on.
    """
    is_class = isinstance(operation, type) and issubclass(operation, torch.autograd.Function)
    run = operation.apply if is_class else operation  # type: ignore[attr-defined]

    @functools.wraps(run)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        tracked = [value for value in args if is_tracked(value)]
        if torch.overrides.has_torch_function(tracked):
            return handle_torch_function(intercepted, tracked, *args, **kwargs)
        return run(*args, **kwargs)

    intercepted.__name__ = getattr(operation, "__name__", repr(operation))
    RULES[intercepted] = RULES[run] = functools.partial(_apply, run, rule)
    CUSTOM[intercepted] = CUSTOM[run] = functools.partial(_fault_in, run, rule)
    if is_class:
        operation.apply = staticmethod(intercepted)  # type: ignore[attr-defined]
    return intercepted


def _fault_in(
    run: Callable[..., Tensor],
    rule: Callable[..., Sequence[Tensor | None]],
    args: Sequence[Any],
    first_args: Sequence[Any],
    kwargs: dict[str, Any],
) -> str | None:
    def detached(values: Sequence[Any]) -> list[Any]:
        return [value.detach().clone() if isinstance(value, Tensor) else value for value in values]

    def differ(found: Tensor | None, wanted: Tensor) -> bool:
        tolerance = max(1e-3, 8 * torch.finfo(wanted.dtype).eps) * wanted.norm()
        return found is None or found.shape != wanted.shape or bool((found - wanted).norm() > tolerance)

    tracked, first = [place for place, value in enumerate(args) if is_tracked(value)], detached(first_args)
    with torch.autograd.graph.saved_tensors_hooks(
        Tensor.detach, lambda saved: saved
    ):  # apart from checkpointing
        parameters = [first[place].requires_grad_() for place in tracked]
        alone, whole = run(*first, **kwargs), run(*detached(args), **kwargs)
    if differ(whole[: len(alone)].detach(), alone.detach()):
        return "the operation mixes rows"
    gradient = torch.zeros_like(whole)
    gradient[: len(alone)] = torch.arange(1, alone.numel() + 1, device=alone.device).sin().view(alone.shape)
    expected = torch.autograd.grad(alone, parameters, gradient[: len(alone)], materialize_grads=True)
    found = dict(enumerate(rule(gradient, *detached(args), **kwargs)))
    for place, wanted in zip(tracked, expected, strict=True):
        if (rows := found.get(place)) is None or differ(rows[: len(alone)].sum(0), wanted):
            return f"it differs from autograd for argument {place}"
    return None


def _apply(
    run: Callable[..., Tensor],
    rule: Callable[..., Sequence[Tensor | None]],
    context: OperatorContext,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    slots = [position for position, value in enumerate(args) if isinstance(value, Tensor)]
    others = [None if isinstance(value, Tensor) else value for value in args]
    tracked = [position for position in slots if is_tracked(args[position])]

    def factors_of(gradient: Tensor, *saved: Tensor) -> list[Dense]:
        given = dict(zip(slots, saved, strict=True))
        results = dict(
            enumerate(rule(gradient, *(given.get(i, other) for i, other in enumerate(others)), **kwargs))
        )
        terms = []
        for position in tracked:
            rows, wanted = results.get(position), (len(gradient), *given[position].shape)
            if rows is None or rows.shape != wanted:
                raise HushgradError(
                    f"The rule for {context.site.operation} gave {None if rows is None else list(rows.shape)} for "
                    f"argument {position}. Return one entry for each argument, this one of shape {list(wanted)}."
                )
            terms.append(summed_over_tokens(context.tokens(rows, rows.dim() - 1)))
        return terms

    output = run(*map(plain, args), **kwargs)
    return context.on_backward(output, [args[i] for i in slots], [args[i] for i in tracked], factors_of)
