"""The output folder of `hushgrad synthesize`: which run it holds, and the synthetic file."""

import json
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from hushgrad._cli.files import write_rows
from hushgrad._cli.job_options import JobOptions
from hushgrad._cli.jobs import Choice, Folder, spent
from hushgrad._cli.synthesize.columns import Column
from hushgrad._cli.synthesize.model import TableModel
from hushgrad._cli.synthesize.options import RUN_FILE, SYNTHETIC
from hushgrad._core import notes
from hushgrad._core.errors import SettingError, check_count, check_number
from hushgrad._privacy.mechanisms import new_secret
from hushgrad._storage.report import REPORT_FILE, Report

WEIGHTS = "model.safetensors"
_AT_A_TIME = 8192


def folder_at(path: Path) -> Folder:
    return Folder(path, RUN_FILE, 2, _restored)


def _restored(run: dict[str, Any], version: int) -> dict[str, Any]:
    selection, is_table = Choice.restored(run).selection, run["task"] == "table"
    is_paid = selection and (selection.label_noise if is_table else selection.head_noise)
    if not (is_paid or math.isinf(float(run["epsilon"]))):
        raise ValueError("its counts are not charged")
    check_count("rows", run["rows"])
    if is_table:
        columns_of(run)
        return run
    if version == 1:  # it released no counts of tokens
        run |= {"token_counts": {label: {} for label in run["label_counts"]}, "token_noise": 1.0}
    check_number("token_noise", run["token_noise"])
    check_count("max_length", run["max_length"], low=4)
    if not run["label_counts"] or set(run["columns"]) != {"text", "label"}:
        raise ValueError("it lacks its labels or a column")
    for label, count in dict(run["label_counts"]).items():
        check_count(label, count)
        for token, noised in dict(run["token_counts"][label]).items():
            check_number(token, noised)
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
        raise SettingError(
            f"--model {path} has no {SYNTHETIC}. Give its synthesize command again, which resumes."
        )
    return run


def finish(
    options: JobOptions,
    report: Report,
    names: Sequence[str],
    rows: Callable[[random.Random], Iterator[dict[str, str]]],
) -> None:
    """Write the synthetic file, once the model and the report are there. It marks the run as finished."""
    folder = options.output
    # The path stays on this machine, for `evaluate`.
    note = {"format": 1, "path": os.path.abspath(options.data), "encoding": options.encoding}
    notes.write("tables", _name(folder), note)
    if (file := folder / SYNTHETIC).exists():
        print(f"kept {file} as it was: {spent(report)}. If the rows have changed, give another --output.")
    else:
        write_rows(file, names, rows(random.Random(new_secret(options.seed, " for rows"))))
        print(f"wrote {file}: {spent(report)}")


def training_file(folder: Path) -> tuple[Path, str | None] | None:
    """The path and the encoding of the file that the run in `folder` read, if this machine still has it."""
    note = notes.read("tables", _name(folder))
    return (Path(note["path"]), note["encoding"]) if note and os.path.exists(note["path"]) else None


def _name(folder: Path) -> str:
    return str(json.loads((folder / REPORT_FILE).read_bytes())["weights_sha256"])


def table_rows(
    model: TableModel, columns: Sequence[Column], count: int, rng: random.Random
) -> Iterator[dict[str, str]]:
    """Draw `count` rows, from a model on the CPU."""
    generator, names = torch.Generator().manual_seed(rng.getrandbits(63)), [column.name for column in columns]
    for start in range(0, count, _AT_A_TIME):
        codes = model.sample(_AT_A_TIME, generator)[: count - start].T.tolist()
        cells = [column.decode(drawn, rng) for column, drawn in zip(columns, codes, strict=True)]
        yield from (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))
