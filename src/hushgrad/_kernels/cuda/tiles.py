"""Tile sizes for the product kernels. The largest were tuned on a Hopper GPU; the others are cut down from them."""

import functools
from typing import Any, Literal, NamedTuple

import torch

# Tensor cores run the first two.
Arithmetic = Literal["16-bit", "tf32", "fp32"]


class Hardware(NamedTuple):
    """What the choice of tiles depends on."""

    shared_memory: int  # bytes that one block may use
    processors: int

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Hardware":
        if device.type != "cuda":  # Triton's interpreter
            return H100
        properties: Any = torch.cuda.get_device_properties(device)
        return Hardware(properties.shared_memory_per_block_optin, properties.multi_processor_count)


H100 = Hardware(227 * 1024, 132)
# The largest tiles need this much.
_ROOMY = 144 * 1024
# A typical micro-batch, and what it costs to add up partial sums, in tokens.
_TOKENS, _PARTS_COST = 16384, 512


class Tiles(NamedTuple):
    """A program's share of the result, how much it adds at a time, and Triton's launch options."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    arithmetic: Arithmetic = "16-bit"


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(0, size - 1).bit_length()


def count(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return -(-size // tile)


@functools.lru_cache(maxsize=1024)
def for_gram(hardware: Hardware, tokens: int, arithmetic: Arithmetic) -> Tiles:
    tuned = Tiles(128, 128, 64, 8, 4) if tokens > 64 else Tiles(64, 64, 128, 4, 3)
    if hardware.shared_memory < _ROOMY:
        tuned = tuned._replace(stages=3)
    return _fitted(tuned, tokens, tokens, arithmetic)


@functools.lru_cache(maxsize=1024)
def for_weighted_product(hardware: Hardware, m: int, n: int, arithmetic: Arithmetic) -> Tiles:
    # TF32 operands pass through registers, which leaves too few for the widest tile.
    roomy = hardware.shared_memory >= _ROOMY and arithmetic == "16-bit"
    return _fitted(Tiles(128, 256 if roomy else 128, 64, 8, 3), m, n, arithmetic)


@functools.lru_cache(maxsize=1024)
def for_example_products(m: int, n: int, arithmetic: Arithmetic) -> Tiles:
    tuned = Tiles(64, 128, 64, 4, 3) if m < 128 else Tiles(128, 128, 64, 8, 3)
    return _fitted(tuned, m, n, arithmetic)


def _fitted(tuned: Tiles, m: int, n: int, arithmetic: Arithmetic) -> Tiles:
    """No larger than an [m, n] result needs, and in no more shared memory than `tuned` takes in 16 bits."""
    if arithmetic == "fp32":
        tuned = Tiles(64, 64, 32, 4, 3)
    rows, columns = max(16, min(tuned.rows, power_of_two(m))), max(16, min(tuned.columns, power_of_two(n)))
    depth = tuned.depth if arithmetic == "16-bit" else tuned.depth // 2
    return Tiles(
        rows, columns, depth, tuned.warps if rows * columns >= 128 * 128 else 4, tuned.stages, arithmetic
    )


@functools.lru_cache(maxsize=1024)
def parts_for(hardware: Hardware, tiles: int) -> int:
    """Into how many parts to split the examples of a weighted product, so that few tiles still fill the GPU.

    It ignores the batch's size, so that one more example cannot change how the others' sum is truncated.
    """

    def cost(parts: int) -> float:
        adding = _PARTS_COST if parts > 1 else 0
        return count(tiles * parts, hardware.processors) * (_TOKENS / parts + adding)

    return min(range(1, 17), key=cost)
