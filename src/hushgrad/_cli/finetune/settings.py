"""What the user asks for, and the rules that settle the rest from ε and the noised N. The manual lists these rules."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from hushgrad._cli.job_options import JobOptions
from hushgrad._core.errors import SettingError

BETAS = (0.7, 0.999)  # the usual 0.9 lags by ten steps, which is too much in a run of a few dozen
MAX_LENGTH = 512
LORA_RANK = 8
HEAD_STEPS = 40
# Of σ⁻²: for the centre of the features, and for that and the head together where other weights are trained next.
CENTRE_SHARE, HEAD_SHARE = 0.02, 0.1
_FEWEST_STEPS = 50  # in two dozen, a new head may not learn at all
_ROWS_FOR_ADAPTERS = 700  # for each label, in units of the noise on one count that took the whole budget

# Whether a head is fitted to frozen features: as the whole run, before the other weights, or not at all.
HeadStage: TypeAlias = Literal["only", "first"] | None


@dataclass(frozen=True)
class Options(JobOptions):
    """The command's options, which its `--help` explains."""

    model: str
    labels: list[str] | None
    range: list[float] | None
    max_length: int | None
    learn_prompts: bool
    head_only: bool
    lora_rank: int | None
    whole_model: bool
    bits: int | None
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    max_norm: float | None
    recompute: bool
    precision: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.range and not -1e18 <= self.range[0] < self.range[1] <= 1e18:
            raise SettingError("--range needs two finite numbers, the lower one first.")

    @property
    def asked_stage(self) -> HeadStage:
        """What the options decide. Without --head-only, those that set the steps are meant for more than a head."""
        steps = self.epochs, self.batch_size, self.learning_rate, self.max_norm
        return (
            "only"
            if self.head_only
            else "first"
            if self.lora_rank or self.whole_model or any(steps)
            else None
        )


@dataclass(frozen=True)
class Settings:
    """The numbers that a run trains with."""

    batch_size: int
    epochs: float
    learning_rate: float | None  # None for a head's, which follows from the noise
    max_norm: float | None  # None for a head's, or else for an adaptive clipping norm


def settle(options: Options, size: int, stage: HeadStage) -> Settings:
    """Fill in the defaults for `size` units of privacy."""
    if stage == "only":
        batch_size = min(options.batch_size or size, size)
        return Settings(batch_size, options.epochs or HEAD_STEPS, options.learning_rate, options.max_norm)
    # A run without privacy takes the steps of one at ε = 8.
    usual = round(4.6 * math.sqrt(size) * (3 / (options.epsilon if options.is_private else 8)) ** 0.1)
    batch_size = max(1, min(options.batch_size or usual, size))
    return Settings(
        batch_size,
        options.epochs or max(3, math.ceil(_FEWEST_STEPS * batch_size / size)),
        options.learning_rate or 8e-3 / (5 if options.whole_model else 1),
        options.max_norm,
    )


def adapters_help(rows_per_label: float, noise: float) -> bool:
    """Whether adapters should add to a head, where `noise` is that of one count that takes the whole budget."""
    return rows_per_label >= _ROWS_FOR_ADAPTERS * noise
