"""The program's other modules, such as a teacher or a criterion, each recorded as one call.

Their code reads sizes and branches on masks, which a recording of its steps could not follow. As one call, that code
itself runs on each example alone.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hushgrad._per_example.guards.python_state import PythonState
from hushgrad._per_example.lockstep.level import no_pass
from hushgrad._per_example.replay.calls import Call, opened
from hushgrad._per_example.replay.recording import Recording, holds_data, is_paused, paused
from hushgrad._torch.randomness import host_states
from hushgrad._torch.trees import taken_apart


class _Entered(NamedTuple):
    """A call that is under way, with the state of the recording and of the generators at its start."""

    call: Call
    questions: int
    means: int
    draws: object


# Each module's hooks are plain functions, so that it can still be copied. They find their recording here.
_WATCHED: weakref.WeakKeyDictionary[nn.Module, Recording] = weakref.WeakKeyDictionary()
_ENTERED: weakref.WeakKeyDictionary[nn.Module, _Entered] = weakref.WeakKeyDictionary()


def outermost(modules: Iterable[nn.Module], private: nn.Module) -> list[nn.Module]:
    """Those that are no part of another, have no part in the `private` one, and have code of the program's own."""
    inner, found = set(private.modules()), []
    for module in modules:
        parts = set(module.modules())
        if not parts & inner and any(not type(part).__module__.startswith("torch.nn.") for part in parts):
            found.append(module)
    nested = {part for module in found for part in module.modules() if part is not module}
    return [module for module in found if module not in nested]


def watch(modules: Iterable[nn.Module], recording: Recording) -> Callable[[], None]:
    """Record their calls, until the function that it returns is called."""
    handles = []
    for module in modules:
        if module not in _WATCHED:
            _WATCHED[module] = recording
            handles.append(
                (
                    weakref.ref(module),
                    module.register_forward_pre_hook(_before, prepend=True, with_kwargs=True),
                )
            )
            handles.append((weakref.ref(module), module.register_forward_hook(_after, with_kwargs=True)))

    def stop() -> None:
        while handles:
            reference, handle = handles.pop()
            handle.remove()
            if (module := reference()) is not None:
                _WATCHED.pop(module, None)
                _ENTERED.pop(module, None)

    return stop


def _before(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or is_paused() or (recording := _WATCHED.get(module)) is None:
        return
    _ENTERED.pop(module, None)
    with paused():
        leaves = taken_apart((args, kwargs))[1]
        if any(map(holds_data, leaves)):
            modes, (args, kwargs) = [part.training for part in module.modules()], opened(args, kwargs)
            # The module is an operand, of unknown origin: its attributes may have been set from anything.
            call = recording.call("module", partial(_tensors_from, modes), (module, *args), kwargs)
            _ENTERED[module] = _Entered(call, len(recording.questions), recording.means, host_states())


def _after(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
    """The recorded steps stand if they asked nothing, or if only they could be replayed as the loop ran them."""
    if torch.compiler.is_compiling() or is_paused() or (entered := _ENTERED.pop(module, None)) is None:
        return
    recording, (call, questions, means, draws) = _WATCHED[module], entered
    if len(recording.questions) == questions or recording.means != means or recording.exit:
        return
    leaves = taken_apart(result)[1]
    if draws == host_states() and not any(type(leaf) in (int, float) for leaf in leaves):
        recording.replace_steps(call, [leaf for leaf in leaves if isinstance(leaf, Tensor)], questions)


def _tensors_from(modes: list[bool], module: nn.Module, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    with _in_modes(module, modes):
        return [leaf for leaf in taken_apart(module(*args, **kwargs))[1] if isinstance(leaf, Tensor)]


@contextmanager
def _in_modes(module: nn.Module, modes: list[bool]) -> Iterator[None]:
    """Nothing that the block leaves in the module's attributes lasts."""
    with no_pass():
        state, before = PythonState(module.modules()), [part.training for part in module.modules()]
    try:
        for part, is_training in zip(module.modules(), modes, strict=True):
            part.training = is_training
        yield
    finally:
        with no_pass():
            state.restore()
        for part, was_training in zip(module.modules(), before, strict=True):
            part.training = was_training
