"""Sharding a model with FSDP2. Calling `fully_shard` yourself serves as well."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

__all__ = ["FSDP2Wrapper"]

_LISTS = (nn.ModuleList, nn.ModuleDict)


def FSDP2Wrapper(
    model: nn.Module,
    *,
    mp_policy: MixedPrecisionPolicy | None = None,
    opacus_high_precision_layers: Sequence[type[nn.Module]] | type[nn.Module] = (),
) -> nn.Module:
    """Shard `model` in place: each member of a ModuleList or Sequential by itself, and the rest together.

    Layers of the types `opacus_high_precision_layers` compute in torch's default dtype, whatever `mp_policy`.
    """
    policy = mp_policy or MixedPrecisionPolicy()
    given = opacus_high_precision_layers
    kinds = (given,) if isinstance(given, type) else tuple(given)
    precise = MixedPrecisionPolicy(param_dtype=torch.get_default_dtype(), output_dtype=policy.param_dtype)
    uses = _uses(model)
    units = {layer: precise for layer in model.modules() if isinstance(layer, kinds)}
    units |= {block: policy for block in _blocks(model) if block not in units}
    for unit, unit_policy in units.items():
        unit_uses = _uses(unit)
        # A weight that is tied to one outside the unit has to stay with the whole.
        if unit is not model and unit_uses and all(uses[key] == count for key, count in unit_uses.items()):
            fully_shard(unit, mp_policy=unit_policy)
            uses = _uses(model)
    fully_shard(model, mp_policy=policy)
    return model


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, _LISTS):
            yield child
        else:
            yield from _blocks(child)
