"""Opacus's arguments: their checks, and the clipping rule that they stand for."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.clipping import AdaptiveClipping, Clipping, FixedClipping, PerLayerClipping
from hushgrad.opacus._left_out import NO_GRAD_SAMPLE, TENSOR_PARALLEL, refuse_arguments

GHOST_MODES = ("ghost", "ghost_fsdp")
_ADAPTIVE = {
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "min_clipbound": 1.0,
    "max_clipbound": 1e8,
    "unclipped_num_std": None,
}


def as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def clipping_rule(
    clipping: str,
    max_grad_norm: Any,
    options: Mapping[str, Any],
    optimizer: Optimizer,
    parameters: Mapping[str, nn.Parameter],
) -> tuple[Clipping, float | None]:
    """The rule, and its first clipping norm unless the rule sets that. `options` are make_private's other keywords."""
    if clipping not in ("flat", "per_layer", "adaptive"):
        raise SettingError(f'clipping is {clipping!r}. Give "flat", "per_layer" or "adaptive".')
    refuse_arguments(name for name in options if name not in _ADAPTIVE)
    for name in options:
        if clipping != "adaptive":
            raise SettingError(
                f'{name} has no effect with clipping={clipping!r}. Drop it, or give "adaptive".'
            )
    if clipping == "per_layer":
        return _per_layer(max_grad_norm, optimizer, parameters), None
    clipping_norm = check_number("max_grad_norm", as_number(max_grad_norm))
    if clipping == "flat":
        return FixedClipping(clipping_norm), clipping_norm
    return _adaptive(clipping_norm, {**_ADAPTIVE, **options}), clipping_norm


def _per_layer(clipping_norms: Any, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> Clipping:
    names = {id(parameter): name for name, parameter in parameters.items()}
    held = [names[id(p)] for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    clipping_norms = clipping_norms.tolist() if hasattr(clipping_norms, "tolist") else clipping_norms
    if not isinstance(clipping_norms, list | tuple) or len(clipping_norms) != len(held):
        raise SettingError(
            f'With clipping="per_layer", give max_grad_norm as a list of {len(held)} norms: one for each '
            "trainable parameter, in the optimizer's order."
        )
    checked = [
        check_number(f"max_grad_norm[{i}]", as_number(clipping_norm))
        for i, clipping_norm in enumerate(clipping_norms)
    ]
    return PerLayerClipping(dict(zip(held, checked, strict=True)))


def _adaptive(clipping_norm: float, given: Mapping[str, Any]) -> Clipping:
    def number(name: str, **limits: Any) -> float:
        return check_number(name, given[name], **limits)

    floor = number("min_clipbound")
    ceiling = number("max_clipbound", low=floor, closed=True)
    return AdaptiveClipping(
        # The first step clips to max_grad_norm even where that lies outside the limits.
        initial_norm=min(max(clipping_norm, floor), ceiling),
        target_quantile=number("target_unclipped_quantile", high=1.0, closed=True),
        learning_rate=number("clipbound_learning_rate", closed=True),
        floor=floor,
        ceiling=ceiling,
        count_noise_std=None
        if given["unclipped_num_std"] is None
        else number("unclipped_num_std", closed=True),
    )


def check_noise(rule: Clipping, noise_multiplier: Any) -> float:
    sigma = check_number("noise_multiplier", as_number(noise_multiplier), closed=True)
    std = rule.count_noise_std if isinstance(rule, AdaptiveClipping) else None
    if sigma and std is not None and std <= sigma / 2:
        raise SettingError(
            f"unclipped_num_std={std:g} would spend the whole budget on the count. Give more than half the "
            f"noise_multiplier of {sigma:g}, or leave it out."
        )
    return sigma


def check_modes(grad_sample_mode: str, loss_reduction: str, poisson_sampling: bool) -> None:
    if grad_sample_mode not in ("hooks", "functorch", "ew", *GHOST_MODES):
        reason = {"no_op": NO_GRAD_SAMPLE, "ghost_tp": TENSOR_PARALLEL}.get(grad_sample_mode, "")
        raise SettingError(
            f'grad_sample_mode={grad_sample_mode!r} is not supported. Give "hooks" or "ghost". {reason}'.strip()
        )
    if loss_reduction not in ("mean", "sum"):
        raise SettingError(f'loss_reduction is {loss_reduction!r}. Give "mean" or "sum".')
    if not poisson_sampling:
        raise SettingError(
            "poisson_sampling=False is not supported: ε holds for Poisson samples, and is far too low for fixed or "
            "shuffled batches. Drop it; BatchMemoryManager bounds the size of a batch in memory."
        )
