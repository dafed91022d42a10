"""The output folder of `hushgrad synthesize`, and more rows from the model of a table in it."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from hushgrad._cli.jobs import Choice, Folder
from hushgrad._cli.synthesize.columns import Column
from hushgrad._cli.synthesize.model import TableModel
from hushgrad._cli.synthesize.options import RUN_FILE, SYNTHETIC
from hushgrad._core.errors import SettingError

WEIGHTS = "model.safetensors"
_AT_A_TIME = 8192


def folder_at(path: Path) -> Folder:
    return Folder(path, RUN_FILE, 1, _restored)


def _restored(run: dict[str, Any], version: int) -> dict[str, Any]:
    Choice.restored(run)
    if run["task"] == "table":
        columns_of(run)
    return run


def columns_of(run: dict[str, Any]) -> list[Column]:
    return list(map(Column.restored, run["schema"]))


def open_folder(path: Path) -> Folder:
    """The folder of a run that is about to start or to resume."""
    folder = folder_at(path)
    if folder.stored() and (path / SYNTHETIC).exists() and not folder.has_checkpoint:
        raise SettingError(
            f"--output {path} holds a finished run. For more rows at no cost in epsilon, use: hushgrad generate "
            f"--model {path}. For a new run, give another folder."
        )
    return folder


def finished_run(path: Path) -> dict[str, Any]:
    """The settings of the run in the folder `path`."""
    if not (run := folder_at(path).stored()) or not (path / SYNTHETIC).exists():
        raise SettingError(f"--model {path} has no {SYNTHETIC}. Give its synthesize command again, which resumes.")
    return run


def table_rows(
    model: TableModel, columns: Sequence[Column], count: int, rng: random.Random
) -> Iterator[dict[str, str]]:
    """Draw `count` rows, from a model on the CPU."""
    generator, names = torch.Generator().manual_seed(rng.getrandbits(63)), [column.name for column in columns]
    for start in range(0, count, _AT_A_TIME):
        codes = model.sample(min(_AT_A_TIME, count - start), generator).T.tolist()
        cells = [column.decode(drawn, rng) for column, drawn in zip(columns, codes, strict=True)]
        yield from (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))
