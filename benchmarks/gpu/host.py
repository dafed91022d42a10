"""What a private step costs the host, as ratios to an ordinary step. It needs no GPU.

    python benchmarks/gpu/host.py [WORKLOAD ...] [--fp32] [--compiled]

The models have their full depth and a width of 32, so next to no time goes into arithmetic. The columns:

    time       the median step on the CPU, with the two kinds of step taking turns
    operators  those that a step dispatches on the GPU's path, with its Triton launches; views are left out
    with views the same, counting views too
    unshared   `operators` where no matrix is small enough to share its norm and sum, as at full width

For the counts, the GPU's norms and sums run in Triton's interpreter. With --compiled the columns are the
times of an ordinary compiled step and of a private one, and the seconds that the first step of each takes.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections import Counter
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
from modes import MODES, ordinary, private
from workloads import TRANSFORMERS, build

from hushgrad._kernels import cpu, cuda
from hushgrad._kernels.cuda import tensor_cores
from hushgrad._per_example.factors import combining
from hushgrad._torch.private import TorchDispatchMode, without_dispatch_modes

# At a width of 32, this many elements part the records of vectors from those of matrices.
VECTORS = 1024


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts["views" if func.is_view else "others"] += 1
        return func(*args, **(kwargs or {}))

    def counting(self, launch):
        def counted(*args, **options):
            self.counts["others"] += 1
            with without_dispatch_modes():
                return launch(*args, **options)

        return counted


def count(step, small=combining._SMALL_ON_GPU):
    operators = Operators()
    patches = [
        (cpu, "products", cuda.products),
        (cpu, "prepare", operators.counting(cpu.prepare)),
        (tensor_cores.launching, "launch", operators.counting(tensor_cores.launching.launch)),
        (combining, "_SMALL_ON_CPU", small),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        with operators:
            step()
    return operators.counts


def medians(steps, rounds):
    times = [[] for _ in steps]
    for _ in range(3 + rounds):
        for step, durations in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations[3:]) for durations in times], [durations[0] for durations in times]


def narrow(workload, fp32):
    task = build(workload, "cpu", "narrow")
    if fp32:
        task.model, task.autocast = task.model.float(), False
    return task


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(TRANSFORMERS)} (default: all)"
    )
    parser.add_argument("--fp32", action="store_true", help="in place of each workload's own bf16")
    parser.add_argument("--compiled", action="store_true", help="time the compiled steps instead")
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(TRANSFORMERS):
        parser.error(f"no workload is called {min(unknown)}; choose from {', '.join(TRANSFORMERS)}")
    torch.set_num_threads(1)
    (compiled_table if args.compiled else eager_table)(args)


def compiled_table(args):
    print(
        "| Workload | Ordinary step | Ordinary compiled | Private compiled | Their first steps |\n|---|--:|--:|--:|--:|"
    )
    for workload in args.workloads or TRANSFORMERS:
        torch.compiler.reset()
        steps = [
            MODES[mode](narrow(workload, args.fp32)) for mode in ("ordinary", "compiled", "hushgrad-compiled")
        ]
        (unit, *others), (_, *firsts) = medians(steps, args.rounds)
        cells = *(f"{time / unit:.2f}×" for time in others), ", ".join(f"{time:.0f} s" for time in firsts)
        print(f"| {workload} | {1e3 * unit:.0f} ms | {' | '.join(cells)} |", flush=True)


def eager_table(args):
    print(
        "| Workload | Ordinary step | Time | Operators | With views | Unshared |\n|---|--:|--:|--:|--:|--:|"
    )
    for workload in args.workloads or TRANSFORMERS:
        steps = [mode(narrow(workload, args.fp32)) for mode in (ordinary, private)]
        (unit, own), _ = medians(steps, args.rounds)
        units, counts, unshared = *map(count, steps), count(steps[1], VECTORS)
        ratios = own / unit, counts["others"] / units["others"], counts.total() / units.total()
        cells = " | ".join(f"{ratio:.2f}×" for ratio in (*ratios, unshared["others"] / units["others"]))
        print(f"| {workload} | {1e3 * unit:.0f} ms, {units['others']:,} operators | {cells} |", flush=True)


if __name__ == "__main__":
    main()
