"""Checkpoints in Opacus's form: one file, written with torch.save."""

import os
import pickle
import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hushgrad._distributed import sharded_modules
from hushgrad._storage.checkpoint import CheckpointError
from hushgrad.opacus._accountant import Accountant, read_state
from hushgrad.opacus._carried import with_ledger
from hushgrad.opacus._layer_states import has_opacus_layers, to_opacus_order, to_torch_order, with_torch_keys

# From 2 on, the optimizer's state for recurrent and attention layers is in Opacus's order.
FORMAT = 3
File: TypeAlias = str | os.PathLike[str] | IO[bytes]
_MODULE, _ACCOUNTANT, _HEADER = "module_state_dict", "privacy_accountant_state_dict", "hushgrad"
_OPTIMIZER = "optimizer_state_dict"


def _shard(module: nn.Module) -> list[int] | None:
    """[rank, ranks] if the model is sharded."""
    sharded = sharded_modules(module)
    for inner in sharded:
        inner.reshard()
    return [dist.get_rank(), dist.get_world_size()] if sharded else None


def save(
    path: File,
    module: nn.Module,
    accountant: Accountant,
    components: Mapping[str, Any],
    extra: Mapping[str, Any],
    state_options: Mapping[str, Any],
    save_options: Mapping[str, Any],
) -> None:
    """Write the checkpoint, atomically if `path` names a file. `components` are the optimizer and the schedulers."""
    content = {
        **extra,
        _HEADER: {"format": FORMAT, "shard": _shard(module)},
        _MODULE: module.state_dict(**state_options),
        _ACCOUNTANT: accountant.state_dict(),
        **{
            f"{name}_state_dict": component.state_dict()
            for name, component in components.items()
            if component is not None
        },
    }
    if components["optimizer"] is not None and has_opacus_layers(module):
        content[_OPTIMIZER] = to_opacus_order(module, components["optimizer"], content[_OPTIMIZER])
    if not isinstance(path, str | os.PathLike):
        torch.save(content, path, **save_options)
        return
    draft = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            torch.save(content, file, **save_options)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written ({error}). Give a file in a writable folder."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def load(
    path: File,
    module: nn.Module,
    accountant: Accountant,
    components: Mapping[str, Any],
    state_options: Mapping[str, Any],
    load_options: Mapping[str, Any],
) -> dict[str, Any]:
    """Load a checkpoint, and return the rest of its content. The weights and the ledger change last, after checks."""
    content = _read(path, load_options)
    header = content.pop(_HEADER, {"format": FORMAT, "shard": _shard(module)})
    if header["format"] > FORMAT:
        raise CheckpointError(
            f"The checkpoint has format {header['format']}, and this hushgrad reads up to {FORMAT}. Upgrade hushgrad."
        )
    if header["shard"] != _shard(module):
        raise CheckpointError(
            f"The checkpoint holds the shard of [rank, ranks] = {header['shard']}, and this process needs "
            f"{_shard(module)}. Under FSDP2, save and load one file for each rank, on the same number of ranks."
        )
    saved, current = (with_torch_keys(module, state) for state in (content[_MODULE], module.state_dict()))
    _require_fit(saved, current, state_options.get("strict", True))
    read_state(content[_ACCOUNTANT])
    for name, component in components.items():
        state = content.pop(f"{name}_state_dict", None)
        if component is not None and state:
            try:
                if name == "optimizer":
                    is_reordered = header["format"] >= 2 and has_opacus_layers(module)
                    state = to_torch_order(module, component, state) if is_reordered else state
                    state = with_ledger(state, accountant)  # the file's own is loaded below
                component.load_state_dict(state)
            except (ValueError, KeyError) as error:
                raise CheckpointError(
                    f"The checkpoint does not fit this {name} ({error}). Build it as in the saved run."
                ) from error
        elif component is not None:
            warnings.warn(f"The checkpoint has no state for {name}, which stays as it is.", stacklevel=3)
        elif state:
            warnings.warn(f"The checkpoint's state for {name} is not loaded: give {name}=.", stacklevel=3)
    accountant.load_state_dict(content[_ACCOUNTANT])
    module.load_state_dict(content[_MODULE], **state_options)
    return content


def _read(path: File, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        content = torch.load(path, **{"weights_only": True, **options})
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "The checkpoint is damaged, or holds objects that run code on loading. If you trust the file, give "
            'torch_load_kwargs={"weights_only": False}.'
        ) from error
    except (OSError, EOFError, RuntimeError, KeyError, IndexError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({error}). Give a file that save_checkpoint wrote."
        ) from error
    if not isinstance(content, dict) or not {_MODULE, _ACCOUNTANT} <= content.keys():
        raise CheckpointError(
            f"{path} has no {_MODULE} or no {_ACCOUNTANT}. Give a file that save_checkpoint wrote."
        )
    return content


def _require_fit(saved: Mapping[str, Any], current: Mapping[str, Any], strict: bool) -> None:
    causes = [f"only one of them has {key!r}" for key in sorted(saved.keys() ^ current.keys()) if strict]
    causes += [
        f"{key!r} has shape {list(saved[key].shape)} there and {list(value.shape)} here"
        for key, value in current.items()
        if isinstance(value, Tensor)
        and isinstance(saved.get(key), Tensor)
        and saved[key].shape != value.shape
    ]
    if causes:
        raise CheckpointError(
            f"The checkpoint does not fit this module: {causes[0]}. Build and wrap it as in the saved run."
        )
