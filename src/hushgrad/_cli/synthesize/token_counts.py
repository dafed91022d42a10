"""Releases how much the texts of each label use each token.

Under noise, a language model learns how the texts sound long before it learns what sets the labels apart. A count
learns that from far fewer texts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from hushgrad._privacy.mechanisms import Histograms

_LONG = 6  # bytes
_FALSE_TOKENS = 0.5  # expected, in each of the two ways to pass
_LEAST_NOISE = 0.5  # with less, a token of one text would pass


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens without case and spaces. The first name is that of the blank and the special ones."""

    names: list[str]
    places: list[int]  # of each token id, among the names

    @classmethod
    def of(cls, tokenizer: Any) -> "Vocabulary":
        pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        texts = tokenizer.batch_decode(
            [[token] for token in range(max(pieces) + 1)], skip_special_tokens=True
        )
        names, places = {"": 0}, []
        for token, text in enumerate(texts):
            is_partial = "\ufffd" in text  # it has some bytes of a character, and only its piece tells which
            places.append(
                names.setdefault(pieces[token] if is_partial else text.strip().casefold(), len(names))
            )
        return cls(list(names), places)

    @property
    def weights(self) -> list[int]:
        """A short token, such as "a" or "?", says little, and so takes less of its text's norm."""
        return [min(len(name.encode()), _LONG) for name in self.names]


def release(
    tokenizer: Any,
    labels: Sequence[str],
    units: Sequence[tuple[str, str]],
    max_length: int,
    budget: Histograms,
) -> dict[str, Any]:
    """Spend what is left of `budget`, and return the counts as they are stored. A unit gives a label and a text.

    A text adds the weights of its distinct tokens, scaled to a norm of 1. The vocabulary is public, and all of it
    gets noise, so to keep only the large counts costs nothing.
    """
    vocabulary, rows = Vocabulary.of(tokenizer), {label: row for row, label in enumerate(labels)}
    names, weights = vocabulary.names, vocabulary.weights

    def cells(label: str, text: str) -> dict[int, int]:
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[:max_length]
        used = {vocabulary.places[token] for token in tokens} - {0}
        return {rows[label] * len(names) + place: weights[place] for place in used}

    share = budget.share_left
    sums = budget.sums((cells(*unit) for unit in units if unit[0] in rows), len(labels) * len(names), share)
    counts, noise = sums.reshape(len(labels), -1), max(budget.std(share), _LEAST_NOISE)

    def threshold(tries: int) -> float:
        return -noise * NormalDist().inv_cdf(min(_FALSE_TOKENS / tries, 0.001))

    is_common = counts.sum(0) > threshold(len(names)) * math.sqrt(len(labels))
    passes = is_common | (counts.max(0) > threshold(counts.size))
    passes[0] = False
    kept = {
        label: {names[at]: round(float(row[at]), 1) for at in np.flatnonzero(passes & (row > noise / 2))}
        for label, row in zip(labels, counts, strict=True)
    }
    return {"token_noise": noise, "token_counts": kept}
