"""Keeps the ledger in the optimizer's state, so that whatever saves and resumes a run keeps its ε.

It is one string in the first parameter group. Every optimizer keeps a group's keys when it loads, also before it is
private. torch.distributed.checkpoint reads only the keys that the receiving state has, so an optimizer that is not
private yet asks for the ledger with an empty string.
"""

import json
import warnings
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.clipping import AdaptiveClipping
from hushgrad._storage.checkpoint import CheckpointError
from hushgrad._training import Step
from hushgrad.opacus._accountant import Accountant, read_state

FORMAT = 2
_LEDGER, _CLIPPING_NORM = "privacy_ledger", "adaptive_max_grad_norm"
_NO_LEDGER = (
    "The optimizer's state does not say what its steps have spent, so ε starts from 0. If they were on the same data, "
    "load the accountant's state too, or assign to accountant.history."
)
_ARRIVED_WITHOUT_LEDGER = (
    "The optimizer has a state that does not say what its steps have spent, so ε may leave them out. If it is from "
    f'torch.distributed.checkpoint, set optimizer.param_groups[0]["{_LEDGER}"] = "" before you load it. If the steps '
    "were private and that key is not stored, assign them to accountant.history. Steps on public data need nothing."
)
# An optimizer may be made private again, and then carries the latest engine's ledger.
_HOOKS: WeakKeyDictionary[Optimizer, list[RemovableHandle]] = WeakKeyDictionary()


def with_ledger(state: Mapping[str, Any], accountant: Accountant) -> dict[str, Any]:
    """An optimizer's `state` that holds the accountant's ledger, in place of any other."""
    first, *others = state["param_groups"]
    ledger = json.dumps({"format": FORMAT, **accountant.state_dict()})
    return {**state, "param_groups": [{**first, _LEDGER: ledger}, *others]}


def take_over(optimizer: Optimizer, accountant: Accountant) -> None:
    """Count the steps of a state that `optimizer` has loaded before `make_private`, or warn that they are unknown."""
    ledger = optimizer.param_groups[0].get(_LEDGER)
    if not (ledger or accountant.history):
        if ledger is not None:
            warnings.warn(_NO_LEDGER, stacklevel=3)
        elif optimizer not in _HOOKS and _has_stepped(optimizer):
            warnings.warn(_ARRIVED_WITHOUT_LEDGER, stacklevel=3)
    _move_ledger(optimizer, accountant)


def _has_stepped(optimizer: Optimizer) -> bool:
    """Some optimizers, such as Adagrad, have a state from the start."""
    return any(
        isinstance(state, Mapping) and state and state.get("step", 1) for state in optimizer.state.values()
    )


def _move_ledger(optimizer: Optimizer, accountant: Accountant) -> None:
    if (ledger := optimizer.param_groups[0].get(_LEDGER, "")) != "":
        accountant._include(_read(ledger))
    optimizer.param_groups[0].pop(_LEDGER, None)


def carry_ledger(optimizer: Optimizer, accountant: Accountant, step: Step) -> None:
    """Make the optimizer's state save and load the ledger, and an adaptive clipping norm.

    The hooks go on the original optimizer, since a framework may save that one.
    """
    is_adaptive, loaded_norms = isinstance(step.clipping, AdaptiveClipping), list[float]()
    given_group: dict[str, Any] | None = None  # of the latest state_dict()
    given_ledger: str | None = None

    def on_save(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        nonlocal given_group, given_ledger
        state = with_ledger(state, accountant)
        given_group = state["param_groups"][0]
        given_ledger = state["param_groups"][0][_LEDGER]
        return state | ({_CLIPPING_NORM: step.clipping_norm} if is_adaptive else {})

    def before_load(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        loaded_norms[:] = [check_number(_CLIPPING_NORM, state.get(_CLIPPING_NORM, step.clipping_norm))]
        group: dict[str, Any] = next(iter(state["param_groups"]), {})
        ledger = group.get(_LEDGER, "")
        # A partial load fills the optimizer's own state in place, and leaves the ledger there if none is stored.
        if ledger != "" and not (group is given_group and ledger is given_ledger):
            _read(ledger)
        elif not accountant.history:
            warnings.warn(_NO_LEDGER, stacklevel=2)
        return {key: value for key, value in state.items() if key != _CLIPPING_NORM}

    def after_load(optimizer: Optimizer) -> None:
        _move_ledger(optimizer, accountant)
        if is_adaptive:
            step.clipping_norm = loaded_norms.pop()

    for hook in _HOOKS.pop(optimizer, ()):
        hook.remove()
    _HOOKS[optimizer] = [
        optimizer.register_state_dict_post_hook(on_save),
        optimizer.register_load_state_dict_pre_hook(before_load),
        optimizer.register_load_state_dict_post_hook(after_load),
    ]


def _read(ledger: Any) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(ledger)
        if state["format"] <= FORMAT:
            read_state(state)
            return state
    except (SettingError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"The {_LEDGER} in the optimizer's state is damaged ({error}). Load another checkpoint."
        ) from error
    raise CheckpointError(
        f"The optimizer's {_LEDGER} has format {state['format']}, and this hushgrad reads up to {FORMAT}. Upgrade it."
    )
