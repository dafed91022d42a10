"""How the examples' tensors become the one plain input that a rule takes.

A stacking is given the `Inputs`, the rule, and the operation's arguments. It returns the rule's output with the
examples first, or None if the call has another form. Each example then gets its own view of the parameter.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

Rule: TypeAlias = Callable[..., Tensor]
Stacking: TypeAlias = Callable[..., Tensor | None]


class Inputs(NamedTuple):
    """The tensors of one call, as a stacking sees them."""

    batched: Sequence[Tensor]  # those that differ from example to example
    stack: Callable[[Tensor], Tensor]  # gives any tensor as [examples, *shape]

    def differ_only_in(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and (
            not self.batched or (len(self.batched) == 1 and self.batched[0] is tensor)
        )


def by_features(inputs: Inputs, rule: Rule, *args: Any, **kwargs: Any) -> Tensor | None:
    """For an operation whose first argument may have any leading dimensions: the examples are one more."""
    if not (args and inputs.differ_only_in(args[0])):
        return None
    return rule(inputs.stack(args[0]), *args[1:], **kwargs)


def by_channels(inputs: Inputs, rule: Rule, *args: Any, **kwargs: Any) -> Tensor | None:
    """For an operation whose first argument has one batch axis: the examples are folded into it."""
    if not (args and inputs.differ_only_in(args[0]) and args[0].dim() > 1):
        return None
    images = inputs.stack(args[0])
    return torch.unflatten(rule(images.flatten(0, 1), *args[1:], **kwargs), 0, images.shape[:2])
