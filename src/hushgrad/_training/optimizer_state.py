"""An optimizer's state under its parameters' names, which are the same under every parallel strategy.

TorchRec's keyed optimizers leave the groups out of their state dicts, and load none before their first step. So
their state is read and written in place.
"""

from collections.abc import Iterator, Mapping
from operator import methodcaller
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from hushgrad._torch.private import tree_map_only

Named: TypeAlias = Mapping[str, Tensor]
# Each parameter's state, and the groups with names in place of parameters.
NamedState: TypeAlias = tuple[dict[str, Any], list[dict[str, Any]]]


def parameters_of(optimizer: Any, parameters: Named) -> dict[str, Tensor]:
    """Return the model's `parameters`, and those that a keyed optimizer has made up to hold state of its own."""
    keyed = optimizer.params if _is_keyed(optimizer) else {}
    known = set(map(id, parameters.values()))
    return {**parameters, **{f"/{key}": tensor for key, tensor in keyed.items() if id(tensor) not in known}}


def group_names(optimizer: Optimizer, parameters: Named) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def named_state(optimizer: Optimizer, parameters: Named) -> NamedState:
    names = group_names(optimizer, parameters)
    if _is_keyed(optimizer):
        held = {parameter: state for part in _parts(optimizer) for parameter, state in part.state.items()}
        groups = optimizer.param_groups
        states = {
            name: held[parameter]
            for name, parameter in parameters_of(optimizer, parameters).items()
            if parameter in held
        }
    else:
        packed = optimizer.state_dict()
        groups = packed["param_groups"]
        by_index = {
            index: name
            for group, members in zip(groups, names, strict=True)
            for index, name in zip(group["params"], members, strict=True)
        }
        states = {by_index[index]: state for index, state in packed["state"].items()}
    return states, [{**group, "params": members} for group, members in zip(groups, names, strict=True)]


def load_named_state(optimizer: Any, parameters: Named, state: NamedState) -> None:
    states, groups = state
    names = group_names(optimizer, parameters)
    if not _is_keyed(optimizer):
        numbers = {name: number for number, name in enumerate(name for members in names for name in members)}
        groups = [
            {**group, "params": [numbers[name] for name in members]}
            for group, members in zip(groups, names, strict=True)
        ]
        optimizer.load_state_dict(
            {"state": {numbers[name]: values for name, values in states.items()}, "param_groups": groups}
        )
        return
    held = parameters_of(optimizer, parameters)
    saved = {held[name]: values for name, values in states.items()}
    for group, stored in zip(optimizer.param_groups, groups, strict=True):
        group.update({**stored, "params": group["params"]})
        if group.get("fused") or group.get("capturable"):  # these keep even the count of steps on the device
            for parameter in saved.keys() & group["params"]:
                move = methodcaller("to", parameter.device)
                saved[parameter] = tree_map_only(Tensor, move, saved[parameter])
    for part in _parts(optimizer):
        part.state.clear()
        part.state.update(
            {parameter: saved[parameter] for parameter in part.params.values() if parameter in saved}
        )
    optimizer.post_load_state_dict()


def _is_keyed(optimizer: object) -> bool:
    return hasattr(optimizer, "post_load_state_dict") and isinstance(
        getattr(optimizer, "params", None), Mapping
    )


def _parts(optimizer: Any) -> Iterator[Any]:
    """The optimizers that hold state, from the outermost on. One that combines others only passes theirs on."""
    if not hasattr(optimizer, "optimizers"):
        yield optimizer
    wrapped = [value for value in vars(optimizer).values() if _is_keyed(value)]
    for inner in wrapped or [member for _, member in getattr(optimizer, "optimizers", ())]:
        yield from _parts(inner)
