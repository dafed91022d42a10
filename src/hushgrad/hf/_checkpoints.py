"""Finds and checks the `checkpoint-N` folder that a private run resumes from."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from hushgrad._storage.checkpoint import CheckpointError, damaged, manifest

STATE = "trainer_state.json"
SCHEDULER = "scheduler.pt"


def find(wanted: str | Path | bool, output_dir: str) -> Path:
    """The folder to resume from. True means the latest that is whole: a kill may have cut a save short."""
    if not isinstance(wanted, bool):
        return _whole(Path(wanted))
    named = [path for path in Path(output_dir).glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(named, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            return _whole(path)
        except CheckpointError as error:
            warnings.warn(
                f"Passing over a checkpoint. {error} Publish no weights from it: ε will not count its steps.",
                stacklevel=3,
            )
    raise CheckpointError(
        f"{output_dir} holds no whole checkpoint of a private run. To start one, leave out resume_from_checkpoint."
    )


def _whole(path: Path) -> Path:
    if not (path / manifest.FILE).is_file():
        raise CheckpointError(
            f"{path} has no {manifest.FILE}, which says how much privacy was spent. Give a checkpoint that "
            "hushgrad.hf wrote to its end, without save_only_model."
        )
    manifest.read(path)
    try:
        TrainerState.load_from_json(str(path / STATE))  # the last file to be written
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, f"{STATE} cannot be read ({error})") from error
    return path


def scheduler_state(path: Path) -> Any:
    try:
        return torch.load(path / SCHEDULER, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise damaged(path, f"{SCHEDULER} cannot be read") from error
