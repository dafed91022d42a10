"""Writing and reading tensors through torch.distributed.checkpoint, without running code from a file."""

import dataclasses
import math
import pickle
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from hushgrad._distributed import Ranks
from hushgrad._storage.checkpoint.manifest import CheckpointError, damaged, require_readable_size, size_of
from hushgrad._torch.private import CHECKPOINT_INDEX_NAMES

_INDEX = ".metadata"
# A file system may add others, as macOS and NFS do, and the first release listed those too.
_OWN_FILE = re.compile(r"\.metadata|__[0-9]+_[0-9]+\.distcp")


class _Writer(FileSystemWriter):
    """A writer that leaves out this machine's path to the folder, which torch's own would store."""

    def storage_meta(self) -> Any:
        return dataclasses.replace(super().storage_meta(), checkpoint_id=None)  # type: ignore[type-var]


class _IndexUnpickler(pickle.Unpickler):
    """Builds only the classes that an index has reason to hold."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in CHECKPOINT_INDEX_NAMES.get(module, ())):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """A reader that is given its index, since torch's own unpickles it with no limit on what that may run."""

    def __init__(self, folder: Path, index: Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


def write(folder: Path, tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, int]:
    """Write `tensors` from all processes, and return each file's checksum."""
    _collectively(save, tensors, ranks, storage_writer=_Writer(folder))
    ranks.raise_if_peer_failed()
    names = sorted(file.name for file in folder.iterdir() if _OWN_FILE.fullmatch(file.name))
    checksums = [
        _checksum(folder / name) if index % ranks.size == ranks.rank else 0
        for index, name in enumerate(names)
    ]
    ranks.require_same({"the files in the checkpoint's folder, which all must share": names})
    return dict(zip(names, map(int, ranks.total(checksums)), strict=True))


def open_index(folder: Path, checksums: Mapping[str, int], ranks: Ranks) -> Metadata:
    """Read what tensors the files hold, and check this process's share of them."""
    try:
        sizes = {name: size_of(folder / name) for name in checksums if _OWN_FILE.fullmatch(name)}
        # The index grows with the number of ranks, but each entry is shorter than the part that it describes.
        require_readable_size(folder / _INDEX, sum(size for name, size in sizes.items() if name != _INDEX))
        if _checksum(folder / _INDEX) != checksums.get(_INDEX):
            raise ValueError(f"the checksum of {_INDEX} does not match")
        with (folder / _INDEX).open("rb") as file:
            index: Metadata = _IndexUnpickler(file).load()
        _check_index(index, sizes)
        for name in sorted(sizes)[ranks.rank :: ranks.size]:
            if _checksum(folder / name) != checksums[name]:
                raise ValueError(f"the checksum of {name} does not match")
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(folder.parent, f"{error!s:.300}") from error
    return index


def _check_index(index: Metadata, sizes: Mapping[str, int]) -> None:
    """Raise unless `index` describes just these files: it decides which are opened, and how much memory is taken."""
    ends = dict.fromkeys(sizes.keys() - {_INDEX}, 0)
    for place in index.storage_data.values():
        if place.relative_path not in ends:
            raise ValueError(f"its index names {place.relative_path!r:.80}, which is not one of its files")
        ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
    if odd := [name for name, end in ends.items() if end != sizes[name]]:
        raise ValueError(f"{min(odd)} has {sizes[min(odd)]} bytes, and its index gives it {ends[min(odd)]}")
    entries: Any = index.state_dict_metadata.values()
    if any(
        math.prod(entry.size) != sum(math.prod(chunk.sizes) for chunk in entry.chunks) for entry in entries
    ):
        raise ValueError("its index has a tensor whose parts do not add up")
    needed = sum(abs(math.prod(entry.size)) * entry.properties.dtype.itemsize for entry in entries)
    if needed > sum(ends.values()):
        raise ValueError("its index has tensors that are larger than its files")


def read(folder: Path, index: Metadata, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    """Fill `tensors` in place, however they were sharded when they were written."""
    _collectively(load, tensors, ranks, storage_reader=_Reader(folder, index))


def _collectively(
    action: Callable[..., Any], tensors: dict[str, Tensor], ranks: Ranks, **storage: Any
) -> None:
    ranks.raise_if_peer_failed()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            action(tensors, process_group=ranks.side, no_dist=ranks.side is None, **storage)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        # torch.save hides the disk's own error behind one of its own.
        if action is save and isinstance(fault := cause.__context__ or cause, OSError):
            raise fault from None
        raise CheckpointError(
            f"The checkpoint's tensors failed: {cause}. Check the folder and its disk."
        ) from cause


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
