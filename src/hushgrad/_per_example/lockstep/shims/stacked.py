"""Operations that `vmap` would run one example at a time. They go to their rule even when their weights are frozen."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad._kernels import head
from hushgrad._per_example.lockstep.intercept import intercept
from hushgrad._per_example.lockstep.level import Lockstep, in_level, in_user_code
from hushgrad._per_example.lockstep.shims.patches import patch
from hushgrad._per_example.rules import RULES, STACKINGS
from hushgrad._per_example.rules.experts import has_rule
from hushgrad._per_example.rules.stacking import Inputs
from hushgrad._per_example.tape import OperatorContext, Site, Tape, is_tracked
from hushgrad._torch.private import GROUPED_MM, without_interception
from hushgrad._torch.vmap import is_batched


def _by_rule(lockstep: Lockstep, original: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not all(is_tracked(tensor) or type(tensor) in (Tensor, nn.Parameter) for tensor in tensors):
        return original(*args, **kwargs)  # such as a hidden table, which has its own say
    try:
        if torch.is_grad_enabled() and any(map(is_tracked, tensors)):
            return intercept(None, original, (), args, kwargs)
        context = OperatorContext(Tape(lockstep.size, "auto"), Site(original.__name__, (), False))
        inputs = Inputs([tensor for tensor in tensors if is_batched(tensor)], lockstep.stacked)
        with without_interception(), lockstep:
            output = STACKINGS[original](inputs, partial(RULES[original], context), *args, **kwargs)
    except IndexError as error:  # one example's label is the cause, so no handler must act on it for all
        lockstep.failure = lockstep.failure or error
        raise
    assert output is not None
    return lockstep.apart(output)


@patch(*GROUPED_MM, in_user_code)
def _grouped_mm(
    lockstep: Lockstep,
    original: Any,
    x: Tensor,
    weight: Tensor,
    offs: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch leaves the rows that no expert takes, and their gradient, as it finds them. They must be zeros."""
    if in_level() and has_rule(x, weight, offs, *args, **kwargs):
        return _by_rule(lockstep, original, x, weight, offs)
    if offs is None or (x.dim(), weight.dim()) != (2, 3):
        return original(x, weight, offs, *args, **kwargs)
    unused = torch.arange(len(x), device=x.device)[:, None] >= offs[-1]
    return original(x.masked_fill(unused, 0), weight, offs, *args, **kwargs).masked_fill(unused, 0)


patch(head, "token_losses", in_level)(_by_rule)
