"""A pass's writes to the model's buffers and parameters, which are undone after it."""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._torch.private import tree_leaves


class Write(NamedTuple):
    """The pass has left `value` in `target`."""

    name: str
    target: Tensor
    value: Tensor

    def refusal(self) -> HushgradError:
        return (written_parameter if isinstance(self.target, nn.Parameter) else written_buffer)(self.name)

    def apply(self) -> None:
        if (self.value.dtype, self.value.device) == (self.target.dtype, self.target.device):
            self.target.data.copy_(self.value)
        else:
            self.target.data = self.value


@contextlib.contextmanager
def redone(writes: Mapping[str, Write]) -> Iterator[None]:
    """For a backward pass that comes after its forward pass's writes were undone."""
    before = [(write.target, write.target.data) for write in writes.values()]
    try:
        for write in writes.values():
            write.target.data = write.value.clone()
        yield
    finally:
        for target, data in before:
            target.data = data


class ExtraStates:
    """What some modules add to `state_dict()` through `get_extra_state`. No pass may change it."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        usual = nn.Module.get_extra_state
        self._modules = {
            name: module for name, module in modules.items() if type(module).get_extra_state is not usual
        }
        self.save()

    def save(self) -> None:
        self._saved = {
            name: copy.deepcopy(module.get_extra_state()) for name, module in self._modules.items()
        }

    def require_unchanged(self) -> None:
        changed = [
            name
            for name, module in self._modules.items()
            if not _is_same(module.get_extra_state(), self._saved[name])
        ]
        for name in changed:
            self._modules[name].set_extra_state(self._saved[name])
        if changed:
            raise written_buffer(f"{changed[0]}._extra_state".lstrip("."))


def _is_same(one: object, other: object) -> bool:
    pairs = itertools.zip_longest(tree_leaves(one), tree_leaves(other))
    return all(
        same_values(a, b)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else pickle.dumps(a) == pickle.dumps(b)
        for a, b in pairs
    )


def first_difference(one: Mapping[str, Write], other: Mapping[str, Write]) -> str | None:
    for name in {**one, **other}:
        if not (name in one and name in other and same_values(one[name].value, other[name].value)):
            return name
    return None


def same_values(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    is_alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return is_alike and torch.equal(as_bytes(one), as_bytes(other))


def as_bytes(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return torch.cat([as_bytes(tensor.indices()), as_bytes(tensor.values())])
    flat = tensor.flatten()
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )


def written_parameter(name: str) -> HushgradError:
    return HushgradError(
        f"The pass writes to parameter {name!r}, which could carry data into the model without noise. "
        "Leave updates to the optimizer, and apply constraints between steps."
    )


def written_buffer(name: str) -> HushgradError:
    return HushgradError(
        f"The pass changes buffer {name!r}, which would carry data into the model or the loss without "
        "noise. Stop the update (running statistics: eval mode or track_running_stats=False), or, if it is "
        "a cache, fill it before training with a public input of the greatest length."
    )
