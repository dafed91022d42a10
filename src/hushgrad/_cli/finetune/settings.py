"""What the user asks for, and the rules that settle the rest from ε and the noised N."""

import math
from dataclasses import dataclass
from pathlib import Path

BETAS = (0.7, 0.999)  # the usual 0.9 lags by ten steps, which is too much in a run of a few dozen
MAX_LENGTH = 512
MAX_ROWS = 4
_WARM_UP = 0.1
_FEWEST_STEPS = 50  # in two dozen, a new head may not learn at all


@dataclass(frozen=True)
class Options:
    """The command's options, which its `--help` explains."""

    model: str
    epsilon: float
    output: Path
    dry_run: bool
    person_column: str | None
    encoding: str | None
    curator: str | None
    purpose: str | None
    other_data: bool
    max_rows: int | None
    labels: list[str] | None
    max_length: int | None
    learn_prompts: bool
    delta: float | None
    mechanism: str
    earlier: list[Path]
    seed: int | None
    lora_rank: int
    whole_model: bool
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    max_norm: float | None
    micro_batch_size: int | None
    recompute: bool
    precision: str | None
    layout: str | None
    save_every: int | None


@dataclass(frozen=True)
class Settings:
    """The numbers that a run trains with."""

    batch_size: int
    epochs: float
    learning_rate: float
    max_norm: float | None  # None for an adaptive clipping norm
    delta: float


def settle(options: Options, size: int) -> Settings:
    """Fill in the defaults for `size` units of privacy. docs/finetuning.md gives the runs behind these rules."""
    usual = round(4.6 * math.sqrt(size) * (3 / options.epsilon) ** 0.1)
    batch_size = max(1, min(options.batch_size or usual, size))
    rate = 8e-3 / (5 if options.whole_model else 1)
    return Settings(
        batch_size,
        options.epochs or max(3, math.ceil(_FEWEST_STEPS * batch_size / size)),
        options.learning_rate or rate,
        options.max_norm,
        delta_for(options, size),
    )


def delta_for(options: Options, size: int) -> float:
    return options.delta or min(1e-5, 0.1 / size)


def rate_factor(step: int, steps: int) -> float:
    """The learning rate's factor after `step` steps: a linear rise, then a linear fall, with neither end at zero."""
    rising = max(1, round(_WARM_UP * steps))
    return min((step + 1) / rising, (steps - step) / (steps - rising + 1))
