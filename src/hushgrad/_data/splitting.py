"""The one way in which a sample is split among the ranks and into micro-batches."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hushgrad._distributed import Ranks

Indices: TypeAlias = NDArray[np.int64]


class RankShard(NamedTuple):
    """This rank's shard of one micro-batch. It may be empty while other ranks have examples."""

    indices: Indices
    largest_size: int  # on any rank
    start: int  # the sum of the largest sizes before it
    last: bool


def split_sample(sample: Indices, ranks: Ranks, limit: int | None) -> list[RankShard]:
    """Split this rank's shard into the fewest even micro-batches of at most `limit`. Every rank gets as many."""
    shard = sample[ranks.rank :: ranks.size]
    most = -(-len(sample) // ranks.size)
    if most <= (limit or most):
        return [RankShard(shard, most, 0, True)] if most else []
    count = -(-most // (limit or most))
    size, larger = divmod(most, count)
    return [
        RankShard(indices, size + (number < larger), number * size + min(number, larger), number == count - 1)
        for number, indices in enumerate(np.array_split(shard, count))
    ]
