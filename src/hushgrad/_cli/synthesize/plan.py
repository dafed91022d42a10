"""What is released of a table before any step, and the settings that follow from that. The manual lists the rules."""

import math
from dataclasses import dataclass, replace
from typing import Any

from hushgrad._cli.files import InputError
from hushgrad._cli.jobs import Choice, whole_noise
from hushgrad._cli.synthesize.options import Options
from hushgrad._cli.synthesize.reading import Cells
from hushgrad._cli.synthesize.survey import NOTATION_SHARE, LeftOut, is_identifier, survey
from hushgrad._privacy.mechanisms import LABEL_DELTA_SHARE, Histograms, Keys, one_row_each

_STEPS = 300
_MOST_CODES = 5000  # the model has a weight for each pair of them


def draw(options: Options, cells: Cells, keys: Keys | None) -> dict[str, Any]:
    """Release the size and the schema, and return them as they are stored.

    Each of the d columns gets histograms that together cost one Gaussian release of multiplier σ·√d, and δ/d. One
    unit is in every column, so the schema is charged as one release of multiplier σ, and δ. Both follow from the
    noised size and the header alone, as the accountant needs of everything that is composed with the steps.
    """
    left_out = {
        name: "it is named like a name or an id; to copy it, give its type in --schema"
        for name in cells.columns
        if is_identifier(name) and name not in cells.schema
    }
    cells = replace(
        cells, columns={name: texts for name, texts in cells.columns.items() if name not in left_out}
    )
    _require_usable(options, len(cells.columns), left_out, "")
    units = one_row_each(zip(*cells.columns.values(), strict=True), cells.owners)
    choice, width = Choice.drawn(options, len(units), [], None, keys), len(cells.columns)
    whole = whole_noise(options, choice.size, selects=True)
    signal = choice.size / (whole * width)
    noise = delta = 0.0
    if choice.selection:
        share = min(max(4.2 / math.sqrt(signal), 0.05), 0.5)
        noise, delta = whole / math.sqrt(share), LABEL_DELTA_SHARE * options.delta_for(choice.size)
        choice = replace(choice, selection=replace(choice.selection, label_noise=noise, label_delta=delta))
    budgets = [Histograms(noise * math.sqrt(width), delta / width, keys, number) for number in range(width)]
    _require_enough(options, len(units), cells, budgets[0])
    columns = []
    for at, (name, budget) in enumerate(zip(cells.columns, budgets, strict=True)):
        try:
            texts = (row[at] for row in units)
            columns.append(survey(name, texts, cells.schema.get(name), budget, 16 if signal < 1000 else 24))
        except LeftOut as reason:
            left_out[name] = str(reason)
    cost = " Finding this has spent a part of epsilon, and each new try does." * bool(keys and noise)
    _require_usable(options, len(columns), left_out, cost)
    if (codes := sum(len(column.counts) for column in columns)) > _MOST_CODES:
        raise InputError(
            f"{options.data} has {codes:,} categories and bins in all its columns, and the most is {_MOST_CODES:,}. "
            f"Choose fewer with --columns.{cost}"
        )
    hidden = 0 if signal < 300 else 16 if signal < 1500 else 32
    schema = [column.stored() for column in columns]
    return choice.stored() | {"task": "table", "schema": schema, "left_out": left_out, "hidden": hidden}


def _require_usable(options: Options, width: int, left_out: dict[str, str], cost: str) -> None:
    if not width:
        raise InputError(
            f"{options.data} has no usable column: {left_out_text(left_out)}. Give a table with categories, numbers "
            f"or dates, or a --schema. For labelled text, give a language model with --model.{cost}"
        )


def _require_enough(options: Options, size: int, cells: Cells, budget: Histograms) -> None:
    """Refuse a table in which even a value that half the units hold might be lost in the noise."""
    is_given = all((given := cells.schema.get(name)) and given.values for name in cells.columns)
    if size < (
        least := math.ceil(10 * budget.std(1.0) if is_given else 2 * budget.threshold(NOTATION_SHARE))
    ):
        raise InputError(
            f"{options.data} is too small for --epsilon {options.epsilon:g}: it has {size:,} "
            f"{'people' if cells.owners else 'rows'}, and its {len(cells.columns)} columns need about {least:,}. "
            "Give more data, a larger --epsilon, or fewer --columns."
        )


def left_out_text(left_out: dict[str, str]) -> str:
    return ", ".join(f"{name!r} ({reason})" for name, reason in left_out.items())


@dataclass(frozen=True)
class Settings:
    """The numbers that a run trains with."""

    batch_size: int
    epochs: float
    learning_rate: float
    max_norm: float

    @classmethod
    def of(cls, options: Options, size: int, width: int, stored_rate: float | None) -> "Settings":
        """Fill in the defaults for a noised `size`, and `width` columns that were kept.

        A resume keeps its `stored_rate`, so that an earlier run which has gone on is not taken for a changed option.
        """
        batch_size = min(options.batch_size or min(max(size // 16, 256), 4096), size)
        signal = size / (whole_noise(options, size, selects=True) * width)
        return cls(
            batch_size,
            options.epochs or _STEPS * batch_size / size,
            options.learning_rate or stored_rate or round(0.06 * min(signal / 400, 2) ** 0.3, 4),
            round(1.2 + width / 3, 1),
        )
