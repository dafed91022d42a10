"""A model's state under torch's own keys. The Opacus front's layers otherwise give Opacus's, unless sharded."""

from contextvars import ContextVar
from typing import Any

from torch import nn

WANTS_TORCH_KEYS = ContextVar("wants_torch_keys", default=False)


def state_with_torch_keys(model: nn.Module) -> dict[str, Any]:
    """It is the same under any layout."""
    token = WANTS_TORCH_KEYS.set(True)
    try:
        return model.state_dict()
    finally:
        WANTS_TORCH_KEYS.reset(token)
