"""One parameter's state: how it starts, and how a saved one is taken in.

It holds `step` (an int), `exp_avg` and `exp_avg_sq`, and by the settings `master_param` and `noise_variance`
(a float). Its tensors are laid out and sharded like the parameter.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hushgrad._core.errors import SettingError
from hushgrad._optim.settings import MOMENT_DTYPES, Settings, read_settings

FORMAT = 1
MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "master_param"
VARIANCE = "noise_variance"
# These choose among torch's implementations, and mean nothing here.
_FOREIGN = ("amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable")


class SavedGroup(dict[str, Any]):
    """A group within a state dict. It repeats `adam_w_mode` under the name that torch's Adam reads."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group, decoupled_weight_decay=bool(group["adam_w_mode"]))

    def items(self) -> Any:
        """Leave out the repeat: torch.distributed.checkpoint requires each of these, and older files lack it."""
        return {key: self[key] for key in self if key != "decoupled_weight_decay"}.items()

    def __reduce__(self) -> tuple[Any, ...]:
        """A file or a copy holds all keys, in a class that `weights_only` accepts."""
        return OrderedDict, (), None, None, iter(super().items())


def check_parameter(param: Tensor) -> None:
    if param.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        raise SettingError(
            f"A parameter is {param.dtype}. FusedAdam updates fp64, fp32, bf16 and fp16: leave it out."
        )
    if param.layout != torch.strided:
        raise SettingError(f"A parameter is {param.layout}. Make it dense, or leave it out.")


def conformed(state: dict[str, Any], param: Tensor, settings: Settings) -> dict[str, Any]:
    """`state` itself if it is what `settings` call for, or else a new dict that is."""
    param_dtype = param.dtype
    dtypes = (param_dtype, param_dtype) if param_dtype is torch.float64 else settings.moment_dtypes
    wants_master = settings.master_weights and param_dtype.itemsize == 2
    if (
        state
        and (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == dtypes
        and (MASTER in state) == wants_master
        and (not wants_master or state[MASTER].dtype is torch.float32)
        and (VARIANCE in state) == settings.noise_correction
    ):
        return state

    check_parameter(param)
    result = {"step": 0} | {key: value for key, value in state.items() if key not in (MASTER, VARIANCE)}
    for name, dtype in zip(MOMENTS, dtypes, strict=True):
        result[name] = state[name].to(dtype) if state else torch.zeros_like(param, dtype=dtype)
    if wants_master:
        result[MASTER] = state.get(MASTER, param).detach().float()
    if settings.noise_correction:
        result[VARIANCE] = float(state.get(VARIANCE, 0.0))
    return result


def adopt(
    saved: Mapping[str, Any], current: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, Any]], dict[Tensor, dict[str, Any]]]:
    """The groups, and each parameter's state, that a state dict gives an optimizer with the `current` groups."""
    sizes = [[len(group["params"]) for group in each] for each in (saved["param_groups"], current)]
    if sizes[0] != sizes[1]:
        raise SettingError(
            f"The saved groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}. "
            "Build it with the same groups."
        )
    groups, states = [], {}
    for old, present in zip(saved["param_groups"], current, strict=True):
        groups.append(_adopt_group(old, present))
        settings = read_settings(groups[-1], scheduled=True)
        for index, param in zip(old["params"], present["params"], strict=True):
            # torch.distributed.checkpoint fills tensors in place, but files numbers under the index as a string.
            if state := {**saved["state"].get(index, {}), **saved["state"].get(str(index), {})}:
                states[param] = _adopt_state(state, old.get("step"), param, settings)
    return groups, states


def _adopt_group(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """A group saved by FusedAdam, torch or DeepSpeed. What it does not say stays as in `current`."""
    if saved.get("format", FORMAT) != FORMAT:
        raise SettingError(
            f"The saved state has format {saved['format']}, and this hushgrad reads {FORMAT}. Upgrade it."
        )
    if "betas" not in saved:
        raise SettingError("The saved optimizer has no betas, so it is not an Adam. Start from a new state.")
    replaced = MOMENT_DTYPES if "state_dtype" in saved else ()
    group = {key: value for key, value in current.items() if key not in replaced} | dict(saved)
    decoupled = group.pop("decoupled_weight_decay", None)
    # torch's Adam keeps the keys of a group that it has loaded from this class, and follows only its own.
    if decoupled is not None and ("amsgrad" in saved or "adam_w_mode" not in saved):
        group |= {"adam_w_mode": decoupled, "bias_correction": True}
    read_settings(group, scheduled=True)
    return {key: value for key, value in group.items() if key not in (*_FOREIGN, "step")}


def _adopt_state(saved: Mapping[str, Any], step: Any, param: Tensor, settings: Settings) -> dict[str, Any]:
    """A copy of `saved` beside `param`. `step` is the group's count, for optimizers that keep it there."""
    step = saved.get("step", step)
    if step is None or not float(step) >= 0 or any(name not in saved for name in MOMENTS):
        raise SettingError(
            f"A saved state holds {sorted(saved)}, but Adam's has exp_avg, exp_avg_sq and a step of at least "
            "0. Load the state of an Adam or AdamW."
        )
    state = {**saved, "step": int(step)}
    for name in (*MOMENTS, MASTER):
        if (tensor := saved.get(name)) is None:
            continue
        if tensor.shape != param.shape or hasattr(tensor, "placements") != hasattr(param, "placements"):
            raise SettingError(
                f"A saved {name} is a {type(tensor).__name__} of shape {tuple(tensor.shape)}, and its "
                f"parameter a {type(param).__name__} of shape {tuple(param.shape)}. Load the state of the "
                "same model, through torch.distributed.checkpoint if it is sharded."
            )
        state[name] = torch.empty_like(param, dtype=tensor.dtype).copy_(tensor.detach())
    return conformed(state, param, settings)
