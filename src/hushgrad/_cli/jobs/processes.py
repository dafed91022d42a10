"""The device, the other processes under torchrun, and passes without gradients that they share."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from tqdm.auto import tqdm

from hushgrad._core.errors import SettingError
from hushgrad._distributed import Ranks
from hushgrad._torch.devices import to_device


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def has_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 in hardware. An emulation would be slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass(frozen=True)
class Processes:
    """This process among the others. All call the same methods in the same order."""

    device: torch.device
    ranks: Ranks
    layout: str | None

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            print(text, flush=True)

    def place(self, model: Any) -> None:
        """Put the model on the device, whole or in shards."""
        if self.layout != "fsdp":
            nn.Module.to(model, self.device)  # transformers' own method refuses a quantised model
            return
        mesh = init_device_mesh(self.device.type, (self.ranks.size,))
        for block in blocks_of(model):
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)

    def wrapped(self, model: Any) -> Any:
        """The model as a trainer takes it. Under torchrun, one that is not in shards is replicated."""
        is_replicated = self.layout and not isinstance(model, FSDPModule)
        return nn.parallel.DistributedDataParallel(model) if is_replicated else model

    @torch.no_grad()
    def each(
        self,
        function: Callable[[Any, Any], Tensor],
        model: Any,
        items: Sequence[Any],
        shapes: Sequence[Hashable],
        collate: Callable[[list[Any]], Any],
        size: int,
    ) -> list[Tensor]:
        """The row that `function(model, batch)` gives for each item, on the host and on every process.

        A batch has at most `size` items, all of one shape. So there is no padding, by which one item's length could
        change how another's result is rounded.
        """
        alike: dict[Hashable, list[int]] = {}
        for index, shape in enumerate(shapes):
            alike.setdefault(shape, []).append(index)
        batches = [group[at : at + size] for group in alike.values() for at in range(0, len(group), size)]
        # Under FSDP2 every process must join every pass.
        batches += batches[-1:] * (-len(batches) % self.ranks.size)
        found: dict[int, Tensor] = {}
        shard = batches[self.ranks.rank :: self.ranks.size]
        for indices in tqdm(shard, unit="batch", leave=False, delay=2, disable=self.ranks.rank > 0 or None):
            batch = to_device(collate([items[index] for index in indices]), self.device)
            found.update(zip(indices, map(Tensor.clone, function(model, batch).cpu()), strict=True))
        reshard(model)
        if self.layout:
            gathered: list[Any] = [None] * self.ranks.size
            dist.all_gather_object(gathered, found)
            found = {index: row for part in gathered for index, row in part.items()}
        return [found[index] for index in range(len(items))]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """A transformer's layers: an encoder's, and then a decoder's."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in blocks_of(child)]


def reshard(model: Any) -> None:
    """Reshard FSDP2's root, which keeps its parameters gathered for a backward pass even if none is coming."""
    if isinstance(model, FSDPModule):
        model.reshard()


@contextmanager
def joined(layout: str | None) -> Iterator[Processes]:
    """Join torchrun's process group, if this process was started by it."""
    device = local_device()
    if not dist.is_torchelastic_launched():
        if layout:
            raise SettingError(
                "--layout needs several processes. Start with: torchrun --nproc-per-node N -m hushgrad"
            )
        yield Processes(device, Ranks(None), None)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # torchrun keeps its store across restarts, where the dead processes' addresses would be found.
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(restarts, store)  # type: ignore[attr-defined]
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    yield Processes(device, Ranks(dist.group.WORLD), layout or "ddp")
    dist.destroy_process_group()
