"""Time FusedAdam and the noise kernels against torch, on the CPU or on CUDA.

    python benchmarks/noise_and_adam.py [--device cuda] [--rounds 9] [CASE ...]

The two sides of a case, and a plain copy, take turns in one process. Each figure is a median. The last column
is the bytes that hushgrad must read and write, over its time, as a share of the copy's bytes over its time.
"""

import argparse
import functools
import os
import statistics
import time

import torch

from hushgrad import FusedAdam
from hushgrad._kernels import Noise, add_noise

LARGE = [(2048, 2048)] * 16
SMALL = [(64, 64), (64,), (256, 32), (256,)] * 125
TABLES = [(250_000, 32)] * 8
STD, DIVISOR = 1.0, 256.0


def parameters(shapes, device, dtype=torch.float32):
    values = torch.randn(max(torch.Size(shape).numel() for shape in shapes), device=device).to(dtype)
    params = [torch.nn.Parameter(values[: torch.Size(shape).numel()].view(shape).clone()) for shape in shapes]
    for param in params:
        param.grad = param.detach().flip(0)
    return params


def noises(count):
    key = os.urandom(32)
    return [Noise(key, 0, stream, 0, STD, DIVISOR) for stream in range(count)]


def stock_noise(params):
    for param in params:
        param.grad.add_(torch.normal(0.0, STD, param.shape, device=param.device)).div_(DIVISOR)


def release(optimizer, params, sums):
    with optimizer._releasing(dict(zip(params, zip(sums, noises(len(params)), strict=True), strict=True))):
        optimizer.step()


# A case returns torch's call, hushgrad's call, and the bytes that hushgrad's moves.


def adam(shapes, dtype, device):
    params = parameters(shapes, device, dtype)
    theirs = torch.optim.AdamW(params, weight_decay=0.01, fused=True)
    ours = FusedAdam(params, weight_decay=0.01, state_dtype=dtype)
    return theirs.step, ours.step, 7 * sum(param.nbytes for param in params)


def noise(device):
    params = parameters(LARGE, device)
    grads = [param.grad for param in params]
    moved = 2 * sum(grad.nbytes for grad in grads)
    return lambda: stock_noise(params), lambda: add_noise(grads, noises(len(grads))), moved


def noise_adam(device):
    params = parameters(LARGE, device)
    theirs = torch.optim.AdamW(params, weight_decay=0.01, fused=True)
    ours = FusedAdam(params, weight_decay=0.01)

    def stock():
        stock_noise(params)
        theirs.step()

    sums = [param.grad for param in params]
    return stock, lambda: release(ours, params, sums), 7 * sum(param.nbytes for param in params)


def tables(device):
    params = parameters(TABLES, device)
    theirs = torch.optim.AdamW(params, weight_decay=0.01, fused=True)
    ours = FusedAdam(params, weight_decay=0.01)
    touched = [torch.randperm(len(param), device=device)[:4096] for param in params]
    sums = [
        torch.sparse_coo_tensor(rows[None], param.grad[rows], param.shape, check_invariants=True).coalesce()
        for rows, param in zip(touched, params, strict=True)
    ]
    return theirs.step, lambda: release(ours, params, sums), 6 * sum(param.nbytes for param in params)


CASES = {
    "fp32": ("Adam, 67M fp32", functools.partial(adam, LARGE, torch.float32)),
    "small": ("Adam, 500 small tensors", functools.partial(adam, SMALL, torch.float32)),
    "bf16": ("Adam, 67M bf16 with bf16 moments", functools.partial(adam, LARGE, torch.bfloat16)),
    "noise-adam": ("Noise and Adam, 67M fp32", noise_adam),
    "noise": ("Noise alone, 67M fp32", noise),
    "tables": ("Noise and Adam on 8 tables, against AdamW alone", tables),
}


def medians(calls, rounds, device):
    times = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            record.append(time.perf_counter() - start)
    # The first round compiles and allocates.
    return [statistics.median(record[1:]) for record in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")

    source = torch.ones(2**26, device=args.device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads\n")
    print("| Case | torch, ms | hushgrad, ms | Time ratio | Speed-up | Copy, GB/s | Share of copy |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.cases or CASES:
        title, build = CASES[name]
        *calls, moved = build(args.device)
        theirs, ours, copying = medians([*calls, copy], args.rounds, args.device)
        bandwidth = 2 * source.nbytes / copying
        print(
            f"| {title} | {theirs * 1e3:.1f} | {ours * 1e3:.1f} | {ours / theirs:.2f} | {theirs / ours:.2f}× "
            f"| {bandwidth / 1e9:.1f} | {moved / ours / bandwidth:.0%} |",
            flush=True,
        )
        del calls


if __name__ == "__main__":
    main()
