"""Ids and vectors between the ranks. However many tables there are, each trip is three all-to-alls.

The last, which carries the vectors, may go on beside other work. All three are issued by the call that starts the trip.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._embeddings.tables.lazy import flush_noise
from hushgrad._per_example.lookups import Fetched
from hushgrad._torch.shards import Shard, first_row, is_dtensor, local, sparse_rows

_Result = TypeVar("_Result")

Table: TypeAlias = nn.Embedding | nn.EmbeddingBag
# Waits for what is under way, and gives it. It issues no collective, so any thread may call it.
Arriving: TypeAlias = Callable[[], _Result]


def fetch(
    wanted: Sequence[tuple[Table, Tensor, Tensor]], fault: str | None = None
) -> Arriving[list[Fetched]]:
    """Start fetching the present rows of each (table, weight, ids), whose ids are distinct and ascending.

    All ranks name the same tables. A `fault` on one of them is raised on all.
    """
    arriving: Arriving[list[Tensor]] = list
    if sharded := [entry for entry in wanted if is_dtensor(entry[1])]:
        route = _Route([weight for _, weight, _ in sharded], [ids for _, _, ids in sharded], fault)
        arriving = route.to_askers(
            [_read(table, weight, ids) for (table, weight, _), ids in zip(sharded, route.asked, strict=True)]
        )
    elif fault:
        raise HushgradError(fault)
    here = [None if is_dtensor(weight) else _read(table, weight, ids) for table, weight, ids in wanted]

    def arrive() -> list[Fetched]:
        arrived = iter(arriving())
        return [
            Fetched(ids, next(arrived).to(weight.dtype) if local_rows is None else local_rows)
            for (_, weight, ids), local_rows in zip(wanted, here, strict=True)
        ]

    return arrive


def deliver(gradients: Mapping[Any, Tensor]) -> Arriving[dict[Any, Tensor]]:
    """Replace each sharded weight's sparse gradient, which is this rank's, by all ranks' for its shard."""
    sent = {
        weight: rows.coalesce() for weight, rows in gradients.items() if rows.is_sparse and is_dtensor(weight)
    }
    if not sent:
        return lambda: dict(gradients)
    route = _Route(list(sent), [rows.indices()[0] for rows in sent.values()], None)
    arriving = route.to_owners([rows.values() for rows in sent.values()])
    return lambda: (
        {**gradients}
        | {
            weight: sparse_rows(ids, vectors.to(rows.dtype), local(weight).shape)
            for (weight, rows), ids, vectors in zip(sent.items(), route.asked, arriving(), strict=True)
        }
    )


def _read(table: Table, weight: Tensor, rows: Tensor) -> Tensor:
    flush_noise(table, rows)
    return local(weight).index_select(0, rows)


class _Route:
    """Tells each owner which of its rows this rank names. Vectors can then go along it, either way."""

    def __init__(self, weights: Sequence[Tensor], ids: Sequence[Tensor], fault: str | None) -> None:
        self._group = group = Shard.of(weights[0]).group
        ranks = torch.arange(group.size() + 1, device=ids[0].device)
        cuts = [
            torch.searchsorted(of_table, ranks * Shard.of(w).rows)
            for w, of_table in zip(weights, ids, strict=True)
        ]
        sent = torch.stack(cuts).diff().T.contiguous()  # [ranks, tables]
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent.fill_(-1) if fault else sent, group=group)
        self._sent: list[list[int]] = sent.tolist()
        self._received: list[list[int]] = received.tolist()
        if failed := [rank for rank, counts in enumerate(self._received) if counts[0] < 0]:
            message: list[str | None] = [fault]
            dist.broadcast_object_list(message, group=group, group_src=failed[0])
            raise HushgradError(f"On rank {failed[0]}: {message[0]}")
        asked = self.to_owners([of_table[:, None] for of_table in ids])()
        self.asked = [
            of_table[:, 0] - first_row(weight) for weight, of_table in zip(weights, asked, strict=True)
        ]

    def to_owners(self, parts: Sequence[Tensor]) -> Arriving[list[Tensor]]:
        return self._swap(parts, self._sent, self._received)

    def to_askers(self, parts: Sequence[Tensor]) -> Arriving[list[Tensor]]:
        return self._swap(parts, self._received, self._sent)

    def _swap(
        self, parts: Sequence[Tensor], out: list[list[int]], back: list[list[int]]
    ) -> Arriving[list[Tensor]]:
        """Send `out[rank][t]` rows of `parts[t]` to each rank, and get `back[rank][t]` rows from it."""
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        widths = [part.shape[1] for part in parts]
        runs = [
            part.to(dtype).split(counts) for part, counts in zip(parts, zip(*out, strict=True), strict=True)
        ]
        outgoing = torch.cat([run.flatten() for of_rank in zip(*runs, strict=True) for run in of_rank])
        out_sizes, back_sizes = (
            [[count * width for count, width in zip(counts, widths, strict=True)] for counts in side]
            for side in (out, back)
        )
        incoming = outgoing.new_empty(sum(map(sum, back_sizes)))
        back_totals, out_totals = (list(map(sum, sizes)) for sizes in (back_sizes, out_sizes))
        work: Any = dist.all_to_all_single(incoming, outgoing, back_totals, out_totals, self._group, True)

        def arrive() -> list[Tensor]:
            work.wait()
            pieces = incoming.split([size for sizes in back_sizes for size in sizes])
            return [torch.cat(pieces[t :: len(widths)]).view(-1, width) for t, width in enumerate(widths)]

        return arrive
