"""A job's output folder: which run it holds, and the lock on it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from hushgrad._core.errors import SettingError
from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.report import CHECKPOINT_FOLDER, REPORT_FILE

_LOCK, _PARTIAL = ".lock", ".partial"


@dataclass(frozen=True)
class Folder:
    """The folder at `path`, whose run is described by a JSON `file` of the given `format`.

    `restore` takes a stored run and its format, and returns the run in the newest format. It raises ValueError,
    KeyError or TypeError on damage.
    """

    path: Path
    file: str
    format: int
    restore: Callable[[dict[str, Any], int], dict[str, Any]]

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT_FOLDER

    @property
    def has_checkpoint(self) -> bool:
        return (self.checkpoint / manifest.FILE).exists()

    def stored(self) -> dict[str, Any] | None:
        """The settings of the run. They hold no digest of the data, which would tell who is in it."""
        file = self.path / self.file
        if not file.is_file():
            return None
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] <= self.format:
                return self.restore(dict(stored["run"]), stored["format"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise SettingError(
                f"{file} is damaged. Restore it from a copy, or give another folder."
            ) from None
        raise SettingError(
            f"{file} has format {stored['format']}, and this hushgrad reads {self.format}. Upgrade hushgrad."
        )

    def check(self, run: Mapping[str, Any]) -> None:
        """Refuse a folder that is neither new nor this run's."""
        folder = self.path
        if (stored := self.stored()) is None:
            if folder.is_file() or {path.name for path in folder.glob("*")} - {_LOCK, _PARTIAL}:
                raise SettingError(f"--output {folder} holds other files. Give a new or an empty folder.")
        elif differences := [
            f"{k} {stored.get(k)!r} there and {v!r} here" for k, v in run.items() if stored.get(k, v) != v
        ]:
            raise SettingError(
                f"--output {folder} holds another run: {'; '.join(differences[:3])}. To resume it, give the same "
                "command as before; for a new run, give another folder."
            )
        elif (folder / REPORT_FILE).exists() and not self.has_checkpoint:
            raise SettingError(
                f"--output {folder} holds a finished run without its checkpoint. Training again would spend epsilon "
                f"again, and replace the model. To go on from it, give --model {folder}, a larger --epsilon and "
                "another --output."
            )

    @contextmanager
    def claimed(self, run: Mapping[str, Any]) -> Iterator[None]:
        """Lock the folder for this run. Two commands on one checkpoint would each spend the rest of ε."""
        folder = self.path
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise SettingError(
                f"--output {folder} is in use by another command. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise SettingError(
                f"--output {folder} cannot be written ({error.strerror}). Give another folder."
            ) from None
        with lock:
            self.check(run)
            try:
                self.write(self.file, json.dumps({"format": self.format, "run": run}, indent=2))
            except OSError as error:
                raise SettingError(
                    f"--output {folder} cannot be written ({error.strerror}). Make room, or give another folder."
                ) from None
            yield

    def write(self, name: str, text: str) -> None:
        """Write a file whole, or not at all."""
        (self.path / _PARTIAL).write_text(text, encoding="utf-8")
        os.replace(self.path / _PARTIAL, self.path / name)
