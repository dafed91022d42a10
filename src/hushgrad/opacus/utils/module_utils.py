"""Small questions about a module's parameters."""

import copy
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

__all__ = [
    "are_state_dict_equal",
    "clone_module",
    "get_submodule",
    "has_trainable_params",
    "parametrized_modules",
    "requires_grad",
    "trainable_modules",
    "trainable_parameters",
]


def requires_grad(module: nn.Module, *, recurse: bool = False) -> bool:
    """Whether a parameter of the module's own trains, or with `recurse` any within it."""
    return any(parameter.requires_grad for parameter in module.parameters(recurse))


def has_trainable_params(module: nn.Module) -> bool:
    return requires_grad(module)


def parametrized_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """By name, the layers that have parameters of their own."""
    return ((name, layer) for name, layer in module.named_modules() if list(layer.parameters(False)))


def trainable_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, layer) for name, layer in module.named_modules() if requires_grad(layer))


def trainable_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return filter(lambda named: named[1].requires_grad, module.named_parameters())


def clone_module(module: nn.Module) -> nn.Module:
    """A deep copy. That of a private module is an ordinary one."""
    return copy.deepcopy(module)


def get_submodule(module: nn.Module, target: str) -> nn.Module:
    return module.get_submodule(target)


def are_state_dict_equal(sd1: Mapping[str, Tensor], sd2: Mapping[str, Tensor]) -> bool:
    """Whether two states have the same keys and, up to rounding, the same values."""
    return sd1.keys() == sd2.keys() and all(
        tensor.shape == sd2[key].shape and torch.allclose(tensor, sd2[key]) for key, tensor in sd1.items()
    )
