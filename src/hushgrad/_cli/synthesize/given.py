"""The file of `--schema`: what the user knows of some columns without the data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hushgrad._cli.files import InputError, is_missing, read_lines
from hushgrad._cli.synthesize.notation import (
    MOST_DECIMALS,
    Date,
    Notation,
    Number,
    best_notation,
    notations_of,
    text_in,
)

_MOST_VALUES = 1000
_FIELDS = {
    "category": {"values"},
    "number": {"decimals", "like", "min", "max"},
    "date": {"format", "min", "max"},
}


@dataclass(frozen=True)
class Given:
    """A column of categories, perhaps with all its `values`; or one of a `notation`, perhaps with its `limits`."""

    values: tuple[str, ...] = ()
    notation: Notation | None = None
    limits: tuple[int, int] | None = None

    def fits(self, text: str) -> bool:
        if is_missing(text) or not self.notation:
            return is_missing(text) or not self.values or text in self.values
        ticks = self.notation.read(text)
        return ticks is not None and (not self.limits or self.limits[0] <= ticks <= self.limits[1])


def read_schema(path: Path, cells: Mapping[str, Sequence[str]], places: Sequence[str]) -> dict[str, Given]:
    """Read the schema, and refuse one that does not fit the `cells` of each column."""
    try:
        entries = json.loads("\n".join(read_lines(path, None)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--schema {path} is not JSON ({error}). Mend it.") from None
    if not isinstance(entries, dict):
        raise InputError(f'--schema {path} must map columns to types, as in {{"age": {{"type": "number"}}}}.')
    schema = {}
    for name, entry in entries.items():
        try:
            if name not in cells:
                raise InputError(f"is not among the columns, {list(cells)[:20]}. Spell it as they do.")
            schema[name] = given = _given(entry)
            if misfits := {text for text in set(cells[name]) if not given.fits(text)}:
                place, text = next(
                    pair for pair in zip(places, cells[name], strict=True) if pair[1] in misfits
                )
                raise InputError(f"does not allow {text!r:.40}, on {place} of the data. Mend one of the two.")
            if isinstance(whole := given.notation, Number) and "decimals" not in entry:
                exact = replace(whole, decimals=MOST_DECIMALS)
                if any((exact.read(text) or 0) % 10**MOST_DECIMALS for text in set(cells[name])):
                    raise InputError('has cells that are not whole numbers. Say how many "decimals" to keep.')
        except InputError as error:
            raise InputError(f"--schema {path}: {name!r} {error}") from None
    return schema


def _given(entry: Any) -> Given:
    if not isinstance(entry, dict) or (kind := str(entry.get("type"))) not in _FIELDS:
        raise InputError('needs a "type": "category", "number" or "date".')
    if unknown := sorted(entry.keys() - {"type", *_FIELDS[kind]}):
        raise InputError(f"has {unknown[0]!r}, and a {kind} takes only {sorted(_FIELDS[kind])}. Remove it.")
    if kind == "category":
        if not isinstance(values := entry.get("values", []), list) or len(values) > _MOST_VALUES:
            raise InputError(f'needs a list of at most {_MOST_VALUES:,} as its "values".')
        return Given(tuple(dict.fromkeys(filter(None, map(text_in, values)))))
    if (decimals := entry.get("decimals", 0)) not in range(MOST_DECIMALS + 1):
        raise InputError(f'needs a whole number from 0 to {MOST_DECIMALS} as its "decimals".')
    if not isinstance(like := best_notation({notations_of(text_in(entry.get("like", "1"))): 1}), Number):
        raise InputError('needs a number as its "like", such as "$1,200.50" or "1.200,50 €".')
    number = replace(like, decimals=int(decimals))
    notation = number if kind == "number" else Date(str(entry.get("format", Date.format)))
    if not entry.keys() & {"min", "max"}:
        return Given(notation=notation)
    low, high = (notation.read(text_in(entry.get(end))) for end in ("min", "max"))
    if low is None or high is None or low > high:
        raise InputError(
            f'needs both a "min" and a "max", in that order and written like {notation.write(1)}.'
        )
    return Given(notation=notation, limits=(low, high))
