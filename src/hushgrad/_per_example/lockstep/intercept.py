"""Interception of every operation that takes a trainable parameter, for the length of one pass.

Whatever is not recorded here runs under plain autograd. That is always safe: its gradient then
arrives at the parameter, where the escape check fails the tape.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad._per_example.causes import DIFFERENTIATED, Remedy
from hushgrad._per_example.rules import COMPOSITES
from hushgrad._per_example.strategy import Track
from hushgrad._per_example.tape import TRACKED_AS, Site, Tape, TrackedParameter, plain, tracked_as
from hushgrad._torch.private import has_gradient_hook, is_tracing, without_interception

# These ask about a tensor, or act on it as a node of the graph.
_UNTOUCHED = frozenset(
    {
        *("__set__", "__len__", "__repr__", "__format__", "size", "dim", "numel", "stride", "data_ptr"),
        *("is_contiguous", "is_floating_point", "is_complex", "untyped_storage", "detach", "requires_grad_"),
        *("backward", "grad", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    }
)
_TRANSPOSES = frozenset({"T", "mT", "H", "mH"})
# These read only the dtype or the shape of their second argument.
_LIKE_ANOTHER = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


def intercept(cls: object, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func is torch.autograd.grad:
        for tracked in filter(None, map(tracked_as, _tensors_in(args[1:2]))):
            tracked.tape.fail(tracked.parameters, *DIFFERENTIATED)
    name, getter = func.__name__, func.__name__ == "__get__"
    recording = func.__self__.__name__ in _TRANSPOSES if getter else name not in _UNTOUCHED
    recording = recording and torch.is_grad_enabled() and kwargs.get("out") is None
    if (
        recording
        and func in COMPOSITES
        and (result := COMPOSITES[func](*args, **kwargs)) is not NotImplemented
    ):
        return result
    with without_interception():
        return _run(func, name, args, kwargs) if recording else func(*args, **kwargs)


class Tracked(nn.Parameter):
    """The class of a trainable parameter during a pass."""

    __torch_function__: Any = classmethod(intercept)


class _Derived(Tensor):
    """The class, during a pass, of a tensor that was computed from parameters alone."""

    __torch_function__: Any = classmethod(intercept)


_ORDINARY: dict[type, Any] = {Tracked: nn.Parameter, _Derived: Tensor}


def is_derived(value: object) -> bool:
    return type(value) is _Derived


def mark(tensor: Tensor, tracked: TrackedParameter) -> None:
    setattr(tensor, TRACKED_AS, tracked)
    if not is_tracing():
        tensor.__class__ = _Derived if tracked.is_derived else Tracked
    if tracked.is_derived:
        tracked.tape.derived.append(weakref.ref(tensor))


def _unmark(tensor: Tensor | None) -> None:
    if (ordinary := _ORDINARY.get(type(tensor))) is not None:
        tensor.__class__ = ordinary
    if hasattr(tensor, TRACKED_AS):
        delattr(tensor, TRACKED_AS)


def _run(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name in _LIKE_ANOTHER:
        args = (args[0], *map(plain, args[1:]))
    tensors = _tensors_in((*args, *kwargs.values()) if kwargs else args)
    parameters: tuple[str, ...] = ()
    tape, has_derived = None, False
    for tensor in tensors:
        if (tracked := getattr(tensor, TRACKED_AS, None)) is not None:
            tape, parameters = tape or tracked.tape, parameters + tracked.parameters
            has_derived |= tracked.is_derived
    if tape is None:
        return func(*args, **kwargs)
    if (is_in_place(name) or kwargs.get("inplace")) and (changed := tracked_as(tensors[0])):
        if changed.is_derived:
            _unmark(tensors[0])  # its link would no longer describe it
        return func(*args, **kwargs)
    assert tape.in_lockstep is not None
    return tape.in_lockstep(tape, Site(name, parameters, has_derived), func, args, kwargs, tensors)


@cache
def is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


@contextmanager
def tracking(tape: Tape, intercepting: bool) -> Iterator[Track]:
    """Yield a function that puts a parameter on `tape`; all are ordinary again afterwards.

    With `intercepting`, a gradient from autograd is an escape. Without it the batch must be a single
    example, and that gradient is the term. Either way it never stays in `.grad`.
    """
    # By id: each parameter with its place on the tape, and with the gradient that it had before.
    entries: dict[int, tuple[nn.Parameter, TrackedParameter, Tensor | None]] = {}
    hooks = []

    def take_gradient(tracked: TrackedParameter, owner: Tensor) -> None:
        if (gradient := owner.grad) is None:
            return
        owner.grad = None
        if intercepting:
            cause = "gets a gradient from an operation without a rule, such as an autograd.Function"
            tape.fail(tracked.parameters, cause, Remedy.ADD_RULE)
        else:
            tracked.add_gradient(gradient)

    def track(name: str, parameter: nn.Parameter, gathered: bool) -> None:
        if id(parameter) in entries or not parameter.requires_grad:
            return
        tracked = tape.tracked.get(name) or tape.tracked.setdefault(name, TrackedParameter(tape, (name,)))
        entries[id(parameter)] = parameter, tracked, (earlier := parameter.grad)
        if earlier is not None:
            parameter.grad = None
        if gathered:  # FSDP2 would reduce its gradient before the pass ends
            hooks.append(parameter.register_post_accumulate_grad_hook(partial(take_gradient, tracked)))
        if intercepting and has_gradient_hook(parameter):
            tape.fail([name], "has a gradient hook, which needs its whole gradient", Remedy.REMOVE_HOOK)
        elif intercepting and type(parameter) is nn.Parameter:
            mark(parameter, tracked)

    try:
        yield track
    finally:
        for hook in hooks:
            hook.remove()
        for reference in tape.derived:
            _unmark(reference())
        for parameter, _, _ in entries.values():
            _unmark(parameter)
        for parameter, tracked, earlier in entries.values():
            take_gradient(tracked, parameter)
            if earlier is not None:
                parameter.grad = earlier
