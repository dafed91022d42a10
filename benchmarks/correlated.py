"""Compare correlated noise with DP-SGD on Fashion-MNIST, at equal ε and equal epochs.

    python benchmarks/correlated.py --data /usr/share/datasets/fashion-mnist [CASE ...]

Each side tunes its batch size and its rate by the same search, on a validation split. Each finished run goes into
the results file, so the script can be stopped and started again. Without --data it only prints what is stored.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from reproduce import accuracy, loss_fn, read_split
from torch import nn
from torch.utils.data import TensorDataset

import hushgrad

FORMAT = 1
TRAINING = 50_000  # the other 10,000 training images are for validation
TUNING_SEED, SEEDS = 100, (0, 1, 2)
SHARES = (1, 2 / 3, 1 / 2, 1 / 3, 1 / 4)  # of the case's ε, at which correlated noise is tried


class Case(NamedTuple):
    title: str
    epsilon: float
    epochs: int
    adam: bool
    start: tuple[int, float]  # the batch size and the rate from which both searches set out


CASES = {
    "few": Case("2 epochs, SGD", 8.0, 2, False, (256, 16.0)),
    "adam": Case("2 epochs, Adam", 8.0, 2, True, (256, 0.016)),
    "many": Case("20 epochs, SGD", 8.0, 20, False, (1024, 16.0)),
    "strict": Case("2 epochs, SGD", 1.0, 2, False, (512, 8.0)),
}


@functools.cache
def splits(path):
    """Training, validation and test data: images of 14 × 14, each standardised by itself."""

    def tensors(split):
        images, labels = read_split(path, split)
        pixels = F.avg_pool2d(torch.tensor(images).float(), 2).flatten(1)
        return F.layer_norm(pixels, [196]), torch.tensor(labels).long()

    x, y = tensors("train")
    parts = (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:]), tensors("test")
    return [TensorDataset(*part) for part in parts]


def train(path, case, mechanism, epsilon, batch_size, rate, seed):
    (training, validation, test), start = splits(path), time.process_time()
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = (hushgrad.FusedAdam if case.adam else torch.optim.SGD)(model.parameters(), rate)
    settings = {"batch_size": batch_size, "epochs": case.epochs, "epsilon": epsilon, "seed": seed}
    trainer = hushgrad.PrivateTrainer(model, optimizer, training, loss_fn, mechanism=mechanism, **settings)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, trainer.total_steps)
    for _ in trainer:
        schedule.step()
    used = trainer.mechanism or hushgrad.CorrelatedNoise(1, 0.0)
    return {
        "validation": accuracy(model, validation),
        "test": accuracy(model, test),
        "groups": used.groups,
        "decay": used.decay,
        "seconds": round(time.process_time() - start, 1),
    }


class Runs:
    """Trains what the results file lacks."""

    def __init__(self, data, file):
        self.data, self.file = data, file
        self.stored = json.loads(file.read_text("utf-8"))["runs"] if file.exists() else {}

    def get(self, name, correlated, epsilon, batch_size, rate, seed):
        side = "correlated" if correlated else "independent"
        key = f"{name}, {side}, epsilon {epsilon:.3g}, batch {batch_size}, rate {rate:g}, seed {seed}"
        if key not in self.stored:
            if self.data is None:
                raise SystemExit(f"{self.file} lacks the run '{key}'. Give --data.")
            mechanism = hushgrad.CorrelatedNoise() if correlated else None
            self.stored[key] = train(self.data, CASES[name], mechanism, epsilon, batch_size, rate, seed)
            lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in self.stored.items())
            self.file.write_text(f'{{"format": {FORMAT}, "runs": {{\n{lines}\n}}}}\n', "utf-8")
        return self.stored[key]


def tuned(run, best):
    """Move to the best of the eight neighbours, at half and twice each setting, until none is better."""
    while True:
        around = itertools.product((best[0], best[0] // 2, best[0] * 2), (best[1], best[1] / 2, best[1] * 2))
        if (found := max(around, key=lambda candidate: run(*candidate, TUNING_SEED)["validation"])) == best:
            return best
        best = found


def measure(runs, name, correlated, epsilon, settings):
    """Print a row, and return its mean accuracy."""
    results = [runs.get(name, correlated, epsilon, *settings, seed) for seed in SEEDS]
    scores = [result["test"] for result in results]
    noise = "b = {groups}, λ = {decay:g}".format(**results[0]) if correlated else "independent"
    print(
        f"| {CASES[name].title} | {epsilon:.3g} | {noise} | {settings[0]} | {settings[1]:g} "
        f"| {statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}% |",
        flush=True,
    )
    return statistics.mean(scores)


def compare(runs, name):
    """The share of ε at which correlated noise matches DP-SGD, by interpolation in log ε.

    The lower values of ε keep the settings that were tuned at the case's own.
    """
    case = CASES[name]
    plain, ours = (
        tuned(functools.partial(runs.get, name, side, case.epsilon), case.start) for side in (False, True)
    )
    goal, above = measure(runs, name, False, case.epsilon, plain), None
    for share in SHARES:
        score = measure(runs, name, True, share * case.epsilon, ours)
        if score < goal:
            if above is None:
                return "not matched"
            part = (goal - score) / (above[1] - score)
            return f"matched at {share * math.pow(above[0] / share, part):.2f} of ε"
        above = share, score
    return f"matched below {SHARES[-1]:.2f} of ε"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--data", type=Path, help="a folder of gzipped IDX files")
    parser.add_argument("--results", type=Path, default=Path("correlated.json"))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    runs = Runs(args.data, args.results)
    print("| Run | ε | Noise | B | Rate | Test accuracy |\n|---|--:|---|--:|--:|--:|")
    verdicts = {name: compare(runs, name) for name in args.cases or CASES}
    for name, verdict in verdicts.items():
        print(f"\n{CASES[name].title}, ε = {CASES[name].epsilon:g}: {verdict}")


if __name__ == "__main__":
    main()
