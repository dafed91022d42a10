"""Logical batches, split into micro-batches that fit in memory."""

from typing import Any

from torch.utils.data import DataLoader

from hushgrad._core.errors import SettingError, check_count
from hushgrad.opacus._lightning import trainer_of
from hushgrad.opacus._loader import DPDataLoader, private_loader
from hushgrad.opacus._optimizer import DPOptimizer, unwrapped

__all__ = ["BatchMemoryManager", "wrap_data_loader"]


def wrap_data_loader(
    *, data_loader: "DataLoader[Any]", max_batch_size: int, optimizer: DPOptimizer
) -> "DataLoader[Any]":
    """A loader of micro-batches of at most `max_batch_size` examples. The weights move after a batch's last one."""
    optimizer = unwrapped(optimizer)
    session = optimizer._session if isinstance(optimizer, DPOptimizer) else None
    if not (session and isinstance(data_loader, DPDataLoader) and data_loader._source is session):
        raise SettingError("Give the data_loader and the optimizer that one call of make_private returned.")
    limit = check_count("max_batch_size", max_batch_size)
    loader = private_loader(data_loader, session, session.population, limit)
    module = session.step.strategy.module
    loader._find_trainer = lambda: trainer_of(module) or data_loader._find_trainer()
    return loader


class BatchMemoryManager:
    """`wrap_data_loader` as a context manager. It changes memory, not the result."""

    def __init__(
        self, *, data_loader: "DataLoader[Any]", max_physical_batch_size: int, optimizer: DPOptimizer
    ) -> None:
        limit = check_count("max_physical_batch_size", max_physical_batch_size)
        self._loader = wrap_data_loader(data_loader=data_loader, max_batch_size=limit, optimizer=optimizer)

    def __enter__(self) -> "DataLoader[Any]":
        return self._loader

    def __exit__(self, *exception: object) -> None:
        """A logical batch that was cut short is never released."""
