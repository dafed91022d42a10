"""Finds a column's type, categories and ranges, from noised histograms alone.

Each unit of privacy gives one cell of the column. Every histogram here counts that cell at most once, in a place
that follows from the cell and from earlier releases. So one more unit moves one count by 1, as `Histograms` needs.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from hushgrad._cli.files import is_missing
from hushgrad._cli.synthesize.columns import OTHER, Column, Span, binned
from hushgrad._cli.synthesize.given import Given
from hushgrad._cli.synthesize.notation import Number, best_notation, notations_of
from hushgrad._cli.synthesize.spans import find_spans
from hushgrad._privacy.mechanisms import Histograms, tally

MOST_CATEGORIES = 200
# Shares of a column's budget. `find_spans` takes 0.52, and the categories of a column of texts all that is left.
NOTATION_SHARE, _SPIKES, _REPEATS, _RARE = 0.14, 0.2, 0.04, 0.1
_CLEAR = 4  # deviations of the noise, for a count that is not taken for zero
_LONG_ID = 10**7
_SUBJECT = "(user|customer|client|patient|person|member|employee|student|subject|account|card|passport)"
_NUMBER = "(number|num|no|nr)"
# How a column's name ends, in lower case and with a space between its words.
_IDENTIFIER = re.compile(
    rf"\b({_SUBJECT}?id|{_SUBJECT} ?{_NUMBER}|[gu]uid|ssn|mrn|iban|e ?mail|(tele)?phone|address"
    rf"|(first|last|full|sur|fore|nick|user|f|l)?name)( ?({_NUMBER}|addr|address|line|first|last|\d))*$"
)


class LeftOut(Exception):
    """A column that cannot be synthesized. The message says why, from released values only."""


def is_identifier(name: str) -> bool:
    """Whether a column's name, which is public, says that it holds names or ids.

    Their counts would not show it: someone with many rows has a common id, and many people share a first name.
    """
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()
    return bool(_IDENTIFIER.search(words))


def survey(
    name: str, cells: Iterable[str], given: Given | None, budget: Histograms, most_bins: int
) -> Column:
    """Describe a column, or raise `LeftOut`. `cells` has one for each unit of privacy."""
    texts = Counter(cells)
    if given and given.values:
        return Column(name, _given_categories(texts, given.values, budget))
    if given:
        notation = given.notation
    else:
        notation = best_notation(
            budget.common(tally(texts, lambda text: notations_of(text) or None), NOTATION_SHARE)
        )
    if not notation:
        return _checked(
            Column(name, _categories(texts, budget.common(texts, budget.share_left - _RARE), budget))
        )
    ticks = {text: notation.read(text) for text in texts}
    numbers = tally(texts, ticks.get)
    words = Counter({text: count for text, count in texts.items() if ticks[text] is None})
    values: dict[str | int, int] = dict([*numbers.items(), *words.items()])
    common = budget.common(values, _SPIKES)
    spikes = [value for value in common if isinstance(value, int)]
    spans = find_spans(numbers, spikes, given.limits if given else None, budget)
    if spans and not given and notation == Number() and _is_id(numbers, spans, budget):
        raise LeftOut("its numbers do not repeat, as with ids")
    categories = _categories(words, {text: n for text, n in common.items() if isinstance(text, str)}, budget)
    return _checked(Column(name, categories, notation if spans else None, binned(spans, most_bins)))


def _given_categories(texts: Counter[str], values: Sequence[str], budget: Histograms) -> dict[str, int]:
    """All the public `values`, each with a count above zero; and "" if some cells clearly are missing."""
    counts, std = tally(texts, lambda text: text if text in values else ""), budget.std(1.0)
    *noised, missing = budget.counts([counts[value] for value in (*values, "")], 1.0)
    categories = {value: max(count, 1, round(std / 4)) for value, count in zip(values, noised, strict=True)}
    return categories | ({"": missing} if missing > _CLEAR * std else {})


def _categories(texts: Counter[str], common: dict[str, int], budget: Histograms) -> dict[str, int]:
    """The `common` texts; and "" and OTHER for the remaining cells, missing or not, if there clearly are some."""
    categories = dict(itertools.islice(common.items(), MOST_CATEGORIES))
    rare = tally(texts, lambda text: None if text in categories else "" if is_missing(text) else OTHER)
    for text, count in zip(("", OTHER), budget.counts([rare[""], rare[OTHER]], _RARE), strict=True):
        if count > _CLEAR * budget.std(_RARE):
            categories[text] = categories.get(text, 0) + count
    return categories


def _checked(column: Column) -> Column:
    missing = sum(count for text, count in column.categories.items() if is_missing(text))
    filled, rare = sum(column.counts) - missing, column.categories.get(OTHER, 0)
    if not filled:
        raise LeftOut("too few of its cells are filled and alike")
    if rare > filled / 2:
        raise LeftOut("most of its values are rare, as names, ids and free text are")
    return column


def _is_id(numbers: Counter[int], spans: list[Span], budget: Histograms) -> bool:
    """Whether whole numbers repeat far less than chance would have it, or are long and hardly repeat.

    One more cell raises the count of repeats by 1, or leaves it as it is.
    """
    [repeats], std = budget.counts([numbers.total() - len(numbers)], _REPEATS), budget.std(_REPEATS)
    total = sum(span.size for span in spans)
    by_chance = total + sum((high - low) * math.expm1(-size / (high - low)) for low, high, size in spans)
    is_long = spans[0].low >= _LONG_ID and repeats < total / 2
    return is_long or (by_chance > min(total / 4, 8 * std + 50) and repeats < by_chance / 2 - std)
