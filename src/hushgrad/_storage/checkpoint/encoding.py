"""Nested state as JSON, with its tensors set apart, so that nothing has to be pickled."""

import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad._storage.checkpoint.manifest import CheckpointError

_DEEPEST = 32
_CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
}


def encode(value: Any, key: str, tensors: dict[str, Tensor], depth: int = 0) -> Any:
    """The JSON form of `value`. Its tensors go into `tensors`, under `key` and their path within it."""
    if depth > _DEEPEST:
        raise CheckpointError(f"{key:.80}… is nested more than {_DEEPEST} deep. Keep state flatter.")
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Tensor):
        if key in tensors:
            raise CheckpointError(f"Two tensors would be saved as {key!r}. Rename one of them.")
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": encode(torch.from_numpy(value.copy()), key, tensors)["tensor"]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{key}.{index}", tensors, depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    if isinstance(value, Mapping):
        pairs = [
            [encode(k, key, {}, depth + 1), encode(v, f"{key}.{k}", tensors, depth + 1)]
            for k, v in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise CheckpointError(
        f"{key} is a {type(value).__name__}, which could be stored only as code that runs on loading. "
        "Keep state to tensors, arrays, numbers, strings, lists, sets and dicts."
    )


def decode(value: Any, tensor_for: Callable[[str], Tensor], depth: int = 0) -> Any:
    """Undo `encode`. It raises ValueError, KeyError or TypeError on damage. An array shares its tensor's memory."""
    if depth > 2 * _DEEPEST:  # a dict takes two levels of lists
        raise ValueError(f"its state is nested more than {_DEEPEST} deep")
    if isinstance(value, list):
        return [decode(item, tensor_for, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("tensor", "array"):
        return tensor_for(content) if kind == "tensor" else tensor_for(content).numpy()
    if kind == "dtype":
        return {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}[f"torch.{content}"]
    return _CONTAINERS[kind]([decode(item, tensor_for, depth + 1) for item in content])
