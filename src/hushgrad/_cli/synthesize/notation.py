"""How a column writes its numbers or dates. Each is read as a whole number of ticks: cents, days or seconds."""

import contextlib
import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

MOST_DECIMALS = 15
_EPOCH = datetime(2030, 1, 1)  # ranges are found most finely near tick 0
_LONGEST = 40  # characters in a number or a date
# For each pair of a decimal mark and a mark for thousands. A leading zero, as in a postcode, makes a text.
_NUMBERS = {
    (point, group): re.compile(
        rf"(?P<sign>[+-]?)(?P<prefix>[$€£¥]?)(?=\{point}?\d)"
        rf"(?P<digits>(0|[1-9]\d*{thousands})?(\{point}\d*)?([eE][+-]?\d\d?)?)(?P<suffix> ?[%€])?",
        re.ASCII,
    )
    for point, group in ((".", ""), (".", ","), (",", ""), (",", "."))
    for thousands in [rf"|[1-9]\d?\d?(\{group}\d\d\d)+" if group else ""]
}
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%m/%d/%Y", "%d/%m/%Y"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%b %d, %Y"),
)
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
        return None if found is None else round(found[0].scaleb(self.decimals))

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

    def read(self, text: str) -> int | None:
        with contextlib.suppress(ValueError, re.error):
            return (datetime.strptime(text, self.format).replace(tzinfo=None) - _EPOCH) // self._tick
        return None

    def write(self, ticks: int) -> str:
        least, most = ((limit - _EPOCH) // self._tick for limit in (datetime(1000, 1, 1), datetime.max))
        return (_EPOCH + min(max(ticks, least), most) * self._tick).strftime(self.format)


Notation = Number | Date


def notation_of(text: str) -> Notation | None:
    """The first notation that reads `text`, if any does."""
    for point, group in _NUMBERS:
        if found := _number(text, point, group):
            value, prefix, suffix = found
            decimals = min(max(-int(value.normalize().as_tuple().exponent), 0), MOST_DECIMALS)
            return Number(decimals, point, group, prefix, suffix)
    dates = _DATES.get(_shape(text), []) if len(text) <= _LONGEST else []
    return next((date for date in dates if date.read(text) is not None), None)


def _number(text: str, point: str, group: str) -> tuple[Decimal, str, str] | None:
    """The value, the prefix and the suffix."""
    if len(text) > _LONGEST or not (match := _NUMBERS[point, group].fullmatch(text)):
        return None
    digits = match["digits"].replace(group, "").replace(point, ".")
    return Decimal(match["sign"] + digits), match["prefix"], match["suffix"] or ""


def _shape(text: str) -> str:
    return re.sub("[A-Za-z]+", "a", re.sub(r"\d+", "0", text))


def _dates_by_shape() -> dict[str, list[Date]]:
    """Only the formats of a cell's shape are tried, since strptime is slow."""
    clocks = [f"{gap}{time}{zone}" for gap in " T" for time in _TIMES for zone in ("", "Z", "+00:00")]
    dates: dict[str, list[Date]] = {}
    for form in [day + clock for day in _DAYS for clock in ("", *clocks)] + list(_TIMES):
        dates.setdefault(_shape(_EPOCH.strftime(form)), []).append(Date(form))
    return dates


_DATES = _dates_by_shape()
