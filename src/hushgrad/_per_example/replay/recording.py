"""A log of the torch calls that a loop makes on its batch, and on all that it computes from it.

Such tensors have a class of their own for good, so one that is kept for a later batch is known there too.
"""

import functools
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.causes import place_in
from hushgrad._per_example.lockstep.level import current, in_user_code
from hushgrad._per_example.replay import functions
from hushgrad._per_example.replay.calls import Call, Constant, Value, leaves_of, mapped
from hushgrad._per_example.replay.public import PublicValues
from hushgrad._per_example.replay.shape import Shape
from hushgrad._per_example.rules import COMPOSITES
from hushgrad._torch.private import (
    as_subclass,
    is_in_function,
    storage_of,
    viewed,
    without_interception,
    without_subclasses,
)
from hushgrad._torch.trees import put_together, taken_apart

EARLIER = (
    "it uses a tensor that stems from an earlier batch, as a memory bank or a running statistic does. Those examples "
    "would change this batch's gradients without noise. Compute the loss from one batch alone"
)
_NOT_AN_ARGUMENT = (
    "The model uses a tensor that stems from a batch and is not among its arguments, so each example would see the "
    "others. Pass it as an argument."
)
_ORDINARY_CALL = (
    "it uses the result of a call of the model that was not made for each example alone. Call it on the whole batch, "
    "with its hooks enabled, in training mode or under torch.no_grad()"
)
# The memory of all tensors that stem from a batch, which a tensor of another class may come to share.
_DATA: weakref.WeakSet[Any] = weakref.WeakSet()
_paused = False


class Listener(Protocol):
    """What a recording tells of the loop."""

    def backward(self, loss: Tensor, keeps_graph: bool, run: Callable[[], None]) -> None:
        """The loop sends a scalar backward, which `run` does."""

    def before_write(self, storage: object) -> None:
        """The loop is about to write values of the batch to other memory."""

    def on_exit(self) -> None:
        """The first value of the batch has left for Python."""


class Recorded(Tensor):
    """A tensor that stems from a batch. What does not pass through torch's Python functions is seen as operators."""

    _recording: "Recording"
    _value: Value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _uncompiled()(func, args, kwargs or {})

    __torch_dispatch__: Any = __torch_function__


_ORDINARY = frozenset({Tensor, nn.Parameter, Recorded})


@functools.cache
def _uncompiled() -> Any:
    return torch.compiler.disable(_intercept)


def _intercept(function: Any, args: Any, kwargs: Any) -> Any:
    if (name := functions.name_of(function)) in functions.ABOUT:
        with without_subclasses():
            return function(*args, **kwargs)
    if lockstep := in_user_code():
        lockstep.failure = HushgradError(_NOT_AN_ARGUMENT)
        raise lockstep.failure
    tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Tensor)]
    recordings = [tensor._recording for tensor in tensors if type(tensor) is Recorded]
    recording = next(
        (recording for recording in recordings if recording.is_open), next(iter(recordings), None)
    )
    if other := next((type(tensor) for tensor in tensors if type(tensor) not in _ORDINARY), None):
        result = function(*mapped(plain, args), **mapped(plain, kwargs))
        refusal = f"it goes through a {other.__name__}. Do that within the private module"
        return recording.unknown(result, refusal) if recording and not _paused else result
    if _paused or recording is None:
        with without_subclasses():
            return _run(function, name, args, kwargs)
    if name == "linear_cross_entropy" and function in COMPOSITES:
        return COMPOSITES[function](*args, **kwargs)  # so that its mean is seen as cross_entropy's
    if name == "backward":
        return recording.backward(*functions.backward_arguments(function, args, kwargs))
    if function is torch.autograd.grad:
        with paused(), without_interception():
            gradients = function(*args, **kwargs)
        return recording.unknown(gradients, "it uses the result of torch.autograd.grad. Use PrivateTrainer")
    with paused(), without_subclasses():
        if (steps := functions.rewritten(function, name, args, kwargs, recording.drawn)) is None:
            return recording.record(function, name, args, kwargs)
    return steps()


