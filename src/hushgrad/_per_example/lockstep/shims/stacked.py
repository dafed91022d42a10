"""Operations that `vmap` would run one example at a time. They go to their rule even when their weights are frozen."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hushgrad._kernels import head
from hushgrad._per_example.lockstep.intercept import intercept
from hushgrad._per_example.lockstep.level import Lockstep, in_level
from hushgrad._per_example.lockstep.shims.patches import patch
from hushgrad._per_example.rules import RULES, STACKINGS
from hushgrad._per_example.rules.stacking import Inputs
from hushgrad._per_example.tape import OperatorContext, Site, Tape, is_tracked
from hushgrad._torch.private import GROUPED_MM, without_interception
from hushgrad._torch.vmap import is_batched


def _by_rule(lockstep: Lockstep, original: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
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
    return original(*args, **kwargs) if output is None else lockstep.apart(output)


patch(*GROUPED_MM, in_level)(_by_rule)
patch(head, "token_losses", in_level)(_by_rule)
