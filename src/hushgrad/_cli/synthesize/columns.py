"""A column as it is published: what its cells can be, how often, and the codes by which the model knows them."""

import bisect
import json
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from hushgrad._cli.files import is_missing
from hushgrad._cli.synthesize.notation import Date, Notation, Number

OTHER = "(other)"  # stands for the texts that are too rare to publish
UNKNOWN = -1  # the code of a cell that the column has no place for; nothing is learnt from it


class Span(NamedTuple):
    """The ticks from `low` to before `high`, and the noised number of cells among them."""

    low: int
    high: int
    size: int


@dataclass(frozen=True)
class Column:
    """The codes are the `categories`, and then the `bins`. A bin is a run of spans, and all are in order.

    The model chooses a code. Within a bin, the span is drawn by its size, and the value evenly.
    """

    name: str
    categories: dict[str, int]  # with their noised counts
    notation: Notation | None = None
    bins: list[list[Span]] = field(default_factory=list)

    @property
    def counts(self) -> list[int]:
        """The noised count of each code."""
        return [*self.categories.values(), *(sum(span.size for span in spans) for spans in self.bins)]

    def encode(self, cells: Sequence[str]) -> list[int]:
        """Each cell's code. It follows from that cell alone. A number beyond the bins counts for the outermost."""
        codes = {category: code for code, category in enumerate(self.categories)}
        starts = [spans[0].low for spans in self.bins[1:]]

        def code_of(text: str) -> int:
            if self.notation and (ticks := self.notation.read(text)) is not None:
                return len(codes) + bisect.bisect_right(starts, ticks)
            return codes.get(text, codes.get("" if is_missing(text) else OTHER, UNKNOWN))

        found = {text: code_of(text) for text in set(cells)}
        return [found[text] for text in cells]

    def decode(self, codes: Iterable[int], rng: random.Random) -> list[str]:
        categories = list(self.categories)

        def cell_of(code: int) -> str:
            if code < len(categories) or not self.notation:
                return categories[code]
            spans = self.bins[code - len(categories)]
            [span] = rng.choices(spans, [span.size for span in spans])
            return self.notation.write(rng.randrange(span.low, span.high))

        return list(map(cell_of, codes))

    def for_json(self, cell: str) -> str | float | None:
        """A decoded cell, as a number if it is written as JSON would write one. An empty cell is null."""
        is_plain = isinstance(self.notation, Number) and self.notation == Number(self.notation.decimals)
        return json.loads(cell) if is_plain and cell not in self.categories else cell or None

    def summary(self) -> str:
        """The column in a few words, for the plan."""
        named = [text for text in self.categories if text != OTHER and not is_missing(text)]
        parts = [f"{len(named)} categor{'y' if len(named) == 1 else 'ies'}"] * bool(named)
        if notation := self.notation:
            low, high = notation.write(self.bins[0][0].low), notation.write(self.bins[-1][-1].high - 1)
            kind = (
                "numbers" if isinstance(notation, Number) else "times" if notation.is_time_of_day else "dates"
            )
            parts.insert(0, f"{kind} from {low} to {high}")
        parts += [f"rarer ones as {OTHER}"] * (OTHER in self.categories)
        return ", ".join(parts + ["some missing"] * any(map(is_missing, self.categories)))

    def stored(self) -> dict[str, Any]:
        notation, bins = (
            self.notation and asdict(self.notation),
            [list(map(list, spans)) for spans in self.bins],
        )
        return {"name": self.name, "categories": self.categories, "notation": notation, "bins": bins}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Column":
        fields = stored["notation"]
        notation = fields and (Date if "format" in fields else Number)(**fields)
        bins = [[Span(*span) for span in spans] for spans in stored["bins"]]
        return cls(stored["name"], dict(stored["categories"]), notation, bins)


def binned(spans: Sequence[Span], most: int) -> list[list[Span]]:
    """Group the spans into about `most` bins of like size. A spike, which would fill a bin, gets one to itself."""
    if len(spans) <= most:
        return [[span] for span in spans]
    sizes, free = sorted(span.size for span in spans), most
    while free > most // 2 and sizes[-1] * free > sum(sizes):
        sizes.pop()
        free -= 1
    target, filled, spikes = sum(sizes) / free, 0, 0
    bins: dict[tuple[int, int], list[Span]] = defaultdict(list)
    for span in spans:
        is_spike = span.size > sizes[-1]
        bins[spikes + is_spike, int((filled + span.size / 2) / target)].append(span)
        spikes += 2 * is_spike
        filled += 0 if is_spike else span.size
    return list(bins.values())
