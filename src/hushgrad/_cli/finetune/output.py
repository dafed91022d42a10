"""The output folder: which run it holds, and the model, the report and the card at the end."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from hushgrad._cli.finetune.choice import Choice
from hushgrad._core.errors import SettingError
from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.report import CHECKPOINT_FOLDER, REPORT_FILE, Report, beside_model, saved_report
from hushgrad._training.adapters import public_name

_RUN, _LOCK, _PARTIAL = "finetune.json", ".lock", ".partial"
_FORMAT = 2


def model_identity(model: str) -> dict[str, Any]:
    """The base model as it is published. A local path may hold a user's name, so only its digest is given."""
    digest = hashlib.sha256(os.fsencode(model)).hexdigest()[:16] if os.path.isabs(model) else None
    return {"model": public_name(model), "model_path_digest": digest}


def _from_format_1(run: dict[str, Any]) -> dict[str, Any]:
    """Migrate a run of format 1. Its size is exact, and its columns, spelt as in the file, cannot be compared."""
    del run["columns"]
    return run | model_identity(run["model"]) | {"selection": None}


def stored_run(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in `folder`. They hold no digest of the data, which would tell who is in it."""
    file = folder / _RUN
    if not file.is_file():
        return None
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] <= _FORMAT:
            run = dict(stored["run"]) if stored["format"] == _FORMAT else _from_format_1(stored["run"])
            Choice.restored(run)
            return run
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise SettingError(f"{file} is damaged. Restore it from a copy, or give another folder.") from None
    raise SettingError(
        f"{file} has format {stored['format']}, and this hushgrad reads {_FORMAT}. Upgrade hushgrad."
    )


def check(folder: Path, run: Mapping[str, Any]) -> None:
    """Refuse a folder that is neither new nor this run's."""
    if (stored := stored_run(folder)) is None:
        if folder.is_file() or {path.name for path in folder.glob("*")} - {_LOCK, _PARTIAL}:
            raise SettingError(f"--output {folder} holds other files. Give a new or an empty folder.")
    elif differences := [
        f"{k} {stored.get(k)!r} there and {v!r} here" for k, v in run.items() if stored.get(k, v) != v
    ]:
        raise SettingError(
            f"--output {folder} holds another run: {'; '.join(differences[:3])}. To resume it, give the same "
            "command as before; for a new run, give another folder."
        )
    elif (folder / REPORT_FILE).exists() and not (folder / CHECKPOINT_FOLDER / manifest.FILE).exists():
        raise SettingError(
            f"--output {folder} holds a finished run without its checkpoint. Training again would spend epsilon again, "
            f"and replace the model. To go on from it, give --model {folder}, a larger --epsilon and another --output."
        )


@contextmanager
def claimed(folder: Path, run: Mapping[str, Any]) -> Iterator[None]:
    """Lock the folder for this run. Two commands that went on from one checkpoint would each spend the rest of ε."""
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
        check(folder, run)
        try:
            _write_whole(folder / _RUN, json.dumps({"format": _FORMAT, "run": run}, indent=2))
        except OSError as error:
            raise SettingError(
                f"--output {folder} cannot be written ({error.strerror}). Make room, or give another folder."
            ) from None
        yield


def write(folder: Path, model: Any, tokenizer: Any, run: Mapping[str, Any], report: Report) -> None:
    """Save the model, the tokenizer, the report and the card. The card comes last, and marks the run as finished."""
    try:
        (folder / "README.md").unlink(missing_ok=True)  # PEFT would edit it
        with beside_model(folder, report):
            model.save_pretrained(folder)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's own
        tokenizer.save_pretrained(folder)
        report = saved_report(folder) or report  # it now has the files' hashes
        _write_whole(folder / "README.md", _card(run, report, hasattr(model, "peft_config")))
    except Exception as error:
        # safetensors and tokenizers pass on the disk's errors as text.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        with suppress(OSError):
            (folder / "README.md").unlink()
        raise SettingError(
            f"The model could not be saved in {folder} ({error}). Its training is safe in the checkpoint: make "
            "room, and the same command resumes and saves it, at no further cost in epsilon."
        ) from None


def _write_whole(file: Path, text: str) -> None:
    file.with_name(_PARTIAL).write_text(text, encoding="utf-8")
    os.replace(file.with_name(_PARTIAL), file)


def _card(run: Mapping[str, Any], report: Report, is_adapter: bool) -> str:
    """The model card. Users' words stand only in JSON strings, in the header or an indented block, and stay text."""
    pipeline = "text-classification" if run["task"] == "classification" else "text-generation"
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": pipeline,
        "tags": ["differential-privacy", "hushgrad"],
    } | ({} if run["model_path_digest"] else {"base_model": run["model"]})
    blocks = [
        "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in header.items()), "---"]),
        "# A model fine-tuned with differential privacy",
        f"`hushgrad finetune` made this {'LoRA adapter' if is_adapter else 'model'}. To use it:",
        f'    from transformers import pipeline\n\n    model = pipeline("{pipeline}", "THIS_FOLDER")',
        "Its settings were:",
        "\n".join(f"    {name}: {json.dumps(value)}" for name, value in run.items()),
        report.markdown(),
    ]
    return "\n\n".join(blocks)
