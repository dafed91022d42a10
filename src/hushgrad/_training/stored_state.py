"""The state of the model, the optimizer and the user's extra objects, to and from its stored form."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from hushgrad._core.errors import SettingError
from hushgrad._distributed import ParallelStrategy
from hushgrad._storage.checkpoint.encoding import decode, encode
from hushgrad._storage.checkpoint.manifest import CheckpointError, damaged
from hushgrad._torch.shards import is_dtensor
from hushgrad._torch.state_keys import state_with_torch_keys
from hushgrad._training.optimizer_state import NamedState, group_names, named_state, parameters_of


class Stateful(Protocol):
    """A scheduler, an average of the weights, or the like."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Extra: TypeAlias = Mapping[str, Stateful]


def checked_extra(extra: Any) -> Extra:
    if not (isinstance(extra, Mapping | None) and all(isinstance(name, str) for name in extra or ())):
        raise SettingError(f'extra is {extra!r:.80}. Give a dict such as {{"scheduler": scheduler}}.')
    for name, stateful in (extra or {}).items():
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise SettingError(
                f"extra[{name!r}] is a {type(stateful).__name__}. Give an object with state_dict and load_state_dict."
            )
    return extra or {}


def weights_of(strategy: ParallelStrategy) -> dict[str, Any]:
    strategy.parameters()  # leaves them sharded
    return state_with_torch_keys(strategy.module)


def stored_state(
    weights: Mapping[str, Any],
    strategy: ParallelStrategy,
    optimizer: Optimizer,
    extra: Extra,
    found: dict[str, Tensor],
) -> dict[str, Any]:
    """Return the state of the model, the optimizer and `extra` as JSON. Its tensors go into `found`."""
    states, groups = named_state(optimizer, strategy.parameters())
    state = {
        "model": {
            strategy.plain_name(k): encode(v, f"model.{strategy.plain_name(k)}", found)
            for k, v in weights.items()
        },
        "optimizer": type(optimizer).__name__,
        "states": {name: encode(values, f"optimizer.{name}", found) for name, values in states.items()},
        "groups": [encode(group, f"group.{number}", found) for number, group in enumerate(groups)],
    }
    objects = {
        name: {
            "class": type(stateful).__name__,
            "state": encode(stateful.state_dict(), f"extra.{name}", found),
        }
        for name, stateful in extra.items()
    }
    return state | {"extra": objects} if objects else state


class Blanks:
    """Rebuilds a stored `state` around empty tensors, which are listed in `made` to be read into."""

    def __init__(self, path: Path, index: Metadata, state: dict[str, Any]) -> None:
        self._path, self._index, self._state = path, index, state
        self.made: dict[str, Tensor] = {}

    def weights(self, strategy: ParallelStrategy) -> dict[str, Any]:
        weights, stored = weights_of(strategy), self._state["model"]
        if odd := stored.keys() ^ set(map(strategy.plain_name, weights)):
            raise _misfit(f"only one of them has {min(odd)!r}")
        for key, current in weights.items():
            weights[key] = decode(stored[strategy.plain_name(key)], partial(self._make, current))
            if isinstance(current, Tensor) and weights[key].shape != current.shape:
                raise _misfit(
                    f"{key!r} has shape {list(weights[key].shape)} there and {list(current.shape)} here"
                )
        return weights

    def optimizer(self, strategy: ParallelStrategy, optimizer: Optimizer) -> NamedState:
        if (kind := self._state["optimizer"]) != type(optimizer).__name__:
            raise _misfit(f"it was saved with {kind}, not {type(optimizer).__name__}")
        groups = decode(self._state["groups"], partial(self._make, None))
        names = group_names(optimizer, strategy.parameters())
        if [sorted(group["params"]) for group in groups] != [sorted(members) for members in names]:
            raise _misfit("the optimizer's groups hold other parameters")
        held = parameters_of(optimizer, strategy.parameters())
        states = {
            name: decode(state, partial(self._make, held[name]))
            for name, state in self._state["states"].items()
        }
        return states, groups

    def extra(self, name: str, stateful: Stateful) -> Any:
        if (stored := self._state.get("extra", {}).get(name)) is None:
            raise CheckpointError(
                f"The checkpoint holds no {name!r}, as save() was not given it. Leave it out of extra."
            )
        if stored["class"] != type(stateful).__name__:
            raise CheckpointError(
                f"The checkpoint's {name!r} is a {stored['class']}, not a {type(stateful).__name__}. Build it as in "
                "the saved run, or leave it out of extra."
            )
        twins: dict[str, Tensor] = {}
        encode(stateful.state_dict(), f"extra.{name}", twins)
        return decode(stored["state"], lambda key: self._make(twins.get(key), key))

    def _make(self, twin: object, key: str) -> Tensor:
        """Make the empty tensor for `key`, laid out like `twin` if that is a tensor of the stored shape."""
        entry = self._index.state_dict_metadata.get(key)
        if not isinstance(entry, TensorStorageMetadata) or key in self.made:
            raise damaged(self._path, f"it has no tensor of its own for {key!r:.200}")
        if isinstance(twin, Tensor) and twin.shape == entry.size:
            self.made[key] = torch.empty_like(twin, dtype=entry.properties.dtype)
        elif is_dtensor(twin) and entry.size.numel() > 1:
            raise _misfit(f"{key!r} has shape {list(entry.size)}, which cannot be sharded like its parameter")
        else:
            self.made[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        return self.made[key]


def _misfit(cause: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint does not fit this model and optimizer: {cause}. Build them as in the saved run."
    )
