"""What the loader hands over: an ordinary batch, and the same examples each collated alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hushgrad._per_example.lockstep.stack import Bucket


class Collated(NamedTuple):
    """An example's own batch is the list of its tensors, and its index is its row in the ordinary one."""

    batch: Any
    buckets: Sequence[Bucket]
    # For each of the batch's tensors, its place among an example's. In a list with one for each example, only the
    # first has a place.
    columns: Sequence[int | None]
    sides: Sequence[bool]  # on which its tensors are padded, if any is: True for the left
    holds_values: bool  # whether it has anything but tensors
    has_statistic: bool  # whether one of those values is no single example's

    @property
    def size(self) -> int:
        return sum(len(bucket.padded) for bucket in self.buckets)
