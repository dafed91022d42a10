"""A model's modules and parameters, listed once and again only after the model has changed."""

import operator
from collections.abc import Callable

from torch import nn

from hushgrad._torch.private import members


class Inventory:
    """Caches a model's modules and parameters: a step needs them often, and a walk takes longer than many layers."""

    def __init__(self, model: nn.Module, rename: Callable[[str], str]) -> None:
        self._model, self._rename = model, rename
        self._walk()

    def _walk(self) -> None:
        self.modules = dict(self._model.named_modules())
        self.parameters = {
            self._rename(name): parameter for name, parameter in self._model.named_parameters()
        }
        self._modules = list(self.modules.values())
        self._members = members(self._modules)

    def update(self) -> None:
        """Walk the model again if any module has gained, lost or swapped a child or a parameter."""
        found = members(self._modules)
        if len(found) != len(self._members) or not all(map(operator.is_, found, self._members)):
            self._walk()
