"""Rows that a dataset lists twice. Each would move the sum twice."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from hushgrad._core.errors import SettingError


class Origins:
    """Numbers the rows that datasets are selected or joined from, so that one row has one number in all of them."""

    def __init__(self) -> None:
        # By the source's id. The source is held too, so that its id is not reused.
        self._starts: dict[int, tuple[int, object]] = {}
        self._count = 0

    def of(self, dataset: Any) -> NDArray[np.int64]:
        """The number of each of its rows."""
        if isinstance(dataset, Subset):
            return self.of(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([self.of(part) for part in dataset.datasets])
        if (selected := _selected(dataset)) is not None:
            return np.asarray(self._all(dataset.data)[selected])
        return self._all(dataset)

    def _all(self, source: Any) -> NDArray[np.int64]:
        if id(source) not in self._starts:
            self._starts[id(source)] = self._count, source
            self._count += len(source)
        return self._starts[id(source)][0] + np.arange(len(source))


def _selected(dataset: Any) -> Any:
    """The rows of its table that a Hugging Face dataset has kept from `select`, or None."""
    indices = getattr(dataset, "_indices", None) if hasattr(dataset, "column_names") else None
    return None if indices is None else indices.column(0).to_numpy().astype(np.int64)


def require_distinct(dataset: Any, owners: NDArray[np.int64] | None = None) -> None:
    """Refuse a dataset that lists a row twice. With `owners`, one person's may repeat: they are clipped together."""
    if not isinstance(dataset, Subset | ConcatDataset) and _selected(dataset) is None:
        return
    origins = Origins().of(dataset)
    order = np.argsort(origins, kind="stable")
    repeats = np.diff(origins[order]) == 0
    if owners is not None:
        repeats &= np.diff(owners[order]) != 0
    if repeats.any():
        first, second = order[repeats.argmax() :][:2]
        raise SettingError(
            f"Items {first} and {second} of the dataset are one row, and a row that is listed twice would count twice. "
            "List each row once. To favour some, weight their losses."
        )
