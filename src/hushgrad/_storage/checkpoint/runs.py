"""Runs, plans and ledgers as JSON. Every key is spelt out, so that renaming a field cannot change a format.

A function that restores one raises ValueError, KeyError or TypeError on damage.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from hushgrad._core.errors import SettingError, check_count, check_number
from hushgrad._privacy.accounting import Phase, Spending, tally
from hushgrad._privacy.mechanisms import (
    BACKENDS,
    LASTING_CAUTIONS,
    CorrelatedNoise,
    EarlierRun,
    Ledger,
    Plan,
    PrivateLoss,
    Selection,
    Stretch,
)

_RUNS_FORMAT = 1


def stored_runs(runs: Iterable[EarlierRun]) -> dict[str, Any]:
    """The form in which runs travel with weights."""
    return {"format": _RUNS_FORMAT, "runs": list(map(stored_run, runs))}


def restored_runs(content: Any, source: str) -> list[EarlierRun]:
    try:
        if content["format"] <= _RUNS_FORMAT:
            return list(map(restored_run, content["runs"]))
    except (ValueError, KeyError, TypeError) as error:
        raise SettingError(
            f"{source} is damaged ({error!r:.200}). Remove it, and give the model's report as earlier=."
        ) from error
    raise SettingError(f"{source} has format {content['format']}, which is too new. Upgrade hushgrad.")


def stored_run(run: EarlierRun) -> dict[str, Any]:
    """Return a run as JSON. A report has the same keys at its top level."""
    beside = run.beside_steps
    return {
        "phases": _stored_phases(run.phases),
        "steps": run.steps,
        "unit": run.unit,
        "lineage": dict(run.lineage),
        "cautions": list(run.cautions),
        "date": run.date,
        "weights_sha256": run.weights_sha256,
        "beside_steps": {
            "phases": _stored_phases(beside.phases),
            "epsilon": beside.epsilon,
            "delta": beside.delta,
        },
    }


def restored_run(content: Mapping[str, Any]) -> EarlierRun:
    """Read a run from JSON. Older formats have only some of the keys."""
    phases = _restored_phases(content["phases"])
    steps, charged = check_count("steps", content["steps"], low=0), sum(phase.steps for phase in phases)
    cautions = tuple(name for name in LASTING_CAUTIONS if name in content["cautions"])
    if charged != steps and not ("correlated_noise" in cautions and 0 < charged < steps):
        raise ValueError(f"its phases hold {charged} of its {steps} steps")
    beside = content.get("beside_steps", {"phases": [], "epsilon": 0.0, "delta": 0.0})
    return EarlierRun(
        phases,
        steps,
        matching("unit", content["unit"], "item|person"),
        _checked_lineage(content.get("lineage", {}), steps),
        cautions,
        *checked_stamp(content),
        Spending(_restored_phases(beside["phases"]), _amount(beside, "epsilon"), _amount(beside, "delta")),
    )


def _stored_phases(phases: Iterable[Phase]) -> list[dict[str, Any]]:
    return [{"noise_multiplier": sigma, "sample_rate": rate, "steps": steps} for sigma, rate, steps in phases]


def _restored_phases(stored: Iterable[Mapping[str, Any]]) -> tuple[Phase, ...]:
    phases = tuple(Phase(phase["noise_multiplier"], phase["sample_rate"], phase["steps"]) for phase in stored)
    tally(phases)
    return phases


def stored_plan(plan: Plan) -> dict[str, Any]:
    loss, selection = plan.private_loss, plan.selection
    return {
        "dataset_size": plan.dataset_size,
        "batch_size": plan.batch_size,
        "steps": plan.steps,
        "noise_multiplier": plan.noise_multiplier,
        "delta": plan.delta,
        "target_epsilon": plan.target_epsilon,
        "rows_per_person": plan.rows_per_person,
        "groups": plan.groups,
        "decay": plan.decay,
        "private_loss": loss and {"max_loss": loss.max_loss, "share": loss.share},
        "selection": selection and stored_selection(selection),
        "earlier": list(map(stored_run, plan.earlier)),
        "on_other_data": list(map(stored_run, plan.on_other_data)),
    }


def restored_plan(plan: Mapping[str, Any]) -> Plan:
    loss, selection, rows, target = (
        plan[key] for key in ("private_loss", "selection", "rows_per_person", "target_epsilon")
    )
    CorrelatedNoise(check_count("groups", plan["groups"]), _amount(plan, "decay"))
    return Plan(
        dataset_size=check_count("dataset_size", plan["dataset_size"]),
        batch_size=check_count("batch_size", plan["batch_size"]),
        steps=check_count("steps", plan["steps"], low=0),
        noise_multiplier=_amount(plan, "noise_multiplier"),
        delta=check_number("delta", plan["delta"], high=1.0),
        target_epsilon=None if target is None else check_number("target_epsilon", target),
        rows_per_person=None if rows is None else check_count("rows_per_person", rows),
        groups=plan["groups"],
        decay=plan["decay"],
        private_loss=loss and PrivateLoss(loss["max_loss"], loss["share"]),
        selection=selection and restored_selection(selection),
        earlier=tuple(map(restored_run, plan["earlier"])),
        on_other_data=tuple(map(restored_run, plan["on_other_data"])),
    )


def stored_selection(selection: Selection) -> dict[str, float]:
    return {
        "size_epsilon": selection.size_epsilon,
        "label_noise": selection.label_noise,
        "label_delta": selection.label_delta,
        "head_noise": selection.head_noise,
    }


def restored_selection(stored: Mapping[str, Any]) -> Selection:
    keys = ("size_epsilon", "label_noise", "label_delta", "head_noise")
    return Selection(*(_amount(stored, key) for key in keys))


def stored_ledger(ledger: Ledger) -> dict[str, Any]:
    return {
        "phases": list(map(list, ledger.phases)),
        "bounds": ledger.bounds,
        "seeded": ledger.seeded,
        "lazy_noise": ledger.lazy_noise,
        "losses": ledger.losses,
        "lineage": ledger.lineage,
        "abandoned": ledger.abandoned,
        "prepaid_steps": ledger.prepaid_steps,
        "restarts": ledger.restarts,
        "seed_fingerprint": ledger.seed_fingerprint,
        "backends": ledger.backends,
        "distributed": ledger.distributed,
    }


def restored_ledger(stored: Mapping[str, Any]) -> Ledger:
    fingerprint = stored["seed_fingerprint"]
    ledger = Ledger(
        phases=[Phase(*phase) for phase in stored["phases"]],
        bounds=[
            (check_count("a step", step, low=0), check_number("a clipping norm", bound))
            for step, bound in stored["bounds"]
        ],
        seeded=bool(stored["seeded"]),
        lazy_noise=bool(stored["lazy_noise"]),
        losses=[check_number("a loss", loss, low=-math.inf) for loss in stored["losses"]],
        abandoned=restored_stretches(stored["abandoned"]),
        prepaid_steps=check_count("prepaid_steps", stored["prepaid_steps"], low=0),
        restarts=[check_count("a restart", step) for step in stored["restarts"]],
        seed_fingerprint=None
        if fingerprint is None
        else matching("seed_fingerprint", fingerprint, "[0-9a-f]{16,64}"),
        backends=[matching("a backend", name, "|".join(BACKENDS)) for name in stored["backends"]],
        distributed=bool(stored["distributed"]),
    )
    tally(ledger.phases)
    ledger.lineage = _checked_lineage(stored["lineage"], ledger.steps)
    return ledger


def restored_stretches(stored: Any) -> dict[str, Stretch]:
    stretches = {_name(name): Stretch(*stretch) for name, stretch in dict(stored).items()}
    tally(stretch.charge(1) for stretch in stretches.values())
    return stretches


def _checked_lineage(lineage: Any, steps: int) -> dict[str, int]:
    ends = {_name(name): check_count("lineage", end) for name, end in dict(lineage).items()}
    if max(ends.values(), default=0) > steps:
        raise ValueError(f"its lineage names more than its {steps} steps")
    return ends


def _name(name: object) -> str:
    return matching("a name in lineage", name, r"[\w-]{1,64}")


def _amount(content: Mapping[str, Any], key: str) -> float:
    return check_number(key, content[key], closed=True)


def checked_stamp(content: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Return the date and the weights' hash, checked. They go into Markdown, so they may hold nothing else."""
    date, digest = content.get("date"), content.get("weights_sha256")
    return (
        None if date is None else matching("date", date, r"[0-9]{4}-[0-9]{2}-[0-9]{2}"),
        None if digest is None else matching("weights_sha256", digest, "[0-9a-f]{64}"),
    )


def matching(name: str, value: object, pattern: str) -> str:
    if isinstance(value, str) and re.fullmatch(pattern, value):
        return value
    raise ValueError(f"{name} is {value!r:.80}")
