"""A whole step on one GPU, as ratios to an ordinary step. Without a GPU it runs tiny models, to check itself.

    python benchmarks/gpu/steps.py [WORKLOAD ...] [--modes MODE ...] [--json FILE]

Each mode takes turns with an ordinary step, in one process. The columns:

    step      the median time of a step
    device    the time for which the GPU is busy, by torch's profiler
    launches  of kernels and copies
    peak      the most memory that the mode's own tensors hold
"""

import argparse
import gc
import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
from modes import MODES
from workloads import WORKLOADS, build

import hushgrad

CUDA = torch.cuda.is_available()
# Steps are timed in runs of about this many seconds, so that the host can run ahead as it does in training.
RUN = 0.3


def seconds(step, count=1):
    start = time.perf_counter()
    for _ in range(count):
        step()
    if CUDA:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def start(workload, mode):
    """The mode's step, warmed up, and what it takes on the device."""
    if not CUDA:
        step = MODES[mode](build(workload, "cpu", "tiny"))
        return step, {"first_seconds": seconds(step)}
    others = torch.cuda.memory_allocated()
    step = MODES[mode](build(workload, "cuda", "full"))
    first = seconds(step)
    torch.cuda.reset_peak_memory_stats()
    seconds(step)
    peak = torch.cuda.max_memory_allocated() - others
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        seconds(step)
    kernels = [
        (event.self_device_time_total / 1e6, event.count, event.key[:150]) for event in trace.key_averages()
    ]
    kernels = sorted((kernel for kernel in kernels if kernel[0]), reverse=True)
    device, launches = (sum(kernel[column] for kernel in kernels) for column in (0, 1))
    return step, {
        "first_seconds": first,
        "device": device,
        "launches": launches,
        "peak": peak,
        "top": kernels[:24],
    }


def compare(workload, mode, ordinary_step, ordinary, rounds):
    step, result = start(workload, mode)
    count = max(1, min(20, int(RUN / seconds(step)))) if CUDA else 1
    times = [[seconds(side, count) for side in (ordinary_step, step)] for _ in range(rounds)]
    unit, result["step"] = map(statistics.median, zip(*times, strict=True))
    units = ordinary | {"step": unit}
    columns = [column for column in ("step", "device", "launches", "peak") if column in result]
    return result | {
        "ordinary": units,
        "ratios": {column: result[column] / units[column] for column in columns},
    }


def measure(workload, modes, rounds):
    ordinary = start(workload, "ordinary")
    for mode in modes:
        try:
            result = compare(workload, mode, *ordinary, rounds)
            ratios = "   ".join(f"{column} {ratio:5.2f}×" for column, ratio in result["ratios"].items())
            print(
                f"  {mode:<17} {ratios}   (ordinary step {1e3 * result['ordinary']['step']:.1f} ms)",
                flush=True,
            )
        except Exception as error:  # Opacus runs out of memory, or refuses, on some
            result = {"failure": f"{type(error).__name__}: {error}"[:130]}
            print(f"  {mode:<17} {result['failure']}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        yield mode, result


def main():
    peers = [mode for mode in MODES if mode != "ordinary"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument("--modes", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each mode (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    warnings.simplefilter("ignore")
    device = torch.cuda.get_device_name() if CUDA else "no GPU: tiny models, whose figures mean nothing"
    setup, results = {"hushgrad": hushgrad.__version__, "torch": torch.__version__, "device": device}, {}
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    for workload in args.workloads or WORKLOADS:
        print(workload, flush=True)
        torch.compiler.reset()
        gc.collect()
        results[workload] = dict(measure(workload, args.modes, args.rounds))
        if args.json:
            args.json.write_text(json.dumps({"format": 1, **setup, "results": results}, indent=1))
    sys.exit(
        any(
            "failure" in figures
            for modes in results.values()
            for mode, figures in modes.items()
            if "hushgrad" in mode
        )
    )


if __name__ == "__main__":
    main()
