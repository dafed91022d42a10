"""Watching a backward pass: whether it writes to a parameter, or gives a gradient to a tensor outside the model."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hushgrad._errors import HushgradError
from hushgrad._grads.checks.forward_guard import storage_of, storages_of
from hushgrad._grads.checks.writes import written_parameter
from hushgrad._torch_private import (
    TorchDispatchMode,
    operator_arguments,
    tree_leaves,
    without_dispatch_modes,
    without_interception,
)


class BackwardGuard:
    """Following every operator is slow, so it watches only the passes whose route has not yet been cleared."""

    def __init__(self) -> None:
        self._cleared: set[Hashable] = set()
        self._seen_once: set[Hashable] = set()
        self._leaves = WeakIdKeyDictionary()  # tensors outside the model that an earlier pass has reached

    @contextmanager
    def watching(
        self,
        route: set[Hashable],
        outputs: Sequence[Tensor],
        parameters: Mapping[str, nn.Parameter],
        tracked: Collection[int],
    ) -> Iterator[None]:
        """A block that backpropagates from `outputs`. `tracked` has the ids of the tensors that stand for parameters.

        A pass may make leaves of its own, as for an adversarial input. One that shows in two passes outlives them,
        and is refused. Until then no such leaf keeps its gradient.
        """
        if route <= self._cleared:
            yield
            return
        own = {*tracked, *map(id, parameters.values())}
        outside = [leaf for leaf in _leaves_below(outputs) if id(leaf) not in own]
        for leaf in outside:
            if leaf in self._leaves:
                raise HushgradError(
                    f"A tensor of shape {list(leaf.shape)} that is no parameter of the model would get a gradient "
                    "that is neither clipped nor noised. If it should train, make it a parameter of the model. If "
                    "not, call requires_grad_(False) on it, or run its module under torch.no_grad()."
                )
        earlier = [leaf.grad for leaf in outside]
        try:
            for leaf in outside:
                self._leaves[leaf], leaf.grad = None, None
            with _unchanged_data(parameters), _WriteWatch(storages_of(parameters)):
                yield
        finally:
            for leaf, gradient in zip(outside, earlier, strict=True):
                leaf.grad = gradient
        # A parameter that showed only once may be one of many, such as a centre for each class.
        if not outside or (
            route <= self._seen_once and not any(isinstance(x, nn.Parameter) for x in outside)
        ):
            self._cleared |= route
        self._seen_once |= route


def _leaves_below(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad"):
                yield node.variable


@contextmanager
def _unchanged_data(parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """An assignment to `.data` goes through no operator."""
    before = {name: own.data for name, own in parameters.items() if storage_of(own)}
    try:
        yield
    finally:
        moved = [name for name, old in before.items() if storage_of(parameters[name]) != storage_of(old)]
        for name in moved:
            parameters[name].data = before[name]
    if moved:
        raise written_parameter(moved[0], "backward pass")


class _WriteWatch(TorchDispatchMode):
    """Refuses an operator that writes to one of the named storages, and leaves its values as they were."""

    supports_higher_order_operators = True

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = names

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, copies = kwargs or {}, []
        if func.namespace == "higher_order":
            return func(*args, **kwargs)
        with without_interception():
            for place, (argument, is_written) in enumerate(operator_arguments(func)):
                # A library's own operator, such as a fused optimizer, need not declare what it writes.
                if is_written or func.namespace != "aten":
                    for tensor in tree_leaves(args[place] if place < len(args) else kwargs.get(argument)):
                        if name := self._names.get(storage_of(tensor)):
                            if is_written:
                                raise written_parameter(name, "backward pass")
                            copies.append((name, tensor, tensor.clone()))
            result = func(*args, **kwargs)
            changed = [
                (name, now, old) for name, now, old in copies if not ((now == old) | (old != old)).all()
            ]
            for _, now, old in changed:
                with without_dispatch_modes():
                    now.data.copy_(old)
        if changed:
            raise written_parameter(changed[0][0], "backward pass")
        return result
