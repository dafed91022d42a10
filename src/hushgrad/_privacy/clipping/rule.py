"""What every clipping rule provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from hushgrad._torch.devices import upload_numbers


class Clipping(ABC):
    """The base of the clipping rules. A rule holds settings only: C is passed in, so one can serve many runs.

    The guarantee that each must give: with its clip factors, no example's gradient is longer than C.
    """

    @abstractmethod
    def _first_norm(self) -> float: ...

    def _describe(self) -> dict[str, Any]:
        """The rule's name and settings, as they come back from JSON."""
        return dict(json.loads(json.dumps({"rule": type(self).__name__, **vars(self)}, default=float)))

    def _groups(self, trainable: Mapping[str, bool]) -> dict[str, int]:
        """From whether each parameter trains, to the group in which each that does is clipped."""
        return {name: 0 for name, trains in trainable.items() if trains}

    def _scales(self, clipping_norm: float) -> Sequence[float]:
        """For each group, the norm around which its clip factors start to fall."""
        return (clipping_norm,)

    def _clip_factors(self, norms: Tensor, clipping_norm: float) -> Tensor:
        """From gradient norms [groups, batch] to the factors [groups, batch] by which the gradients are scaled."""
        return (upload_numbers(self._scales(clipping_norm), norms.device) / norms).clamp_(max=1)

    def _share_noise(self, noise_multiplier: float, batch_size: float) -> tuple[float, float]:
        """The gradients' multiplier and the count's deviation that together cost `noise_multiplier`."""
        return noise_multiplier, 0.0

    def _next_norm(self, clipping_norm: float, unclipped_share: float) -> float:
        """Return the next step's C. `unclipped_share` has only the noise that the rule asked for in `_share_noise`."""
        return clipping_norm
