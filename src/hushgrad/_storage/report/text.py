"""A report as Markdown, made from the content of its JSON."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hushgrad._core.rounding import round_up
from hushgrad._privacy.mechanisms import UNRECORDED, Selection

_ACCOUNTANTS = {
    "PLD": "the privacy loss distribution (PLD), from dp-accounting",
    "RDP": "Rényi differential privacy (RDP), from dp-accounting",
    "RDP filter": "a Rényi filter, which holds even if a run was chosen from the results of those before it",
    "Gaussian": "the Gaussian mechanism's closed form, with no credit for sampling",
    "none": "none is needed",
}
_DESCRIBED = {
    "dataset": "Dataset",
    "curator": "Curator",
    "purpose": "Purpose",
    "item": "One unit of privacy",
    "model": "Starting model",
    "task": "Task",
}
# What the guarantee is for, what an attacker must tell, and the table's entry.
_RELATIONS = {
    "add_or_remove": ("adding or removing one {}", "was in the data", "add or remove one {}"),
    "zero_out": (
        "replacing one {} with a blank, in a dataset whose size is public",
        "was in the data, or a blank stood in its place",
        "zero-out: replace one {} with a blank that adds nothing",
    ),
}
_NO_HASH = "not recorded; the checkpoint of a finished run has one"
# Control characters, those that turn the direction of the text around them, and halves of a surrogate pair.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def markdown(report: Mapping[str, Any]) -> str:
    unit = "dataset item" if report["unit"] == "item" else "person"
    described = [f"{_DESCRIBED[k]}: {_as_code(text)}" for k, text in report["description"].items() if text]
    earlier, elsewhere = report["earlier"], report["on_other_data"]
    blocks = [
        "# Privacy report",
        _bullets(described),
        *(_claims(report, unit) if math.isfinite(float(report["epsilon"])) else ()),
        *(f"**Caution.** {caution}" for caution in report["cautions"].values()),
        _table(("Item", "Value"), _rows(report, unit).items()),
        *(("## Earlier runs", _runs(_numbered(earlier) | {"this one": report})) if earlier else ()),
        *("## Trust model", report["trust_model"]),
        *("## Assumptions", _bullets(report["assumptions"].values())),
        *(("## Runs on other data", _runs(_numbered(elsewhere))) if elsewhere else ()),
        *("## Not covered", _bullets(report["not_covered"].values())),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _claims(report: Mapping[str, Any], unit: str) -> list[str]:
    subject = "This run and the earlier ones below are together" if report["earlier"] else "This run is"
    weights = "the settled weights" if "lazy_noise" in report["cautions"] else "the weights after every step"
    losses = ", the noised losses" if report["private_loss"] else ""
    attack, (change, question, _) = report["attack"], _RELATIONS[report["neighbouring_relation"]]
    return [
        f"{subject} (ε = {round_up(report['epsilon'])}, δ = {report['delta']:.12g})-differentially private for "
        f"{change.format(unit)}. That covers {weights}, the optimizer's state, the clipping norms{losses}, "
        "and whatever is computed from these alone.",
        f"In plain words: an attacker sees all that, and must say whether a given {unit} {question}. If they "
        f"wrongly say yes for at most {attack['false_alarm_rate']:.0%} of those that were not, they find at most "
        f"{math.ceil(1000 * attack['hit_rate']) / 10:g}% of those that were. Guessing blindly finds "
        f"{attack['false_alarm_rate']:.0%}.",
    ]


def _rows(report: Mapping[str, Any], unit: str) -> dict[str, str]:
    phases, clipping, rows = report["phases"] or [report], report["clipping"], report["rows_per_person"]
    settings = ", ".join(f"{name}={value!r}" for name, value in clipping.items() if name != "rule")
    target = "" if report["target_epsilon"] is None else f", of a budget of {report['target_epsilon']:.12g}"
    planned = "" if report["planned_steps"] is None else f" of {report['planned_steps']:,} planned"
    rate = _span(phase["sample_rate"] for phase in phases)
    norms = [change["bound"] for change in report["bounds"]]
    sampler, noise, loss = f"Poisson, at a rate of {rate}", "independent at each step", "not released"
    if correlated := report["correlated_noise"]:
        sampler = (
            f"cyclic Poisson: {correlated['groups']:,} secret groups take turns, at a rate of {rate} in each"
        )
        rounds = sum(phase["steps"] for phase in report["phases"])
        noise = f"correlated, with a decay of {correlated['decay']:.12g}; {rounds:,} rounds are charged"
    if released := report["private_loss"]:
        loss = f"published {'with' if report['noise_multiplier'] else 'without'} noise; "
        loss += "each is capped at {max_loss:.3g}, and this uses {share:.0%} of the noise's budget".format(
            **released
        )
    selection = report["selection"] and Selection(**report["selection"])
    counted = f", counted with noise, which spent ε = {selection.size_epsilon:.3g}" if selection else ""
    before_steps, task = {}, (report["description"] or {}).get("task", "")
    if selection and task == "synthetic table":
        before_steps["Types, categories and ranges"] = (
            f"found from histograms, which count within ε as one Gaussian release with "
            f"σ = {selection.label_noise:.4g}, and take {selection.label_delta:.3g} of δ"
        )
    elif selection and selection.label_noise:
        before_steps["Label names"] = (
            f"selected within ε and δ: those whose noised count passed {selection.threshold:.0f}"
        )
    if selection and selection.head_noise:
        example = (
            "the counts of labels and of tokens" if task.startswith("synthetic") else "the features' mean"
        )
        before_steps["Before the steps"] = (
            f"sums over the whole dataset, such as {example}, which count within ε as one Gaussian release "
            f"with σ = {selection.head_noise:.4g}"
        )
    if abandoned := sum(end - start for start, end, *_ in report["abandoned"].values()):
        planned += f", and {abandoned:,} more that a return to an older checkpoint undid"
    files = {f"SHA-256 of {_as_cell(name)}": f"`{digest}`" for name, digest in report["files_sha256"].items()}
    return {
        "Date": report["date"] or UNRECORDED,
        "ε": round_up(float(report["epsilon"])) + target,
        "δ": f"{report['delta']:.12g}",
        "Unit of privacy": "one dataset item; a person with several items has a weaker guarantee"
        if rows is None
        else f"one person, with all their rows; a step reads at most {rows:,} of them",
        "Neighbouring relation": _RELATIONS[report["neighbouring_relation"]][2].format(unit),
        "Dataset size": f"{report['dataset_size']:,} {'items' if rows is None else 'people'}{counted}",
        **before_steps,
        "Sampler": sampler,
        "Expected batch size": f"{report['expected_batch_size']:,}",
        "Noise multiplier σ": f"{_span(phase['noise_multiplier'] for phase in phases)}, Gaussian",
        "Noise": noise,
        "Steps": f"{report['steps']:,}{planned}",
        "Clipping rule": _as_cell(f"{clipping['rule']}({settings})"),
        "Clipping norm": _span(norms) if norms else UNRECORDED if report["steps"] else "none used yet",
        "Training loss": loss,
        "Earlier runs counted": f"{len(report['earlier']) or 'none'}",
        "Accountant": _ACCOUNTANTS[report["accountant"]],
        "Seed": "used" if report["seeded"] else "none: the key came from the operating system",
        "Lazy noise": "used" if report["lazy_noise"] else "not used",
        "SHA-256 of the weights": f"`{report['weights_sha256']}`" if report["weights_sha256"] else _NO_HASH,
        **files,
        "Kernels": report["backend"] or "none has run",
        "Trained with": _listed(report["versions"]["training"]),
        "Accounted with": _listed(report["versions"]["accounting"]),
    }


def _runs(runs: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [
        (
            name,
            run["date"] or UNRECORDED,
            f"{run['steps']:,}",
            round_up(float(run["epsilon_alone"])),
            f"`{run['weights_sha256'][:16]}`" if run["weights_sha256"] else UNRECORDED,
        )
        for name, run in runs.items()
    ]
    return _table(("Run", "Date", "Steps", "ε alone", "Its weights' hash begins"), rows)


def _numbered(runs: Iterable[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    return {str(number): run for number, run in enumerate(runs, 1)}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _as_code(text: str) -> str:
    """Put `text` on one line, in a code span that it cannot close, so that no markup in it takes effect."""
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], " ".join(text.split()))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 or text.endswith("\\") else f"`{text}`"


def _as_cell(text: str) -> str:
    return _as_code(text).replace("|", r"\|")


def _span(values: Iterable[float]) -> str:
    least, *_, most = sorted(2 * list(values))
    return " to ".join(dict.fromkeys(f"{value:.6g}" for value in (least, most)))


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
