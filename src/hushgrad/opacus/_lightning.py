"""Support for a model that Lightning's Trainer fits. Nothing here imports either of Lightning's two packages."""

import multiprocessing
import warnings
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hushgrad._core.errors import SettingError

_SPAWNED = (
    "This strategy trains in other processes and hands back the weights alone, so the engine in the main process "
    'would report an ε of 0. Give strategy="ddp".'
)


def lightning_base(thing: object, name: str) -> type | None:
    """Lightning's class of this `name`, if `thing` is an instance of it."""
    packages = "lightning.pytorch.", "pytorch_lightning."
    found = (base for base in type(thing).__mro__ if base.__name__ == name)
    return next((base for base in found if base.__module__.startswith(packages)), None)


def is_lightning_module(model: object) -> bool:
    return lightning_base(model, "LightningModule") is not None


def trainer_of(model: Any) -> Any:
    return getattr(model, "_trainer", None) if is_lightning_module(model) else None


def replica_group(model: Any, is_spread: bool) -> dist.ProcessGroup | None:
    """The processes over which a Trainer that is fitting `model` replicates it, unless it `is_spread` already."""
    trainer = trainer_of(model)
    if trainer is None or not trainer.training:
        return None
    _check(trainer)
    if isinstance(trainer.model, DistributedDataParallel):
        group: dist.ProcessGroup = trainer.model.process_group
        return group
    if trainer.world_size > 1 and not is_spread:
        raise SettingError(
            f'{type(trainer.strategy).__name__} takes over the gradients before they are clipped. Give strategy="ddp".'
        )
    return None


def refuse_if_spawned() -> None:
    """Refuse to train in a process that Lightning has spawned.

    Where only a submodule is private, the Trainer is out of reach. But torch gives a process that it starts the
    function to run as an argument, and Lightning's is a method of its launcher.
    """
    owners = (
        getattr(argument, "__self__", None)
        for argument in getattr(multiprocessing.current_process(), "_args", ())
    )
    if any(lightning_base(owner, "_MultiProcessingLauncher") for owner in owners):
        raise SettingError(_SPAWNED)


def _check(trainer: Any) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise SettingError(
            f"accumulate_grad_batches={trainer.accumulate_grad_batches} would join batches that may hold the same "
            "example. Leave it at 1, and raise the loader's batch_size."
        )
    if lightning_base(trainer.strategy.launcher, "_MultiProcessingLauncher"):
        raise SettingError(_SPAWNED)
    if trainer.gradient_clip_val:
        warnings.warn(
            "gradient_clip_val has no effect: each example is clipped to max_grad_norm, within the optimizer's step.",
            stacklevel=2,
        )
