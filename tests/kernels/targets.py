"""Compiles the Triton kernels for real GPUs, which needs none. As a script: save each kernel's PTX and needs.

The backend is called as a step calls it, on tensors of real sizes, and compiles what it would have launched.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hushgrad._kernels import Geometry, Windows, cuda
from hushgrad._kernels.cuda import launching, tiles
from hushgrad._kernels.guard import Guard
from hushgrad._kernels.products import self_check
from hushgrad._kernels.tasks import Kind

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
# By compute capability: the shared memory that one block may use, and the number of processors.
HARDWARE = {80: (163 * 1024, 108), 89: (99 * 1024, 128), 90: (227 * 1024, 132)}
ADAM_KINDS = {
    "noise and adam": Kind.of([F32, BF16, F16, F16, F32], draws=1),
    "correlated noise and adam": Kind.of([F32] * 4, draws=2),
    "adam": Kind.of([BF16] * 4, draws=0),
    "adam in float64": Kind.of([F64] * 4, draws=0),
    "division": Kind.of([F64], draws=0),
}


def products_cases(products, dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def weighted(left, right, fresh=True):
        out = empty(left.shape[2] * right.shape[2], dtype=F32)
        return lambda: products.add_product(left, right, empty(len(left), dtype=F64), out, fresh)

    pair, short = (empty(2, 1024, 2048), empty(2, 1024, 4096)), (empty(2, 50, 768), empty(2, 50, 768))
    windows = Windows(empty(2, 1, 128, 16, 16), Geometry((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), (16, 16)))
    convolution, dense = (empty(2, 128, 256).mT, windows), empty(8, 1 << 16)
    return {
        "gram": lambda: products.gram_sums([pair]),
        "gram of few tokens": lambda: products.gram_sums([short]),
        "gram of windows": lambda: products.gram_sums([convolution]),
        "weighted product": weighted(*pair),
        "weighted product added": weighted(*pair, fresh=False),
        "weighted product of windows": weighted(*convolution),
        "products": lambda: products.example_products(*pair),
        "products of windows": lambda: products.convolution_gradients(*convolution, 1, True),
        "squares": lambda: products.squared_norms([dense]),
        "squares of odd sizes, strides and addresses": lambda: products.squared_norms(
            [dense[:, :1], dense[:, :7], dense[:, :32], dense[:, 1:33], dense[:, ::3], empty(8, 40)[:, :32]]
        ),
        "weighted sum": lambda: products.add_dense(
            dense, empty(8, dtype=F64), empty(1 << 16, dtype=F32), False
        ),
        "layer norm": lambda: products.layer_norm_gradients(*short, 1e-5, True),
        "rms norm": lambda: products.layer_norm_gradients(pair[1], pair[1], 1e-5, False),
        "group norm": lambda: products.group_norm_gradients(empty(2, 64, 1024), empty(2, 64, 1024), 16, 1e-5),
    }


@functools.cache
def facts(compiled):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilt = int(re.search(r"STACK:(\d+)", usage)[1])
    return {"shared": compiled.metadata.shared, "spilt": spilt, "ptx": compiled.asm["ptx"]}


def compile_all(capability, arithmetics):
    """`arithmetics` are among "bfloat16", "float16", "tf32" and "float32"."""
    target, found = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def launch(kernel, grid, *args, warps, stages):
        compiled = kernel.warmup(*args, grid=grid, num_warps=warps, num_stages=stages, **launching.OPTIONS)
        binaries = variants.setdefault(launching.variant(kernel, args, warps, stages), set())
        binaries.add(compiled.hash)
        found[f"{name}, {arithmetic}"] = facts(compiled) | {"most binaries": max(map(len, variants.values()))}

    variants = {}

    for arithmetic in arithmetics:
        torch.backends.fp32_precision = "tf32" if arithmetic == "tf32" else "ieee"
        torch.backends.cudnn.conv.fp32_precision = torch.backends.fp32_precision
        with (
            mock.patch.object(launching, "launch", launch),
            mock.patch.object(self_check, "_require"),  # nothing runs, so no result is right
            mock.patch.object(tiles, "H100", tiles.Hardware(*HARDWARE[capability])),
        ):
            cases = products_cases(cuda.products(Guard(torch.device("cpu"))), getattr(torch, arithmetic, F32))
            for name in cases:
                cases[name]()

    table, kernels, options = (
        torch.empty(8, dtype=torch.int64),
        cuda.adam_kernels,
        {"grid": (1,), **cuda.OPTIONS},
    )
    for name, kind in ADAM_KINDS.items():
        found[name] = facts(kernels.run_tasks.warmup(table, 2, *kind, cuda.BLOCKS, **options))
    found["normals"] = facts(
        kernels.draw_normals.warmup(table, table, table.float(), 2, cuda.BLOCKS, **options)
    )
    return found


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(compile_all(int(sys.argv[2]), sys.argv[3:])))
