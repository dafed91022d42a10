"""Finding and replacing the layers that would carry data into a model without noise."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from torch import nn

from hushgrad._core.errors import SettingError, check_count
from hushgrad._tools.batch_norm import BATCH_NORMS, NarrowGroupNorm, with_layers_of
from hushgrad.opacus._left_out import refuse_arguments
from hushgrad.opacus.layers import DPGRU, DPLSTM, DPMultiheadAttention

__all__ = [
    "IllegalModuleConfigurationError",
    "ModuleValidator",
    "NotYetSupportedModuleError",
    "ShouldReplaceModuleError",
    "UnsupportableModuleError",
    "UnsupportedError",
    "UnsupportedModuleError",
    "register_module_fixer",
    "register_module_validator",
]

_log = logging.getLogger(__name__)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_DP_LAYERS: dict[type, type[nn.Module]] = {
    nn.LSTM: DPLSTM,
    nn.GRU: DPGRU,
    nn.MultiheadAttention: DPMultiheadAttention,
}
_INSTANCE_NORMS = {
    nn.BatchNorm1d: nn.InstanceNorm1d,
    nn.BatchNorm2d: nn.InstanceNorm2d,
    nn.BatchNorm3d: nn.InstanceNorm3d,
}
_KNOWN_LAYERS = (*BATCH_NORMS, *_INSTANCE_NORMS.values(), *_DP_LAYERS)
_FIX = "Call ModuleValidator.fix(module) before you build the optimizer"


class UnsupportedError(SettingError):
    """Something that private training cannot cover."""


class UnsupportedModuleError(UnsupportedError):
    """A layer that it cannot cover."""


class ShouldReplaceModuleError(UnsupportedModuleError):
    """A layer that `ModuleValidator.fix` replaces."""


class IllegalModuleConfigurationError(UnsupportedModuleError):
    """A layer that needs other settings."""


class UnsupportableModuleError(UnsupportedModuleError):
    """For your own validators: a layer that can never be private."""


class NotYetSupportedModuleError(UnsupportedModuleError):
    """For your own validators: a layer that could be."""


def _validate_layer(layer: nn.Module, name: str = "") -> list[Exception]:
    """The built-in validator."""
    if (fault := _fault(layer)) is None:
        return []
    kind = ShouldReplaceModuleError if isinstance(layer, BATCH_NORMS) else IllegalModuleConfigurationError
    return [kind(f"{type(layer).__name__} {name!r} {fault}.")]


def _fix_layer(
    layer: nn.Module, *, num_groups: int | None = None, replace_bn_with_in: bool = False, **for_others: Any
) -> nn.Module:
    """The built-in fixer. It leaves `layer` as it is, and returns it if there is nothing to fix."""
    _check_options(num_groups, replace_bn_with_in)
    return _fixed("", copy.deepcopy(layer), num_groups, replace_bn_with_in) if _needs_fix(layer) else layer


class ModuleValidator:
    """Finds and replaces layers that cannot train privately. The step refuses the same faults, however written."""

    # By the layer's exact class. Your validator adds to the built-in checks, and your fixer replaces the built-in one.
    VALIDATORS: ClassVar[dict[type, Callable[..., Any]]] = dict.fromkeys(_KNOWN_LAYERS, _validate_layer)
    FIXERS: ClassVar[dict[type, Callable[..., Any]]] = dict.fromkeys(_KNOWN_LAYERS, _fix_layer)

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[Exception]:
        """One error for each faulty layer. With `strict`, raise if there is any."""
        errors: list[Exception] = []
        for name, layer in module.named_modules():
            errors += _validate_layer(layer, name)
            validator = cls.VALIDATORS.get(type(layer), _validate_layer)
            if validator is not _validate_layer and _trains(layer):
                errors += validator(layer) or ()
        if strict and errors:
            more = f" {len(errors) - 1} more layers are refused." if len(errors) > 1 else ""
            raise UnsupportedModuleError(f"{errors[0]}{more}")
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not cls.validate(module)

    @classmethod
    def fix(
        cls,
        module: nn.Module,
        *,
        num_groups: int | None = None,
        replace_bn_with_in: bool = False,
        **options: Any,
    ) -> nn.Module:
        """A copy in which each BatchNorm is a new GroupNorm, or InstanceNorm, and no statistics are kept.

        A BatchNorm that is frozen and in eval mode stays. `num_groups` defaults to gcd(32, channels). Your own
        fixers are given the keywords that were set. Each replacement is logged at INFO.
        """
        refuse_arguments(options if all(fixer is _fix_layer for fixer in cls.FIXERS.values()) else ())
        given = {"num_groups": num_groups, "replace_bn_with_in": replace_bn_with_in}
        options |= {name: value for name, value in given.items() if value}
        _check_options(num_groups, replace_bn_with_in)
        holder = nn.Sequential(copy.deepcopy(module))
        new: dict[nn.Module, nn.Module] = {}
        # Children come first, since a fixer may take them out of their parent.
        for path, layer in reversed(list(holder.named_modules(remove_duplicate=False))[1:]):
            if layer not in new:
                name, before = path.partition(".")[2], _described(layer)
                fixer: Callable[..., Any] = cls.FIXERS.get(type(layer), _fix_layer)
                if fixer is not _fix_layer and _trains(layer):
                    new[layer] = fixer(layer, **options).to(next(layer.parameters()).device)
                elif _needs_fix(layer):
                    new[layer] = _fixed(name, layer, num_groups, replace_bn_with_in)
                else:
                    continue
                _log.info("Replaced sub_module %r, a %s, with a %s.", name, before, _described(new[layer]))
            holder.set_submodule(path, new[layer])
        return holder[0]

    @classmethod
    def fix_and_validate(
        cls,
        module: nn.Module,
        *,
        num_groups: int | None = None,
        replace_bn_with_in: bool = False,
        **options: Any,
    ) -> nn.Module:
        fixed = cls.fix(module, num_groups=num_groups, replace_bn_with_in=replace_bn_with_in, **options)
        cls.validate(fixed, strict=True)
        return fixed


def register_module_validator(
    target_class_or_classes: type | Sequence[type], validator_class: type[ModuleValidator] = ModuleValidator
) -> Callable[[_Function], _Function]:
    """A decorator for a function from a trainable layer to a list of errors."""
    return _registering(validator_class.VALIDATORS, target_class_or_classes)


def register_module_fixer(
    target_class_or_classes: type | Sequence[type], validator_class: type[ModuleValidator] = ModuleValidator
) -> Callable[[_Function], _Function]:
    """A decorator for a function from a trainable layer to its replacement."""
    return _registering(validator_class.FIXERS, target_class_or_classes)


def _registering(table: dict[type, Any], kinds: type | Sequence[type]) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(kinds if isinstance(kinds, Sequence) else [kinds], function))
        return function

    return register


def _trains(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _fault(layer: nn.Module) -> str | None:
    if isinstance(layer, BATCH_NORMS) and layer.training:
        return f"is in training mode, where it mixes examples. {_FIX}, or keep the layer in eval mode"
    if isinstance(layer, tuple(_INSTANCE_NORMS.values())) and layer.training and layer.track_running_stats:
        return f"keeps running statistics without noise. {_FIX}"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return (
            "has max_norm set, which rescales the rows that the batch reads, without noise. Set max_norm=None"
        )
    return None


def _described(layer: nn.Module) -> str:
    return f"{type(layer).__name__}({layer.extra_repr()})"


def _check_options(num_groups: int | None, by_instance: bool) -> None:
    if num_groups is not None and by_instance:
        raise SettingError("num_groups has no effect with replace_bn_with_in=True. Give one of them.")


def _needs_fix(layer: nn.Module) -> bool:
    if isinstance(layer, BATCH_NORMS):
        return layer.training or _trains(layer)
    if isinstance(layer, tuple(_INSTANCE_NORMS.values())):
        return bool(layer.track_running_stats) or layer.running_mean is not None
    return type(layer) in _DP_LAYERS and _trains(layer)


def _fixed(name: str, layer: nn.Module, num_groups: int | None, by_instance: bool) -> nn.Module:
    """The fixed layer. Any but a BatchNorm is changed in place, so that its weights stay tied."""
    if isinstance(layer, BATCH_NORMS):
        plain = _replacement(name, layer, num_groups, by_instance)
        try:
            return with_layers_of(layer, name, plain)
        except SettingError as error:
            raise UnsupportedModuleError(str(error)) from None
    if type(layer) in _DP_LAYERS:
        # Opacus's checkpoints then fit the private module, and the model's own keys stay as they are.
        layer.__class__, vars(layer)["_opacus_prefix"] = _DP_LAYERS[type(layer)], "_module."
    else:
        vars(layer)["track_running_stats"] = False
        for buffer in ("running_mean", "running_var", "num_batches_tracked"):
            setattr(layer, buffer, None)
    return layer


def _replacement(
    name: str,
    old: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm,
    num_groups: int | None,
    by_instance: bool,
) -> nn.Module:
    channels = old.num_features
    if by_instance:
        kind = next((kind for known, kind in _INSTANCE_NORMS.items() if isinstance(old, known)), None)
        if kind is None:
            raise UnsupportedModuleError(f"No InstanceNorm matches {name!r}. Drop replace_bn_with_in.")
        return kind(channels).train(old.training)
    groups = math.gcd(32, channels) if num_groups is None else check_count("num_groups", num_groups)
    if channels % groups:
        raise SettingError(
            f"num_groups={groups} does not divide the {channels} channels of {name!r}. Give a divisor."
        )
    width = channels // groups if groups < channels else channels  # of a group, on an input without positions
    if width <= 2 and isinstance(old, nn.BatchNorm1d):
        warnings.warn(
            f"On inputs of [batch, {channels}], the GroupNorm for {name!r} has groups of {width}, and passes on no "
            "more than which number is the larger. Give num_groups=1, or for so few channels drop the layer.",
            stacklevel=4,
        )
    norm = nn.GroupNorm if groups < channels else NarrowGroupNorm
    new = norm(groups, channels, affine=old.affine).train(old.training)
    return new.to(old.weight).requires_grad_(old.weight.requires_grad) if old.affine else new
