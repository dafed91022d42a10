"""How a model is laid out over processes, read off the model itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hushgrad._core.errors import SettingError
from hushgrad._distributed import fsdp
from hushgrad._distributed.inventory import Inventory
from hushgrad._distributed.local import LocalSum, TableSum
from hushgrad._distributed.ranks import Ranks
from hushgrad._distributed.replicated import ReplicatedSum
from hushgrad._distributed.sharded import Scatterer, ShardedSum
from hushgrad._distributed.sums import Sum
from hushgrad._per_example.strategy import Track
from hushgrad._torch.names import DISTRIBUTED_NAMES, require_members, require_names
from hushgrad._torch.private import BeforeConversion, delays_all_reduce, plain_name, uncompiled
from hushgrad._torch.shards import Shard, is_dtensor, is_sharded_table, local


def _no_tables() -> AbstractContextManager[dict[str, nn.Parameter]]:
    return nullcontext({})


class _Unwrapped(nn.Module):
    """The class of a DDP module during a pass."""

    module: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class ParallelStrategy:
    """How a model is spread over processes, and so how its sums are reduced: DTensors sharded, the rest replicated."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise SettingError(f"model is a {type(model).__name__}. Give an nn.Module.")
        require_names()
        require_members(model, "torch.nn:Module")
        if dist.is_available() and dist.is_initialized():
            require_names(DISTRIBUTED_NAMES)
        outer = uncompiled(model)
        self._replicated = [
            module for module in outer.modules() if isinstance(module, DistributedDataParallel)
        ]
        for wrapper in self._replicated:
            require_members(wrapper, "torch.nn.parallel:DistributedDataParallel")
        if any(map(delays_all_reduce, self._replicated)):
            raise SettingError(
                "DDP's delay_all_reduce_named_params reduces gradients unclipped. Leave it out."
            )
        self._all_replicated = isinstance(outer, DistributedDataParallel)
        self.module: nn.Module = uncompiled(outer.module) if self._all_replicated else outer  # type: ignore[arg-type]
        if any(isinstance(inner, nn.DataParallel) for inner in self.module.modules()):
            raise SettingError("The model holds a DataParallel module. Use DistributedDataParallel instead.")
        self._wrappers = [
            f"{name}." for name, inner in self.module.named_modules() if inner in self._replicated
        ]
        self._sharded = fsdp.sharded_modules(self.module)
        self._inventory = Inventory(self.module, self.plain_name)
        for module in self.modules.values():
            BeforeConversion.run_now(module)  # an earlier trainer may still have noise pending for a table
        table_ids = {id(module.weight) for module in self.modules.values() if is_sharded_table(module)}
        self.sharded_tables = {
            name: weight for name, weight in self.parameters().items() if id(weight) in table_ids
        }
        # Hides some tables for one pass, and yields proxies that get their gradients. `PrefetchedTables` sets it.
        self.hiding_tables: Callable[[], AbstractContextManager[dict[str, nn.Parameter]]] = _no_tables
        self.prefetched_tables: set[str] = set()  # their weights' names
        self._shards = self._checked_shards()
        used = [
            group for shard in self._shards for group in (shard.group, shard.replicas) if group is not None
        ]
        self.ranks = Ranks(self._group(), used)
        # The ranks that must run their passes in step with this one, as the passes hold collectives.
        self.peers = self.ranks if self.is_sharded else Ranks(None)

    def parameters(self, *, look_again: bool = True) -> dict[str, nn.Parameter]:
        """All parameters, sharded, under their plain names. The dict is shared: do not change it.

        A step looks for changes to the model once, at its start.
        """
        for module in self._sharded:
            module.reshard()  # an evaluation leaves the root gathered
        if look_again:
            self._inventory.update()
        return self._inventory.parameters

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """All modules by name, as of the last look."""
        return self._inventory.modules

    def plain_name(self, name: str) -> str:
        """A parameter's or buffer's name without what wrappers add, and so the same under every parallel strategy."""
        for prefix in self._wrappers:
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return plain_name(name)

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded or self.sharded_tables)

    def is_under_fsdp(self, name: str, parameter: Tensor) -> bool:
        return is_dtensor(parameter) and name not in self.sharded_tables

    @property
    def device(self) -> torch.device:
        """Where batches go."""
        first: Any = next(iter(self._inventory.parameters.values()))
        if is_dtensor(first) and first.device.type != first.device_mesh.device_type:  # offloaded to the CPU
            return torch.device(first.device_mesh.device_type, torch.accelerator.current_device_index())
        return torch.device(first.device)

    def _checked_shards(self) -> list[Shard]:
        parameters = self.parameters()
        managed = {id(parameter) for module in self._sharded for parameter in module.parameters()}
        sharded = {name: parameter for name, parameter in parameters.items() if is_dtensor(parameter)}
        for name, parameter in sharded.items():
            fsdp.check_placement(name, parameter, id(parameter) in managed or name in self.sharded_tables)
        return [Shard.of(parameter) for parameter in sharded.values()]

    def _group(self) -> dist.ProcessGroup | None:
        groups: list[Any] = [module.process_group for module in self._replicated]
        for shard in self._shards:
            if shard.replicas and shard.replicas.size() * shard.group.size() != dist.get_world_size():
                raise SettingError("A 2-D mesh leaves some ranks out. Build it over all of them.")
            groups.append(dist.group.WORLD if shard.replicas else shard.group)
        if len({tuple(sorted(dist.get_process_group_ranks(group))) for group in set(groups)}) > 1:
            raise SettingError(
                "Parts of the model are spread over different ranks. Use one mesh for all of it."
            )
        return groups[0] if groups else None

    def align_replicas(self) -> None:
        """Give all copies of a parameter the first one's values, as DDP does by itself."""
        if self._all_replicated or self.ranks.size == 1:
            return
        for parameter in self.parameters().values():
            group = Shard.of(parameter).replicas if is_dtensor(parameter) else self.ranks.group
            if group is not None and parameter.numel():
                values = local(parameter).to(self.device).contiguous()
                dist.broadcast(values, group=group, group_src=0)
                local(parameter).copy_(values)

    @contextmanager
    def unreduced(self) -> Iterator[dict[str, nn.Parameter]]:
        """For one pass, keep DDP from reducing, and enter `hiding_tables`."""
        with ExitStack() as stack:
            for module in self._replicated:
                stack.enter_context(module.no_sync())
            yield stack.enter_context(self.hiding_tables())

    def obstacle_to_compiling(self) -> str | None:
        if self.is_sharded:
            return "the model is sharded, and its collectives cannot be part of the graph"
        return "its tables are read from prefetched rows" if self.hiding_tables is not _no_tables else None

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        """Make DDP do nothing but call its module, for one pass. It then has no collectives, and can be traced."""
        with ExitStack() as stack:
            for wrapper in self._replicated:
                stack.callback(setattr, wrapper, "__class__", type(wrapper))
                wrapper.__class__ = _Unwrapped  # type: ignore[assignment]
            yield

    @contextmanager
    def exposing(self, track: Track) -> Iterator[None]:
        """For the length of one pass, hand each parameter to `track` before the model uses it."""
        known = self.parameters(look_again=False)
        parameters = {name: parameter for name, parameter in known.items() if name not in self.sharded_tables}
        with ExitStack() as stack:
            if self._sharded:
                stack.enter_context(fsdp.exposing_unsharded(self._sharded, parameters, track))
            for name, parameter in (parameters | stack.enter_context(self.unreduced())).items():
                if parameter.requires_grad and not is_dtensor(parameter):
                    track(name, parameter, False)
            yield

    def between_blocks(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        return fsdp.between_blocks(self._sharded, call)

    def scatterer(self) -> Scatterer | None:
        """A `Scatterer` for the parameters that FSDP2 has sharded, or None if none of them trains."""
        known = self._inventory.parameters.items()
        sharded = {
            name: parameter
            for name, parameter in known
            if parameter.requires_grad and self.is_under_fsdp(name, parameter)
        }
        return Scatterer(sharded, self.device, self.ranks) if sharded else None

    def new_sums(self, parameters: Mapping[str, Tensor]) -> list[Sum]:
        """Empty sums that cover `parameters` between them."""
        whole: dict[str, Tensor] = {}
        sharded: dict[str, Tensor] = {}
        tables: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if not is_dtensor(parameter):
                whole[name] = parameter
            elif name in self.sharded_tables:
                tables[name] = parameter
            else:
                sharded[name] = parameter
        group = self.ranks.group if self.ranks.size > 1 else None
        sums: list[Sum] = [LocalSum(whole) if group is None else ReplicatedSum(whole, group)]
        if tables:
            sums.append(TableSum(tables))
        if sharded:
            sums.append(ShardedSum(sharded, self.device))
        return sums
