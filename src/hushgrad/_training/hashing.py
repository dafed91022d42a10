"""The hash that ties a report to its weights: SHA-256 over the bytes of a state dict's tensors, in their order."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hushgrad._distributed import Ranks
from hushgrad._torch.shards import Shard, is_dtensor, local
from hushgrad._torch.state_keys import state_with_torch_keys

_PIECE = 1 << 26  # bytes that are copied to the host, or to another rank, at a time


def hash_of_model(model: nn.Module) -> str | None:
    """None if this process holds only part of the weights. It waits for no other."""
    return None if any(map(_is_spread, model.parameters())) else hash_of_state(state_with_torch_keys(model))


def hash_of_state(state: Mapping[str, Any], ranks: Ranks | None = None) -> str | None:
    """With `ranks`, all call it and the first gets the hash, for which the others send it their shards."""
    digest, side, is_first = hashlib.sha256(), ranks and ranks.side, not ranks or ranks.rank == 0
    if side is None and any(map(_is_spread, state.values())):
        return None
    for value in state.values():
        own = _pieces(value) if is_first else ()
        for piece in _gathered(value, side) if side and _is_spread(value) else own:
            digest.update(piece.numpy().data)
    return digest.hexdigest() if is_first else None


def _is_spread(value: object) -> bool:
    return is_dtensor(value) and value.device_mesh.size() > 1  # type: ignore[attr-defined]


def _pieces(value: Any) -> Iterator[Tensor]:
    """Row-major bytes on the host. Whatever is no tensor, or has no memory, gives none."""
    if not isinstance(value, Tensor) or value.is_meta:
        return
    value = local(value)
    if flatten := getattr(value, "__tensor_flatten__", None):  # a quantised weight, made of plain tensors
        for name in flatten()[0]:
            yield from _pieces(getattr(value, name))
    elif value.numel():
        dense = value.int_repr() if value.is_quantized else value.to_dense()
        flat = dense.contiguous().as_strided([dense.numel()], [1])
        yield from (piece.cpu() for piece in flat.view(torch.uint8).split(_PIECE))


def _gathered(sharded: Tensor, side: dist.ProcessGroup) -> Iterator[Tensor]:
    """On the first rank, the pieces of every shard in order. No rank ever holds the whole tensor."""
    holders = dist.get_process_group_ranks(Shard.of(sharded).group)
    first, own, size = (
        dist.get_global_rank(side, 0),
        dist.get_rank(),
        torch.zeros(1, dtype=torch.int64, device="cpu"),
    )
    if own != first and first in holders:
        for piece in _pieces(sharded):
            dist.send(size.fill_(len(piece)), first, side)
            dist.send(piece, first, side)
        dist.send(size.zero_(), first, side)
    for holder in holders if own == first else ():
        if holder == own:
            yield from _pieces(sharded)
            continue
        while dist.recv(size, holder, side) >= 0 and size:
            piece = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            dist.recv(piece, holder, side)
            yield piece
