"""What every job has settled before its first step, and how that is stored and shown."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hushgrad._cli.files import folded
from hushgrad._cli.job_options import JobOptions
from hushgrad._cli.jobs.choice import Choice
from hushgrad._cli.jobs.folder import Folder
from hushgrad._core.rounding import for_json, round_up
from hushgrad._data import PerPerson, PublicSize
from hushgrad._training import PrivateTrainer

_MAX_ROWS = 4
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Job:
    """The options, the folder, and what was drawn from the data."""

    options: JobOptions
    folder: Folder
    choice: Choice
    owners: Sequence[str] | None  # of each row, with --person-column
    true_size: int  # it has no noise, and is for the console alone

    @property
    def delta(self) -> float:
        return self.options.delta_for(self.choice.size)

    @property
    def max_rows(self) -> int | None:
        return (self.options.max_rows or _MAX_ROWS) if self.options.person_column else None

    @property
    def unit(self) -> str:
        column = self.options.person_column
        return f"one person, by the column {column!r}" if column else "one row"

    def dataset(self, rows: Any) -> PublicSize:
        """The units of privacy that `rows` make, with the noised size for a trainer to plan from."""
        units = PerPerson(rows, self.owners, max_rows=self.max_rows or 1) if self.owners else rows
        return PublicSize(units, self.choice.size, self.choice.selection)

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the stored one. It is published, so none of it is one row's doing."""
        options = self.options
        return {
            "data": options.data.name,
            **self.choice.stored(),
            "person_column": options.person_column and folded(options.person_column),
            "max_rows": self.max_rows,
            "epsilon": for_json(options.epsilon),
            "delta": self.delta,
            "mechanism": options.mechanism,
            "earlier_runs": len(options.earlier),
            "other_data": options.other_data,
            "seeded": options.seed is not None,
        }

    def description(self, labels_given: bool = False) -> dict[str, str | None]:
        """Keywords for `Report.describe`."""
        options = self.options
        is_unpaid = options.is_private and self.choice.labels and not (labels_given or self.choice.selection)
        caveat = ". The label names come from the data, and ε does not cover them." if is_unpaid else ""
        return {
            "dataset": options.data.name + caveat,
            "curator": options.curator,
            "purpose": options.purpose,
            "item": self.unit,
        }

    def lines(self, trainer: PrivateTrainer, batch_size: int, epochs: float) -> dict[str, Any]:
        """The lines of the printed plan that are about privacy."""
        options = self.options
        rows = (
            f"at most {self.max_rows} rows a step"
            if self.owners
            else "see --person-column if people have several"
        )
        drawn = (
            "a real run adds noise to this, and to the labels' counts"
            if options.dry_run
            else "this is published"
        )
        lines = {
            "unit": f"{self.unit}; {rows}",
            "N": f"{self.true_size:,}",
            "planned for N": self.choice.selection and f"{self.choice.size:,} ({drawn})",
            "batch size": f"{batch_size:,} expected",
            "steps": f"{trainer.total_steps:,}, for {epochs:g} epochs",
        }
        if not options.is_private:
            return lines | {
                "epsilon": "inf: NOT PRIVATE. There is no noise, so protect the output as you do the data"
            }
        noise, earlier = trainer.mechanism, len(json.loads(trainer.report().json())["earlier"])
        return lines | {
            "noise multiplier": round_up(trainer.noise_multiplier),
            "noise": f"correlated: {noise.groups} groups, decay {noise.decay:g}" if noise else "independent",
            "epsilon": f"{options.epsilon:g}"
            + f", together with {earlier} earlier run{'s' * (earlier > 1)}" * bool(earlier),
            "delta": f"{self.delta:.3g}",
        }


def plan_text(lines: Mapping[str, Any]) -> str:
    """The lines that say something, as two columns."""
    return "\n".join(f"{name:<18}{text}" for name, text in lines.items() if text)


def some(names: Sequence[str]) -> str:
    """The first few `names`, as a list for people to read."""
    return ", ".join(names[:_MOST_SHOWN]) + ", ..." * (len(names) > _MOST_SHOWN)
