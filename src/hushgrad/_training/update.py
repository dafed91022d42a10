"""The optimizer's side of a step: it must hold the right parameters, and sees noised gradients only."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._kernels import add_noise
from hushgrad._optim import FusedAdam, PendingNoise, Update
from hushgrad._torch.private import has_accumulation_hook
from hushgrad._torch.shards import is_dtensor, like, local

NOTHING_TRAINS = "The model has no trainable parameter. Set requires_grad on those that should train."


class PlainUpdate(Update):
    """Adds the noise and takes the optimizer's step. `.grad` never holds a sum without its noise."""

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self._optimizer = optimizer
        self.prepare(parameters)

    def prepare(self, parameters: Mapping[str, nn.Parameter]) -> None:
        check_optimizer(self._optimizer, parameters)

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        optimizer = optimizer or self._optimizer
        if isinstance(optimizer, FusedAdam):
            with optimizer._releasing(pending):
                optimizer.step()
            return
        for parameter, (total, _) in self.stash(pending).items():
            shard = local(parameter) if is_dtensor(parameter) else parameter
            gradient = total.to(parameter.grad_dtype or shard.dtype)
            if not shard.is_contiguous():  # fused optimizers walk both in the same order of memory
                gradient = torch.empty_like(shard, dtype=gradient.dtype).copy_(gradient)
            parameter.grad = like(parameter, gradient)
        optimizer.step()

    def stash(self, pending: PendingNoise) -> PendingNoise:
        """Add the noise and divide now, and return the sums with neither left to do."""
        pending = {parameter: (total.to_dense(), noise) for parameter, (total, noise) in pending.items()}
        due = [(total, noise) for total, noise in pending.values() if (noise.std, noise.divisor) != (0, 1)]
        add_noise([total for total, _ in due], [noise for _, noise in due])
        return {
            parameter: (total, replace(noise, std=0.0, divisor=1.0, carried_variance=noise.variance))
            for parameter, (total, noise) in pending.items()
        }


class ReplicaGuard(Update):
    """Refuses to go on once `inner` has failed on one of several ranks, whose weights then differ."""

    def __init__(self, inner: Update, ranks: int) -> None:
        super().__init__(inner)
        self._has_peers = ranks > 1
        self.diverged = False

    def require_aligned(self) -> None:
        if self.diverged:
            raise HushgradError(
                "An update failed on this rank, so its weights no longer match the others'. Load a checkpoint."
            )

    def prepare(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.require_aligned()
        super().prepare(parameters)

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        before, self.diverged = self.diverged, self._has_peers
        super().apply(pending, optimizer)
        self.diverged = before


def check_optimizer(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> None:
    if not isinstance(optimizer, Optimizer):
        raise SettingError(f"optimizer is a {type(optimizer).__name__}. Give a torch.optim.Optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise SettingError(
            f"{type(optimizer).__name__} needs more than one dense, noised gradient for each step: the loss, or "
            "the rows that the batch touched. Use another optimizer, such as hushgrad.FusedAdam."
        )
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not held <= {id(parameter) for parameter in parameters.values()}:
        raise SettingError(
            "The optimizer holds parameters that are not the model's. Build it from model.parameters(), after "
            "any sharding or replacing of layers, and make a learned part of the loss a part of the model."
        )
    trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    if not trainable:
        raise SettingError(NOTHING_TRAINS)
    for name, parameter in trainable.items():
        if id(parameter) not in held:
            raise SettingError(
                f"The optimizer does not hold the trainable parameter {name!r}. Add it to the optimizer, or "
                "freeze it with requires_grad_(False)."
            )
        if nn.parameter.is_lazy(parameter):
            raise SettingError(
                f"Parameter {name!r} is not initialised. Run the model once on a public input."
            )
        if parameter.is_complex():
            raise SettingError(
                f"Parameter {name!r} is complex. Store it as real, and use torch.view_as_complex."
            )
        if has_accumulation_hook(parameter):
            raise SettingError(
                f"Parameter {name!r} has a post-accumulate-grad hook, which would see gradients before they are "
                "clipped and noised. Remove the hook."
            )
