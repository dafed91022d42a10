"""A model's state under torch's own keys. Layers of `hushgrad.opacus` otherwise give Opacus's, unless sharded."""

from contextvars import ContextVar
from typing import Any

from torch import nn

WANTS_TORCH_KEYS = ContextVar("wants_torch_keys", default=False)


def state_with_torch_keys(model: nn.Module) -> dict[str, Any]:
    """Return the model's state dict under torch's own keys, which are the same under any parallel strategy."""
    token = WANTS_TORCH_KEYS.set(True)
    try:
        return model.state_dict()
    finally:
        WANTS_TORCH_KEYS.reset(token)
