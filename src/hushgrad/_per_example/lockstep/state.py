"""State is what lockstep does not rule out: whatever a pass leaves behind could reach the next example."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.guards.writes import Write, same_values, written_parameter
from hushgrad._per_example.lockstep.level import Lockstep, current
from hushgrad._torch.private import (
    TorchDispatchMode,
    operator_arguments,
    storage_of,
    tree_leaves,
    version,
    without_dispatch_modes,
    without_interception,
    without_torch_function,
)
from hushgrad._torch.vmap import is_batched, level_of, swap_contents

KEEPS_STATE = (
    "The model or the loss keeps a value from one pass and uses it in the next, so each example would change the "
    "gradients of those after it, without noise. Use a constant, or a value that you set between steps from the "
    "step's number. To log a value, take it from step.diagnostics."
)
_MOST_YOUNG_OBJECTS = 50_000


class Stale(Tensor):
    """A batched tensor that has outlived its pass. Between steps it holds all its examples, and no pass may use it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if lockstep := current():
            lockstep.is_stale = True
            raise HushgradError(KEEPS_STATE)
        with without_interception():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class Retired(NamedTuple):
    """A batched tensor that has outlived a pass."""

    tensor: Callable[[], Tensor | None]  # a weak reference
    contents: Tensor  # as they were in the pass
    differs: bool  # among the examples


@contextmanager
def revived(retired: Sequence[Retired]) -> Iterator[None]:
    """For the backward half of the same pass, in which checkpointing needs its blocks' inputs again."""
    alive = [
        (tensor, type(tensor), contents)
        for reference, contents, _ in retired
        if (tensor := reference()) is not None
    ]
    for tensor, _, contents in alive:
        tensor.__class__ = Tensor
        swap_contents(tensor, contents)
    try:
        yield
    finally:
        for tensor, kind, contents in alive:
            swap_contents(tensor, contents)
            tensor.__class__ = kind


@contextmanager
def retiring_tensors(lockstep: Lockstep, retired: list[Retired]) -> Iterator[None]:
    """Make the batched tensors that outlive the block `Stale`. In the next pass, row i would read this one's row i.

    The cycle collector must be off, so that whatever the block has made is still in its youngest generation.
    """

    def batched(objects: list[Any]) -> dict[int, Tensor]:
        return {id(value): value for value in objects if type(value) is Tensor and is_batched(value)}

    collections, earlier = _collections(), batched(gc.get_objects(0))
    try:
        yield
    finally:
        young = gc.get_objects(0 if _collections() == collections else None)
        for tensor in batched(young).values():
            if id(tensor) in earlier or level_of(tensor) != lockstep.level:
                continue
            rows = lockstep.stacked(tensor).detach()
            differs = not bool((rows == rows[0]).all())  # a cache of constants does not
            contents = rows[0] if not differs else rows[:, 0] if rows.shape[1:2] == (1,) else rows
            swap_contents(tensor, contents)
            tensor.__class__ = Stale if differs else Tensor
            lockstep.has_exposed |= not differs
            retired.append(Retired(weakref.ref(tensor), contents, differs))
        if len(young) > _MOST_YOUNG_OBJECTS:  # the program has turned the collector off for good
            gc.collect(0)


def _collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


