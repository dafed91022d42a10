"""`Report`. It is made from the plan and the ledger, so it can hold released values only."""

import datetime
import json
import math
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from hushgrad._core import plots
from hushgrad._core.errors import SettingError
from hushgrad._core.rounding import for_json, round_up
from hushgrad._core.version import __version__
from hushgrad._privacy.accounting import Bound, Spending, renyi_bound, total_bound, total_hit_rate
from hushgrad._privacy.mechanisms import UNRECORDED, EarlierRun, Ledger, Plan, distinct
from hushgrad._storage.checkpoint import manifest, stored_plan, stored_run
from hushgrad._storage.report import statements, text

FORMAT = 3
FILE = "privacy_report.json"
_FALSE_ALARM_RATE = 0.01
_DESCRIBED = ("dataset", "curator", "purpose", "item", "model", "task")
_LONGEST_TEXT = 2000


@dataclass(frozen=True, repr=False)
class Report:
    """What a run has spent, under which assumptions, and what that leaves out. Printing it gives Markdown."""

    _plan: Plan  # with no steps if the run has no set length
    _ledger: Ledger
    _clipping: dict[str, Any]
    _trained_with: dict[str, str]
    _date: str | None = None
    _weights_sha256: str | None = None
    _description: dict[str, str] | None = None
    _by_renyi: bool = False
    _files_sha256: dict[str, str] | None = None
    _independence: str | None = None  # where it does not follow from the ledger

    @classmethod
    def of(
        cls,
        plan: Plan,
        ledger: Ledger,
        clipping: Mapping[str, Any],
        *,
        weights_sha256: str | None = None,
        by_renyi: bool = False,
        others: Iterable[EarlierRun] = (),
        independence: str | None = None,
    ) -> "Report":
        """The report on a run in this process, as it stands now, and on the `others` that its weights hold."""
        versions = {**_versions("torch", "numba"), "python": platform.python_version()}
        ledger, clipping = deepcopy(replace(ledger, seed_fingerprint=None)), deepcopy(dict(clipping))
        return cls(
            plan, ledger, clipping, versions, today(), weights_sha256, None, by_renyi, None, independence
        )._counting(others)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """The report on the run that was saved in the folder `path`."""
        saved = manifest.read(Path(path))
        versions, ledger = {"hushgrad": saved.version}, replace(saved.ledger, seed_fingerprint=None)
        return cls(saved.plan, ledger, saved.clipping, versions, saved.date, saved.weights_sha256)

    def describe(
        self,
        *,
        dataset: str | None = None,
        curator: str | None = None,
        purpose: str | None = None,
        item: str | None = None,
        model: str | None = None,
        task: str | None = None,
    ) -> "Report":
        """A copy that names these, in your own words of at most 2,000 characters each. They are shown as plain text.

        Args:
            dataset: what was trained on.
            curator: who holds the data, and answers for the run.
            purpose: what the model is for.
            item: what one unit of privacy is, such as "one hospital visit".
            model: the model that training began with.
            task: what the model learnt to do.
        """
        given = checked_description(
            {
                "dataset": dataset,
                "curator": curator,
                "purpose": purpose,
                "item": item,
                "model": model,
                "task": task,
            }
        )
        return replace(self, _description=(self._description or {}) | given)

    @property
    def epsilon(self) -> float:
        """The ε of this run and the earlier ones together."""
        return self._bound(self._plan.spendings(self._ledger)).epsilon

    @property
    def delta(self) -> float:
        return self._plan.delta

    @property
    def steps(self) -> int:
        return self._ledger.steps

    @property
    def losses(self) -> list[float]:
        """With `private_loss`, the noised loss of each step."""
        return list(self._ledger.losses)

    @property
    def independence(self) -> str | None:
        """How the examples were kept apart: "proved" by construction, or in part "assumed". None before the first step.

        It follows from what ran the steps, and not from the data.
        """
        known = self._independence or (UNRECORDED if UNRECORDED in self._ledger.backends else "proved")
        return known if self.steps else None

    def json(self) -> str:
        """One JSON object, with nothing rounded. An infinite ε is the string "Infinity"."""
        return json.dumps(self._content(), indent=2, allow_nan=False)

    def markdown(self) -> str:
        """The report for people to read. ε is rounded up."""
        return text.markdown(self._content())

    __str__ = _repr_markdown_ = markdown

    def __repr__(self) -> str:
        return f"Report(epsilon={round_up(self.epsilon)}, delta={self.delta:.12g}, steps={self.steps})"

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw ε, the clipping norm and any noised loss over the steps in a .png, .svg or .pdf.

        An infinite ε is left out.
        """
        plots.check_destination(Path(path))
        plan, ledger = self._plan, self._ledger
        curves: dict[str, plots.Curve] = {}
        title = "No guarantee: a step had no noise"
        if math.isfinite(self.epsilon):
            points = plots.spread_steps(self.steps)
            spent = (plan.spendings(ledger, ledger.history_at(point, plan.groups)) for point in points)
            curves[f"ε at δ = {self.delta:g}"] = points, [self._bound(runs).epsilon for runs in spent]
            planned = f" of {plan.steps:,}" if plan.steps else ""
            title = f"ε = {round_up(self.epsilon)} after {self.steps:,}{planned} steps"
        # Each clipping norm is drawn level, from the step at which it came into force to the next change.
        edges = [taken for taken, _ in ledger.bounds] + [self.steps]
        levels = [value for _, value in ledger.bounds for _ in range(2)]
        curves["clipping norm"] = sorted(edges[:-1] + edges[1:]), levels
        if ledger.losses:
            curves["noised loss"] = plots.averaged(ledger.losses)
        plots.plot_over_steps(Path(path), curves, title=title)

    def _runs_in_weights(self) -> list[EarlierRun]:
        """What a later run from these weights counts, unless it is on other data."""
        return [*self._plan.on_other_data, *self._runs()]

    def _counting(self, runs: Iterable[EarlierRun]) -> "Report":
        """A copy that covers these too, as when other runs have changed the weights since."""
        if not (new := self._plan.unknown(runs, self._ledger)):
            return self
        earlier = distinct([*self._plan.earlier, *new])
        return replace(self, _plan=replace(self._plan, earlier=earlier, target_epsilon=None))

    def _bound(self, runs: Sequence[Spending]) -> Bound:
        tightest = total_bound(runs, self.delta)
        if self._by_renyi:
            return max(tightest, renyi_bound([phase for run in runs for phase in run.phases], self.delta))
        return tightest

    def _runs(self) -> list[EarlierRun]:
        """The earlier runs, and then this one."""
        return [*self._plan.earlier, self._own_run()]

    def _own_run(self) -> EarlierRun:
        return replace(self._plan.run_of(self._ledger), date=self._date, weights_sha256=self._weights_sha256)

    def _facts(self, is_size_public: bool) -> set[str]:
        """The facts about the run that decide which statements the report makes."""
        plan, ledger, task = self._plan, self._ledger, (self._description or {}).get("task", "")
        facts = {
            plan.unit: True,
            "public_size": is_size_public,
            "own_code": plan.selection is None,
            "python_values": self._independence == "assumed",
            "given_labels": plan.selection
            and not plan.selection.label_noise
            and task.startswith(("classification", "synthetic labelled")),
            "given_columns": task.startswith("synthetic"),
            "given_range": plan.selection and task == "regression",
            "other_data": plan.on_other_data,
            "earlier": plan.earlier,
            "distributed": ledger.distributed,
            "correlated_noise": plan.is_correlated,
            "unseeded": not ledger.seeded,
            "unfinished": self.steps != plan.steps,
            "resumed": len(ledger.lineage) != 1 and not ledger.seeded,
        }
        return {name for name, holds in facts.items() if holds}

    def _content(self) -> dict[str, Any]:
        plan, ledger = self._plan, self._ledger
        runs = self._runs()
        stored = stored_plan(plan)
        spent = plan.spendings(ledger)
        epsilon, accountant = self._bound(spent)
        raised = {name for run in runs for name in run.cautions}
        if math.isinf(epsilon):
            raised.add("no_noise")
        if plan.delta >= 1 / plan.dataset_size:
            raised.add("large_delta")
        is_size_public = not all(run.beside_steps.epsilon for run in runs)
        facts = self._facts(is_size_public)

        def listed(run: EarlierRun) -> dict[str, Any]:
            return {"epsilon_alone": for_json(self._bound([run.spending]).epsilon), **stored_run(run)}

        return {
            "format": FORMAT,
            "epsilon": for_json(epsilon),
            "delta": plan.delta,
            "target_epsilon": plan.target_epsilon,
            "attack": {
                "false_alarm_rate": _FALSE_ALARM_RATE,
                "hit_rate": total_hit_rate(spent, plan.delta, _FALSE_ALARM_RATE),
            },
            "description": {name: (self._description or {}).get(name) for name in _DESCRIBED},
            **listed(runs[-1]),
            "files_sha256": self._files_sha256 or {},
            "cautions": {name: words for name, words in statements.CAUTIONS.items() if name in raised},
            "rows_per_person": plan.rows_per_person,
            "neighbouring_relation": "zero_out" if is_size_public else "add_or_remove",
            "sampler": plan.mechanism.sampler,
            "dataset_size": plan.dataset_size,
            "selection": stored["selection"],
            "expected_batch_size": plan.batch_size,
            "sample_rate": plan.mechanism.sample_rate,
            "noise_multiplier": plan.noise_multiplier,
            "correlated_noise": {"groups": plan.groups, "decay": plan.decay} if plan.is_correlated else None,
            "restarts": ledger.restarts,
            "planned_steps": plan.steps or None,
            "abandoned": ledger.abandoned,
            "clipping": self._clipping,
            "private_loss": stored["private_loss"],
            "accountant": accountant,
            "seeded": ledger.seeded,
            "lazy_noise": ledger.lazy_noise,
            "distributed": ledger.distributed,
            "earlier": list(map(listed, plan.earlier)),
            "on_other_data": list(map(listed, plan.on_other_data)),
            "backend": ", ".join(ledger.backends) or (UNRECORDED if self.steps else None),
            "independence": self.independence,
            "versions": {"training": self._trained_with, "accounting": _versions("dp-accounting")},
            "trust_model": statements.TRUST_MODEL,
            "assumptions": statements.that_apply(statements.ASSUMPTIONS, facts),
            "not_covered": statements.that_apply(statements.NOT_COVERED, facts),
            "bounds": [{"from_step": taken + 1, "bound": value} for taken, value in ledger.bounds],
            "losses": ledger.losses,
        }


def with_weights(report: Report, weights_sha256: str | None) -> Report:
    """A copy that is about other weights, which were computed from the run's alone, as by merging adapters."""
    return replace(report, _weights_sha256=weights_sha256)


def checked_description(given: object) -> dict[str, str]:
    """Check the keywords of `Report.describe`, and return those that say something."""
    if not isinstance(given, Mapping) or not given.keys() <= set(_DESCRIBED):
        raise SettingError(f"description is {given!r:.200}. Give a dict with any of {', '.join(_DESCRIBED)}.")
    for name, words in given.items():
        if not isinstance(words, str | None):
            raise SettingError(
                f"The report's {name} is a {type(words).__name__}. Give a string that names it."
            )
        if words and len(words) > _LONGEST_TEXT:
            raise SettingError(
                f"The report's {name} has {len(words):,} characters. Give at most {_LONGEST_TEXT:,}."
            )
    return {name: words for name, words in given.items() if words and words.strip()}


def today() -> str:
    """Today's date in UTC. It leaves out the time, since a run's duration is not private."""
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def _versions(*packages: str) -> dict[str, str]:
    """The versions of hushgrad and `packages`, from the installed metadata, so that nothing is imported."""
    versions = {"hushgrad": __version__}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "unknown"
    return versions
