"""Opacus's replacement layers. They are torch's own, and only their states have Opacus's keys."""

import warnings
from typing import Any

from torch import nn

from hushgrad._torch.state_keys import WANTS_TORCH_KEYS
from hushgrad.opacus._layer_states import to_opacus_keys, to_torch_keys

__all__ = ["DPGRU", "DPLSTM", "DPRNN", "DPMultiheadAttention"]


class _OpacusKeys(nn.Module):
    """It loads either library's keys. Within a model it saves Opacus's, and alone torch's, as Opacus's layers do."""

    # Opacus's keys are saved only below a prefix that starts so.
    _opacus_prefix = ""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if prefix and prefix.startswith(self._opacus_prefix) and not WANTS_TORCH_KEYS.get():
            to_opacus_keys(self, destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        to_torch_keys(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)


class DPRNN(_OpacusKeys, nn.RNN):
    """`nn.RNN`, with Opacus's keys in its state."""


class DPGRU(_OpacusKeys, nn.GRU):
    """`nn.GRU`, with Opacus's keys in its state."""


class DPLSTM(_OpacusKeys, nn.LSTM):
    """`nn.LSTM`, with Opacus's keys in its state."""


class DPMultiheadAttention(_OpacusKeys, nn.MultiheadAttention):
    """`nn.MultiheadAttention`, with Opacus's keys in its state."""

    _version = 2  # a state's metadata then tells which library saved it

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        is_from_opacus = f"{prefix}qlinear.weight" in state_dict and others[0].get("version") == 1
        if is_from_opacus and self.batch_first and self.num_heads > 1:
            warnings.warn(
                f"With batch_first=True and several heads, Opacus 1.6 joins the heads of {prefix[:-1]!r} in another "
                "order than torch. These weights compute something else here, and need more training.",
                stacklevel=2,
            )
        super()._load_from_state_dict(state_dict, prefix, *others)
