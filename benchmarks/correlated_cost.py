"""Time noise and Adam with correlated noise against independent noise, and compare their memory.

    python benchmarks/correlated_cost.py [--device cuda] [--rounds 21]

The two take turns in one process, on 67M fp32 parameters. Times are medians. Memory is the most by which a step
raised the process's resident size (on Linux), or the device's allocations.
"""

import argparse
import functools
import os
import re
from pathlib import Path

import torch
from noise_and_adam import DIVISOR, LARGE, STD, medians, parameters

from hushgrad import FusedAdam
from hushgrad._kernels import Noise


def step(optimizer, params, decay):
    key = os.urandom(32)
    noises = (Noise(key, 1, stream, 0, STD, DIVISOR, decay=decay) for stream in range(len(params)))
    with optimizer._releasing(
        {parameter: (parameter.grad, noise) for parameter, noise in zip(params, noises, strict=True)}
    ):
        optimizer.step()


def extra_bytes(call, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return peak() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    params = parameters(LARGE, args.device)
    optimizer = FusedAdam(params, weight_decay=0.01)
    calls = [functools.partial(step, optimizer, params, decay) for decay in (0.0, 0.9)]
    times = medians(calls, args.rounds, args.device)
    print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads\n")
    print("| Noise | Time, ms | Ratio | Extra memory, MB |\n|---|--:|--:|--:|")
    for name, call, seconds in zip(("independent", "correlated"), calls, times, strict=True):
        extra = extra_bytes(call, args.device) / 1e6
        print(f"| {name} | {seconds * 1e3:.0f} | {seconds / times[0]:.2f} | {extra:.1f} |")


if __name__ == "__main__":
    main()
