"""The ledger within the optimizer's state, so that whatever saves and resumes a run keeps its ε.

It is one string in the first parameter group. Every optimizer keeps a group's keys when it loads, also before it is
private, and so does torch.distributed.checkpoint, which drops any other key.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hushgrad._checkpoint import CheckpointError
from hushgrad._clipping import AdaptiveClipping
from hushgrad._errors import SettingError, check_number
from hushgrad._training import Step
from hushgrad.opacus._accountant import Accountant, read_state

FORMAT = 2
_LEDGER, _BOUND = "privacy_ledger", "adaptive_max_grad_norm"
_NO_LEDGER = (
    "The optimizer's state does not say what its steps have spent, so ε starts from 0. If they were on the same data, "
    "load the accountant's state too, or assign to accountant.history."
)
# An optimizer may be made private again, and then carries the latest engine's ledger.
_HOOKS: WeakKeyDictionary[Optimizer, list[RemovableHandle]] = WeakKeyDictionary()


def with_ledger(state: Mapping[str, Any], accountant: Accountant) -> dict[str, Any]:
    """An optimizer's `state` that holds the accountant's ledger, in place of any other."""
    first, *others = state["param_groups"]
    record = json.dumps({"format": FORMAT, **accountant.state_dict()})
    return {**state, "param_groups": [{**first, _LEDGER: record}, *others]}


def take_over(optimizer: Optimizer, accountant: Accountant) -> None:
    """Count the steps of a state that `optimizer` has loaded."""
    if (record := optimizer.param_groups[0].get(_LEDGER)) is not None:
        accountant._include(_read(record))
        del optimizer.param_groups[0][_LEDGER]


def carry_ledger(optimizer: Optimizer, accountant: Accountant, step: Step) -> None:
    """The hooks are on the original optimizer, since a framework may save that one."""
    is_adaptive, bounds = isinstance(step.clipping, AdaptiveClipping), list[float]()

    def on_save(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        return with_ledger(state, accountant) | ({_BOUND: step.bound} if is_adaptive else {})

    def before_load(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        bounds[:] = [check_number(_BOUND, state.get(_BOUND, step.bound))]
        if records := [group[_LEDGER] for group in state["param_groups"][:1] if _LEDGER in group]:
            _read(*records)
        elif not accountant.history:
            warnings.warn(_NO_LEDGER, stacklevel=2)
        return {key: value for key, value in state.items() if key != _BOUND}

    def after_load(optimizer: Optimizer) -> None:
        take_over(optimizer, accountant)
        if is_adaptive:
            step.bound = bounds.pop()

    for hook in _HOOKS.pop(optimizer, ()):
        hook.remove()
    _HOOKS[optimizer] = [
        optimizer.register_state_dict_post_hook(on_save),
        optimizer.register_load_state_dict_pre_hook(before_load),
        optimizer.register_load_state_dict_post_hook(after_load),
    ]


def _asking_for_the_stored_ledger(set_up: Callable[..., None]) -> Callable[..., None]:
    """torch.distributed.checkpoint loads just the keys that the receiving state has, and fails for any that is missing.

    An optimizer that is not private yet would thus lose the ledger, and a private one could load no state without it.
    """

    @wraps(set_up)
    def set_up_planner(planner: DefaultLoadPlanner, /, *args: Any, **kwargs: Any) -> None:
        set_up(planner, *args, **kwargs)
        if planner.metadata is None:
            return
        stored, wanted = planner.metadata.state_dict_metadata, planner.state_dict
        for key, path in list(planner.mappings.items()):
            parent, _, name = key.rpartition(".")
            if name == "params" and (own := f"{parent}.{_LEDGER}") in stored and own not in wanted:
                if path[-1] == name:  # the group is a dict of its own
                    wanted[own], planner.mappings[own] = "", (*path[:-1], _LEDGER)
            elif name in (_LEDGER, _BOUND) and key not in stored:
                record = wanted.pop(key)
                if name == _LEDGER and not _read(record)["history"]:
                    warnings.warn(_NO_LEDGER, stacklevel=2)

    return set_up_planner


DefaultLoadPlanner.set_up_planner = _asking_for_the_stored_ledger(DefaultLoadPlanner.set_up_planner)  # type: ignore[method-assign]


def _read(record: Any) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(record)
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