@contextmanager
def restored_parameters(
    lockstep: Lockstep, parameters: Mapping[str, nn.Parameter], writes: dict[str, Write]
) -> Iterator[None]:
    """Put back any parameter that the block changes, and add its new value to `writes`.

    To copy one before it is written to, every operator must be watched. Where none is, a write is only refused.
    """
    versions = list(map(version, parameters.values()))
    watch = _CopyOnWrite(parameters) if lockstep.are_writes_watched else None
    try:
        with watch or nullcontext():
            yield
    finally:
        copies = watch.copies if watch else {}
        if watch:
            for storage, held in watch.in_storage.items():
                moved = (
                    name for name in held if storage_of(parameters[name]) is not storage
                )  # by an operator
                lockstep.rebound |= {parameters[name]: held[name] for name in moved}
        now = list(map(version, parameters.values()))
        lockstep.has_written = bool(copies or lockstep.rebound) or now != versions
        if lockstep.has_written:
            for name, parameter in parameters.items():
                memory, values = copies.get(name, (lockstep.rebound.get(parameter), None))
                if memory is None:
                    continue
                with without_dispatch_modes():
                    if not same_values(parameter.data, memory if values is None else values):
                        writes[name] = Write(name, parameter, parameter.data.clone())
                    parameter.data = memory if values is None else memory.copy_(values)
    for name, write in writes.items():
        if write.value.shape != write.target.shape:
            raise written_parameter(name)
    if not watch and now != versions:
        name = next(name for name, old, new in zip(parameters, versions, now, strict=True) if old != new)
        raise HushgradError(f"{written_parameter(name)} This write could not be undone: load a checkpoint.")


class _CopyOnWrite(TorchDispatchMode):
    """Keeps each parameter's memory and a copy of its values, from before the first operator that writes to it."""

    supports_higher_order_operators = True

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: dict[str, tuple[Tensor, Tensor]] = {}
        self.in_storage: dict[object, dict[str, Tensor]] = {}
        for name, parameter in parameters.items():
            self.in_storage.setdefault(storage_of(parameter), {})[name] = parameter.data
        self.in_storage.pop(None, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, lockstep = kwargs or {}, current()
        if "c10d" in func.namespace and lockstep and not lockstep.must_finish:
            lockstep.refuse_collective()
        if func.namespace == "higher_order" or (func.namespace == "aten" and not _writes(func)):
            return func(*args, **kwargs)
        # A library's own operator, such as a fused optimizer, need not declare what it writes.
        given = [
            args[place] if place < len(args) else kwargs.get(name)
            for place, (name, is_written) in enumerate(operator_arguments(func))
            if is_written or func.namespace != "aten"
        ]
        with without_torch_function(), without_dispatch_modes():
            found = [self.in_storage.get(storage_of(leaf), {}) for leaf in tree_leaves(given)]
            new = {
                name: (data, data.clone())
                for held in found
                for name, data in held.items()
                if name not in self.copies
            }
        self.copies |= new
        result = func(*args, **kwargs)
        if func.namespace != "aten":
            with without_torch_function(), without_dispatch_modes():
                for name in [name for name, pair in new.items() if same_values(*pair)]:
                    del self.copies[name]
        return result


@functools.cache
def _writes(operator: Any) -> bool:
    return any(is_written for _, is_written in operator_arguments(operator))


class OutsideLeaves:
    """Finds the tensors outside the model that a loss gives a gradient to, and refuses those that last.

    A pass may make leaves of its own, as for an adversarial input. One that shows in two passes outlives them.
    """

    def __init__(self) -> None:
        self._seen = WeakIdKeyDictionary()
        self._cleared: set[int] = set()

    def below(
        self, losses: Tensor, tracked: Sequence[Tensor], model: Mapping[str, Tensor], nodes: int
    ) -> list[Tensor]:
        """A graph of as many `nodes` as one that had none is not searched. No other leaf gets a gradient either way."""
        if nodes in self._cleared:
            return []
        known, in_model = set(map(id, tracked)), set(map(id, model.values()))
        outside = [leaf for leaf in leaves_below(losses) if id(leaf) not in known]
        for leaf in outside:
            if leaf in self._seen and id(leaf) not in in_model:
                raise HushgradError(
                    f"A tensor of shape {list(leaf.shape)} that is no parameter of the model would get a gradient "
                    "that is neither clipped nor noised. If it should train, make it a parameter of the model. If "
                    "not, call requires_grad_(False) on it, or run its module under torch.no_grad()."
                )
            self._seen[leaf] = None
        if not outside:
            self._cleared.add(nodes)
        return outside


def leaves_below(output: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
