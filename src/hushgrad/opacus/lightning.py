"""Poisson samples from a LightningDataModule, of `lightning.pytorch` or of `pytorch_lightning`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from hushgrad._core.errors import SettingError
from hushgrad.opacus._lightning import lightning_base
from hushgrad.opacus._loader import DPDataLoader

__all__ = ["DPLightningDataModule"]

_HOOKS = (
    *("prepare_data", "teardown", "on_exception", "state_dict", "load_state_dict"),
    *("val_dataloader", "test_dataloader", "predict_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)


class DPLightningDataModule:
    """`datamodule`, with a `DPDataLoader` to train on. Give that loader to `make_private`."""

    def __new__(cls, datamodule: Any, *args: Any, **kwargs: Any) -> "DPLightningDataModule":
        """Subclass the datamodule's base: a Trainer takes only its package's kind, and calls only overridden hooks."""
        if (base := lightning_base(datamodule, "LightningDataModule")) is None:
            raise SettingError(f"datamodule is a {type(datamodule).__name__}. Give a LightningDataModule.")
        hooks = (
            name for name in _HOOKS if getattr(type(datamodule), name, None) is not getattr(base, name, None)
        )
        wrapper: type = cls
        made: DPLightningDataModule = object.__new__(_subclass(wrapper, base, tuple(hooks)))
        return made

    def __init__(self, datamodule: Any, generator: torch.Generator | None = None) -> None:
        self.datamodule, self.generator = datamodule, generator
        self._loader: DPDataLoader | None = None
        self.trainer: Any = None
        super().__init__()
        self.prepare_data_per_node = datamodule.prepare_data_per_node

    def setup(self, stage: str | None = None) -> None:
        self.datamodule.trainer = self.trainer
        self.datamodule.setup(stage)
        if stage in (None, "fit"):
            self._loader = None

    def train_dataloader(self) -> DPDataLoader:
        """One loader for the whole fit, so the Trainer reads the one that `make_private` was given."""
        if self.trainer and self.trainer.reload_dataloaders_every_n_epochs:
            raise SettingError(
                "ε is computed for the one dataset that make_private saw. Leave reload_dataloaders_every_n_epochs "
                "at 0, and call fit again for other data."
            )
        if self._loader is None:
            plain = self.datamodule.train_dataloader()
            self._loader = DPDataLoader.from_data_loader(plain, generator=self.generator)
            self._loader._find_trainer = lambda: self.trainer
        return self._loader

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[0], (self.datamodule, self.generator)


@cache
def _subclass(wrapper: type, base: type, hooks: tuple[str, ...]) -> Any:
    def passed_on(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self.datamodule, name)(*args, **kwargs)

    return type(
        wrapper.__name__,
        (wrapper, type(base.__name__, (base,), {name: passed_on(name) for name in hooks})),
        {},
    )
