"""What a step returns, and the count of its examples from which that is made."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hushgrad._distributed import Ranks


@dataclass(frozen=True)
class Diagnostics:
    """NOT PRIVATE. These values have no noise, and ε does not cover them or any choice made from them.

    Attributes:
        loss: the mean over the examples that were not dropped; NaN if there were none.
        norms: [examples], each gradient's norm before clipping, for this process's examples; NaN if dropped.
        batch_size: the realised size, over all processes.
        dropped: how many examples had a loss or a gradient that was not finite.
        independence: how the examples are known not to act on each other: "proved", "tested" or "one at a time".
    """

    loss: float
    norms: Tensor
    batch_size: int
    dropped: int
    independence: str = "not recorded"


@dataclass(frozen=True)
class StepResult:
    """The outcome of one logical step.

    Attributes:
        step: how many steps have been taken, with this one.
        max_norm: the clipping norm that this step clipped to.
        diagnostics: values outside the guarantee. Printing the result leaves them out.
        loss: with `private_loss`, the noised mean loss, which ε covers; otherwise None.
    """

    step: int
    max_norm: float
    diagnostics: Diagnostics
    loss: float | None = None

    def __repr__(self) -> str:
        loss = "" if self.loss is None else f", loss={self.loss!r}"
        return f"StepResult(step={self.step!r}, max_norm={self.max_norm!r}{loss})"


class Tally:
    """The norms and losses of this process's examples in one logical batch, on the host."""

    def __init__(self) -> None:
        self._micro_batches = [torch.empty(2, 0, dtype=torch.float64, device="cpu")]
        self._indices: list[int] = []

    def add(self, norms: Tensor, losses: Tensor, indices: Sequence[int] = ()) -> None:
        """Add a micro-batch's norms [groups, batch] and losses [batch], and their dataset `indices` if out of order."""
        self._indices += indices
        self._micro_batches.append(torch.stack([torch.linalg.vector_norm(norms, dim=0), losses]))

    def finish(
        self, clipping_norm: float, max_loss: float, ranks: Ranks, independence: str
    ) -> tuple[float, float, Diagnostics]:
        """Return the centred count of unclipped examples and the centred loss, over all ranks, and the diagnostics.

        One example moves Σᵢ(1[‖gᵢ‖ ≤ C] − ½) by at most ½, and Σᵢ(clamp(lossᵢ, 0, L) − L/2) by at most L/2.
        """
        both = torch.cat(self._micro_batches, 1)
        norms, losses = (
            both[:, torch.tensor(self._indices, device="cpu").argsort()] if self._indices else both
        )
        kept = ~norms.isnan()
        local_sums = (
            len(norms),
            int(kept.sum()),
            int((norms <= clipping_norm).sum()),
            float(losses[kept].sum()),
        )
        centred = float((losses[kept].clamp(0, max_loss) - max_loss / 2).sum()) if max_loss else 0.0
        size, counted, unclipped, loss, centred = ranks.total([*local_sums, centred])
        diagnostics = Diagnostics(
            loss / counted if counted else torch.nan,
            norms.clone(),
            int(size),
            int(size - counted),
            independence,
        )
        return unclipped - counted / 2, centred, diagnostics
