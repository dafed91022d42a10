"""How a column writes its numbers or dates. Each is read as a whole number of ticks: cents, days or seconds."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal

MOST_DECIMALS = 15
_EPOCH = datetime(2030, 1, 1)  # ranges are found most finely near tick 0
_MIDNIGHT = datetime(1900, 1, 1)  # strptime puts a time without a date on this day
_LONGEST = 40  # characters in a number or a date
# For each pair of a decimal mark and a mark for thousands. A leading zero, as in a postcode, makes a text.
MARKS = ((".", ""), (".", ","), (",", ""), (",", "."))
_NUMBERS = {
    (point, group): re.compile(
        rf"(?P<sign>[+-]?)(?P<prefix>[$€£¥]?)(?=\{point}?\d)"
        rf"(?P<digits>(0|[1-9]\d*{thousands})?(\{point}\d*)?([eE][+-]?\d\d?)?)(?P<suffix> ?[%€])?",
        re.ASCII,
    )
    for point, group in MARKS
    for thousands in [rf"|[1-9]\d?\d?(\{group}\d\d\d)+" if group else ""]
}
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%m/%d/%Y", "%d/%m/%Y"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%b %d, %Y"),
)
_DIGITS_ONLY = re.compile(r"(19|20)\d{6}")  # for %Y%m%d
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")


def text_in(cell: object) -> str:
    """A cell of any format as text, without the spaces around it."""
    if cell is None or cell != cell:
        return ""
    text = json.dumps(cell, default=str) if isinstance(cell, bool | list | dict) else str(cell)
    return unicodedata.normalize("NFC", text.strip())


@dataclass(frozen=True)
class Number:
    """Numbers such as 12, -0.5, $1,200.00 or 3,5 %."""

    decimals: int = 0
    point: str = "."
    group: str = ""
    prefix: str = ""
    suffix: str = ""

    def read(self, text: str) -> int | None:
        found = _number(text, self.point, self.group)
        if found is None or found[1:] not in (("", ""), (self.prefix, self.suffix)):
            return None
        return round(found[0].scaleb(self.decimals))

    def write(self, ticks: int) -> str:
        digits = f"{Decimal(abs(ticks)).scaleb(-self.decimals):,f}"
        digits = digits.translate({ord(","): self.group, ord("."): self.point})
        return f"{'-' * (ticks < 0)}{self.prefix}{digits}{self.suffix}"


@dataclass(frozen=True)
class Date:
    """Dates or times in a `format` of strftime."""

    format: str = "%Y-%m-%d"

    @property
    def _tick(self) -> timedelta:
        return timedelta(seconds=1) if re.search("%[HIM]", self.format) else timedelta(days=1)

    @property
    def is_time_of_day(self) -> bool:
        return not re.search("%[Yymbdj]", self.format)

    @property
    def _origin(self) -> datetime:
        return _MIDNIGHT if self.is_time_of_day else _EPOCH

    def read(self, text: str) -> int | None:
        with contextlib.suppress(ValueError, re.error):
            return (datetime.strptime(text, self.format).replace(tzinfo=None) - self._origin) // self._tick
        return None

    def write(self, ticks: int) -> str:
        limits = datetime(1000, 1, 1), datetime.max
        if self.is_time_of_day:
            limits = _MIDNIGHT, _MIDNIGHT + timedelta(days=1, seconds=-1)
        least, most = ((limit - self._origin) // self._tick for limit in limits)
        return (self._origin + min(max(ticks, least), most) * self._tick).strftime(self.format)


Notation = Number | Date


def notations_of(text: str) -> tuple[Notation, ...]:
    """The ways to read `text`, the likeliest first. 2.500 has two, and so has 03/04/2021."""
    if _DIGITS_ONLY.fullmatch(text) and (date := Date("%Y%m%d")).read(text) is not None:
        return (date,)
    numbers: dict[str, Number] = {}
    for point, group in MARKS:
        if point not in numbers and (found := _number(text, point, group)):
            value, prefix, suffix = found
            decimals = min(max(-int(value.normalize().as_tuple().exponent), 0), MOST_DECIMALS)
            numbers[point] = Number(decimals, point, group, prefix, suffix)
    dates = _DATES.get(_shape(text), []) if not numbers and len(text) <= _LONGEST else []
    return (*numbers.values(), *(date for date in dates if date.read(text) is not None))


def best_notation(counts: Mapping[tuple[Notation, ...], int]) -> Notation | None:
    """The notation that reads the most cells, given how many have each set of readings."""
    readings = [reading for ways in counts for reading in ways]
    has_whole_numbers = notations_of("1") in counts

    def rank(notation: Notation) -> tuple[int, bool]:
        read = sum(count for ways, count in counts.items() if any(_agree(notation, way) for way in ways))
        # Where no cell decides, 2,500 is in thousands. So is 2.500, if it stands beside a number like 400.
        group = notation.group if isinstance(notation, Number) else ""
        return read, group == "," or (group == "." and has_whole_numbers)

    if not isinstance(best := max(readings, key=rank, default=None), Number):
        return best
    alike = [reading for reading in readings if isinstance(reading, Number) and _agree(best, reading)]
    decimals, group = max(number.decimals for number in alike), max(number.group for number in alike)
    return replace(best, decimals=decimals, group=group)


def _agree(notation: Notation, reading: Notation) -> bool:
    """Whether `notation` can take in a cell that is written as `reading`. A bare number fits any currency."""
    if isinstance(notation, Date) or isinstance(reading, Date):
        return notation == reading
    units = ("", ""), (notation.prefix, notation.suffix)
    return notation.point == reading.point and (reading.prefix, reading.suffix) in units


def _number(text: str, point: str, group: str) -> tuple[Decimal, str, str] | None:
    """The value, the prefix and the suffix."""
    if len(text) > _LONGEST or not (match := _NUMBERS[point, group].fullmatch(text)):
        return None
    digits = match["digits"].replace(group, "").replace(point, ".")
    return Decimal(match["sign"] + digits), match["prefix"], match["suffix"] or ""


def _shape(text: str) -> str:
    words = re.sub("[A-Za-z]+", "a", text)
    return re.sub(r"\d+", "0", re.sub(r"(?<!:\d\d\.)\b\d{4}(?!\d)", "Y", words))


def _dates_by_shape() -> dict[str, list[Date]]:
    """Only the formats of a cell's shape are tried, since strptime is slow."""
    times = ("00:00", "00:00:00", "00:00:00.000", *_TIMES)  # the first ones are days, as databases write them
    clocks = [f"{gap}{time}{zone}" for gap in " T" for time in times for zone in ("", "Z", "+00:00")]
    dates: dict[str, list[Date]] = {}
    for form in [day + clock for day in _DAYS for clock in ("", *clocks)] + list(_TIMES):
        dates.setdefault(_shape(_EPOCH.strftime(form)), []).append(Date(form))
    return dates


_DATES = _dates_by_shape()
