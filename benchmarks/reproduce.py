"""Reproduce published accuracies of private training, and show what adaptive clipping is for.

    python benchmarks/reproduce.py --mnist mnist.npz --fashion /usr/share/datasets/fashion-mnist

Each finished run goes into the results file, so the script can be stopped and started again.
"""

import argparse
import gzip
import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import hushgrad

FORMAT = 1
SEEDS = (0, 1, 2)
MICRO_BATCH = 320  # its activations stay in the cache
BOUND_EVERY = 10  # steps between the bounds that are kept for the plot


class Row(NamedTuple):
    source: str
    data: str
    batch_size: int
    learning_rate: float
    noise_multiplier: float
    max_norm: float
    epochs: int
    published: float
    tanh: bool  # tanh, momentum and pixels in [0, 1]; otherwise ReLU, no momentum and normalised pixels


ROWS = (
    Row("Opacus's example", "MNIST", 240, 0.25, 1.3, 1.5, 15, 94.63, tanh=False),
    Row("Tramèr and Boneh 2021", "MNIST", 512, 0.5, 1.23, 0.1, 40, 98.1, tanh=True),
    Row("Tramèr and Boneh 2021", "Fashion-MNIST", 2048, 4.0, 2.15, 0.1, 40, 86.0, tanh=True),
)


class Run(NamedTuple):
    row: Row
    seed: int
    factor: float = 1  # the first bound, over the published one
    adaptive: bool = False

    @property
    def name(self):
        rule = "adaptive" if self.adaptive else "fixed"
        return f"{self.row.source}, {self.row.data}, {rule} from {self.factor:g}×, seed {self.seed}"


MISTUNED = [Run(ROWS[0], 0, factor, adaptive) for factor in (100, 10, 0.01) for adaptive in (False, True)]
PUBLISHED = [Run(row, seed) for seed in SEEDS for row in ROWS]
RUNS = [*PUBLISHED[: len(ROWS)], *MISTUNED, *PUBLISHED[len(ROWS) :]]
STARTS = {
    1: ("0.3", "tuned"),
    100: ("C3", "100× too high"),
    10: ("C1", "10× too high"),
    0.01: ("C0", "100× too low"),
}


def read_split(path, split):
    """Images [n, 28, 28] and labels [n], from an .npz file or from a folder of gzipped IDX files."""
    if path.is_file():
        with np.load(path) as arrays:
            return arrays[f"x_{split}"], arrays[f"y_{split}"]
    prefix = {"train": "train", "test": "t10k"}[split]
    images = gzip.decompress((path / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((path / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(
        labels, np.uint8, offset=8
    )


def load(path, split, row):
    images, labels = read_split(path, split)
    pixels = torch.tensor(images, dtype=torch.float32)[:, None] / 255
    return TensorDataset(pixels if row.tanh else (pixels - 0.1307) / 0.3081, torch.tensor(labels).long())


def network(row):
    activation, padding = (nn.Tanh, 2) if row.tanh else (nn.ReLU, 3)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=padding), activation(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), activation(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), activation(), nn.Linear(32, 10)),
    )
    # The same function, but torch's max-pooling on the CPU is several times faster in this order.
    return model.to(memory_format=torch.channels_last)


def loss_fn(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels, reduction="none")


@torch.no_grad()
def accuracy(model, dataset):
    images, labels = dataset.tensors
    guesses = torch.cat([model(part).argmax(1) for part in images.split(MICRO_BATCH)])
    return round(100 * float((guesses == labels).double().mean()), 2)


def train(run, path):
    row, start = run.row, time.process_time()
    training, test = load(path, "train", row), load(path, "test", row)
    torch.manual_seed(run.seed)
    model = network(row)
    rule = hushgrad.AdaptiveClipping if run.adaptive else hushgrad.FixedClipping
    trainer = hushgrad.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), row.learning_rate, momentum=0.9 if row.tanh else 0),
        training,
        loss_fn,
        batch_size=row.batch_size,
        epochs=row.epochs,
        noise_multiplier=row.noise_multiplier,
        delta=1e-5,
        clipping=rule(row.max_norm * run.factor),
        micro_batch_size=MICRO_BATCH,
        seed=run.seed,
    )
    bounds, curve = [], [(0, accuracy(model, test))]
    every = trainer.total_steps // row.epochs if row is ROWS[0] and run.seed == 0 else trainer.total_steps
    for result in trainer:
        bounds.append(result.max_norm)
        if result.step % every == 0 or result.step == trainer.total_steps:
            curve.append((result.step, accuracy(model, test)))
    return {
        "accuracy": curve[-1][1],
        "epsilon": trainer.epsilon(),
        "steps": trainer.steps_taken,
        "fallback": trainer.fallback_reason,
        "cpu_seconds": round(time.process_time() - start),
        "curve": curve,
        "bounds": [
            float(f"{bound:.3g}") for bound in (bounds[::BOUND_EVERY] if run.adaptive else bounds[:1])
        ],
    }


