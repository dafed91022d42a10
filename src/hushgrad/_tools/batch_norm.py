"""Replacing BatchNorm, which mixes examples, with GroupNorm, which does not."""

import copy
import itertools
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hushgrad._core.errors import SettingError, check_count

_Model = TypeVar("_Model", bound=nn.Module)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_BatchNorm: TypeAlias = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
# Each order of a subclass's layers is tried, so there must be few.
_MOST_LAYERS = 5


class _ThenLayers(nn.Module):
    """A normalisation that is followed by its children, in their order."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input)
        for layer in self.children():
            output = layer(output)
        return output


class GroupNormAct(_ThenLayers, nn.GroupNorm):
    """GroupNorm, then the activation or dropout that a subclass of BatchNorm held."""


class NarrowGroupNorm(nn.GroupNorm):
    """GroupNorm with one channel in each group. It takes them all as one group where an input has no positions.

    A group would be one number there, and always come out as zero. Any children follow, in their order.
    """

    def forward(self, input: Tensor) -> Tensor:
        # A sequence of length 1 must be treated as it is among longer ones.
        is_flat = input.dim() != 3 and max([1] + list(input.shape[2:])) == 1  # noqa: RUF005
        output = F.group_norm(input, 1 if is_flat else self.num_groups, self.weight, self.bias, self.eps)
        for layer in self.children():
            output = layer(output)
        return output


class InstanceNormAct1d(_ThenLayers, nn.InstanceNorm1d):
    """InstanceNorm1d, then the layers that a subclass of BatchNorm held."""


class InstanceNormAct2d(_ThenLayers, nn.InstanceNorm2d):
    """InstanceNorm2d, then the layers that a subclass of BatchNorm held."""


class InstanceNormAct3d(_ThenLayers, nn.InstanceNorm3d):
    """InstanceNorm3d, then the layers that a subclass of BatchNorm held."""


_WITH_LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    kind.__bases__[1]: kind
    for kind in (GroupNormAct, InstanceNormAct1d, InstanceNormAct2d, InstanceNormAct3d)
}


def replace_batch_norm(model: _Model, max_groups: int = 32) -> _Model:
    """Put a GroupNorm in place of each BatchNorm layer within `model`, and return `model`.

    Call it before sharding the model or building its optimizer. A new layer takes over the old one's scale
    and shift, but not its running statistics, so a pretrained model computes something else and needs
    tuning. It has as many groups as divide its channels, up to `max_groups`, with at least two channels
    in each: a group of one number would always be normalised to zero. A subclass that goes on to apply an
    activation or dropout, as timm's do, keeps those layers. One that does anything else is refused.
    """
    max_groups = check_count("max_groups", max_groups)
    if isinstance(model, BATCH_NORMS):
        raise SettingError(
            "The model is itself a BatchNorm layer. Wrap it in nn.Sequential, or use nn.GroupNorm."
        )
    places = [(n, m) for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, BATCH_NORMS)]
    replacements = {old: with_layers_of(old, name, _group_norm(old, max_groups)) for name, old in places}
    for name, old in places:
        model.set_submodule(name, replacements[old])
    return model


def _group_norm(old: _BatchNorm, max_groups: int) -> nn.GroupNorm:
    channels = old.num_features
    groups = max((n for n in range(1, min(max_groups, channels // 2) + 1) if channels % n == 0), default=1)
    new = nn.GroupNorm(groups, channels, old.eps, old.affine)
    new.weight, new.bias = old.weight, old.bias
    return new.train(old.training)


def with_layers_of(old: _BatchNorm, name: str, new: nn.Module) -> nn.Module:
    """`new`, followed by the layers that `old` applies after it has normalised."""
    layers = dict(old.named_children())
    if (
        not layers
        and "forward" not in vars(old)
        and any(type(old).forward is kind.forward for kind in BATCH_NORMS)
    ):
        return new
    # A parameter of the subclass's own may have no effect yet, and would still be lost.
    weights = {key for key, _ in old.named_parameters(recurse=False)} - {"weight", "bias"}
    orders = itertools.permutations(layers) if len(layers) <= _MOST_LAYERS and not weights else ()
    if (order := next((tried for tried in orders if _is_followed_by(old, tried)), None)) is None:
        raise SettingError(
            f"{type(old).__name__} {name!r} does not just normalise and then apply each layer that it holds, so a "
            "part of it would be lost. Replace it yourself, with nn.GroupNorm in place of its normalisation."
        )
    if order:
        new.__class__ = _WITH_LAYERS.get(type(new), type(new))
    for key in order:
        new.add_module(key, layers[key])
    return new


class _MarkedNormalisation(TorchFunctionMode):
    """Puts `_marked` in the place of `batch_norm`, so that what comes before and after it can be told apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.batch_norm, torch.batch_norm):
            return _marked(args[0] if args else kwargs["input"])
        return func(*args, **(kwargs or {}))


def _marked(x: Tensor) -> Tensor:
    """A made-up normalisation that tells the examples and the channels from each other, and from other dimensions."""
    return 1.5 * x.roll(1, 0) - 0.5 * x.roll(1, 1) + 0.25


def _is_followed_by(old: _BatchNorm, order: tuple[str, ...]) -> bool:
    """Whether a copy of `old`, on a made-up input, normalises and then applies these layers, in both modes."""
    twin, cpu = copy.deepcopy(old), torch.device("cpu")
    if any(tensor.is_meta for tensor in twin.state_dict().values()):
        for tensor in twin.to_empty(device=cpu).state_dict().values():
            tensor.fill_(1)
    twin.to(cpu, torch.float64)
    ranks = {
        nn.BatchNorm1d: (2, 3),
        nn.BatchNorm2d: (4,),
        nn.BatchNorm3d: (5,),
        nn.SyncBatchNorm: (2, 3, 4, 5),
    }
    verdicts = []
    for rank, training in itertools.product(
        next(ranks[k] for k in ranks if isinstance(old, k)), (True, False)
    ):
        shape = 3, old.num_features, *[8] * (rank - 2)
        x = (
            torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device=cpu)
            * 4
        )
        twin.train(training)
        if isinstance(twin, nn.SyncBatchNorm):
            twin.training = False  # or it would wait for the other processes
        try:
            # Each block puts the generator back, so both meet the same dropout.
            with torch.no_grad(), torch.random.fork_rng([]), _MarkedNormalisation():
                found = twin.forward(x.clone())
            with torch.no_grad(), torch.random.fork_rng([]):
                wanted = nn.Sequential(*map(twin.get_submodule, order))(_marked(x))
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError):
            continue  # it may take inputs of one rank only
        verdicts.append(
            isinstance(found, Tensor)
            and found.shape == wanted.shape
            and torch.allclose(found, wanted, atol=1e-4)
        )
    return bool(verdicts) and all(verdicts)
