"""Where a parameter meets the examples in lockstep.

An operation with a rule runs once, on the plain stacked tensor, and leaves the factors of each example's gradient.
For any other, each example gets its own view of the parameter, and autograd gives dense gradients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.causes import Unsupported
from hushgrad._per_example.factors.combining import wants_dense
from hushgrad._per_example.factors.kinds import Dense
from hushgrad._per_example.lockstep.derived import derive
from hushgrad._per_example.lockstep.intercept import is_in_place, mark
from hushgrad._per_example.lockstep.level import Lockstep, in_level
from hushgrad._per_example.rules import RULES, STACKINGS
from hushgrad._per_example.rules.custom import CUSTOM
from hushgrad._per_example.rules.stacking import Inputs
from hushgrad._per_example.tape import OperatorContext, Site, Tape, is_tracked, tracked_as
from hushgrad._torch.private import tree_leaves
from hushgrad._torch.vmap import is_batched

# Functions that a pass has replaced, with torch's own.
REPLACED: dict[Callable[..., Any], Callable[..., Any]] = {}
_LOOKUPS = frozenset({F.embedding, F.embedding_bag})
_LINEAR = F.linear


def run_tracked(
    lockstep: Lockstep,
    tape: Tape,
    site: Site,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
) -> Any:
    """Run `func`, among whose `tensors` some are tracked."""
    context, func = OperatorContext(tape, site), REPLACED.get(func, func)
    if lockstep.is_folded:
        return RULES[func](context, *args, **kwargs) if func in _LOOKUPS else derive(func, args, kwargs, mark)
    if in_level() is None:  # its gradient will reach the parameter, and fail the pass
        return func(*args, **kwargs)
    batched = [tensor for tensor in tensors if is_batched(tensor)]
    lockstep.has_custom_rule |= func in CUSTOM
    if func in CUSTOM and batched and lockstep.tested is not None:
        with lockstep:
            return lockstep.apart(_by_custom_rule(lockstep, context, func, args, kwargs))
    if not (batched or is_in_place(site.operation) or _is_cheaper_by_example(func, args)):
        with lockstep:
            result = derive(func, args, kwargs, mark, partial(_unless_random, lockstep, func))
        if result is not NotImplemented:
            return result
    elif stacking := STACKINGS.get(func):
        try:
            with lockstep:
                inputs = Inputs(batched, partial(stacked, lockstep))
                output = stacking(inputs, partial(RULES[func], context), *args, **kwargs)
        except Unsupported:
            output = None
        if output is not None:
            return lockstep.apart(output)

    def viewed(value: Any) -> Any:
        if isinstance(value, list) or type(value) is tuple:
            return (list if isinstance(value, list) else tuple)(map(viewed, value))
        return view_for_each(lockstep, value)

    with lockstep:
        args, kwargs = viewed(args), {name: viewed(value) for name, value in kwargs.items()}
    return func(*args, **kwargs)


def view_for_each(lockstep: Lockstep, value: Any) -> Any:
    """If `value` is tracked, a batched tensor in which each example has its own view. Call it outside the level."""
    return lockstep.apart(stacked(lockstep, value)) if is_tracked(value) else value


def stacked(lockstep: Lockstep, tensor: Tensor, copy: Tensor | None = None) -> Tensor:
    """As `Lockstep.stacked`, and the gradient of each row of a tracked tensor, or of its `copy`, is recorded."""
    if (tracked := tracked_as(tensor)) is None:
        return lockstep.stacked(tensor)
    context = OperatorContext(tracked.tape, Site("expand", tracked.parameters, tracked.is_derived))
    values = tensor.detach() if copy is None else copy
    return context.on_backward(
        lockstep.stacked(values), (), (tensor,), lambda gradient: (Dense.of(gradient),)
    )


def _unless_random(lockstep: Lockstep, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each example has its own random draws, so what is computed with them is no longer shared."""
    with lockstep.inside():
        result = func(*args, **kwargs)
    outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
    return NotImplemented if any(isinstance(x, Tensor) and is_batched(x) for x in outputs) else result


def _is_cheaper_by_example(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    """A layer may get an input that all examples share, such as learnt queries. Its factors are still small."""
    if func is not _LINEAR or len(args) < 2 or args[1].dim() != 2 or not is_tracked(args[1]):
        return False
    return not wants_dense(
        args[0].numel() // max(1, args[1].shape[1]), args[1].shape[0], args[1].shape[1], "auto"
    )


def _by_custom_rule(
    lockstep: Lockstep,
    context: OperatorContext,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Tensor:
    """An operation that `vmap` cannot run gets all examples' rows. It is tested on the first example before that."""
    assert lockstep.tested is not None
    is_apart = [isinstance(arg, Tensor) and is_batched(arg) for arg in args]
    folded = [
        lockstep.stacked(arg).flatten(0, 1) if apart else arg
        for arg, apart in zip(args, is_apart, strict=True)
    ]
    if lockstep.tested.get(name := context.site.operation) is not func and lockstep.size > 1:
        first = [
            lockstep.stacked(arg)[0] if apart else arg for arg, apart in zip(args, is_apart, strict=True)
        ]
        if fault := CUSTOM[func](folded, first, kwargs):
            lockstep.refuse(f"the rule for {name} is not used, as {fault}")
        lockstep.tested[name] = func
    output: Tensor = RULES[func](context, *folded, **kwargs).unflatten(0, (lockstep.size, -1))
    return output