def _run(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    return (
        function(plain(args[0]), *args[1:], **kwargs)
        if name in functions.FOR_PLAIN
        else function(*args, **kwargs)
    )


@contextmanager
def paused(is_paused: bool = True) -> Iterator[None]:
    """Nothing is recorded within the block, on any thread: a GPU's backward pass has one of its own."""
    global _paused
    before, _paused = _paused, is_paused
    try:
        yield
    finally:
        _paused = before


def is_paused() -> bool:
    return _paused or current() is not None


def plain(value: Any) -> Any:
    """An ordinary tensor in the same memory and the same graph; anything else as it is."""
    if type(value) is not Recorded:
        return value
    with without_subclasses():
        return as_subclass(value, Tensor)


def as_unknown(result: Any, source: Any) -> Any:
    """What an ordinary call of the model has made of a tensor of a batch."""
    structure, leaves = taken_apart(result)
    return put_together(structure, source._recording.unknown(leaves, _ORDINARY_CALL))


def holds_data(value: object) -> bool:
    return type(value) is Recorded


def shares_data(tensor: Tensor) -> bool:
    return (storage := storage_of(tensor)) is not None and storage in _DATA


class Recording:
    """Of one batch, which is padded on these `sides`. Once it is closed, results are marked, but no call is kept."""

    def __init__(
        self, listener: Listener, public: PublicValues, device: torch.device, sides: Sequence[bool]
    ) -> None:
        self.public, self._listener, self._sides = public, listener, sides
        self._devices, self._count = {"cpu", device.type}, 0
        self.is_open = True
        self.exit: Call | None = None  # the first call that has given Python a value
        self.questions: list[Call] = []  # those that have given it a size or a bool
        self.rounding = torch.finfo(torch.float64).eps  # the coarsest of any result
        self.has_writes = False
        self.means = 0  # of torch's losses, over the terms that count
        self._calls: list[Call] = []
        self._writes: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
        self._outside: weakref.WeakSet[Any] = weakref.WeakSet()  # the memory of other tensors that it has met
        self._losses: list[weakref.ref[Recorded]] = []  # the scalars that have a gradient

    def close(self) -> None:
        """A tensor that the loop keeps must not keep the calls' operands."""
        for call in self._calls:
            call.args, call.kwargs, call.needs, call.function, call.divisor = (), {}, [], None, None
        self.is_open, self.questions, self._calls = False, [], []
        self._writes.clear()

    def call(self, name: str, function: Any = None, args: Any = (), kwargs: Any = None) -> Call:
        """The next call, with its tensors as they are now."""
        args, kwargs = mapped(
            lambda leaf: leaf[:] if type(leaf) is Shape else leaf, (args, kwargs)
        )  # which asks
        self._count += 1
        autocast = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in self._devices
        }
        # An autograd.Function's steps are replayed with their own gradient, which must then be the one that it gives.
        call = Call(
            self._count,
            name,
            function,
            has_grad=torch.is_grad_enabled() or is_in_function(),
            autocast=autocast,
        )
        if self.is_open:
            self._calls.append(call)
            with without_subclasses():
                call.args, call.kwargs = mapped(functools.partial(self._operand, call), (args, kwargs or {}))
        if call.refusal or not self.is_open:
            call.args, call.kwargs, call.needs, call.refusal = (), {}, [], EARLIER
        return call

    def _operand(self, call: Call, value: Any) -> Any:
        if type(value) is Recorded:
            if value._recording is not self:
                call.refusal = EARLIER
            write = self._writes.get(storage) if (storage := storage_of(value)) is not None else None
            call.needs += [value._value.call, *([write] if write else [])]
            return value._value._replace(shape=value.shape)
        if isinstance(value, np.ndarray | range) and call.function:
            return Constant(torch.as_tensor(value).clone())
        if not isinstance(value, Tensor):
            return value
        if (storage := storage_of(value)) is not None:
            self._outside.add(storage)
            call.refusal = EARLIER if storage in _DATA else call.refusal
        if isinstance(value, nn.Parameter):
            return Constant(value.detach(), value in self.public, has_rows=False)
        return Constant(value.detach().clone(), value in self.public)

    def marked(self, result: Any, call: Call) -> Any:
        """`result`, whose new tensors are the `call`'s from now on."""
        call.results = 0

        def mark(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            call.results += 1
            if type(tensor) is Recorded:
                return tensor
            if type(tensor) is not Tensor:
                return self.leave(call, tensor)
            if tensor.is_floating_point():
                self.rounding = max(self.rounding, torch.finfo(tensor.dtype).eps)
            made = self._own(as_subclass(tensor, Recorded), call, call.results - 1)
            if self.is_open and tensor.requires_grad and not tensor.dim():
                self._losses.append(weakref.ref(made))
            return made

        with without_subclasses():
            return type(result)(list(map(mark, result))) if isinstance(result, tuple | list) else mark(result)

    def _own(self, tensor: Any, call: Call, position: int = 0) -> Any:
        tensor._recording, tensor._value = self, Value(call, position, torch.Size())
        return tensor

    def unknown(self, result: Any, refusal: str) -> Any:
        """`result`, which the loop may look at, but not train on."""
        call = self.call("unknown")
        call.refusal = refusal
        return self.marked(result, call)

    def record(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Make a call, and log it."""
        if name in functions.SIZES:
            return self._sizes(name, function(*args, **kwargs), args[0], [*args[1:], *kwargs.values()])
        written = functions.written_by(function, name, args, kwargs)
        for tensor in written:
            if type(tensor) is not Recorded or storage_of(tensor) in self._outside:
                self._adopt(tensor)
        if name == "register_hook":
            return self._register_hook(args[0], *args[1:], **kwargs)
        call = self.call(name, function, args, kwargs)
        result = _run(function, name, args, kwargs)
        if functions.is_collective(function):
            call.refusal = "it uses values of other processes. Compute each loss from its example alone"
        if function in (F.cross_entropy, F.nll_loss):
            call.divisor = functions.divisor_of_mean(*args, **kwargs)
            self.means += call.divisor is not None
        self._note_writes(call, written)
        if functions.are_tensors(result):
            self._note_memory(result, (args, kwargs))
        if type(result) is bool:
            self._ask(call, result)
            call.losses = {
                loss._value.call for reference in self._losses if (loss := reference()) is not None
            }
        elif not (result is None or functions.are_tensors(result) or name in functions.HARMLESS):
            return self.leave(call, result)
        return self.marked(result, call) if functions.are_tensors(result) else result

    def replace_steps(self, call: Call, results: Sequence[Tensor], questions: int) -> None:
        """From now on `call` has made these tensors, and only the first so many questions were asked."""
        with paused(), without_subclasses():
            results = [
                tensor
                for tensor in results
                if type(tensor) is Recorded and tensor._value.call.number > call.number
            ]
            for storage, write in list(self._writes.items()):
                if write.number > call.number and any(storage_of(tensor) is storage for tensor in results):
                    del self._writes[storage]
        for position, tensor in enumerate(results):
            if any(tensor is made for made in results):
                self._own(tensor, call, position)
        call.results = len(results)
        del self.questions[questions:]

    def leave(self, call: Call, result: Any = None) -> Any:
        """Note that a call has given Python a value."""
        if self.is_open and self.exit is None:
            self.exit = Call(call.number, call.name, place=call.place or _place())
            self._listener.on_exit()
        return result

    def _ask(self, call: Call, answer: Any) -> None:
        if self.is_open:
            call.answer, call.place = answer, _place()
            self.questions.append(call)

    def _sizes(self, name: str, result: Any, tensor: Tensor, dims: Sequence[int | None]) -> Any:
        def ask(dims: Sequence[int] | None) -> None:
            with without_subclasses():
                measure = functools.partial(functions.sizes, dims=dims)
                self._ask(self.call(name, measure, [tensor]), measure(tensor))

        if type(result) is not torch.Size:
            ask(None if name in ("numel", "nelement") else [dims[0] or 0] if dims else [0])
        elif self._sides and self.is_open:
            return Shape(result, ask)
        else:
            ask(range(len(result)))
        return result

    def drawn(self, like: Tensor, draws: Tensor) -> Any:
        """Random numbers in the shape of `like`. In the replay, each example has those of its rows."""
        call = self.call("draw", functools.partial(functions.fitted, any(self._sides)), [like])
        call.args = *call.args, Constant(draws.clone(), is_public=True, has_rows=True)
        return self.marked(draws, call)

    def _adopt(self, tensor: Tensor) -> None:
        """A tensor is about to get values of the batch, and so are those that share its memory."""
        if (storage := storage_of(tensor)) is None:
            return
        self._listener.before_write(storage)
        for alias in (tensor, viewed(tensor), *self.public.sharing(storage)):
            if type(alias) is Tensor:
                call = self.call("clone", torch.clone, [alias])
                alias.__class__ = Recorded
                self._own(alias, call)
        _DATA.add(storage)
        self._outside.discard(storage)

    def _note_memory(self, result: Any, operands: Any) -> None:
        """A result that is a view of an operand holds what that holds."""
        given = [storage_of(leaf) for leaf in leaves_of(operands)]
        found = map(storage_of, result if isinstance(result, tuple | list) else [result])
        _DATA.update(
            storage
            for storage in found
            if storage is not None and not any(storage is known for known in given)
        )

    def given(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """`tensors` in memory of their own, which the replay is given for `call`."""
        self._note_memory(tensors, ())
        return self.marked(tensors, call)  # type: ignore[no-any-return]

    def _note_writes(self, call: Call, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is Recorded and tensor._recording is not self:
                self._own(tensor, call)
            if self.is_open and (storage := storage_of(tensor)) is not None:
                self._writes[storage], self.has_writes = call, True

    def _register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
        """The hook runs once, on the batch's gradient. What it does to that is recorded like any other code."""
        call = self.call("register_hook", Tensor.register_hook, [tensor])
        self._note_writes(call, [tensor])

        def recorded(gradient: Tensor) -> Any:
            with paused(False):
                given = self.call("gradient")
                if (changed := hook(self.marked(gradient, given))) is not None:
                    call.hook = given, self.call("hook", None, [changed])
                return plain(changed)

        return tensor.register_hook(recorded)

    def backward(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], options: dict[str, Any]
    ) -> None:
        terms = [
            tensor if gradient is None else (tensor * gradient).sum()
            for tensor, gradient in zip(tensors, gradients, strict=True)
        ]
        loss = sum(terms[1:], terms[0])

        def run() -> None:
            with without_interception() if options["inputs"] else nullcontext():
                torch.autograd.backward(plain(loss), **options)

        keeps_graph = options["create_graph"] if options["retain_graph"] is None else options["retain_graph"]
        with paused():
            self._listener.backward(loss, keeps_graph, run) if self.is_open else run()


def _place() -> str:
    return place_in(traceback.extract_stack(limit=16))
