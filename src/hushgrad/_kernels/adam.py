"""Turns Adam updates on tensors of any memory layout into flat tasks."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hushgrad._core.errors import HushgradError
from hushgrad._kernels import dispatch
from hushgrad._kernels.formulas import Coefficients
from hushgrad._kernels.noise import add_noise, check_range
from hushgrad._kernels.tasks import MASTER, Kind, Noise, Task


class AdamBatch:
    """Updates that run together. `add` checks one and changes no weight or moment; `run` applies them all."""

    def __init__(self) -> None:
        # By (device or None for the CPU, the draws for each element, each tensor's dtype).
        self._tasks: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
        self._updated: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def add(
        self, held: list[Tensor], grad: Tensor, scale: float, noise: Noise | None, coefficients: Coefficients
    ) -> None:
        """Queue an update by (grad + std·z)·scale. With `noise`, `grad` may be overwritten.

        `held` is the parameter, its two moments and perhaps its fp32 master copy, as plain tensors. `grad`
        has their shape, and is dense or a sparse COO tensor of rows.
        """
        param = held[0]
        size, contiguous, sparse = param.numel(), param.is_contiguous(), grad.is_sparse
        # To fetch, compare and hash a device is slow, and this runs for every parameter of every step.
        device = None if param.is_cpu else param.device
        tensors = [grad, *held]
        # The kernels trust raw addresses, so this is all that stands between a mistake and a stray write.
        for tensor in tensors:
            if tensor is param:
                continue
            if tensor.numel() != size or not (tensor.is_cpu if device is None else tensor.device == device):
                raise HushgradError(
                    f"A parameter of shape {tuple(param.shape)} on {param.device} has a gradient or state of "
                    f"shape {tuple(tensor.shape)} on {tensor.device}. Build the optimizer after moving or "
                    "resizing the model."
                )
            if not tensor.is_contiguous() and not tensor.is_sparse:
                contiguous = False
        if size == 0:
            return
        self._updated.append(param)
        if noise is not None:
            check_range(noise, size)
            noise = noise if noise.std > 0 else None

        rows = None
        if sparse and contiguous and grad.sparse_dim() == 1:
            grad = grad.coalesce()
            rows = grad.indices()[0].contiguous()
            values = grad.values().reshape(len(rows), size // len(param)).contiguous()
            if not len(rows):
                # An empty tensor has no address, so one row of zeros stands for none.
                rows, values = rows.new_zeros(1), values.new_zeros(1, values.shape[1])
            tensors[0] = values
        elif sparse or not contiguous:
            grad = grad.to_dense()
            if noise is not None:
                # Noise follows the logical order and the update the order in memory, so they run apart.
                grad = grad.contiguous()
                add_noise([grad], [noise])
                noise, scale = None, 1.0
            tensors = self._flatten(held, grad)

        g, p, m, v = tensors[:4]
        addresses = [g.data_ptr(), p.data_ptr(), m.data_ptr(), v.data_ptr()]
        key: tuple[Any, ...] = (device, noise.draws if noise else 0, g.dtype, p.dtype, m.dtype, v.dtype)
        if len(tensors) > MASTER:
            addresses.append(tensors[MASTER].data_ptr())
            key += (tensors[MASTER].dtype,)
        if 0 in addresses:
            raise HushgradError(
                f"A parameter on {param.device}, or its gradient, has no memory of its own. "
                "Give FusedAdam materialised plain tensors or DTensors."
            )
        self._tasks[key].append(Task(size, tensors, addresses, scale, noise, coefficients, rows))

    def run(self) -> None:
        dispatch.run(
            {
                (device or torch.device("cpu"), Kind.of(dtypes, draws=draws)): tasks
                for (device, draws, *dtypes), tasks in self._tasks.items()
            }
        )
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        # Autograd can have saved a parameter, but never a moment.
        increment_version(self._updated)

    def _flatten(self, held: list[Tensor], grad: Tensor) -> list[Tensor]:
        """Contiguous views in the order of the parameter's memory, or copies where there are none."""
        param = held[0]
        order = sorted(range(param.ndim), key=param.stride, reverse=True)
        flat = []
        for tensor in held:
            view = tensor.permute(order)
            flat.append(view.contiguous())
            if not view.is_contiguous():
                if any(step == 0 and n > 1 for step, n in zip(view.stride(), view.shape, strict=True)):
                    raise HushgradError(
                        "A parameter is an expanded view, whose elements share memory. Clone it first."
                    )
                self._copies.append((view, flat[-1]))
        return [grad.permute(order).contiguous(), *flat]
