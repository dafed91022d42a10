"""Saving and resuming a run."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hushgrad._privacy.mechanisms import EarlierRun, Plan, distinct
from hushgrad._storage.checkpoint import folders, manifest, restored_stretches, stored_plan, tensors
from hushgrad._storage.checkpoint.manifest import CheckpointError, Manifest, damaged
from hushgrad._storage.report import is_counted, ledgers_beside, today
from hushgrad._training.adapters import frozen_base
from hushgrad._training.hashing import hash_of_state
from hushgrad._training.optimizer_state import load_named_state
from hushgrad._training.step import Step
from hushgrad._training.stored_state import Blanks, Extra, stored_state, weights_of


def save(path: Path, plan: Plan, step: Step, optimizer: Optimizer, extra: Extra) -> None:
    """Write a checkpoint. Tensors go to a new folder before the manifest names it, so a kill spares the old one."""
    strategy, ranks = step.strategy, step.strategy.ranks
    folder = ranks.share(folders.new_name().encode()).decode()
    is_new = False
    try:
        with ranks.together(), folders.writing(path):
            found: dict[str, Tensor] = {}
            weights = weights_of(strategy)
            state = stored_state(weights, strategy, optimizer, extra, found)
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
                saved = Manifest(
                    plan, step.rule_settings, step.ledger, step.clipping_norm, state, folder, checksums
                )
                manifest.write(path, replace(saved, date=today(), weights_sha256=digest))
                folders.remove_unused(path, folder)
    except BaseException:
        if ranks.rank == 0:
            folders.remove_unused(path)
        if is_new:
            with suppress(OSError):
                path.rmdir()
        raise


def load(
    path: Path, plan: Plan, step: Step, optimizer: Optimizer, extra: Extra, given: Sequence[EarlierRun]
) -> Plan:
    """Load a checkpoint, and return the plan in force. Nothing changes until every process has checked it all.

    The checkpoint of a run that was `given` as earlier is only a start: its weights, and its C if the rule is the
    same. Any other brings its own earlier runs, in place of those that the weights held.
    """
    strategy, ranks = step.strategy, step.strategy.ranks
    with ranks.together():
        saved = manifest.read(path)
        ranks.require_same({"the checkpoint": saved.folder, "the names in extra": sorted(extra)})
        is_start = bool(given) and is_counted(path, given)
        if not is_start:
            _require_plan(saved, plan, step.rule_settings, given)
            _keep_charged(saved, path, plan, step)
        index = tensors.open_index(path / saved.folder, saved.checksums, ranks)
        blanks = Blanks(path, index, saved.state)
        try:
            weights = blanks.weights(strategy)
            packed = None if is_start else blanks.optimizer(strategy, optimizer)
            others = (
                {} if is_start else {name: blanks.extra(name, stateful) for name, stateful in extra.items()}
            )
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
            load_named_state(optimizer, strategy.parameters(), packed)
        strategy.module.load_state_dict(weights)
        if not is_start:
            step.earlier_steps = saved.plan.earlier_steps
            step.resume(saved.ledger, saved.bound)
            step.is_half_loaded = False
        elif saved.clipping == step.rule_settings:
            step.clipping_norm = saved.bound
    if is_start:
        return plan
    earlier = saved.plan.earlier
    # The checkpoint may have left the frozen base out, and so have left its runs in the weights.
    if frozen_base(strategy.module):
        earlier = distinct(
            [*earlier, *(run for run in plan.earlier if run.lineage.keys().isdisjoint(step.ledger.lineage))]
        )
    return replace(saved.plan, earlier=earlier, true_size=plan.true_size)


def _keep_charged(saved: Manifest, path: Path, plan: Plan, step: Step) -> None:
    """Keep charged the run's later steps, if this trainer, its model or a folder beside the checkpoint has them.

    The same seed takes them again with the same noise, which tells nothing new.
    """
    ledger, ranks = saved.ledger, step.strategy.ranks
    if step.repeats(ledger, saved.plan.earlier_steps):
        return
    for run in (*plan.earlier, *plan.on_other_data):
        ledger.keep_charged(run.lineage, run.phases, {})
    others = [step.ledger]
    if ranks.rank == 0:
        others += ledgers_beside(path)
    for other in others:
        ledger.keep_charged(other.lineage, other.phases, other.abandoned)
    ledger.abandoned = restored_stretches(json.loads(str(ranks.first(json.dumps(ledger.abandoned)))))


def _require_plan(saved: Manifest, plan: Plan, clipping: dict[str, Any], given: Sequence[EarlierRun]) -> None:
    # With a target, the run keeps its own noise: that depends on the runs before it, and on the accountant's version.
    kept = {"earlier", "on_other_data", "noise_multiplier" if plan.target_epsilon else ""}
    theirs = stored_plan(saved.plan) | {"clipping": saved.clipping}
    ours = stored_plan(plan) | {"clipping": clipping}
    if differences := [
        f"{name} {theirs[name]} against {ours[name]}"
        for name in ours
        if name not in kept and theirs[name] != ours[name]
    ]:
        raise CheckpointError(
            f"The checkpoint's plan differs from this trainer's: {'; '.join(differences)}. "
            "Build the trainer with the settings of the saved run. To go on from it under a new plan, give it as "
            "earlier= too."
        )
    if not all(any(_is_same(run, other) for other in saved.plan.earlier) for run in given):
        raise CheckpointError(
            "This trainer counts other earlier runs than the checkpoint does, or one of them has gone on since. Give "
            "earlier= as in the saved run. To count them all, give the checkpoint as earlier= too; or, to a command, "
            "add its folder to --earlier and give a new --output."
        )


def _is_same(run: EarlierRun, other: EarlierRun) -> bool:
    """Whether both are one run. A report from before runs had names is known by its phases."""
    return other.covers(run) or (run.lineage, run.spending) == (other.lineage, other.spending)
