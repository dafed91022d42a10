"""Time and peak memory of a whole private step, as ratios to an ordinary step. Runs on Linux.

    python benchmarks/steps.py bert gpt2 --modes hushgrad
    python benchmarks/steps.py gpt2 --ranks 2 --layout fsdp

The modes take their steps in turn. The columns:

    step    the median step, the first left out; its ratio is to the ordinary steps of the same rounds
    peak    a process's peak resident memory, first step included, above its size with all code loaded
    first   what the first step takes beyond the median, in ordinary steps
    state   a rank's parameters, gradients and optimizer state, over those of one process
"""

import argparse
import atexit
import gc
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from modes import MODES
from workers import Failed, Job, Team
from workloads import WORKLOADS

import hushgrad


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        default=["hushgrad"],
        help="default: hushgrad; the ordinary step always runs",
    )
    add("--repeats", type=int, help="timed rounds (default: 5, and up to 40 where steps are short)")
    add("--peer-repeats", type=int, default=3, help="how many of the rounds Opacus joins (default: 3)")
    add("--ranks", type=int, default=1, help="processes that share the batch, on gloo")
    add("--layout", choices=["ddp", "fsdp"])
    add("--threads", type=int, help="per process (default: torch's own, or 1 on several ranks)")
    add("--tiny", action="store_true", help="tiny models, to check that everything runs")
    add(
        "--json", type=Path, metavar="FILE", help="also store every measurement here, beside other workloads'"
    )
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if any(
        count is not None and count < 1
        for count in (args.repeats, args.peer_repeats, args.ranks, args.threads)
    ):
        parser.error("counts must be at least 1")
    if (args.ranks > 1) != bool(args.layout):
        parser.error("--layout goes with --ranks of 2 or more")
    if args.layout and any(map(is_peer, args.modes)):
        parser.error("Opacus is measured on one process only")
    args.modes = list(dict.fromkeys(["ordinary", *args.modes]))
    args.workloads = args.workloads or list(WORKLOADS)
    args.threads = args.threads or (1 if args.layout else torch.get_num_threads())
    return args


def is_peer(mode):
    return mode.startswith("opacus")


def preload(args):
    """Import once, for all the workers. A fork cannot inherit a thread pool, so start none."""
    torch.set_num_threads(1)
    # transformers imports a package called `kernels`, which a script in this folder would hide.
    sys.path.sort(key=lambda entry: Path(entry) == Path(__file__).resolve().parent)
    os.environ["NUMBA_NUM_THREADS"] = str(args.threads)
    for name in args.workloads:
        torch.optim.AdamW(WORKLOADS[name].build(True).model.parameters())
    if any(mode.startswith("hushgrad") for mode in args.modes):
        importlib.import_module("numba")
    if any(map(is_peer, args.modes)):
        importlib.import_module("opacus")
    # Keeps the workers' garbage collections off the inherited pages, which each would have to copy.
    gc.freeze()
    atexit.register(gc.unfreeze)


def measure(workload, args, folder):
    results = {mode: {"seconds": []} for mode in args.modes}
    teams = {}

    def advance(mode):
        # The last worker's threads spin for a moment before they sleep.
        time.sleep(0.02)
        try:
            reply = teams[mode].advance()
        except Failed as failure:
            results[mode] = {"failure": str(failure)}
            teams.pop(mode).close()
            return
        if "seconds" in reply:
            results[mode]["seconds"].append(reply.pop("seconds"))
        results[mode].update(reply)

    try:
        for mode in args.modes:
            store = f"{folder}/{workload}-{mode}"
            teams[mode] = Team(Job(workload, mode, args.tiny, args.threads, args.ranks, args.layout, store))
            advance(mode)
        for turn in range(1 + (args.repeats or 40)):
            if "ordinary" not in teams:
                break
            if not args.repeats and turn > 5 and sum(results["ordinary"]["seconds"][1:]) > 3:
                break
            if turn > args.peer_repeats:
                for mode in list(filter(is_peer, teams)):
                    teams.pop(mode).close()
            for mode in list(teams)[:: -1 if turn % 2 else 1]:
                advance(mode)
    finally:
        for team in teams.values():
            team.close()
    if "failure" in results["ordinary"]:
        return {"ordinary": results["ordinary"]}
    return {mode: compare(result, results["ordinary"]) for mode, result in results.items()}


def compare(result, ordinary):
    if "failure" in result:
        return result
    first, *steady = result["seconds"]
    median = statistics.median(steady)
    unit = statistics.median(ordinary["seconds"][1 : 1 + len(steady)])
    return result | {
        "median_seconds": median,
        "time_ratio": median / unit,
        "peak_ratio": result["peak_bytes"] / ordinary["peak_bytes"],
        "first_step_extra": (first - median) / unit,
    }


def row(mode, result):
    if "failure" in result:
        return f"  {mode:<17} {result['failure']}"
    text = (
        f"  {mode:<17} step {result['median_seconds']:7.3f} s {result['time_ratio']:6.2f}×"
        f"   peak {result['peak_bytes'] / 2**20:6.0f} MiB {result['peak_ratio']:6.2f}×"
        f"   first {result['first_step_extra']:+6.2f}"
    )
    if "state_share" in result:
        text += f"   state {result['state_share']:.2f}×"
    notes = [f"median of {len(result['seconds']) - 1}", *result["workarounds"]]
    return f"{text}   ({', '.join(notes)})"


def main():
    args = parse_arguments()
    preload(args)
    setup = {"hushgrad": hushgrad.__version__, "torch": torch.__version__}
    setup |= {name: getattr(args, name) for name in ("threads", "ranks", "layout", "tiny")}
    print(", ".join(f"{name} {value}" for name, value in setup.items() if value))
    stored = json.loads(args.json.read_text())["results"] if args.json and args.json.exists() else {}
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for workload in args.workloads:
            print(f"{workload}: {'tiny' if args.tiny else WORKLOADS[workload].summary}", flush=True)
            results[workload] = measure(workload, args, folder)
            results[workload]["ordinary"]["summary"] = WORKLOADS[workload].summary
            print("\n".join(row(*item) for item in results[workload].items()), flush=True)
            if args.json:
                args.json.write_text(
                    json.dumps({"format": 1, **setup, "results": stored | results}, indent=1)
                )
    ours = (result for modes in results.values() for mode, result in modes.items() if not is_peer(mode))
    sys.exit(any("failure" in result for result in ours))


if __name__ == "__main__":
    main()
