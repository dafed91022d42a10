"""The device, the other processes under torchrun, and passes without gradients that they share."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from hushgrad._cli.finetune.encoding import Item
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
            model.to(self.device)
            return
        mesh = init_device_mesh(self.device.type, (self.ranks.size,))
        for block in blocks_of(model):
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)

    def wrapped(self, model: Any) -> Any:
        return nn.parallel.DistributedDataParallel(model) if self.layout == "ddp" else model

    @torch.no_grad()
    def pairs(
        self,
        function: Callable[[Any, Item], Tensor],
        model: Any,
        items: Sequence[Item],
        collate: Callable[[Sequence[Item]], Item],
        size: int,
    ) -> Tensor:
        """The two values that `function` gives for each item, [items, 2], on every process."""
        order = sorted(range(len(items)), key=lambda index: len(items[index]["input_ids"]))
        found = torch.zeros(len(items), 2, dtype=torch.float64, device=self.device)
        for start in range(0, len(items), size * self.ranks.size):
            shard = order[start : start + size * self.ranks.size][self.ranks.rank :: self.ranks.size]
            # Under FSDP2 every process must join every pass, so one with an empty shard runs the first item.
            batch = to_device(collate([items[index] for index in shard or [0]]), self.device)
            found[shard] = function(model, batch)[: len(shard)].double()
        reshard(model)
        if self.layout:
            dist.all_reduce(found)
        return found.cpu()


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """A transformer's layers."""
    return list(next((module for module in model.modules() if isinstance(module, nn.ModuleList)), []))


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
