"""Every Triton kernel compiles for real GPUs, fits them, and uses the instructions that it was written for."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from . import targets

# Compiling takes seconds for each kernel, so the quick run has one GPU and one arithmetic.
EVERY = ("bfloat16", "float16", "tf32", "float32")
RUNS = [
    pytest.param((90, ("bfloat16",)), id="sm_90"),
    *(
        pytest.param((capability, EVERY), id=f"sm_{capability} in full", marks=pytest.mark.heavy)
        for capability in (80, 89, 90)
    ),
]


@functools.cache
def compiled(capability, arithmetics):
    """In a process of its own, since this one may have chosen Triton's interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-W", "error::RuntimeWarning", targets.__file__, f"{folder}/found.json"]
        command += [str(capability), *arithmetics]
        variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": folder}
        variables["TRITON_DEFAULT_FP_FUSION"] = str(capability % 2)  # no kernel may follow that default
        subprocess.run(command, env=variables, check=True, timeout=1000)
        return json.loads(Path(folder, "found.json").read_text())


@pytest.mark.timeout(1100)
@pytest.mark.parametrize("run", RUNS)
def test_each_kernel_fits_in_shared_memory_and_keeps_its_loop_in_registers(run):
    found = compiled(*run)
    entries = {re.search(r"\.entry (\w+)", kernel["ptx"])[1] for kernel in found.values()}
    sources = Path(targets.cuda.__file__).parent.glob("*_kernels.py")
    assert entries == {
        name for file in sources for name in re.findall(r"^def ([a-z]\w+)", file.read_text("utf-8"), re.M)
    }
    for name, kernel in found.items():
        assert kernel["shared"] <= targets.HARDWARE[run[0]][0], name
        assert kernel["spilt"] <= 256, name


@pytest.mark.parametrize("run", RUNS)
def test_products_run_on_tensor_cores_with_pipelined_loads(run):
    products = {
        name: kernel["ptx"] for name, kernel in compiled(*run).items() if re.match("gram|.*product", name)
    }
    assert len(products) >= 7
    for name, ptx in products.items():
        assert ("wgmma.mma_async" if run[0] == 90 else "mma.sync") in ptx or name.endswith("float32"), name
        assert "cp.async" in ptx and "ld.global.b16" not in ptx, name


@pytest.mark.parametrize("run", RUNS)
def test_a_self_check_covers_the_very_binary_that_runs_and_fusion_is_stated(run):
    found = compiled(*run)
    assert {kernel["most binaries"] for kernel in found.values() if "most binaries" in kernel} == {1}
    assert "fma.rn.f32" in found["squares, bfloat16"]["ptx"]


@pytest.mark.parametrize("run", RUNS)
def test_noise_and_adam_have_wide_loads_and_exact_arithmetic(run):
    found = compiled(*run)
    for name in (*targets.ADAM_KINDS, "normals"):
        ptx = found[name]["ptx"]
        assert re.search(r"st\.global\.(v4|v2\.b64)", ptx), name
        assert re.search(r"ld\.global\.(v4|v2\.b64)", ptx) or name == "normals", name
        assert "mul.rn.f" in ptx and not re.search(r"\bfma\.|\.approx|\.ftz|div\.full", ptx), name
