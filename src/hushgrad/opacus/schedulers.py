"""Schedules for the noise multiplier and the clipping norm. Each step is charged for the noise that it had."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from hushgrad._core.errors import SettingError, check_count, check_number
from hushgrad.opacus._optimizer import DPOptimizer, unwrapped

__all__ = [
    "ExponentialGradClip",
    "ExponentialNoise",
    "LambdaGradClip",
    "LambdaNoise",
    "StepGradClip",
    "StepNoise",
]


class _Scheduler:
    """`step()` counts an epoch, and sets one attribute of the optimizer."""

    _attribute: ClassVar[str]

    def __init__(self, optimizer: DPOptimizer, last_epoch: int) -> None:
        if not isinstance(optimizer := unwrapped(optimizer), DPOptimizer):
            raise SettingError(
                f"optimizer is a {type(optimizer).__name__}. Give the one that make_private returned."
            )
        self.optimizer = optimizer
        self.last_epoch = check_count("last_epoch", last_epoch, low=-1)
        self.base = self._value
        self.step()

    @property
    def _value(self) -> float:
        return float(getattr(self.optimizer, self._attribute))

    def _value_at(self, epoch: int) -> float:
        raise NotImplementedError

    def step(self) -> None:
        setattr(self.optimizer, self._attribute, self._value_at(self.last_epoch + 1))
        self.last_epoch += 1

    def state_dict(self) -> dict[str, Any]:
        """The numbers, with the value in force. A function is not stored."""
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        return {**numbers, self._attribute: self._value}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        state["base"] = state.get(f"base_{self._attribute}", state.get("base", self.base))
        vars(self).update(
            {name: state[name] for name in self.state_dict() if name in state and name in vars(self)}
        )
        if self._attribute in state:
            setattr(self.optimizer, self._attribute, state[self._attribute])


class _Step(_Scheduler):
    """Multiplies the value by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float, last_epoch: int = -1) -> None:
        self.step_size = check_count("step_size", step_size)
        self.gamma = check_number("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _value_at(self, epoch: int) -> float:
        return self._value * (self.gamma if epoch and epoch % self.step_size == 0 else 1.0)


class _Exponential(_Step):
    """Multiplies the value by `gamma` at every epoch."""

    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma, last_epoch=last_epoch)


class _Lambda(_Scheduler):
    """Sets the value to the first one times a function of the epoch."""

    def __init__(self, optimizer: DPOptimizer, factor: Callable[[int], float], last_epoch: int) -> None:
        self._factor = factor
        super().__init__(optimizer, last_epoch)

    def _value_at(self, epoch: int) -> float:
        return self.base * self._factor(epoch)


class ExponentialNoise(_Exponential):
    """Multiplies the noise by `gamma` at every epoch."""

    _attribute = "noise_multiplier"


class StepNoise(_Step):
    """Multiplies the noise by `gamma` once in `step_size` epochs."""

    _attribute = "noise_multiplier"


class LambdaNoise(_Lambda):
    """Sets the noise to its first value times `noise_lambda(epoch)`."""

    _attribute = "noise_multiplier"

    def __init__(
        self, optimizer: DPOptimizer, *, noise_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, noise_lambda, last_epoch)


class ExponentialGradClip(_Exponential):
    """Multiplies the clipping norm by `gamma` at every epoch."""

    _attribute = "max_grad_norm"


class StepGradClip(_Step):
    """Multiplies the clipping norm by `gamma` once in `step_size` epochs."""

    _attribute = "max_grad_norm"


class LambdaGradClip(_Lambda):
    """Sets the clipping norm to its first value times `scheduler_function(epoch)`."""

    _attribute = "max_grad_norm"

    def __init__(
        self, optimizer: DPOptimizer, *, scheduler_function: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, scheduler_function, last_epoch)
