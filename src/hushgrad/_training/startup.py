"""The checks with which every run starts, in the trainer or in an integration."""

import warnings
from collections.abc import Mapping

import torch.distributed as dist
from torch import nn

from hushgrad._data import Reader, require_same_order
from hushgrad._distributed import ParallelStrategy
from hushgrad._torch.private import is_compiled


def check_start(
    strategy: ParallelStrategy, model: nn.Module, loss: object, reader: Reader, settings: Mapping[str, object]
) -> None:
    """Refuse unless all ranks have the same `settings`, model and data. Then give their replicas the same weights."""
    shapes = {
        f"parameter {name!r}": list(parameter.shape) for name, parameter in strategy.parameters().items()
    }
    with strategy.ranks.together():
        strategy.ranks.require_same({**settings, **shapes})
        require_same_order(reader, strategy.ranks)
    strategy.align_replicas()
    if not settings.get("compile") and (is_compiled(loss) or any(map(is_compiled, model.modules()))):
        warnings.warn(
            "torch.compile has no effect inside a private step, which runs eagerly to see each operation. "
            "Give PrivateTrainer compile=True instead.",
            stacklevel=3,
        )
    if (
        strategy.ranks.group is None
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size() > 1
    ):
        warnings.warn(
            "The model is neither wrapped in DistributedDataParallel nor sharded, so this process trains alone. "
            "If other ranks train on the same data, their ε values add up.",
            stacklevel=3,
        )
