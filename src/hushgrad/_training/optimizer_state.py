"""An optimizer's state under its parameters' names, which are the same in every layout.

TorchRec's keyed optimizers leave the groups out of their state dicts, and load none before their first step. So
their state is read and written in place.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from hushgrad._torch.private import tree_map_only

Named: TypeAlias = Mapping[str, Tensor]
# Each parameter's state, and the groups with names in place of parameters.
NamedState: TypeAlias = tuple[dict[str, Any], list[dict[str, Any]]]


def parameters_of(optimizer: Any, parameters: Named) -> dict[str, Tensor]:
    """The model's, and those that a keyed optimizer has made up to hold state of its own."""
    keyed, known = optimizer.params if _is_keyed(optimizer) else {}, set(map(id, parameters.values()))
    return {**parameters, **{f"/{key}": own for key, own in keyed.items() if id(own) not in known}}


def group_names(optimizer: Optimizer, parameters: Named) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def named_state(optimizer: Optimizer, parameters: Named) -> NamedState:
    names = group_names(optimizer, parameters)
    if _is_keyed(optimizer):
        held = {own: state for part in _parts(optimizer) for own, state in part.state.items()}
        groups = optimizer.param_groups
        states = {
            name: held[own] for name, own in parameters_of(optimizer, parameters).items() if own in held
        }
    else:
        packed = optimizer.state_dict()
        groups = packed["param_groups"]
        by_index = {
            index: name
            for group, own in zip(groups, names, strict=True)
            for index, name in zip(group["params"], own, strict=True)
        }
        states = {by_index[index]: own for index, own in packed["state"].items()}
    return states, [{**group, "params": own} for group, own in zip(groups, names, strict=True)]


def load_named_state(optimizer: Any, parameters: Named, state: NamedState) -> None:
    (states, groups), names = state, group_names(optimizer, parameters)
    if not _is_keyed(optimizer):
        numbers = {name: number for number, name in enumerate(name for own in names for name in own)}
        groups = [
            {**group, "params": [numbers[name] for name in own]}
            for group, own in zip(groups, names, strict=True)
        ]
        optimizer.load_state_dict(
            {"state": {numbers[n]: own for n, own in states.items()}, "param_groups": groups}
        )
        return
    held = parameters_of(optimizer, parameters)
    saved = {held[name]: own for name, own in states.items()}
    for group, stored in zip(optimizer.param_groups, groups, strict=True):
        group.update({**stored, "params": group["params"]})
        if group.get("fused") or group.get("capturable"):  # these keep even the count of steps on the device
            for own in saved.keys() & group["params"]:
                saved[own] = tree_map_only(Tensor, lambda value, to=own.device: value.to(to), saved[own])  # type: ignore[misc]
    for part in _parts(optimizer):
        part.state.clear()
        part.state.update({own: saved[own] for own in part.params.values() if own in saved})
    optimizer.post_load_state_dict()


def _is_keyed(optimizer: object) -> bool:
    return hasattr(optimizer, "post_load_state_dict") and isinstance(
        getattr(optimizer, "params", None), Mapping
    )


def _parts(optimizer: Any) -> Iterator[Any]:
    """The optimizers that hold state, from the outermost on. One that combines others only passes theirs on."""
    if not hasattr(optimizer, "optimizers"):
        yield optimizer
    wrapped = [own for own in vars(optimizer).values() if _is_keyed(own)]
    for inner in wrapped or [own for _, own in getattr(optimizer, "optimizers", ())]:
        yield from _parts(inner)
