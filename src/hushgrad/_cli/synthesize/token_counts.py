"""Releases which tokens the texts of each label use, and turns that into a bias on a language model's logits.

Under noise, a model learns how the texts sound long before it learns what sets the labels apart. A count learns
that from far fewer texts.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hushgrad._privacy.mechanisms import Histograms

_LONG = 6  # bytes. A shorter token, such as "a" or "?", says less, and so takes less of its text's norm
_FALSE_TOKENS = 4  # expected, in each of the two ways to pass
_LEAST_NOISE = 0.5  # with less, a token of one text would pass


def spellings(tokenizer: Any) -> tuple[list[str], list[int]]:
    """The vocabulary without case and spaces, and each token id's place in it. Place 0 is for blank tokens."""
    pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
    texts = tokenizer.batch_decode([[token] for token in range(max(pieces) + 1)], skip_special_tokens=True)
    places, found = {"": 0}, []
    for token, text in enumerate(texts):
        is_partial = "\ufffd" in text  # it holds some bytes of a character, and only its own name tells which
        found.append(places.setdefault(pieces[token] if is_partial else text.strip().casefold(), len(places)))
    return list(places), found


def release(
    tokenizer: Any, labels: Sequence[str], units: Sequence[tuple[str, str]], budget: Histograms
) -> dict[str, dict[str, float]]:
    """Spend what is left of `budget`. Each unit of privacy gives one label and one text.

    The vocabulary is public, and all of it gets noise. So to keep only the large counts costs nothing. They are
    returned in deviations of that noise.
    """
    names, places = spellings(tokenizer)
    weights, rows = (
        [min(len(name.encode()), _LONG) for name in names],
        {label: n for n, label in enumerate(labels)},
    )

    def cells(label: str, text: str) -> dict[int, int]:
        used = {places[token] for token in tokenizer.encode(text, add_special_tokens=False, verbose=False)}
        return {rows[label] * len(names) + place: weights[place] for place in used - {0}}

    share = budget.share_left
    sums = budget.sums((cells(*unit) for unit in units if unit[0] in rows), len(labels) * len(names), share)
    counts = sums.reshape(len(labels), -1)
    counts /= max(budget.std(share), _LEAST_NOISE)

    def threshold(tries: int) -> float:
        return -NormalDist().inv_cdf(min(_FALSE_TOKENS / tries, 0.001))

    passes = (counts.max(0) > threshold(counts.size)) | (
        counts.sum(0) > threshold(len(names)) * math.sqrt(len(labels))
    )
    passes[0] = False
    return {
        label: {names[place]: round(float(row[place]), 1) for place in np.flatnonzero(passes & (row > 0.5))}
        for label, row in zip(labels, counts, strict=True)
    }


def log_ratios(names: Sequence[str], counts: Mapping[str, Mapping[str, float]]) -> dict[str, Tensor]:
    """For each label and name: the log of its count, over the count that it would have if labels made no difference.

    One deviation of the noise is added to both, so that a small count says little.
    """
    places, observed = {name: place for place, name in enumerate(names)}, torch.zeros(len(counts), len(names))
    for row, of_label in zip(observed, counts.values(), strict=True):
        known = {places[name]: count for name, count in of_label.items() if name in places}
        row[list(known)] = torch.tensor(list(known.values()), dtype=row.dtype)
    shares = functional.normalize(observed.sum(0), p=1, dim=0)
    return {
        label: row.log1p() - (row.sum() * shares).log1p() for label, row in zip(counts, observed, strict=True)
    }
