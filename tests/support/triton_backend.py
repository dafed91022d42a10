"""The GPU's norms and sums, on a GPU or in Triton's interpreter, with their launches counted."""

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch

from hushgrad._kernels import cpu, dispatch, products_for
from hushgrad._torch.precision import exact_fp32

ARITHMETICS = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}


@dataclass
class Backend:
    device: str
    undo: contextlib.ExitStack
    launches: Counter = field(default_factory=Counter)  # less those of self-checks
    is_checking: bool = False

    def use(self, arithmetic):
        """Allow TF32 or forbid it, by torch's own flag, and return the dtype."""
        flags = torch.backends.flags(fp32_precision="tf32") if arithmetic == "tf32" else exact_fp32()
        self.undo.enter_context(flags)
        return ARITHMETICS[arithmetic]

    def products(self):
        return products_for(torch.empty(0, device=self.device).device)


@contextlib.contextmanager
def new_kernels(backend=None):
    """As in a new process, no kernel has been checked yet. A `backend` is the tuned one of every device."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(dispatch, "_kernels", functools.cache(dispatch.Kernels)))
        if backend:
            undo.enter_context(mock.patch.object(dispatch, "tuned_backend", lambda device_type: backend))
        yield


@contextlib.contextmanager
def triton_backend(device="cpu"):
    from hushgrad._kernels import cuda
    from hushgrad._kernels.cuda import launching, tensor_cores

    real, self_check = launching.launch, tensor_cores.TritonProducts._try

    def uncounted(*args):
        with mock.patch.object(backend, "is_checking", True):
            self_check(*args)

    def launch(kernel, *args, **options):
        backend.launches[kernel.__name__] += not backend.is_checking
        with np.errstate(all="ignore"):  # the interpreter computes in NumPy, also on values that are masked
            real(kernel, *args, **options)

    with contextlib.ExitStack() as undo:
        backend = Backend(device, undo)
        undo.enter_context(mock.patch.object(cpu, "products", cuda.products))
        undo.enter_context(mock.patch.object(launching, "launch", launch))
        undo.enter_context(mock.patch.object(tensor_cores.TritonProducts, "_try", uncounted))
        # The tests' sequences are short, and must still reach every kernel.
        undo.enter_context(mock.patch.object(tensor_cores, "_FEW_TOKENS", 2))
        yield backend
