"""Σᵢ min(1, C/‖gᵢ‖)·gᵢ, gathered over the micro-batches and the processes of one step."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hushgrad._distributed import ParallelStrategy
from hushgrad._per_example import ClippedGradients, Clipper, HeldSums, MicroBatchGradients, advising_on_sums
from hushgrad._privacy.clipping import Clipping
from hushgrad._torch.precision import full_precision
from hushgrad._training.results import Tally

# Norms this far below the point where clipping starts need no more digits.
_RESOLUTION = 1e-3


class ClippedSum:
    """The sum of one step's clipped gradients. Its `clipping_norm`, C, is fixed when it is made."""

    def __init__(
        self,
        strategy: ParallelStrategy,
        parameters: Mapping[str, nn.Parameter],
        clipping: Clipping,
        clipping_norm: float,
    ) -> None:
        self._strategy = strategy
        self.parameters = parameters
        self.clipping_norm = clipping_norm
        self.tally = Tally()
        self.groups = clipping._groups(
            {name: parameter.requires_grad for name, parameter in parameters.items()}
        )
        resolutions = [_RESOLUTION * scale for scale in clipping._scales(clipping_norm)]
        self.clipper = Clipper(
            lambda norms: clipping._clip_factors(norms, clipping_norm),
            self.groups,
            resolutions,
            clipping_norm,
        )
        self._sums = strategy.new_sums({name: parameters[name] for name in self.groups})

    def clip(self, batch: MicroBatchGradients) -> ClippedGradients | HeldSums:
        """Measure each example's norm, and give it the factor min(1, C/‖gᵢ‖). A padding example gets zero."""
        clip_factors_for = self.clipper.clip_factors_for if batch.real else torch.zeros_like
        with advising_on_sums(batch.gradients):
            return batch.gradients.summed or ClippedGradients(
                batch.gradients, clip_factors_for, self.groups, self.clipper.resolutions
            )

    def add(self, clipped: ClippedGradients | HeldSums, batch: MicroBatchGradients) -> None:
        """Add the `clipped` gradients of a micro-batch."""
        ranks = self._strategy.ranks
        if batch.last or self._strategy.is_sharded:
            ranks.raise_if_peer_failed()  # here, and not by a hang in the reduction
        with (
            advising_on_sums(batch.gradients),
            ranks.reducing(),
            full_precision(batch.gradients.losses.device),
        ):
            for partial_sum in self._sums:
                partial_sum.add(clipped, batch.last)
        if batch.real:
            norms, losses = clipped.settle()
            rows = slice(None) if batch.rows is None else list(batch.rows)
            self.tally.add(norms[:, rows], losses[rows], batch.indices)

    def over_all_ranks(self) -> dict[str, Tensor]:
        """Each parameter's sum, or this rank's shard of it."""
        self._strategy.ranks.raise_if_peer_failed()
        return {name: summed for partial_sum in self._sums for name, summed in partial_sum.finish().items()}
