"""Finds where a column's numbers lie: a public grid in steps of a factor 4 is split finer, wherever it is full.

Each round is one histogram over spans that do not overlap, so one more number moves one count by at most 1.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from hushgrad._cli.synthesize.columns import Span
from hushgrad._privacy.mechanisms import Histograms, tally

_POWERS = [4**power for power in range(48)]
_GRID = [*(1 - power for power in reversed(_POWERS)), *_POWERS]
_USUAL_EDGES = (2, 1900, 2040)  # a column of 0 and 1 ends at the first, and years lie between the others
# Each round's share of the column's budget, and the count that a span needs to be kept, in deviations of the noise.
_COARSE, _ROUNDS = (0.1, 3.0), ((0.11, 1.0), (0.11, 1.0), (0.2, 2.0))
# In deviations: a count that stands by itself, and the count that a span is split down to.
_CLEAR, _SPLIT = 2.5, 7
_LEAST_STD = 3.0  # where there is less noise, spans of a few numbers would still be no use
_MOST_PARTS = 64


def find_spans(
    numbers: Counter[int], spikes: Sequence[int], limits: tuple[int, int] | None, budget: Histograms
) -> list[Span]:
    """Spans that hold most of the `numbers`, in order and within any public `limits`. Each spike has its own."""
    edges = {*_GRID, *_USUAL_EDGES, *spikes, *(spike + 1 for spike in spikes)}
    low, high = limits or (_GRID[0], _GRID[-1] - 1)
    edges = {low, high + 1, *(edge for edge in edges if low < edge <= high)}
    share, needed = _COARSE
    spans = _measured(numbers, list(itertools.pairwise(sorted(edges))), share, budget)
    if not (full := {at for at, span in enumerate(spans) if span.size > needed * _std(share, budget)}):
        return [Span(low, high + 1, 1)] if limits else []
    # A tail may go on into the next span, but not below zero.
    spans = [
        span for at, span in enumerate(spans) if full & {at - 1, at} or (at + 1 in full and span.high != 0)
    ]
    for share, needed in _ROUNDS:
        std = _std(share, budget)
        parts = [part for span in spans for part in _parts(span, std)]
        spans = list(_merged(_measured(numbers, parts, share, budget), std, needed))
    return _with_short_tails(spans)


def _std(share: float, budget: Histograms) -> float:
    return max(budget.std(share), _LEAST_STD)


def _measured(
    numbers: Counter[int], parts: list[tuple[int, int]], share: float, budget: Histograms
) -> list[Span]:
    edges = [edge for part in parts for edge in part]
    counts = tally(numbers, lambda number: bisect.bisect_right(edges, number))
    noised = budget.counts([counts[place] for place in range(1, len(edges), 2)], share)
    return [Span(*part, count) for part, count in zip(parts, noised, strict=True)]


def _parts(span: Span, std: float) -> Iterator[tuple[int, int]]:
    """Equal parts, as many as can still be told from the noise."""
    width = span.high - span.low
    count = max(1, min(math.ceil(span.size / (_SPLIT * std)), width, _MOST_PARTS))
    return itertools.pairwise(span.low + width * part // count for part in range(count + 1))


def _merged(spans: list[Span], std: float, needed: float) -> Iterator[Span]:
    """Join each run of thin spans that touch, and drop it if it may well be empty."""
    runs: list[list[Span]] = []
    for span in spans:
        if runs and runs[-1][-1].high == span.low and max(runs[-1][-1].size, span.size) <= _CLEAR * std:
            runs[-1].append(span)
        else:
            runs.append([span])
    for run in runs:
        if (size := sum(span.size for span in run)) > needed * std * math.sqrt(len(run)):
            yield Span(run[0].low, run[-1].high, size)


def _with_short_tails(spans: list[Span]) -> list[Span]:
    """Narrow the two outermost spans to fit the density next to them, or a few old people would be aged up to 255."""
    if len(spans) < 4:
        return spans

    def width(tail: Span, beside: list[Span]) -> int:
        density = sum(span.size for span in beside) / (beside[-1].high - beside[0].low)
        return min(math.ceil(4 * tail.size / density), tail.high - tail.low)

    first, *inner, last = spans
    low, high = first.high - width(first, inner[:3]), last.low + width(last, inner[-3:])
    return [first._replace(low=low), *inner, last._replace(high=high)]
