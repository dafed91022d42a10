"""Checks that an item keeps its index, by which it is sampled: on every rank, and while its group lasts."""

import hashlib
import secrets
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from hushgrad._data.people import PerPerson, nested
from hushgrad._data.reader import Reader
from hushgrad._distributed import Ranks
from hushgrad._privacy.mechanisms import Keys
from hushgrad._torch.trees import is_column, leaves

_SPOT_CHECKS = 8


def require_same_order(reader: Reader, ranks: Ranks) -> None:
    """Check that all ranks order the data alike. Refuse where that can be read off, else warn if a few items differ."""
    if ranks.size == 1:
        return
    datasets = list(nested(reader.dataset))
    orders = [np.asarray(dataset.indices) for dataset in datasets if isinstance(dataset, Subset)]
    for dataset in datasets:
        if isinstance(dataset, PerPerson):
            orders += [dataset._rows, dataset._starts]
    ranks.require_same({"the dataset's order (give random_split a seeded generator)": digest(orders).hex()})

    seen = _spot_digest(reader)
    ranks.raise_if_peer_failed()
    if ranks.any(ranks.share(seen) != seen):
        warnings.warn(
            "The ranks read different items at the same index. Unless that is augmentation with a generator of "
            "its own, an item can count twice in a step, and ε does not hold. Shuffle and split alike on every rank.",
            stacklevel=4,
        )


class OrderWatch:
    """Warns if a few items change while their groups last. `wait` returns once no other thread reads the dataset."""

    def __init__(self, reader: Reader, wait: Callable[[], object] | None = None) -> None:
        self._reader, self._wait = reader, wait
        self._keys: Keys | None = None
        self._seen: bytes | None = None  # None where reading tells nothing

    def check(self, keys: Keys, is_due: bool) -> None:
        """Compare a few items with what they were, before each step. It reads only for new groups, or if `is_due`."""
        if self._keys is None or self._keys.groups != keys.groups:
            first, second = self._read(), self._read()
            self._keys, self._seen = keys, first if first == second else None
        elif is_due and self._seen is not None and self._read() != self._seen:
            warnings.warn(
                "The dataset gives other items than before at the same indices. Unless that is augmentation, an item "
                "can change its group, and the ε of correlated noise does not hold. Do not shuffle it during a run.",
                stacklevel=3,
            )
            self._seen = None

    def _read(self) -> bytes:
        if self._wait:
            self._wait()
        return _spot_digest(self._reader)


def _spot_digest(reader: Reader) -> bytes:
    """A hash of a few items, read from a fixed state of the global generators."""
    with reader.aside():
        indices = [part * len(reader.dataset) // _SPOT_CHECKS for part in range(_SPOT_CHECKS)]
        return digest(reader.items(indices))


def digest(value: Any, strict: bool = False) -> bytes:
    """Hash the tensors, arrays, text and numbers in `value`. Other objects count as equal, or if `strict` unequal."""
    return hashlib.sha256(
        b"".join(hashlib.sha256(_content(leaf, strict)).digest() for leaf in leaves(value))
    ).digest()


def _content(leaf: Any, strict: bool) -> bytes:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_complex():
        return leaf.detach().cpu().double().numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return leaf.tobytes()
    if isinstance(leaf, str | bytes | int | float | None) or is_column(leaf):
        return repr(leaf).encode()
    return secrets.token_bytes(16) if strict else b""
