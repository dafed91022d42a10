"""The ids that some examples will ask a table for, found ahead of their pass."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.lockstep.level import Diverged, Lockstep, running
from hushgrad._per_example.lockstep.ragged import Ragged
from hushgrad._per_example.lockstep.stack import Stack
from hushgrad._torch.vmap import close_level, open_level


def ids_of(stack: Stack, ask: Callable[[Any], Any], device: torch.device) -> list[Any]:
    """What `ask` gives for the examples' batches of one: all in one tensor, or else each one's own.

    It may run beside a pass, which would take tensors of the first level for its own. So it has the second.
    """
    lockstep = Lockstep(len(stack))
    open_level(1, "error")
    try:
        with suppress(Exception, Diverged), running(lockstep, True):
            ids = ask(stack.together(lockstep, device))
            if isinstance(ids, Tensor) and not (lockstep.failure or lockstep.answers):
                return [ids.flat if isinstance(ids, Ragged) else lockstep.stacked(ids)]
    finally:
        close_level()
    return [ask(stack.alone(row, device)) for row in range(len(stack))]
