"""Opacus's wrapper for data parallelism. torch's own DistributedDataParallel serves as well."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hushgrad._core.errors import SettingError
from hushgrad.opacus._module import session_of

__all__ = ["DifferentiallyPrivateDistributedDataParallel"]


class DifferentiallyPrivateDistributedDataParallel(DistributedDataParallel):
    """Gives every process the first one's weights, and leaves the reduction of gradients to the private step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        for session in filter(None, map(session_of, model.modules())):
            if session.ranks.size != self.process_group.size():
                raise SettingError(
                    "model is private already, so each process would train one of its own. Wrap it before "
                    "make_private."
                )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
