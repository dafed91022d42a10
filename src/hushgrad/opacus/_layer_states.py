"""Converts the states of recurrent and attention layers between torch's form and Opacus's.

Opacus builds these layers from Linear ones, so it names, splits and orders their weights differently.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._torch.shards import is_dtensor


class Piece(NamedTuple):
    """One of Opacus's parameters: part number `part` of the `parts` into which it cuts torch's."""

    key: str
    torch_key: str
    part: int = 0
    parts: int = 1

    def of(self, whole: Tensor) -> Tensor:
        return whole.flatten() if self.key.startswith("seq_bias") else whole.chunk(self.parts)[self.part]


def _pieces(layer: nn.Module) -> list[Piece]:
    """The layer's parameters in Opacus, in order. A sharded one has none, since the libraries shard it differently."""
    parameters = dict(layer.named_parameters()) if hasattr(type(layer), "_opacus_prefix") else {}
    if not parameters or any(map(is_dtensor, parameters.values())):
        return []
    if isinstance(layer, nn.RNNBase):
        cells = [key.removeprefix("weight_ih_") for key in parameters if key.startswith("weight_ih_")]
        found = [
            Piece(f"{cell}.{matrix}.{kind}", f"{kind}_{matrix}_{cell}")
            for cell in cells
            for matrix in ("ih", "hh")
            for kind in ("weight", "bias")
        ]
    else:
        found = []
        for part, name in enumerate("qkv"):
            found += [Piece(f"{name}linear.weight", f"{name}_proj_weight")]
            found += [
                Piece(f"{name}linear.{kind}", f"in_proj_{kind}", part, 3) for kind in ("weight", "bias")
            ]
        found += [Piece(key, key) for key in ("out_proj.weight", "out_proj.bias")]
        found += [Piece(f"seq_bias_{name}.bias", f"bias_{name}") for name in "kv"]
    return [piece for piece in found if piece.torch_key in parameters]


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    whole = torch.cat(parts)
    return whole.view(like.shape) if whole.shape == (like.numel(),) else whole


def to_opacus_keys(layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Give the layer's entries in `state` Opacus's keys. A recurrent layer keeps torch's too, as in Opacus."""
    renamed = [piece for piece in _pieces(layer) if piece.key != piece.torch_key]
    state.update({prefix + piece.key: piece.of(state[prefix + piece.torch_key]) for piece in renamed})
    if not isinstance(layer, nn.RNNBase):
        for piece in renamed:
            state.pop(prefix + piece.torch_key, None)


def to_torch_keys(layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
    pieces = [piece for piece in _pieces(layer) if piece.key != piece.torch_key]
    for torch_key in dict.fromkeys(piece.torch_key for piece in pieces):
        keys = [prefix + piece.key for piece in pieces if piece.torch_key == torch_key]
        if all(key in state for key in keys):
            state[prefix + torch_key] = _joined(list(map(state.pop, keys)), layer.get_parameter(torch_key))


def with_torch_keys(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    converted = dict(state)
    for name, layer in model.named_modules(remove_duplicate=False):
        to_torch_keys(layer, converted, f"{name}." if name else "")
    return converted


def _slots(model: nn.Module, held: list[Tensor]) -> Iterator[tuple[int, Piece | None]]:
    """For each parameter that Opacus would have in a group, the place in `held` of the one that it is a piece of."""
    places = {id(parameter): place for place, parameter in enumerate(held)}
    layers: dict[int, list[tuple[int, Piece]]] = {}
    for layer in model.modules():
        pieces = [(places.get(id(layer.get_parameter(piece.torch_key))), piece) for piece in _pieces(layer)]
        slots = [(place, piece) for place, piece in pieces if place is not None]
        layers |= {place: slots if place == min(slots)[0] else [] for place, _ in slots}
    for place in range(len(held)):
        yield from layers.get(place, [(place, None)])


def _cut(value: Any, piece: Piece | None) -> Any:
    """Each piece gets a step count of its own, since optimizers add to it in place."""
    if piece is None or not isinstance(value, Tensor):
        return value
    return piece.of(value) if value.dim() else value.clone()


def to_opacus_order(model: nn.Module, optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizer's `saved` state, as it would be over Opacus's layers."""
    states, groups, count = {}, [], 0
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        slots = list(_slots(model, live["params"]))
        for index, (place, piece) in enumerate(slots, count):
            if (state := saved["state"].get(group["params"][place])) is not None:
                states[index] = {name: _cut(value, piece) for name, value in state.items()}
        groups.append({**group, "params": list(range(count, count + len(slots)))})
        count += len(slots)
    return {**saved, "state": states, "param_groups": groups}


def to_torch_order(model: nn.Module, optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizer's `saved` state over Opacus's layers, as it would be over torch's."""
    states, groups, count = {}, [], 0
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        slots = list(zip(_slots(model, live["params"]), group["params"], strict=True))
        parts: dict[int, list[dict[str, Any]]] = {}
        for (place, _), index in slots:
            if index in saved["state"]:
                parts.setdefault(place, []).append(saved["state"][index])
        cut = {place for (place, piece), _ in slots if piece}
        for place, piece_states in parts.items():
            states[count + place] = {
                name: _joined([part[name] for part in piece_states], live["params"][place])
                if place in cut and isinstance(value, Tensor) and value.dim()
                else value
                for name, value in piece_states[0].items()
            }
        groups.append({**group, "params": list(range(count, count + len(live["params"])))})
        count += len(live["params"])
    return {**saved, "state": states, "param_groups": groups}


def has_opacus_layers(model: nn.Module) -> bool:
    return any(map(_pieces, model.modules()))
