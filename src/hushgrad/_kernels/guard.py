"""Falling back to plain torch when a tuned kernel is wrong, or cannot be compiled or launched."""

import os
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TypeVar

import torch

from hushgrad._torch.devices import is_out_of_memory
from hushgrad._torch.precision import full_precision
from hushgrad._torch.private import without_dispatch_modes, without_torch_function

Result = TypeVar("Result")
_IMPORTED_BY = os.getpid()


class WrongResult(Exception):
    """A kernel has failed its self-check."""


class Guard:
    """Knows which kernels of one device have passed their self-check. One failure turns them all off."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_failed = device, False
        self.passed: set[Hashable] = set()

    def check(self, variant: Hashable, self_check: Callable[[], None]) -> None:
        """Run `self_check` unless `variant` has passed it, out of sight of whatever watches the user's code."""
        if variant not in self.passed:
            with (
                ExitStack() as undo,
                without_dispatch_modes(),
                without_torch_function(),
                full_precision(self.device),
            ):
                if os.getpid() != _IMPORTED_BY:  # after a fork, torch would wait for threads that are gone
                    undo.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(1)
                self_check()
            self.passed.add(variant)

    def either(self, tuned: Callable[[], Result], plain: Callable[[], Result]) -> Result:
        """What `tuned` gives, or else `plain`. If `tuned` raises, it must have changed nothing."""
        if not self.has_failed:
            try:
                return tuned()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.fail(f"{type(error).__name__}: {error}")
        return plain()

    def fail(self, cause: str) -> None:
        self.has_failed = True
        warnings.warn(
            f"The tuned kernels cannot be used on {self.device} ({cause.strip()[:500]}). Clipping, noise and FusedAdam "
            "use plain torch there, which gives the same result but is slower. HUSHGRAD_BACKEND=torch asks for "
            "that, without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
