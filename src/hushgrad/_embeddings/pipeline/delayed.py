"""An update that waits until it is due, and an optimizer's step on just its parameters."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn
from torch.optim import Optimizer

from hushgrad._torch.private import silent_twin

Gradient = TypeVar("Gradient")

# What schedulers change. An update keeps the values of the step that made it.
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")


@dataclass(frozen=True)
class Delayed(Generic[Gradient]):
    """Gradients, with the optimizer's settings at the step that made them."""

    gradients: Mapping[nn.Parameter, Gradient]
    _settings: list[dict[str, Any]]

    @classmethod
    def of(cls, gradients: Mapping[nn.Parameter, Gradient], optimizer: Optimizer) -> "Delayed[Gradient]":
        groups = optimizer.param_groups
        return cls(
            gradients, [{k: copy.deepcopy(group[k]) for k in _SCHEDULED if k in group} for group in groups]
        )

    def apart(self, optimizer: Optimizer) -> Optimizer:
        """An optimizer of these parameters alone that shares the given one's state: another thread may step it."""
        twin = silent_twin(optimizer)
        twin.param_groups = [
            {**group, **settings, "params": [p for p in group["params"] if p in self.gradients]}
            for group, settings in zip(optimizer.param_groups, self._settings, strict=False)
        ]
        return twin

    @contextmanager
    def settings_in(self, optimizer: Optimizer) -> Iterator[None]:
        pairs = list(zip(optimizer.param_groups, self._settings, strict=False))
        present = [{key: group[key] for key in settings} for group, settings in pairs]
        for group, settings in pairs:
            group.update(settings)
        try:
            yield
        finally:
            for (group, _), values in zip(pairs, present, strict=True):
                group.update(values)
