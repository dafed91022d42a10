"""The products that a compiled pass makes within its graph. They are the backend's own, so they round as ever."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hushgrad._kernels.dispatch import kernels_for
from hushgrad._kernels.products.plain import TorchProducts
from hushgrad._kernels.products.windows import Geometry, Windows
from hushgrad._torch.precision import product_dtype

# A CUDA graph can hold neither a self-check nor a fall back to plain torch.
_OPTIONS = {"mutates_args": (), "tags": [torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe]}


class TracedProducts(TorchProducts):
    """The products as operators that a graph can hold. Norm layers are left to the compiler, which fuses them."""

    def example_products(self, left: Tensor, right: Tensor, narrow: bool = False) -> Tensor:
        return _example_products(left, right, narrow)  # type: ignore[no-any-return]

    def uses_tf32(self, left: Tensor, right: Tensor | Windows) -> bool:
        return _products(left).uses_tf32(left, right)

    def convolution_gradients(self, left: Tensor, right: Windows, groups: int, narrow: bool) -> Tensor:
        kernel, strides, dilations, padding, positions = right.geometry
        sizes = [*kernel, *strides, *dilations, *positions, *(side for sides in padding for side in sides)]
        return _convolution_gradients(left, right.images, sizes, groups, narrow)  # type: ignore[no-any-return]


def _products(tensor: Tensor) -> TorchProducts:
    return kernels_for(tensor.device).products()


def _windows(images: Tensor, sizes: Sequence[int]) -> Windows:
    dims = images.dim() - 3
    kernel, strides, dilations, positions = (tuple(sizes[n * dims : (n + 1) * dims]) for n in range(4))
    padding = tuple(zip(sizes[4 * dims :: 2], sizes[4 * dims + 1 :: 2], strict=True))
    return Windows(images, Geometry(kernel, strides, dilations, padding, positions))


@torch.library.custom_op("hushgrad::example_products", **_OPTIONS)  # type: ignore[call-overload,untyped-decorator]
def _example_products(left: Tensor, right: Tensor, narrow: bool) -> Tensor:
    return _products(left).example_products(left, right, narrow)


@_example_products.register_fake  # type: ignore[untyped-decorator]
def _(left: Tensor, right: Tensor, narrow: bool) -> Tensor:
    dtype = product_dtype(left, right, narrow=narrow)
    return left.new_empty(left.shape[0], left.shape[2], right.shape[2], dtype=dtype)


@torch.library.custom_op("hushgrad::convolution_gradients", **_OPTIONS)  # type: ignore[call-overload,untyped-decorator]
def _convolution_gradients(
    left: Tensor, images: Tensor, sizes: list[int], groups: int, narrow: bool
) -> Tensor:
    return _products(left).convolution_gradients(left, _windows(images, sizes), groups, narrow).contiguous()


@_convolution_gradients.register_fake  # type: ignore[untyped-decorator]
def _(left: Tensor, images: Tensor, sizes: list[int], groups: int, narrow: bool) -> Tensor:
    shape = left.shape[0], left.shape[2], images.shape[2] // groups, _windows(images, sizes).taps
    return left.new_empty(shape, dtype=product_dtype(left, images, narrow=narrow))
