"""The settings of TRL that would break the guarantee, or that the private step cannot honour."""

from typing import Any

from hushgrad._core.errors import SettingError
from hushgrad._data import rows_of
from hushgrad.trl._losses import PAIR_LOSSES

_PACKING = (
    "A pack joins several examples, and removing one shifts the others between packs: of the 54 packs made from 200 "
    "conversations, 15 to 54 changed. Clipping a pack therefore does not bound one example's effect"
)
_FLAT = "It joins a batch's examples into one sequence, so that they have no gradients of their own to clip"
_SETTINGS = {
    "packing": _PACKING,
    "padding_free": _FLAT,
    "activation_offloading": "The private step keeps the activations that it needs on the device",
}


def check_config(args: Any) -> None:
    for name, reason in _SETTINGS.items():
        if getattr(args, name, False):
            raise SettingError(f"{type(args).__name__} has {name}=True. {reason}. Leave it out.")
    kinds = getattr(args, "loss_type", None)
    if not isinstance(kinds, list):  # only DPO has a list
        return
    for kind in kinds:
        if kind not in PAIR_LOSSES:
            cause = (
                "sorts the batch, so one example changes the others' losses"
                if "aot" in kind
                else "is unknown"
            )
            raise SettingError(f"loss_type {kind!r} {cause}. Choose from {', '.join(PAIR_LOSSES)}.")


def check_trainer(trainer: Any) -> None:
    if getattr(trainer.data_collator, "padding_free", False):
        raise SettingError(f"data_collator has padding_free=True. {_FLAT}. Leave it out.")
    if "seq_lengths" in rows_of(trainer.train_dataset).column_names:
        raise SettingError(f"train_dataset was made by packing. {_PACKING}. Give the examples themselves.")
    if trainer.aux_loss_enabled:
        raise SettingError(
            "The router's auxiliary loss is taken over the whole batch, so one example changes the others' "
            "gradients. Give router_aux_loss_coef=0."
        )
    if trainer._is_vision_dataset:
        raise SettingError(
            "train_dataset has images, which hushgrad.trl does not take. Use hushgrad.hf.Trainer."
        )
