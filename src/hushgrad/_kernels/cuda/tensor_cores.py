"""Norms and weighted sums on a GPU's tensor cores. Only a variant's self-check makes the host wait."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from operator import methodcaller
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hushgrad._kernels.cuda import dense_kernels, launching, norm_kernels, product_kernels, tiles
from hushgrad._kernels.cuda.operands import Operands, operands
from hushgrad._kernels.cuda.tiles import Arithmetic, Hardware, Tiles, count, power_of_two
from hushgrad._kernels.guard import Guard, WrongResult
from hushgrad._kernels.products.plain import Factors, TorchProducts, underflow
from hushgrad._kernels.products.self_check import SelfCheck
from hushgrad._kernels.products.windows import Windows
from hushgrad._torch.precision import allows_tf32, product_dtype

# The drift of a Gram sum. On tensor cores each of a term's two factors loses about 1.5e-7 of its size in each
# addition. Between restarts there are 64 of those, or 128 in TF32; in plain fp32 there are 1,024 smaller ones.
_DRIFT = {"16-bit": 2e-5, "tf32": 4e-5, "fp32": 4e-5}
# With fewer tokens, the tiles of a weighted product would be mostly padding, and fp32 cuBLAS does less work.
_FEW_TOKENS = 8
# A norm layer's row, or one pixel of a group's channels, must fit in a block's registers.
_WIDEST_ROW, _WIDEST_GROUP = 16384, 2048
_TOKEN_SPAN = 32
_PIECE = 2048, 8  # the block and the turns of a sum of squares
_UNDERFLOW = underflow(torch.float32)
# From this many examples on, a weighted sum takes more of them at a time.
_MANY_EXAMPLES = 64

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Check = Callable[[SelfCheck], None]


def _or_torch(method: _Method) -> _Method:
    """Once any kernel has failed, the base class's method runs in this one's place."""
    in_torch = getattr(TorchProducts, method.__name__)

    @functools.wraps(method)
    def guarded(self: "TritonProducts", *args: Any, **kwargs: Any) -> Any:
        if self._on_trial is not None:
            return method(self, *args, **kwargs)
        return self._guard.either(
            lambda: method(self, *args, **kwargs), lambda: in_torch(self, *args, **kwargs)
        )

    return cast(_Method, guarded)


def _takes(*factors: Tensor | Windows) -> bool:
    """float64 and empty tensors are left to torch."""
    return all(tensor.dtype is not torch.float64 and tensor.numel() for tensor in map(_data, factors))


def _data(factor: Tensor | Windows) -> Tensor:
    return factor.images if isinstance(factor, Windows) else factor


class TritonProducts(TorchProducts):
    """The products as Triton kernels. It reads the TF32 flags once, so that a norm and its sum cannot disagree."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._hardware = guard, Hardware.of(guard.device)
        self._tf32_matmul, self._tf32_convolution = allows_tf32("matmul"), allows_tf32("conv")
        self._on_trial: set[Hashable] | None = None  # within a self-check, the variants that it has run

    def _launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        args: tuple[Any, ...],
        check: _Check,
        examples: int = 3,
        warps: int = 4,
        stages: int = 3,
    ) -> None:
        """Launch `kernel`. A variant that is new must first pass `check`, for which that many `examples` are enough."""
        variant = launching.variant(kernel, args, warps, stages)
        if self._on_trial is not None:
            self._on_trial.add(variant)
        elif variant not in self._guard.passed:
            self._guard.check(variant, lambda: self._try(variant, check, examples, len(args[0])))
        launching.launch(kernel, grid, *args, warps=warps, stages=stages)

    def _try(self, variant: Hashable, check: _Check, enough: int, real: int) -> None:
        """Check `variant` on `enough` examples, or on the `real` number if those select another or do not fit."""
        trial = copy.copy(self)
        for examples in (enough, real):
            trial._on_trial = set()
            try:
                check(SelfCheck(trial, self._guard.device, examples))
            except torch.OutOfMemoryError:
                if examples <= real:
                    raise
                continue
            if variant in trial._on_trial:
                return
        raise WrongResult("made-up operands do not select the same variant as the real ones")

    def _launch_product(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        given: Operands,
        tile: Tiles,
        extra: tuple[Any, ...],
        check: _Check,
        examples: int = 3,
    ) -> None:
        """Launch a product kernel, which takes the operands, then its `extra` arguments, and then the tiles."""
        precision = "tf32" if tile.arithmetic == "tf32" else "ieee"
        constants = precision, given.run, tile.rows, tile.columns, tile.depth
        args = *given.pointers, *given.sizes, *given.strides, *extra, *constants
        self._launch(kernel, grid, args, check, examples, tile.warps, tile.stages)

    def uses_tf32(self, left: Tensor, right: Tensor | Windows) -> bool:
        allowed = self._tf32_convolution if isinstance(right, Windows) else self._tf32_matmul
        return allowed and left.dtype is _data(right).dtype is torch.float32 and _takes(left, right)

    def _arithmetic(self, left: Tensor, right: Tensor | Windows) -> Arithmetic:
        if left.dtype is _data(right).dtype is not torch.float32:
            return "16-bit"
        return "tf32" if self.uses_tf32(left, right) else "fp32"

    @_or_torch
    def example_products(self, left: Tensor, right: Tensor, narrow: bool = False) -> Tensor:
        """cuBLAS serves wherever the result has its factors' dtype."""
        if product_dtype(left, right, narrow=narrow) is left.dtype or not _takes(left, right):
            return super().example_products(left, right, narrow)
        return self._example_products(left, right, 1, narrow)[0]

    @_or_torch
    def convolution_gradients(self, left: Tensor, right: Windows, groups: int, narrow: bool) -> Tensor:
        if not _takes(left, right):
            return super().convolution_gradients(left, right, groups, narrow)
        gradients, taps = self._example_products(left, right, groups, narrow)
        shape = gradients.shape[:2]
        return gradients.view(*shape, taps, -1).mT if taps > 1 else gradients.view(*shape, -1, right.taps)

    def _example_products(
        self, left: Tensor, right: Tensor | Windows, groups: int, narrow: bool
    ) -> tuple[Tensor, int]:
        given = operands(left, right, groups)
        batch, _, rows = left.shape
        m, n = given.sizes[1:]
        out = left.new_empty(batch, rows, n, dtype=product_dtype(left, _data(right), narrow=narrow))
        tile = tiles.for_example_products(m, n, self._arithmetic(left, right))
        grid = batch * groups * count(m, tile.rows) * count(n, tile.columns)
        check = methodcaller("example_products", left, right, groups, narrow)
        extra = out, groups, given.group_stride
        self._launch_product(product_kernels.example_products, (grid,), given, tile, extra, check)
        return out, given.taps

    @_or_torch
    def layer_norm_gradients(
        self, x: Tensor, gradient: Tensor, eps: float, centred: bool
    ) -> Sequence[Tensor]:
        batch, tokens, width = x.shape
        if width > _WIDEST_ROW or not _takes(x, gradient):
            return super().layer_norm_gradients(x, gradient, eps, centred)
        spans, padded = count(tokens, _TOKEN_SPAN), power_of_two(width)
        out = x.new_empty((2, batch, spans, width) if spans > 1 else (2, batch, width), dtype=torch.float32)
        args = x, gradient, out, batch, tokens, width, float(eps), *x.stride(), *gradient.stride()
        constants = centred, _TOKEN_SPAN, 2 if padded <= 2048 else 1, padded
        check = methodcaller("layer_norm_gradients", x, gradient, eps, centred)
        warps = max(4, padded // 1024)
        self._launch(norm_kernels.layer_norm, (batch * spans,), (*args, *constants), check, warps=warps)
        of_weight, of_bias = (out.sum(2) if spans > 1 else out).unbind()
        return (of_weight, of_bias) if centred else (of_weight,)

    @_or_torch
    def group_norm_gradients(self, x: Tensor, gradient: Tensor, groups: int, eps: float) -> Sequence[Tensor]:
        images, channels, pixels = x.shape
        size = channels // groups
        if size > _WIDEST_GROUP or not _takes(x, gradient):
            return super().group_norm_gradients(x, gradient, groups, eps)
        out, padded = x.new_empty(2, images, channels, dtype=torch.float32), power_of_two(size)
        args = x, gradient, out, images, groups, size, pixels, float(eps), *x.stride(), *gradient.stride()
        constants = padded, min(power_of_two(pixels), _WIDEST_GROUP // padded)
        check = methodcaller("group_norm_gradients", x, gradient, groups, eps)
        self._launch(norm_kernels.group_norm, (images * groups,), (*args, *constants), check)
        return out.unbind()

    @_or_torch
    def squared_norms(self, blocks: Sequence[Tensor]) -> Tensor:
        if not _takes(*blocks):
            return super().squared_norms(blocks)
        batch, pieces = blocks[0].shape[0], [count(block.shape[1], _PIECE[0] * _PIECE[1]) for block in blocks]
        out, first = blocks[0].new_empty(batch, sum(pieces), dtype=torch.float32), 0
        for block, block_pieces in zip(blocks, pieces, strict=True):
            arguments = block, out, first, out.shape[1], block.shape[1], *block.stride(), *_PIECE
            check = methodcaller("squared_norms", block)
            self._launch(dense_kernels.squares, (batch * block_pieces,), arguments, check)
            first += block_pieces
        return out.sum(1, dtype=torch.float64)

    @_or_torch
    def gram_sums(self, pairs: Sequence[Factors]) -> Tensor:
        if any(torch.float64 in (left.dtype, _data(right).dtype) for left, right in pairs):
            return super().gram_sums(pairs)
        chosen = [tiles.for_gram(self._hardware, pair[0].shape[1], self._arithmetic(*pair)) for pair in pairs]
        sides = [count(left.shape[1], tile.rows) for (left, _), tile in zip(pairs, chosen, strict=True)]
        batch, triangles = pairs[0][0].shape[0], [side * (side + 1) // 2 for side in sides]
        out = pairs[0][0].new_zeros(len(pairs), batch, max(triangles), 3, dtype=torch.float32)
        for index, (pair, tile, triangle) in enumerate(zip(pairs, chosen, triangles, strict=True)):
            if _takes(*pair):
                extra = out, index * batch, out.shape[2], _UNDERFLOW, _DRIFT[tile.arithmetic]
                check, grid = methodcaller("gram_sums", *pair), (batch * triangle,)
                self._launch_product(product_kernels.gram, grid, operands(*pair), tile, extra, check, 2)
        return out.sum(2, dtype=torch.float64)

    @_or_torch
    def add_dense(self, values: Tensor, clip_factors: Tensor, out: Tensor, fresh: bool) -> None:
        if not _takes(values, out):
            return super().add_dense(values, clip_factors, out, fresh)
        batch, size = values.shape
        rows, block = (4, 1024) if batch < _MANY_EXAMPLES else (32, 128)
        arguments = values, clip_factors, out, batch, int(not fresh), size, *values.stride(), rows, block
        check = methodcaller("add_dense", values, clip_factors, out, fresh)
        return self._launch(dense_kernels.weighted_sum, (count(size, block),), arguments, check, 2 * rows + 1)

    @_or_torch
    def add_product(
        self, left: Tensor, right: Tensor | Windows, clip_factors: Tensor, out: Tensor, fresh: bool
    ) -> None:
        batch, tokens, m = left.shape
        n = right.shape[2]
        arithmetic = self._arithmetic(left, right)
        if not _takes(left, right) or (
            isinstance(right, Tensor) and (arithmetic == "fp32" or tokens < _FEW_TOKENS)
        ):
            return super().add_product(left, right, clip_factors, out, fresh)
        tile = tiles.for_weighted_product(self._hardware, m, n, arithmetic)
        given = operands(left, right)
        grid = count(m, tile.rows) * count(n, tile.columns)
        most_parts = tiles.parts_for(self._hardware, grid)
        each = count(batch, most_parts)
        parts = count(batch, each)
        direct = parts == 1 and given.taps == 1 and out.dtype is torch.float32
        target = out if direct else out.new_empty(parts, m * n, dtype=torch.float32)
        extra = target, clip_factors, batch, each, direct and not fresh
        check = methodcaller("add_product", left, right, clip_factors, out, fresh)
        kernel, examples = product_kernels.weighted_product, 2 * most_parts + 1  # three for each part
        self._launch_product(kernel, (grid, parts), given, tile, extra, check, examples)
        if given.taps > 1:
            target, out = target.view(parts, m, given.taps, -1).mT, out.view(m, -1, given.taps)
        if not direct and fresh:
            torch.sum(target, 0, dtype=out.dtype, out=out)
        elif not direct:
            out.add_(target.sum(0))
        return None
