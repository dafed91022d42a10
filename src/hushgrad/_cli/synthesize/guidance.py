"""A bias on the logits for each label, fitted until the drawn texts use each token as much as its noised count says.

This is iterative scaling with a Gaussian prior (Chen and Rosenfeld 1999). Where the model is right by itself, or a
count is within its noise, the bias stays near zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hushgrad._cli.synthesize.token_counts import Vocabulary

ENOUGH = 16  # texts of a label, for a full step
# In deviations of the noise: how far a count may be missed for each unit of bias, and what is added to all counts.
_PRIOR, _SMOOTHING = 0.15, 0.3
_OF_A_TEXT = 0.03  # the least that is added, in drawn texts: in a large file, their noise is the greater
_FULL_STEPS, _LATER_STEP = 2, 0.5


class Guidance:
    """The biases for a stored `run`. A label is known by its place in `run["label_counts"]`."""

    def __init__(self, run: dict[str, Any], vocabulary: Vocabulary) -> None:
        counts = [run["token_counts"][label] for label in run["label_counts"]]
        counted = set().union(*counts)
        self._columns = [place for place, name in enumerate(vocabulary.names) if name in counted]
        self._weights = torch.tensor(vocabulary.weights, dtype=torch.float32)
        self._sizes = torch.tensor(list(run["label_counts"].values()))[:, None] / run["token_noise"]
        rows = [
            [of_label.get(vocabulary.names[place], 0.0) for place in self._columns] for of_label in counts
        ]
        self._wanted = wanted = torch.tensor(rows) / run["token_noise"]
        # It starts as naive Bayes: each count, over the one that it would have if labels made no difference.
        alike = wanted.sum(1, keepdim=True) * functional.normalize(wanted.sum(0), p=1, dim=0)
        self._bias = wanted.log1p() - alike.log1p()
        self._sums, self._texts, self._steps = torch.zeros_like(wanted), torch.zeros(len(rows), 1), 0

    def bias(self, labels: list[int]) -> Tensor:
        """A row over the vocabulary's names, for a text of each of the `labels`."""
        bias = torch.zeros(len(labels), len(self._weights))
        bias[:, self._columns] = self._bias[labels]
        return bias

    def observe(self, labels: list[int], used: Tensor, chances: Tensor) -> None:
        """Count texts as the real ones were counted. Each name's chance of use is far less noisy than its use."""
        norms = (used * self._weights).norm(dim=1, keepdim=True).clamp(min=1)
        self._sums.index_add_(0, torch.tensor(labels), (chances * self._weights / norms)[:, self._columns])
        self._texts += torch.tensor(labels).bincount(minlength=len(self._texts))[:, None]

    def step(self) -> None:
        """Move the biases by the texts that were observed since the last step."""
        scale = self._sizes / self._texts.clamp(min=1)
        drawn, smoothing = self._sums * scale, (_OF_A_TEXT * scale).clamp(min=_SMOOTHING)
        above, below = (smoothing + _PRIOR * bias.relu() for bias in (self._bias, -self._bias))
        size = (self._texts / ENOUGH).clamp(max=1) * (1 if self._steps < _FULL_STEPS else _LATER_STEP)
        self._bias += size * ((self._wanted + below) / (drawn + above)).log()
        self._steps += 1
        self._sums.zero_()
        self._texts.zero_()
