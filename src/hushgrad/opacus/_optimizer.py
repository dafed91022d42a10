"""What `make_private` returns for the optimizer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from hushgrad._core.errors import HushgradError, SettingError, check_number
from hushgrad.opacus._accelerate import is_from_accelerate
from hushgrad.opacus._left_out import ATTRIBUTES, BY_HAND
from hushgrad.opacus._lightning import lightning_base
from hushgrad.opacus._rules import as_number, check_noise
from hushgrad.opacus._session import Session


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self.original_optimizer, name),
        lambda self, value: setattr(self.original_optimizer, name, value),
    )


class DPOptimizer(Optimizer):
    """Its `step()` runs the model's backward pass, clips, adds noise and steps the original optimizer."""

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")
    _step_supports_amp_scaling = True  # a GradScaler then sets `found_inf` for its call of `step`

    def __init__(self, session: Session | None = None, /, **by_hand: Any) -> None:
        if by_hand or not isinstance(session, Session):
            raise SettingError(f"A DPOptimizer cannot be built by hand. {BY_HAND}")
        self.original_optimizer = session.optimizer
        self._session, self._step = session, session.step
        self._step_hook: Callable[[DPOptimizer], None] | None = None

    @property
    def noise_multiplier(self) -> float:
        return self._step.mechanism.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._step.mechanism = replace(
            self._step.mechanism, noise_multiplier=check_noise(self._step.clipping, value)
        )

    @property
    def max_grad_norm(self) -> float:
        """The clipping norm for the next logical batch. Per-layer norms move with it, in proportion."""
        return self._step.clipping_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        self._step.clipping_norm = check_number("max_grad_norm", as_number(value))

    @property
    def expected_batch_size(self) -> float:
        """The expected number of examples that one process has in a step."""
        return self._step.mechanism.batch_size / self._step.strategy.ranks.size

    @property
    def loss_reduction(self) -> str:
        return self._session.model.reduction

    @property
    def accumulated_iterations(self) -> int:
        """The Poisson samples in one step."""
        return 1

    @property
    def params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if "found_inf" in vars(self):
            del self.grad_scale, self.found_inf
            raise HushgradError(
                "The loss is scaled by a GradScaler, so max_grad_norm would apply to the scaled gradient. Drop the "
                "scaler, and use bf16, which needs none."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._session.use_batch() and self._step_hook:
            self._step_hook(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._session.zero_grad()
        for parameter in self.params:
            if set_to_none or parameter.grad is None:
                parameter.grad = None
            else:
                parameter.grad.zero_()

    def attach_step_hook(self, fn: Callable[["DPOptimizer"], None]) -> None:
        """Call `fn` after each logical step. The accounting does not depend on it."""
        self._step_hook = fn

    def signal_skip_step(self, do_skip: bool = True) -> NoReturn:
        raise HushgradError(
            "signal_skip_step would join batches that may hold the same example. Use BatchMemoryManager."
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The original optimizer's state, with the privacy spent and any adaptive clipping norm."""
        return self.original_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the original optimizer's state. ε then counts the state's steps, and all that it counted before."""
        self.original_optimizer.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        # torch's methods that register hooks find their tables on the original.
        if name.startswith("_optimizer_"):
            return getattr(self.original_optimizer, name)
        raise AttributeError(f"hushgrad's DPOptimizer has no attribute {name!r}. {ATTRIBUTES.get(name, '')}")

    def __getstate__(self) -> NoReturn:
        raise HushgradError(
            "A DPOptimizer holds the key to its noise, and cannot be pickled or copied. Use its state_dict()."
        )

    def __repr__(self) -> str:
        return repr(self.original_optimizer)


def unwrapped(optimizer: Any) -> Any:
    """The optimizer without Lightning's and Accelerate's wrappers."""
    is_accelerated = is_from_accelerate(optimizer) and isinstance(optimizer, Optimizer)
    is_wrapped = is_accelerated or lightning_base(optimizer, "LightningOptimizer")
    return unwrapped(optimizer.optimizer) if is_wrapped else optimizer


def innermost(optimizer: Any) -> Any:
    """The optimizer that holds the state."""
    inner = unwrapped(optimizer)
    return inner.original_optimizer if isinstance(inner, DPOptimizer) else inner
