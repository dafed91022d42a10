"""The options of every command that spends ε on a file and fills an output folder."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

from hushgrad._cli.arguments import count, positive
from hushgrad._core.errors import SettingError


@dataclass(frozen=True)
class JobOptions:
    """The options that `add_job_options` adds, and explains."""

    data: Path
    epsilon: float
    output: Path
    dry_run: bool
    encoding: str | None
    person_column: str | None
    max_rows: int | None
    delta: float | None
    mechanism: str
    earlier: list[Path]
    other_data: bool
    curator: str | None
    purpose: str | None
    seed: int | None
    micro_batch_size: int | None
    layout: str | None
    save_every: int | None
    tensorboard: Path | None

    def __post_init__(self) -> None:
        if self.max_rows and not self.person_column:
            raise SettingError("--max-rows limits one person's rows. Add --person-column, or leave it out.")
        if self.tensorboard and self.tensorboard.resolve().is_relative_to(self.output.resolve()):
            raise SettingError(
                "TensorBoard's files name this machine and the time, which must not be published with the model. "
                "Give --tensorboard a folder outside --output."
            )

    @property
    def is_private(self) -> bool:
        return math.isfinite(self.epsilon)

    def delta_for(self, size: int) -> float:
        return self.delta or min(1e-5, 0.1 / size)


def add_job_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", required=True, type=Path, metavar="FILE", help="the private data")
    add(
        "--epsilon",
        required=True,
        type=_epsilon,
        metavar="E",
        help="the most that the run may spend; inf for a run without privacy, to compare with",
    )
    add("--output", required=True, type=Path, metavar="FOLDER", help="for the model, report and checkpoint")
    add("--dry-run", action="store_true", help="print the plan, and stop")
    add("--encoding", help="of the files; by default UTF-8")

    add = command.add_argument_group("privacy").add_argument
    add("--person-column", metavar="NAME", help="makes the person the unit of privacy")
    add("--max-rows", type=count, metavar="K", help="the most rows of one person in a step; by default 4")
    add("--delta", type=positive, metavar="D", help="by default 1e-5, or 1 / (10 N) if that is less")
    add("--mechanism", choices=("independent", "correlated"), default="independent", help="the kind of noise")
    add("--earlier", nargs="+", type=Path, default=[], metavar="FOLDER", help="runs that count towards E too")
    add(
        "--other-data",
        action="store_true",
        help="the model's private training had no one in common with this",
    )
    add("--curator", metavar="TEXT", help="who answers for the data, for the report")
    add("--purpose", metavar="TEXT", help="what the model is for, for the report")
    add("--seed", type=int, help="makes the run repeatable; whoever knows it can remove the noise")

    add = command.add_argument_group("running", "These may change when a run resumes.").add_argument
    add("--micro-batch-size", type=count, metavar="M", help="by default what fits in memory")
    add("--layout", choices=("ddp", "fsdp"), help="under torchrun; by default ddp")
    add("--save-every", type=count, metavar="STEPS", help="by default a twentieth of the run")
    add("--tensorboard", type=Path, metavar="FOLDER", help="log the private loss there")


def _epsilon(text: str) -> float:
    return math.inf if text.lower() in ("inf", "infinity") else positive(text)
