"""Which products a pass uses: a device's own, or those that a graph can hold."""

import torch

from hushgrad._kernels.dispatch import kernels_for
from hushgrad._kernels.products.plain import TorchProducts
from hushgrad._torch.private import is_tracing


def products_for(device: torch.device) -> TorchProducts:
    if is_tracing():
        from hushgrad._kernels.traced import TracedProducts

        return TracedProducts()
    return kernels_for(device).products()
