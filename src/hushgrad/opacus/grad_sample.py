"""What `make_private` returns for the model. It needs no sampler for any layer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from hushgrad._core.errors import SettingError
from hushgrad.opacus._left_out import NO_GRAD_SAMPLE
from hushgrad.opacus._module import GradSampleHooks, GradSampleModule

__all__ = ["GradSampleHooks", "GradSampleModule", "register_grad_sampler", "register_norm_sampler"]

_Sampler = TypeVar("_Sampler")


def register_grad_sampler(target_class_or_classes: type | Sequence[type]) -> Callable[[_Sampler], _Sampler]:
    """A decorator that changes nothing. The layers train without a sampler, on the gradient of their `forward`."""
    kinds = target_class_or_classes
    names = ", ".join(kind.__name__ for kind in (kinds if isinstance(kinds, Sequence) else [kinds]))
    warnings.warn(
        f"The sampler for {names} is never called: each example's gradient is derived from the layer's forward(). "
        "If examples then run one at a time, hushgrad.register_rule adds an operation to the fast path.",
        stacklevel=2,
    )
    return lambda sampler: sampler


register_norm_sampler = register_grad_sampler


def make_functional(*args: Any, **kwargs: Any) -> NoReturn:
    """Refuse the call. Opacus's CIFAR-10 example imports this name, and calls it only in the mode "no_op"."""
    raise SettingError(f"make_functional is left out of hushgrad.opacus. {NO_GRAD_SAMPLE}")
