"""Where a parameter meets the examples in lockstep.

An operation with a rule runs once, on the plain stacked tensor, and leaves the factors of each example's gradient.
For any other, each example gets its own view of the parameter, and autograd gives dense gradients.
"""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.causes import Unsupported
from hushgrad._per_example.factors.combining import wants_dense
from hushgrad._per_example.factors.kinds import Dense
from hushgrad._per_example.lockstep.derived import derive
from hushgrad._per_example.lockstep.intercept import is_in_place, mark
from hushgrad._per_example.lockstep.level import Lockstep, in_level
from hushgrad._per_example.rules import RULES
from hushgrad._per_example.rules.custom import CUSTOM
from hushgrad._per_example.rules.registry import spellings
from hushgrad._per_example.tape import OperatorContext, Site, Tape, is_tracked, tracked_as
from hushgrad._torch.private import tree_leaves
from hushgrad._torch.vmap import is_batched

# Functions that a pass has replaced, with torch's own.
REPLACED: dict[Callable[..., Any], Callable[..., Any]] = {}
_LOOKUPS = frozenset({F.embedding, F.embedding_bag})
_LINEAR = F.linear


def record(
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
                output = stacking(lockstep, partial(RULES[func], context), batched, *args, **kwargs)
        except Unsupported:
            output = None
        if output is not None:
            return lockstep.apart(output)

    def viewed(value: Any) -> Any:
        if isinstance(value, list) or type(value) is tuple:
            return (list if isinstance(value, list) else tuple)(map(viewed, value))
        return own_view(lockstep, value)

    with lockstep:
        args, kwargs = viewed(args), {name: viewed(value) for name, value in kwargs.items()}
    return func(*args, **kwargs)


def own_view(lockstep: Lockstep, value: Any) -> Any:
    """If `value` is tracked, a batched tensor in which each example has its own view. Call it outside the level."""
    return lockstep.apart(stacked(lockstep, value)) if is_tracked(value) else value


def stacked(lockstep: Lockstep, tensor: Tensor, copy: Tensor | None = None) -> Tensor:
    """As `Lockstep.stacked`, and the gradient of each row of a tracked tensor, or of its `copy`, is recorded."""
    if (source := tracked_as(tensor)) is None:
        return lockstep.stacked(tensor)
    context = OperatorContext(source.tape, Site("expand", source.parameters, source.is_derived))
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


# A stacking calls a rule on plain tensors, and returns its output with the examples first; or None if it does not
# apply. It is given the pass, the rule, the batched tensors, and the operation's arguments.
Rule = Callable[..., Tensor]


def _is_only(tensor: object, batched: Sequence[Tensor]) -> bool:
    return isinstance(tensor, Tensor) and (not batched or (len(batched) == 1 and batched[0] is tensor))


def _by_features(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """The operation takes any leading dimensions, so the examples can be one more."""
    if not (args and _is_only(args[0], batched)):
        return None
    return rule(stacked(lockstep, args[0]), *args[1:], **kwargs)


def _by_channels(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """The examples are folded into the operation's own batch axis."""
    if not (args and _is_only(args[0], batched) and args[0].dim() > 1):
        return None
    images = stacked(lockstep, args[0])
    return rule(images.flatten(0, 1), *args[1:], **kwargs).unflatten(0, images.shape[:2])


def _convolution(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    has_batch_axis = len(args) < 2 or args[0].dim() == args[1].dim()
    return (_by_channels if has_batch_axis else _by_features)(lockstep, rule, batched, *args, **kwargs)


def _addmm(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3:
        return None
    return _by_channels(lockstep, lambda rows: rule(args[0], rows, args[2]), batched, args[1])


def _matmul(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or len(batched) != 1:
        return None
    is_left = batched[0] is args[0]
    examples, other = lockstep.stacked(batched[0]), args[is_left]
    if batched[0].dim() < 2:  # a vector
        if not batched[0].dim() or other.dim() > 2:
            return None
        return rule(examples, other) if is_left else rule(other, examples[..., None])[..., 0]
    examples = examples[(slice(None), *[None] * (other.dim() - batched[0].dim()))]
    return rule(examples, other) if is_left else rule(other, examples)


def _einsum(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], equation: Any, *given: Any) -> Any:
    if not isinstance(equation, str):
        return None
    operands = given[0] if isinstance(given[0], list | tuple) else given
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." * ("..." in inputs) + "".join(
            sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1)
        )
    letter = next(letter for letter in string.ascii_letters if letter not in equation)
    terms = [letter * is_batched(x) + term for x, term in zip(operands, inputs.split(","), strict=True)]
    plain = [lockstep.stacked(operand) if is_batched(operand) else operand for operand in operands]
    return rule(f"{','.join(terms)}->{letter}{result}", *plain)


def _rows(lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], table: Tensor, ids: Any) -> Any:
    if not (_is_only(ids, batched) and ids.dtype in (torch.int32, torch.int64)):
        return None
    return rule(table, lockstep.stacked(ids))


def _index_select(
    lockstep: Lockstep, rule: Rule, batched: Sequence[Tensor], *args: Any, **kwargs: Any
) -> Any:
    if len(args) != 3 or args[1] != 0 or not _is_only(args[2], batched):
        return None
    return rule(args[0], 0, lockstep.stacked(args[2]).flatten()).unflatten(0, (lockstep.size, -1))


_CONVOLUTIONS = [getattr(torch, f"conv{kind}{dims}d") for kind in ("", "_transpose") for dims in (1, 2, 3)]
_NORMS_BY_FEATURES = (F.layer_norm, torch.layer_norm, F.rms_norm, torch.rms_norm)
_OPERATIONS: dict[Any, Sequence[Callable[..., Any]]] = {
    _by_features: (F.linear, F.embedding, *_NORMS_BY_FEATURES),
    _by_channels: (F.group_norm, torch.group_norm, F.instance_norm, F.batch_norm),
    _convolution: _CONVOLUTIONS,
    _addmm: spellings("addmm"),
    _matmul: spellings("matmul", "__matmul__", "mm", "bmm", "mv"),
    _einsum: (torch.einsum,),
    _rows: (Tensor.__getitem__,),
    _index_select: spellings("index_select"),
}
STACKINGS = {operation: stacking for stacking, operations in _OPERATIONS.items() for operation in operations}
