"""Writing a report into the folder of the model that it is about."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hushgrad._core.errors import HushgradError
from hushgrad._privacy.mechanisms import EarlierRun, distinct
from hushgrad._storage.checkpoint import restored_runs, stored_runs
from hushgrad._storage.report.earlier import runs_in_folder
from hushgrad._storage.report.report import FILE, Report

_CONFIG, _CONFIG_KEY = "config.json", "privacy_ledger"
_WEIGHTS = ("*model*.safetensors", "*model*.bin")  # as transformers and PEFT write them


@contextmanager
def beside_model(folder: Path, report: Report) -> Iterator[None]:
    """Write `report` around a block that saves a Hugging Face model: first, so no kill leaves weights without one.

    It is then written again, with the hash of each file of weights. Weights that an earlier save has left in the
    folder count too.
    """
    folder.mkdir(parents=True, exist_ok=True)
    before = _stamps(folder)
    runs_before = list[EarlierRun]()
    with suppress(HushgradError):  # a report that was cut short
        runs_before = runs_in_folder(str(folder)) if before else []
    _write(folder, report._counting(runs_before))
    yield
    files = _stamps(folder)
    if files.items() & before.items():
        report = report._counting(runs_before)
    if (config := folder / _CONFIG).is_file():  # which `from_pretrained` reads wherever the model goes
        content = json.loads(config.read_bytes()) | {_CONFIG_KEY: stored_runs(report._runs_in_weights())}
        config.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    _write(folder, replace(report, _files_sha256={file.name: _sha256(file) for file in files}))


def runs_behind(config: Any) -> list[EarlierRun]:
    """The runs that a Hugging Face model holds, by its configuration or else by the folder that it was loaded from."""
    if (stored := getattr(config, _CONFIG_KEY, None)) is not None:
        return restored_runs(stored, f"The {_CONFIG_KEY} in the model's config")
    folder = getattr(config, "name_or_path", None)
    return runs_in_folder(folder) if isinstance(folder, str) else []


def add_runs(config: Any, runs: list[EarlierRun]) -> None:
    """Note in `config` that the model's weights hold `runs` too, as when an adapter has been merged into them."""
    setattr(config, _CONFIG_KEY, stored_runs(distinct([*runs_behind(config), *runs])))


def _stamps(folder: Path) -> dict[Path, int]:
    files = sorted(file for pattern in _WEIGHTS for file in folder.glob(pattern))
    return {file: file.stat().st_mtime_ns for file in files}


def _write(folder: Path, report: Report) -> None:
    (folder / FILE).with_suffix(".md").write_text(report.markdown(), encoding="utf-8")
    (folder / FILE).write_text(report.json(), encoding="utf-8")


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
