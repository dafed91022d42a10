"""The one way in which a sample is split among the ranks and into micro-batches."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hushgrad._distributed import Ranks

Indices: TypeAlias = NDArray[np.int64]


class RankShard(NamedTuple):
    """This rank's part of one micro-batch. It may be empty while other ranks have examples."""

    indices: Indices
    largest_size: int  # on any rank
    start: int  # the sum of the largest sizes before it
    last: bool


def split_sample(sample: Indices, ranks: Ranks, limit: int | None) -> list[RankShard]:
    """The fewest shares of at most `limit` examples, of even size. Every rank gets as many."""
    own, most = sample[ranks.rank :: ranks.size], -(-len(sample) // ranks.size)
    if most <= (limit or most):
        return [RankShard(own, most, 0, True)] if most else []
    count = -(-most // (limit or most))
    size, larger = divmod(most, count)
    return [
        RankShard(indices, size + (part < larger), part * size + min(part, larger), part == count - 1)
        for part, indices in enumerate(np.array_split(own, count))
    ]
