"""`ShardedEmbeddingBag`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad._core.errors import SettingError
from hushgrad._embeddings.tables import exchange
from hushgrad._embeddings.tables.stand_in import stand_in, with_padding
from hushgrad._per_example.lookups import Fetched
from hushgrad._torch.shards import Shard, first_row, is_dtensor, is_sharded_table, like, local

# Initial values are drawn in runs of this many rows, each from a generator of its own.
_RUN = 1024


class ShardedEmbeddingBag(nn.EmbeddingBag):
    """An `nn.EmbeddingBag` whose rows are spread over the ranks, as a DTensor. No rank builds the whole table.

    Build it after `init_process_group`; on one process it is an ordinary table. Every rank must call it, each
    with its own ids. Under one torch seed it starts from the same values on any number of ranks. Outside
    private training its gradient is the mean over the ranks, as under DDP.

    Args:
        mesh: a 1-D `DeviceMesh`; by default, all ranks.

    The other arguments are `nn.EmbeddingBag`'s, without support for `max_norm` and `scale_grad_by_freq`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        mesh: Any = None,
    ) -> None:
        if max_norm is not None or scale_grad_by_freq:
            raise SettingError(
                "max_norm and scale_grad_by_freq need the whole table on one rank. Leave them out."
            )
        if mesh is not None and mesh.ndim != 1:
            raise SettingError(f"mesh has {mesh.ndim} dimensions. Give a 1-D mesh over all training ranks.")
        shape = torch.Size([num_embeddings, embedding_dim])
        blank = torch.empty(shape, dtype=dtype, device="meta") if _weight is None else _weight
        options = mode, sparse, blank, include_last_offset, padding_idx
        super().__init__(num_embeddings, embedding_dim, None, norm_type, False, *options)
        device = torch.empty(0, device=device).device if _weight is None else _weight.device
        if mesh is None and not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            weight = torch.empty_like(blank, device=device)
        else:
            from torch.distributed import device_mesh

            if mesh is None:
                everyone: Any = dist.group.WORLD
                mesh = device_mesh.DeviceMesh.from_group(
                    everyone, "cpu" if device.type == "meta" else device.type
                )
            elif device.type not in ("meta", mesh.device_type):
                device = torch.device(mesh.device_type)
            run = -(-num_embeddings // mesh.size())
            rows = len(range(num_embeddings)[mesh.get_local_rank() * run :][:run])
            weight = _spread(blank.new_empty(rows, embedding_dim, device=device), mesh, shape)
        self.weight = nn.Parameter(weight)
        self._is_sharded = is_dtensor(weight)  # by itself, and not later by fully_shard
        self.register_load_state_dict_pre_hook(_shard_a_whole_weight)  # type: ignore[no-untyped-call]
        if _weight is None:
            self.reset_parameters()
        else:
            local(self.weight).copy_(_local_rows(_weight.detach(), self.weight))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda` and `to_empty` all come here. torch would move the rows, and leave their mesh behind."""

        def convert(tensor: Any) -> Tensor:
            if not (is_sharded_table(self) and is_dtensor(tensor)):
                return fn(tensor)
            return _spread(fn(local(tensor)), tensor.device_mesh, tensor.shape)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        shard, first = local(self.weight), first_row(self.weight)
        seed = int(torch.randint(2**31, (), device="cpu"))
        for start in range(first // _RUN * _RUN, first + len(shard), _RUN):
            generator = torch.Generator().manual_seed(seed + start // _RUN)
            run = torch.randn(_RUN, self.embedding_dim, generator=generator, device="cpu")
            if self.padding_idx is not None and start <= self.padding_idx < start + _RUN:
                run[self.padding_idx - start] = 0
            low, high = max(start, first), min(start + _RUN, first + len(shard))
            shard[low - first : high - first] = run[low - start : high - start]

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight: Tensor = self.weight
        if is_dtensor(weight):
            proxy = _Delivered.apply(weight)  # type: ignore[no-untyped-call]
            weight = stand_in(
                f"ShardedEmbeddingBag({self.num_embeddings}, {self.embedding_dim})", proxy, self._fetch
            )
        options = self.mode, self.sparse, per_sample_weights, self.include_last_offset, self.padding_idx
        return F.embedding_bag(input, weight, offsets, None, self.norm_type, False, *options)

    def _fetch(self, ids: Tensor, fault: str | None) -> Fetched:
        ids = local(self.weight).new_empty(0, dtype=torch.int64) if fault else ids
        needed = with_padding(ids, self.padding_idx, self.num_embeddings)
        return exchange.fetch([(self, self.weight, needed)], fault)()[0]


class _Delivered(torch.autograd.Function):
    """A proxy for a sharded weight. The rows of its gradient go to their owners."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return local(weight).new_zeros(()).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        rows = exchange.deliver({ctx.weight: gradient})()[ctx.weight]
        return like(ctx.weight, rows.to_dense().div_(Shard.of(ctx.weight).group.size()))


def _spread(rows: Tensor, mesh: Any, shape: torch.Size) -> Tensor:
    """A table of `shape` from this rank's `rows`, over the ranks of `mesh` and on the rows' own kind of device."""
    from torch.distributed import device_mesh, tensor

    if rows.device.type not in ("meta", mesh.device_type):
        mesh = device_mesh.DeviceMesh.from_group(mesh.get_group(), rows.device.type)
    return tensor.DTensor.from_local(rows, mesh, [tensor.Shard(0)], shape=shape, stride=(shape[1], 1))


def _local_rows(whole: Tensor, weight: Tensor) -> Tensor:
    return whole[first_row(weight) :][: len(local(weight))]


def _shard_a_whole_weight(table: ShardedEmbeddingBag, state: dict[str, Any], prefix: str, *_: object) -> None:
    given = state.get(f"{prefix}weight")
    if isinstance(given, Tensor) and not is_dtensor(given) and given.shape == table.weight.shape:
        state[f"{prefix}weight"] = like(
            table.weight, _local_rows(given, table.weight).to(table.weight.device)
        )
