"""Plain torch and Triton against the CPU kernels."""

import sys

import pytest
import torch
from support.triton_backend import new_kernels

from hushgrad import FusedAdam
from hushgrad._kernels import Noise, cpu, kernels_for, plain

from . import backend_cases
from .backend_cases import F64, KINDS


def assert_like_the_cpu(found, fp64_slack=0.0, kinds=KINDS):
    expected = backend_cases.results(kinds=kinds)
    assert found.keys() == expected.keys()
    for name in expected:
        for ours, theirs in zip(found[name], expected[name], strict=True):
            slack = fp64_slack if theirs.dtype == F64 else 0.0
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=slack, equal_nan=True, msg=name)


def test_plain_torch_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(plain, "_SLICE", 1001)
    # torch's own fp64 root can miss the last bit.
    assert_like_the_cpu(backend_cases.results_on(plain), fp64_slack=1e-15)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU")
@pytest.mark.parametrize("kinds", [KINDS[4:5], pytest.param(KINDS, marks=pytest.mark.heavy)])
def test_triton_gives_the_same_bits_in_its_interpreter(kinds):
    from hushgrad._kernels import cuda

    assert_like_the_cpu(backend_cases.results_on(cuda, kinds), kinds=kinds)


@pytest.mark.parametrize("device_type", ["mps", "cuda"])
def test_the_slow_path_says_so_once(device_type, monkeypatch):
    monkeypatch.setitem(sys.modules, "hushgrad._kernels.cuda", None)
    monkeypatch.delattr("hushgrad._kernels.cuda", raising=False)
    with new_kernels(), pytest.warns(RuntimeWarning, match="slower") as caught:
        chosen = [kernels_for(torch.device(name)).name for name in (device_type, device_type, "cpu")]
    assert chosen == ["torch", "torch", "numba"]
    assert len(caught) == 1


def test_a_cpu_without_fp16_instructions_gives_the_same_bits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cpu.cache, "converts_half", lambda: False)
        found = backend_cases.results()
    assert_like_the_cpu(found)


@pytest.mark.cuda
def test_cuda_gives_the_same_bits():
    assert_like_the_cpu(backend_cases.results("cuda"))
    assert kernels_for(torch.device("cuda", torch.cuda.current_device())).name == "triton"


@pytest.mark.cuda
def test_a_cuda_step_never_waits_for_the_device():
    params = [torch.nn.Parameter(torch.zeros(9, 4, device="cuda")) for _ in range(3)]
    optimizer = FusedAdam(params)
    sums = [torch.ones_like(params[0]), torch.ones_like(params[1]), torch.ones_like(params[2]).to_sparse(1)]
    release = {p: (sums[i], Noise(bytes(32), 0, i, 0, 1.0, 1.0)) for i, p in enumerate(params)}
    with optimizer._releasing(release):
        optimizer.step()  # the self-check waits
    torch.cuda.set_sync_debug_mode("error")
    try:
        with optimizer._releasing(release):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(param.all() for param in params)
