"""A report from what was saved: its JSON in any format, a checkpoint, or a folder that holds either."""

import json
import math
import os
from pathlib import Path
from typing import Any

from hushgrad._core.errors import SettingError
from hushgrad._privacy.accounting import bound, renyi_bound
from hushgrad._privacy.mechanisms import UNRECORDED
from hushgrad._storage.checkpoint import (
    checked_stamp,
    manifest,
    matching,
    restored_ledger,
    restored_plan,
    restored_run,
)
from hushgrad._storage.report.report import FILE, FORMAT, Report, checked_description

CHECKPOINT_FOLDER = "checkpoint"  # within the output of a command
WANTED = (
    "Give a report, a file that holds its json(), or a folder that save(), save_model() or finetune wrote."
)
_LARGEST_FILE = 1 << 27


def saved_report(path: Path) -> Report | None:
    """Read the report or checkpoint at `path`, or return None. Of the two, the report also has the user's words."""
    folder = path.parent if path.name == manifest.FILE else path
    if os.path.isfile(folder):
        return _read(folder)
    written = _read(folder / FILE) if os.path.isfile(folder / FILE) else None
    if os.path.isfile(folder / manifest.FILE):
        saved = Report.load(folder)
        return written if written and written._own_run().covers(saved._own_run()) else saved
    if not written and os.path.isfile(folder / CHECKPOINT_FOLDER / manifest.FILE):
        return Report.load(folder / CHECKPOINT_FOLDER)
    return written


def _read(file: Path) -> Report:
    try:
        if file.stat().st_size > _LARGEST_FILE:
            raise SettingError(
                f"{file} has more than {_LARGEST_FILE >> 20} MiB, and so is no report. {WANTED}"
            )
        raw = file.read_bytes()
    except OSError as error:
        raise SettingError(f"{file} cannot be read ({error.strerror}). Give a readable copy.") from None
    if file.suffix.lower() == ".md" or b"# Privacy report" in raw[:32]:
        raise SettingError(f"{file} is Markdown, whose figures are rounded. {WANTED}")
    try:
        content = json.loads(raw)
        if (version := content["format"]) <= FORMAT:
            return _checked(_restored(content if version == FORMAT else _upgraded(content)), content)
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition(". Give")[0]
        raise SettingError(
            f"The report {file} is damaged, or is no report: {cause:.200}. Use another copy of it, or the run's "
            "checkpoint."
        ) from error
    raise SettingError(
        f"{file} has format {version}, and this hushgrad reads up to {FORMAT}. Upgrade hushgrad."
    )


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that formats 1 and 2 lack."""
    nothing = dict.fromkeys(("correlated_noise", "private_loss", "selection", "backend", "independence"))
    empty: dict[str, Any] = {"description": {}, "lineage": {}, "abandoned": {}, "files_sha256": {}}
    empty |= {"losses": [], "earlier": [], "on_other_data": [], "restarts": []}
    return nothing | empty | {"distributed": True} | content


def _restored(content: dict[str, Any]) -> Report:
    run = restored_run(content)
    plan = restored_plan(
        content
        | (content["correlated_noise"] or {"groups": 1, "decay": 0.0})
        | {"batch_size": content["expected_batch_size"], "steps": content["planned_steps"] or 0}
    )
    ledger = restored_ledger(
        content
        | {
            "phases": run.phases,
            "bounds": [(change["from_step"] - 1, change["bound"]) for change in content["bounds"]],
            "prepaid_steps": run.steps - sum(phase.steps for phase in run.phases),
            "seed_fingerprint": None,
            "backends": (content["backend"] or UNRECORDED).split(", ") if run.steps else [],
        }
    )
    if plan.unit != run.unit:
        raise ValueError(
            f"its unit is one {run.unit}, but it has {plan.rows_per_person} rows for each person"
        )
    versions = {_word(name): _word(version) for name, version in content["versions"]["training"].items()}
    files = {
        name: matching("a hash", digest, "[0-9a-f]{64}") for name, digest in content["files_sha256"].items()
    }
    description = checked_description(content["description"])
    by_renyi = content["accountant"] == "RDP"
    return Report(
        plan,
        ledger,
        dict(content["clipping"]),
        versions,
        *checked_stamp(content),
        description,
        by_renyi,
        files,
        matching("independence", content["independence"] or UNRECORDED, "[a-z ]{1,20}"),
    )


def _word(text: object) -> str:
    """Check a name or a version, which goes into Markdown as it is."""
    return matching("a version", text, r"[0-9A-Za-z.+!-]{1,64}")


def _checked(report: Report, content: dict[str, Any]) -> Report:
    """Check a report's phases against its ε, which serves as their checksum, with room for another accountant."""
    if content["neighbouring_relation"] not in ("add_or_remove", "zero_out"):
        raise ValueError("its ε is for another kind of neighbouring datasets")
    found = [report.epsilon]
    stated = float(content["epsilon"])
    if content["format"] < 3 or content["accountant"] == "RDP":  # several runs were then composed as one
        phases = [phase for run in report._runs() for phase in run.phases]
        found += [accountant(phases, report.delta).epsilon for accountant in (bound, renyi_bound)]
    if not any(math.isclose(epsilon, stated, rel_tol=0.01) for epsilon in found):
        raise ValueError(f"it states ε = {stated:.5g}, but its phases give {found[0]:.5g}")
    return report
