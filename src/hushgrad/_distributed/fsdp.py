"""Hooks by which FSDP2 goes on gathering and freeing parameters, but sees no gradient."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._per_example.lockstep.intercept import is_derived
from hushgrad._per_example.strategy import Track
from hushgrad._torch.private import (
    reset_fsdp,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    without_torch_function,
)
from hushgrad._torch.shards import is_dtensor


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was called on, outermost first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    if any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise SettingError(
            "FSDP1 (FullyShardedDataParallel) flattens parameters, which hides each example's gradient. "
            "Use FSDP2: torch.distributed.fsdp.fully_shard."
        )
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def check_placement(name: str, parameter: Any, managed: bool) -> None:
    *replicated, sharded = parameter.placements
    plain = len(replicated) <= 1 and all(placement.is_replicate() for placement in replicated)
    if not (managed and plain):
        raise SettingError(
            f"Parameter {name!r} is a tensor-parallel DTensor, placed {parameter.placements}, and one example's "
            "norm would span ranks. Use fully_shard alone, on a 1-D or 2-D mesh, or DistributedDataParallel."
        )
    if not sharded.is_shard(0):
        raise SettingError(
            f"Parameter {name!r} is placed {parameter.placements}. Shard along dimension 0: drop shard_placement_fn."
        )


@contextmanager
def exposing_unsharded(
    modules: list[Any], parameters: Mapping[str, nn.Parameter], track: Track
) -> Iterator[None]:
    """Hand each gathered parameter to `track`, under its sharded twin's name, before it is used."""
    names = {id(parameter): name for name, parameter in parameters.items() if is_dtensor(parameter)}
    with ExitStack() as hooks:
        for module in modules:
            slots = [
                (owner, attribute, names[id(parameter)])
                for owner in module.modules()
                for attribute, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
                if id(parameter) in names and parameter.requires_grad
            ]
            gate = _Gate(slots, track)
            hooks.enter_context(module.register_forward_pre_hook(gate.before, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_pre_hook(gate.after, with_kwargs=True))
        try:
            yield
        except BaseException:
            _reset(modules)
            raise
        finally:
            for module in modules:
                module.reshard()
    for name, parameter in parameters.items():
        if is_dtensor(parameter) and parameter.grad is not None:
            for other in parameters.values():
                other.grad = None
            raise HushgradError(
                f"FSDP2 reduced a gradient of {name!r} that was not clipped, as its module was not called. "
                "Call the module itself, not one of its methods or its sharded parameters."
            )


@contextmanager
def between_blocks(modules: list[Any], call: Callable[[], None]) -> Iterator[None]:
    """Make `call` once the backward pass has gathered each of `modules`, which all ranks do in one order."""

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        with without_torch_function():
            outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
            register_multi_grad_hook(outputs, lambda _: call(), mode="any")

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(after_forward))
        yield


class _Gate:
    """Two hooks, one on each side of FSDP2's own, that hand a module's gathered parameters to `track`."""

    def __init__(self, slots: list[tuple[nn.Module, str, str]], track: Track) -> None:
        self._slots = slots
        self._track = track
        self._derived: dict[int, Any] = {}

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Hide inputs made from parameters, such as a position bias: FSDP2's autograd function would lose track."""
        values, structure = tree_flatten((args, kwargs))
        self._derived = {position: value for position, value in enumerate(values) if is_derived(value)}
        for position, value in self._derived.items():
            values[position] = value.detach()
        return tree_unflatten(values, structure) if self._derived else None

    def after(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        for owner, attribute, name in self._slots:
            if not is_dtensor(parameter := getattr(owner, attribute)):
                self._track(name, parameter, True)
        if not self._derived:
            return None
        values, structure = tree_flatten((args, kwargs))
        for position, value in self._derived.items():
            values[position] = value.to(values[position].dtype)
        return tree_unflatten(values, structure)


def _reset(modules: list[Any]) -> None:
    """Make the modules ready for another pass after one that was cut short."""
    inner = {id(child) for module in modules for child in module.modules() if child is not module}
    for module in modules:
        if id(module) not in inner:
            reset_fsdp(module)