def read_results(path):
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    if stored.get("format") != FORMAT:
        raise SystemExit(f"{path} is not a results file of format {FORMAT}. Give another --results.")
    return stored["runs"]


def write_results(path, results):
    draft = path.with_name(path.name + ".new")
    lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()]
    draft.write_text(f'{{"format": {FORMAT}, "runs": {{\n' + ",\n".join(lines) + "\n}}\n")
    draft.replace(path)


def print_tables(results):
    print("| Source | Data | ε | Published | hushgrad | Each seed | CPU time a run |\n" + "|---" * 7 + "|")
    for row in ROWS:
        if done := [results[run.name] for run in PUBLISHED if run.row is row and run.name in results]:
            scores = [result["accuracy"] for result in done]
            spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
            print(
                f"| {row.source} | {row.data} | {done[0]['epsilon']:.2f} | {row.published}% "
                f"| {statistics.mean(scores):.2f}{spread}% | {', '.join(f'{s:.2f}' for s in scores)} "
                f"| {statistics.mean(result['cpu_seconds'] for result in done):.0f} s |"
            )
    print("\n| Run | Accuracy | Last bound |\n|---|---|---|")
    for run in MISTUNED:
        if result := results.get(run.name):
            print(f"| {run.name} | {result['accuracy']:.2f}% | {result['bounds'][-1]:.3g} |")


def plot(path, results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), dpi=120, layout="constrained")
    left, right = figure.subplots(1, 2)
    for run in (PUBLISHED[0], *MISTUNED):
        if result := results.get(run.name):
            colour, start = STARTS[run.factor]
            style = {"color": colour, "linestyle": "-" if run.adaptive else "--", "linewidth": 1.4}
            steps = range(0, result["steps"], BOUND_EVERY)
            left.plot(steps, result["bounds"] * (1 if run.adaptive else len(steps)), **style)
            label = f"{'adaptive' if run.adaptive else 'fixed'}, {start}: {result['accuracy']:.1f}%"
            right.plot(*zip(*result["curve"], strict=True), label=label, **style)
    left.set(ylabel="clipping norm", yscale="log")
    right.set(ylabel="test accuracy (%)", ylim=(0, 100))
    for panel in (left, right):
        panel.set(xlabel="steps")
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mnist", type=Path, help="an .npz file (x_train, ...), or a folder of IDX files")
    parser.add_argument("--fashion", type=Path, help="the same, for Fashion-MNIST")
    parser.add_argument("--results", type=Path, default=Path("reproduce.json"), help="read, and added to")
    parser.add_argument("--plot", type=Path, help="where to draw the mistuned runs")
    options = parser.parse_args()
    paths = {"MNIST": options.mnist, "Fashion-MNIST": options.fashion}
    for path in paths.values():
        if path and not path.exists():
            parser.error(f"{path} does not exist")

    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = read_results(options.results)
    if not results and not any(paths.values()):
        parser.error("give --mnist or --fashion, or the --results of earlier runs")
    for run in RUNS:
        if paths[run.row.data] and run.name not in results:
            result = train(run, paths[run.row.data])
            results = read_results(options.results) | {
                run.name: result
            }  # another process may have added some
            write_results(options.results, results)
            print(
                f"{run.name}: {result['accuracy']:.2f}% in {result['cpu_seconds']:.0f} s of CPU", flush=True
            )
    print_tables(results)
    if options.plot:
        plot(options.plot, results)


if __name__ == "__main__":
    main()
