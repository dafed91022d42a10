"""The output folder: which run it holds, and the model, the report and the card at the end."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hushgrad._cli.files import TASKS, folded
from hushgrad._cli.jobs import Choice, Folder
from hushgrad._core.errors import SettingError
from hushgrad._storage.report import Report, beside_model, saved_report
from hushgrad._training.adapters import public_name

_CARD = "README.md"  # it comes last, and marks the run as finished


def folder_at(path: Path) -> Folder:
    return Folder(path, "finetune.json", 2, _restored)


def model_identity(model: str) -> dict[str, Any]:
    """The base model as it is published. A local path may hold a user's name, so only its digest is given."""
    digest = hashlib.sha256(os.fsencode(model)).hexdigest()[:16] if os.path.isabs(model) else None
    return {"model": public_name(model), "model_path_digest": digest}


def _restored(run: dict[str, Any], version: int) -> dict[str, Any]:
    if version == 1:  # its size is exact, and its columns, spelt as in the file, cannot be compared
        person = run.pop("columns").get("person")
        run |= model_identity(run["model"]) | {"selection": None, "person_column": person and folded(person)}
    run, selection = {"head": None, "bits": None, "pairs": False} | run, Choice.restored(run).selection
    is_paid = math.isinf(float(run["epsilon"])) or (selection and selection.head_noise)
    if run["task"] not in TASKS or run["head"] not in ((None, "first", "only") if is_paid else (None,)):
        raise ValueError("its task or its head is not one that a run could have")
    return run


def finished_run(model: str) -> dict[str, Any] | None:
    """The settings of the run that made the model, if `hushgrad finetune` did."""
    run = folder_at(Path(model)).stored()
    if run and not Path(model, _CARD).exists():
        raise SettingError(f"--model {model} holds an unfinished run. Give its finetune command again.")
    return run


@contextmanager
def writing(folder: Folder) -> Iterator[None]:
    """Leave the run unfinished, and say so, if the disk fails within the block."""
    card = folder.path / _CARD
    try:
        card.unlink(missing_ok=True)  # PEFT would edit it
        yield
    except Exception as error:
        # safetensors and tokenizers pass on the disk's errors as text.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        with suppress(OSError):
            card.unlink()
        raise SettingError(
            f"The model could not be saved in {folder.path} ({error}). Its training is safe in the checkpoint: make "
            "room, and the same command resumes and saves it, at no further cost in epsilon."
        ) from None


def write(
    folder: Folder, model: Any, tokenizer: Any, run: Mapping[str, Any], report: Report, pipeline: str | None
) -> None:
    """Save the model, the tokenizer, the report and the card."""
    with beside_model(folder.path, report):
        model.save_pretrained(folder.path)
        (folder.path / _CARD).unlink(missing_ok=True)  # PEFT's own
    tokenizer.save_pretrained(folder.path)
    report = saved_report(folder.path) or report  # it now has the files' hashes
    folder.write(_CARD, _card(run, report, hasattr(model, "peft_config"), pipeline))


def _card(run: Mapping[str, Any], report: Report, is_adapter: bool, pipeline: str | None) -> str:
    """The model card. Users' words stand only in JSON strings, in the header or an indented block, and stay text."""
    is_private = math.isfinite(report.epsilon)
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": pipeline,
        "tags": ["differential-privacy" if is_private else "not-private", "hushgrad"],
        "base_model": None if run["model_path_digest"] else run["model"],
    }
    use = (
        f'from transformers import pipeline\n\n    model = pipeline("{pipeline}", "THIS_FOLDER")'
        if pipeline
        else "from transformers import AutoModelForSeq2SeqLM\n\n"
        '    model = AutoModelForSeq2SeqLM.from_pretrained("THIS_FOLDER")'
    )
    blocks = [
        "\n".join(
            ["---", *(f"{name}: {json.dumps(value)}" for name, value in header.items() if value), "---"]
        ),
        "# A model fine-tuned with differential privacy"
        if is_private
        else "# NOT PRIVATE: a model fine-tuned without noise\n\nProtect it as you do the data.",
        f"`hushgrad finetune` made this {'LoRA adapter' if is_adapter else 'model'}. To use it:",
        f"    {use}",
        "Its settings were:",
        "\n".join(f"    {name}: {json.dumps(value)}" for name, value in run.items()),
        report.markdown(),
    ]
    return "\n\n".join(blocks)
