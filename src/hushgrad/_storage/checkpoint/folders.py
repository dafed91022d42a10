"""The folders of tensors within a checkpoint. Only the one that the manifest names is of any use."""

import contextlib
import errno
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.checkpoint.manifest import FOLDER, CheckpointError

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def new_name() -> str:
    return f"tensors-{secrets.token_hex(8)}"


def remove_unused(path: Path, used: str | None = None) -> None:
    """Delete the folders of tensors but `used`, by default the manifest's. If that cannot be read, all stay."""
    with contextlib.suppress(OSError, CheckpointError):
        folders = [entry for entry in path.iterdir() if re.fullmatch(FOLDER, entry.name)]
        if used is None and manifest.FILE in (entry.name for entry in path.iterdir()):
            used = manifest.read(path).folder
        for folder in folders:
            if folder.name != used:
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a fault of the disk into a refusal."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in _FULL
        raise CheckpointError(
            f"{path} {'has no room for' if is_full else 'cannot hold'} a checkpoint ({error}). "
            + (
                "The previous one is kept until the new one is whole, so free room for two, or give another folder."
                if is_full
                else "Give a writable folder."
            )
        ) from error
