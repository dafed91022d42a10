"""F1 over sets of labels, and ROUGE."""

import re
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Set
from itertools import pairwise

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


class Matches:
    """Counts, by label, what was found and what was wanted. Each is a set of (label, where it applies)."""

    def __init__(self, found: Set[tuple[str, Hashable]], wanted: Set[tuple[str, Hashable]]) -> None:
        self._found, self._wanted, self._right = (
            Counter(label for label, _ in part) for part in (found, wanted, found & wanted)
        )
        self._labels = sorted(self._found | self._wanted)

    def scores(self, micro_name: str) -> Iterator[tuple[str, str]]:
        """The micro-F1 under the task's name for it, the macro-F1, and a line for each label."""
        yield micro_name, f"{_f1(self._right.total(), self._found.total(), self._wanted.total()):.1%}"
        yield "macro-F1", f"{statistics.fmean([self._f1_of(label) for label in self._labels] or [0]):.1%}"
        for label in self._labels:
            right, found, wanted = self._right[label], self._found[label], self._wanted[label]
            yield (
                f"  {label!r}",
                f"F1 {self._f1_of(label):6.1%}  precision {right / max(found, 1):6.1%}  "
                f"recall {right / max(wanted, 1):6.1%}  of {wanted:,}",
            )

    def _f1_of(self, label: str) -> float:
        return _f1(self._right[label], self._found[label], self._wanted[label])


def rouge(written: str, wanted: str) -> dict[str, float]:
    """The F-measures of ROUGE-1, ROUGE-2 and ROUGE-L (Lin 2004), on lower-case words without stemming."""
    first, second = (_WORD.findall(text.lower()) for text in (written, wanted))
    pairs = map(pairwise, (first, second))
    return {
        "ROUGE-1": _overlap(first, second),
        "ROUGE-2": _overlap(*pairs),
        "ROUGE-L": _f1(_longest_common(first, second), len(first), len(second)),
    }


def _f1(right: int, found: int, wanted: int) -> float:
    return 2 * right / max(found + wanted, 1)


def _overlap(found: Iterable[Hashable], wanted: Iterable[Hashable]) -> float:
    first, second = Counter(found), Counter(wanted)
    return _f1((first & second).total(), first.total(), second.total())


def _longest_common(first: list[str], second: list[str]) -> int:
    """The length of the longest subsequence that both have."""
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = lengths[:]
        for at, other in enumerate(second):
            lengths[at + 1] = above[at] + 1 if word == other else max(above[at + 1], lengths[at])
    return lengths[-1]
