"""Which part of a parameter this process holds."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter


def is_dtensor(tensor: object) -> bool:
    # The module is slow to import, and without it there is no DTensor.
    module = None if type(tensor) is Parameter else sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This process's part of `tensor`, outside autograd."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part.detach()


def like(parameter: Any, part: Tensor) -> Tensor:
    """`part` as this process's part of a tensor that is laid out like `parameter`."""
    if not is_dtensor(parameter):
        return part
    if part.device.type == parameter.device_mesh.device_type:
        return _on_mesh(parameter, part)
    # A shard that is offloaded to the CPU must stay there.
    twin = torch.empty_like(parameter, dtype=part.dtype, requires_grad=False)
    local(twin).copy_(part)
    return twin


def _on_mesh(parameter: Any, part: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(part, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def whole(parameter: Tensor, part: Tensor) -> Tensor:
    """All processes' parts of a tensor that is laid out like `parameter`."""
    tensor: Any = _on_mesh(parameter, part) if is_dtensor(parameter) else None
    return part if tensor is None else tensor.full_tensor()


def sparse_rows(ids: Tensor, vectors: Tensor, shape: torch.Size) -> Tensor:
    """A sparse tensor with `vectors` [n, width] at the rows `ids` [n], which may repeat.

    In torch's deterministic mode they are added up now, in a fixed order, and not later by a GPU's atomics.
    """
    rows = torch.sparse_coo_tensor(ids[None], vectors, shape, check_invariants=False)
    return rows.coalesce() if torch.are_deterministic_algorithms_enabled() else rows


def is_sharded_table(module: object) -> bool:
    """Whether `module` is a `ShardedEmbeddingBag` that has spread its own rows over the ranks."""
    return bool(vars(module).get("_is_sharded"))


@dataclass(frozen=True)
class Shard:
    """How a DTensor is sharded: its rows are cut into equal runs over `group`. The last may be short or empty."""

    group: dist.ProcessGroup
    replicas: dist.ProcessGroup | None
    rows: int  # of a full run
    row_elements: int

    @staticmethod
    def of(parameter: Any) -> "Shard":
        mesh = parameter.device_mesh
        group = mesh.get_group(mesh.ndim - 1)
        replicas = mesh.get_group(0) if mesh.ndim == 2 else None
        return Shard(group, replicas, -(-parameter.shape[0] // group.size()), parameter.shape[1:].numel())

    @property
    def elements(self) -> int:
        return self.rows * self.row_elements


def first_row(parameter: Tensor) -> int:
    """The index, in the whole parameter, of the first row that this process holds."""
    if not is_dtensor(parameter):
        return 0
    shard = Shard.of(parameter)
    return shard.group.rank() * shard.rows


def first_element(parameter: Tensor) -> int:
    return first_row(parameter) * parameter.shape[1:].numel() if is_dtensor(parameter) else 0
