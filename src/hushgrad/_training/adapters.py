"""Keeping a PEFT model's frozen weights out of its checkpoints, and a local model's path out of its report."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def public_name(model: str) -> str:
    """A name on the Hub, or the last part of a folder's path."""
    return os.path.basename(os.path.abspath(model)) if os.path.isabs(model) or os.path.isdir(model) else model


def frozen_base(model: nn.Module) -> set[str]:
    """The keys of a PEFT model that are frozen. They can be thousands of times the size of the rest."""
    if not hasattr(model, "peft_config"):
        return set()
    return {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad
    }


@contextmanager
def leaving_out(model: nn.Module, keys: Collection[str]) -> Iterator[None]:
    """Leave `keys` out of the model's state dict within the block, and do not miss them when it loads one."""

    def drop(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for key in keys:
            state.pop(prefix + key, None)

    def excuse(module: nn.Module, incompatible: Any) -> None:
        incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if key not in keys]

    with model.register_state_dict_post_hook(drop), model.register_load_state_dict_post_hook(excuse):
        yield
