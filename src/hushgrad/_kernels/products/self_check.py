"""The self-check of norms and weighted sums, against float64.

A compiler specialises a kernel on its operands' dtypes, sizes, strides and alignment. So each check takes those from
the real operands, and nothing else: the values are made up, for `count` examples. The reference works on one block
of one example at a time, and compares a large matrix through a few random columns, so it needs little memory or time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hushgrad._kernels.guard import WrongResult
from hushgrad._kernels.products.plain import TorchProducts
from hushgrad._kernels.products.windows import Windows
from hushgrad._torch.precision import round_to_tf32

# Half of what the guarantee allows a squared norm. A result in bf16 has fewer digits than that.
_TOLERANCE, _BF16_TOLERANCE = 1e-3, 1e-2
_BLOCK_ELEMENTS = 1 << 23
_PROJECTIONS = 4


class SelfCheck:
    """Each method checks the one of `products` that has its name, and raises `WrongResult`."""

    def __init__(self, products: TorchProducts, device: torch.device, count: int) -> None:
        self._products, self._device, self._count = products, device, count
        self._generator = torch.Generator(device).manual_seed(0)

    def gram_sums(self, left: Tensor, right: Tensor | Windows) -> None:
        left, right = self._examples(left), self._factor(right)
        expected = [_squared_norm_and_reach(*factors) for factors in self._each(left, right)]
        squared, drift, reach = self._products.gram_sums([(left, right)])[0].unbind(1)
        squared_wanted, reach_wanted = torch.stack(expected).unbind(1)
        _require_close(squared, squared_wanted, "a ghost norm")
        _require_close(reach, reach_wanted, "a ghost norm's error bound")
        _require((drift > 0) & (drift <= _TOLERANCE * reach.square()), "a ghost norm's drift is out of range")

    def add_product(
        self, left: Tensor, right: Tensor | Windows, clip_factors: Tensor, out: Tensor, fresh: bool
    ) -> None:
        left, right, out = self._examples(left), self._factor(right), self._like(out)
        clip_factors, columns = self._clip_factors(clip_factors, left), self._columns(right.shape[2])
        matrix = out.view(left.shape[2], right.shape[2])
        expected = _projected(matrix, columns)
        if fresh:
            expected.zero_()
        for clip_factor, (lefts, rights) in zip(clip_factors, self._each(left, right), strict=True):
            expected += clip_factor * _projected(lefts.T, _projected(rights, columns)).nan_to_num()
        self._products.add_product(left, right, clip_factors, out, fresh)
        _require_close(_projected(matrix, columns), expected, "a weighted sum of products")

    def example_products(self, left: Tensor, right: Tensor | Windows, groups: int, narrow: bool) -> None:
        """Check `example_products`, or for windows `convolution_gradients`."""
        left, right = self._examples(left), self._factor(right)
        if isinstance(right, Windows):
            found = self._products.convolution_gradients(left, right, groups, narrow)
        else:
            found = self._products.example_products(left, right, narrow)
        columns = self._columns(right.shape[2] // groups)
        for gradient, (lefts, rights) in zip(found, self._each(left, right), strict=True):
            expected = [
                _projected(outputs.T, _projected(inputs, columns))
                for outputs, inputs in zip(lefts.chunk(groups, 1), rights.chunk(groups, 1), strict=True)
            ]
            tolerance = _BF16_TOLERANCE if found.dtype is torch.bfloat16 else _TOLERANCE
            projected = _projected(gradient.flatten(1), columns)
            _require_close(projected, torch.cat(expected), "an example's gradient", tolerance)

    def squared_norms(self, values: Tensor) -> None:
        values = self._examples(values)
        expected = torch.stack([block.square().sum(1) for block in _blocks(values)]).sum(0)
        _require_close(self._products.squared_norms([values]), expected, "a norm")

    def add_dense(self, values: Tensor, clip_factors: Tensor, out: Tensor, fresh: bool) -> None:
        values, out = self._examples(values), self._like(out)
        clip_factors = self._clip_factors(clip_factors, values)
        expected = torch.cat([clip_factors.double() @ block.nan_to_num() for block in _blocks(values)])
        if not fresh:
            expected += out
        self._products.add_dense(values, clip_factors, out, fresh)
        _require_close(out, expected, "a weighted sum")

    def layer_norm_gradients(self, x: Tensor, gradient: Tensor, eps: float, centred: bool) -> None:
        x, gradient = self._examples(x), self._examples(gradient)
        found = self._products.layer_norm_gradients(x, gradient, eps, centred)
        expected = TorchProducts().layer_norm_gradients(x.double(), gradient.double(), eps, centred)
        _require_close(torch.stack([*found]), torch.stack([*expected]), "a layer norm's gradient")

    def group_norm_gradients(self, x: Tensor, gradient: Tensor, groups: int, eps: float) -> None:
        x, gradient = self._examples(x), self._examples(gradient)
        found = self._products.group_norm_gradients(x, gradient, groups, eps)
        expected = TorchProducts().group_norm_gradients(x.double(), gradient.double(), groups, eps)
        _require_close(torch.stack([*found]), torch.stack([*expected]), "a group norm's gradient")

    def _like(self, real: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Random values with the dtype, the strides and the alignment of `real`."""
        shape, start = shape or real.shape, real.data_ptr() % 16 // real.element_size()
        memory = real.new_empty(start + _span(shape, real.stride()))
        return memory.normal_(generator=self._generator).as_strided(shape, real.stride(), start)

    def _examples(self, real: Tensor) -> Tensor:
        return self._like(real, (self._count, *real.shape[1:]))

    def _factor(self, real: Tensor | Windows) -> Tensor | Windows:
        if isinstance(real, Windows):
            return Windows(self._examples(real.images), real.geometry)
        return self._examples(real)

    def _clip_factors(self, real: Tensor, examples: Tensor) -> Tensor:
        """Varied clip factors. The second is zero, and its example gets a NaN unless it shares memory with another."""
        clip_factors = self._examples(real).uniform_(0.1, 1.0, generator=self._generator)
        if self._count > 2:
            clip_factors[1] = 0
            if examples.stride(0) >= _span(examples.shape[1:], examples.stride()[1:]):
                examples[1][(0,) * (examples.dim() - 1)] = torch.nan
        return clip_factors

    def _columns(self, height: int) -> Tensor:
        columns = torch.empty(height, _PROJECTIONS, dtype=torch.float64, device=self._device)
        return columns.normal_(generator=self._generator)

    def _each(self, left: Tensor, right: Tensor | Windows) -> Iterator[tuple[Tensor, Tensor]]:
        """Each example's two factors [tokens, width], with the values that the kernels multiply."""
        for index in range(self._count):
            rights = right[index : index + 1].cut()[0] if isinstance(right, Windows) else right[index]
            if self._products.uses_tf32(left, right):
                yield round_to_tf32(left[index]), round_to_tf32(rights)
            else:
                yield left[index], rights


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _blocks(matrix: Tensor) -> Iterator[Tensor]:
    """Some columns at a time, in float64."""
    return (block.double() for block in matrix.split(max(1, _BLOCK_ELEMENTS // len(matrix)), 1))


def _projected(matrix: Tensor, columns: Tensor) -> Tensor:
    """`matrix @ columns`, in float64."""
    return torch.cat([block.T @ columns for block in _blocks(matrix.T)])


def _squared_norm_and_reach(left: Tensor, right: Tensor) -> Tensor:
    def total(parts: Iterator[Tensor]) -> Tensor:
        return sum(parts, next(parts))

    lefts, rights = (total(block.square().sum(1) for block in _blocks(factor)) for factor in (left, right))
    if len(left) ** 2 < left.shape[1] * right.shape[1]:
        of_left, of_right = (total(block @ block.T for block in _blocks(factor)) for factor in (left, right))
        squared = (of_left * of_right).sum()
    else:
        squared = _projected(left.T, right.double()).square().sum()
    return torch.stack([squared, (lefts * rights).sqrt().sum()])


def _require_close(found: Tensor, expected: Tensor, what: str, tolerance: float = _TOLERANCE) -> None:
    _require((found - expected).norm() <= tolerance * expected.norm(), f"{what} differs from float64")


def _require(conditions: Tensor, fault: str) -> None:
    if not conditions.all():
        raise WrongResult(fault)
