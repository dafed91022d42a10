"""Saving and resuming a run."""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hushgrad._checkpoint import folders, manifest, tensors
from hushgrad._checkpoint.manifest import CheckpointError, Manifest, damaged
from hushgrad._mechanisms import Plan
from hushgrad._report import is_counted, today
from hushgrad._training.hashing import hash_of_state
from hushgrad._training.optimizer_state import load_named_state
from hushgrad._training.step import Step
from hushgrad._training.stored_state import Blanks, Extra, stored_state, weights_of


def save(path: Path, plan: Plan, step: Step, optimizer: Optimizer, extra: Extra) -> None:
    """Tensors go to a new folder, and the manifest then points to it: a kill leaves the old checkpoint whole."""
    layout, ranks = step.layout, step.layout.ranks
    folder, is_new = ranks.share(folders.new_name().encode()).decode(), False
    try:
        with ranks.together(), folders.writing(path):
            found: dict[str, Tensor] = {}
            weights = weights_of(layout)
            state = stored_state(weights, layout, optimizer, extra, found)
            if ranks.rank == 0:
                is_new = not path.exists()
                folders.remove_unused(path)  # those of saves that were killed may be what fills the disk
            ranks.raise_if_peer_failed()
            (path / folder).mkdir(parents=True, exist_ok=True)
            checksums = tensors.write(path / folder, found, ranks)
            # Shards must all pass through one rank to be hashed, which is too slow for any checkpoint but the last.
            is_last = step.number == step.limit
            digest = (
                hash_of_state(weights, ranks if is_last else None) if is_last or ranks.rank == 0 else None
            )
            if ranks.rank == 0:
                saved = Manifest(plan, step.rule_settings, step.ledger, step.bound, state, folder, checksums)
                manifest.write(path, replace(saved, date=today(), weights_sha256=digest))
                folders.remove_unused(path, folder)
    except BaseException:
        if ranks.rank == 0:
            folders.remove_unused(path)
        if is_new:
            with suppress(OSError):
                path.rmdir()
        raise


def load(path: Path, plan: Plan, step: Step, optimizer: Optimizer, extra: Extra) -> Plan:
    """Read and check everything on every process, and only then change anything. Returns the plan in force.

    The checkpoint of an earlier run gives only a start: its weights, and its bound if the rule is the same.
    """
    layout, ranks = step.layout, step.layout.ranks
    with ranks.together():
        saved = manifest.read(path)
        ranks.require_same({"the checkpoint": saved.folder, "the names in extra": sorted(extra)})
        is_start = bool(plan.earlier) and is_counted(path, plan.earlier)
        if not is_start:
            _require_plan(saved, plan, step.rule_settings)
        index = tensors.open_index(path / saved.folder, saved.checksums, ranks)
        blanks = Blanks(path, index, saved.state)
        try:
            weights = blanks.weights(layout)
            packed = None if is_start else blanks.optimizer(layout, optimizer)
            others = {} if is_start else {name: blanks.extra(name, own) for name, own in extra.items()}
            left_out = [] if is_start else sorted(saved.state.get("extra", {}).keys() - extra.keys())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(path, f"its state cannot be read ({error!r:.200})") from error
        if left_out:
            warnings.warn(
                f"The checkpoint also holds {left_out[0]!r}, which is not restored. Give it to load() in extra.",
                stacklevel=3,
            )
        tensors.read(path / saved.folder, index, blanks.made, ranks)
    with ranks.together():  # first, so that one that raises leaves the run itself as it was
        for name, state in others.items():
            extra[name].load_state_dict(state)
    with ranks.together():
        step.is_half_loaded |= not is_start
        if packed:
            load_named_state(optimizer, layout.parameters(), packed)
        layout.module.load_state_dict(weights)
        if not is_start:
            step.resume(saved.ledger, saved.bound)
            step.is_half_loaded = False
        elif saved.clipping == step.rule_settings:
            step.bound = saved.bound
    return plan if is_start else saved.plan


def _require_plan(saved: Manifest, plan: Plan, clipping: dict[str, Any]) -> None:
    if plan.target_epsilon is not None and (
        plan.is_correlated or abs(saved.plan.noise_multiplier / plan.noise_multiplier - 1) < 0.01
    ):
        # The run keeps its own noise. Another version of the accountant may calibrate a little differently, and
        # `fit_budget` may have raised it.
        plan = replace(plan, noise_multiplier=saved.plan.noise_multiplier)
    theirs, ours = _settings(saved.plan, saved.clipping), _settings(plan, clipping)
    if differences := [
        f"{name} {theirs[name]} against {ours[name]}" for name in ours if theirs[name] != ours[name]
    ]:
        raise CheckpointError(
            f"The checkpoint's plan differs from this trainer's: {'; '.join(differences)}. "
            "Build the trainer with the settings of the saved run. To go on from it under a new plan, give it as "
            "earlier= too."
        )
    if _names(saved.plan) != _names(plan):
        raise CheckpointError(
            "The checkpoint counts other earlier runs than this trainer, though their settings are the same. Give "
            "earlier= as in the saved run. To count them all, give the checkpoint as earlier= too."
        )


def _names(plan: Plan) -> list[list[tuple[str, int]]]:
    return sorted(sorted(run.lineage.items()) for run in plan.earlier)


def _settings(plan: Plan, clipping: dict[str, Any]) -> dict[str, Any]:
    earlier = sorted(map(tuple, plan.earlier_history))
    return {**manifest.stored_plan(plan), "earlier": earlier, "clipping": clipping}
