"""A report as Markdown, made from the content of its JSON."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hushgrad._mechanisms import UNRECORDED
from hushgrad._rounding import round_up

_ACCOUNTANTS = {
    "PLD": "the privacy loss distribution (PLD), from dp-accounting",
    "RDP": "Rényi differential privacy (RDP), from dp-accounting",
    "Gaussian": "the Gaussian mechanism's closed form, with no credit for sampling",
    "none": "none is needed",
}
_INDEPENDENCE = {
    "proved": "proved: each example's data was followed through every operator",
    "tested": "tested, and not proved, for",
    "one at a time": "one at a time: examples ran alone wherever no proof was found",
    UNRECORDED: "not recorded for all steps",
    None: "no step has been taken",
}
_DESCRIBED = {"dataset": "Dataset", "curator": "Curator", "purpose": "Purpose", "item": "One unit of privacy"}
_NO_HASH = "not recorded; the checkpoint of a finished run has one"
# Control characters, those that turn the direction of the text around them, and halves of a surrogate pair.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def markdown(report: Mapping[str, Any]) -> str:
    unit = "dataset item" if report["unit"] == "item" else "person"
    described = [f"{_DESCRIBED[k]}: {_as_code(text)}" for k, text in report["description"].items() if text]
    blocks = [
        "# Privacy report",
        _bullets(described),
        *(_claims(report, unit) if math.isfinite(float(report["epsilon"])) else ()),
        *(f"**Caution.** {caution}" for caution in report["cautions"].values()),
        _table(("Item", "Value"), _rows(report, unit).items()),
        *(("## Earlier runs", _earlier(report)) if report["earlier"] else ()),
        *("## Trust model", report["trust_model"]),
        *("## Assumptions", _bullets(report["assumptions"].values())),
        *("## Not covered", _bullets(report["not_covered"].values())),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _claims(report: Mapping[str, Any], unit: str) -> list[str]:
    subject = "This run and the earlier ones below are together" if report["earlier"] else "This run is"
    weights = "the settled weights" if "lazy_noise" in report["cautions"] else "the weights after every step"
    losses = ", the noised losses" if report["private_loss"] else ""
    attack = report["attack"]
    return [
        f"{subject} (ε = {round_up(report['epsilon'])}, δ = {report['delta']:.12g})-differentially private for "
        f"adding or removing one {unit}. That covers {weights}, the optimizer's state, the clipping bounds{losses}, "
        "and whatever is computed from these alone.",
        f"In plain words: an attacker sees all that, and must say whether a given {unit} was in the data. If they "
        f"wrongly say yes for at most {attack['false_alarm_rate']:.0%} of those that were not, they find at most "
        f"{math.ceil(1000 * attack['hit_rate']) / 10:g}% of those that were. Guessing blindly finds "
        f"{attack['false_alarm_rate']:.0%}.",
    ]


def _rows(report: Mapping[str, Any], unit: str) -> dict[str, str]:
    phases, clipping, rows = report["phases"] or [report], report["clipping"], report["rows_per_person"]
    settings = ", ".join(f"{name}={value!r}" for name, value in clipping.items() if name != "rule")
    tested = "; ".join(map(_as_cell, report["tested"])) if report["independence"] == "tested" else ""
    target = "" if report["target_epsilon"] is None else f", of a budget of {report['target_epsilon']:.12g}"
    planned = "" if report["planned_steps"] is None else f" of {report['planned_steps']:,} planned"
    rate, bounds = _span(phase["sample_rate"] for phase in phases), [own["bound"] for own in report["bounds"]]
    sampler, noise, loss = f"Poisson, at a rate of {rate}", "independent at each step", "not released"
    if correlated := report["correlated_noise"]:
        sampler = (
            f"cyclic Poisson: {correlated['groups']:,} secret groups take turns, at a rate of {rate} in each"
        )
        rounds = sum(phase["steps"] for phase in report["phases"])
        noise = f"correlated, with a decay of {correlated['decay']:.12g}; {rounds:,} rounds are charged"
    if released := report["private_loss"]:
        loss = f"released {'with' if report['noise_multiplier'] else 'without'} noise, "
        loss += "clipped to {max_loss:g}, for a share of {share:g}".format(**released)
    return {
        "Date": report["date"] or UNRECORDED,
        "ε": round_up(float(report["epsilon"])) + target,
        "δ": f"{report['delta']:.12g}",
        "Unit of privacy": "one dataset item; a person with several items has a weaker guarantee"
        if rows is None
        else f"one person, with all their rows; a step reads at most {rows:,} of them",
        "Neighbouring relation": f"add or remove one {unit}",
        "Dataset size": f"{report['dataset_size']:,} {'items' if rows is None else 'people'}",
        "Sampler": sampler,
        "Expected batch size": f"{report['expected_batch_size']:,}",
        "Noise multiplier σ": f"{_span(phase['noise_multiplier'] for phase in phases)}, Gaussian",
        "Noise": noise,
        "Steps": f"{report['steps']:,}{planned}",
        "Clipping rule": _as_cell(f"{clipping['rule']}({settings})"),
        "Clipping bound": _span(bounds) if bounds else UNRECORDED if report["steps"] else "none used yet",
        "Training loss": loss,
        "Independence of examples": f"{_INDEPENDENCE[report['independence']]} {tested}".strip(),
        "Earlier runs counted": f"{len(report['earlier']) or 'none'}",
        "Accountant": _ACCOUNTANTS[report["accountant"]],
        "Seed": "used" if report["seeded"] else "none: the key came from the operating system",
        "Lazy noise": "used" if report["lazy_noise"] else "not used",
        "SHA-256 of the weights": f"`{report['weights_sha256']}`" if report["weights_sha256"] else _NO_HASH,
        "Kernels": report["backend"] or "none has run",
        "Trained with": _listed(report["versions"]["training"]),
        "Accounted with": _listed(report["versions"]["accounting"]),
    }


def _earlier(report: Mapping[str, Any]) -> str:
    runs = {str(number): run for number, run in enumerate(report["earlier"], 1)} | {"this one": report}
    rows = [
        (
            name,
            run["date"] or UNRECORDED,
            f"{run['steps']:,}",
            round_up(float(run["epsilon_alone"])),
            run["independence"] or "",
            f"`{run['weights_sha256'][:16]}`" if run["weights_sha256"] else UNRECORDED,
        )
        for name, run in runs.items()
    ]
    return _table(("Run", "Date", "Steps", "ε alone", "Independence", "Its weights' hash begins"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _as_code(text: str) -> str:
    """On one line, in a code span that nothing in the text can close, so that no markup in it takes effect."""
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
