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
    """Hash the model's weights without waiting for other processes. None if this one holds only a shard of them."""
    return None if any(map(_is_spread, model.parameters())) else hash_of_state(state_with_torch_keys(model))


def hash_of_state(state: Mapping[str, Any], ranks: Ranks | None = None) -> str | None:
    """Hash a state dict. With `ranks`, all call it, the others send their shards, and only the first gets the hash."""
    digest = hashlib.sha256()
    side = ranks and ranks.side
    is_first = not ranks or ranks.rank == 0
    if side is None and any(map(_is_spread, state.values())):
        return None
    for value in state.values():
        if side and _is_spread(value):
            pieces = _gathered(value, side)
        elif is_first:
            pieces = _pieces(value)
        else:
            continue
        for piece in pieces:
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
    first = dist.get_global_rank(side, 0)
    rank = dist.get_rank()
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    if rank != first and first in holders:
        for piece in _pieces(sharded):
            dist.send(size.fill_(len(piece)), first, side)
            dist.send(piece, first, side)
        dist.send(size.zero_(), first, side)
    if rank != first:
        return
    for holder in holders:
        if holder == rank:
            yield from _pieces(sharded)
            continue
        while dist.recv(size, holder, side) >= 0 and size:
            piece = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            dist.recv(piece, holder, side)
            yield piece
