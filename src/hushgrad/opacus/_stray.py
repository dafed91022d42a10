"""Gradients that an ordinary backward pass leaves on the weights while a batch awaits its private step."""

import warnings
import weakref
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from hushgrad._core.errors import HushgradError
from hushgrad._torch.private import version
from hushgrad._torch.shards import local

_CAUSE = (
    "An ordinary backward pass, as under disable_hooks() or from a penalty on the weights, left a gradient that cannot "
    "be clipped, and that the private step would drop."
)


class StrayGradients:
    """Detects gradients that appear after it is made, as a batch is handed over. Older ones are from earlier steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._earlier = {
            id(gradient): (weakref.ref(gradient), version(gradient)) for gradient in self._gradients()
        }
        self.are_found = False
        # A pass that is after its inputs' gradient, as a generator's is, leaves one on the weights in passing.
        self.may_be_incidental = False

    def look(self) -> None:
        """Note any new gradients, before the first private call clears them."""
        self.are_found |= any(
            self._is_new(gradient) and bool(local(gradient).any()) for gradient in self._gradients()
        )

    def check(self) -> None:
        if self.are_found and not self.may_be_incidental:
            raise HushgradError(
                f"{_CAUSE} Compute that term in a private call, with a row for each example, or use weight_decay "
                "or PrivateTrainer. If it is not meant to train the model, call zero_grad() after it."
            )
        if self.are_found:
            warnings.warn(
                f"{_CAUSE} If it was meant for the inputs alone, call zero_grad() after it. If not, compute that "
                "term in a private call, on detached inputs.",
                stacklevel=4,
            )

    def _gradients(self) -> Iterator[Tensor]:
        held = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        return (parameter.grad for parameter in held if parameter.grad is not None)

    def _is_new(self, gradient: Tensor) -> bool:
        reference, writes = self._earlier.get(id(gradient), (lambda: None, 0))
        return reference() is not gradient or writes != version(gradient)
