"""Time and peak memory at ten times the batch, the dataset or the tokens. Runs on Linux.

    python benchmarks/scaling.py examples    # cnn, in micro-batches of 256
    python benchmarks/scaling.py tokens      # vocabulary, with its head fused

The peak is resident memory above that of the loaded model and dataset.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from functools import partial

import psutil
import torch
from modes import fused_loss
from torch.utils.data import TensorDataset
from workloads import class_loss, cnn, vocabulary

import hushgrad


def images(batch_size, dataset_size):
    dataset = TensorDataset(torch.randn(dataset_size, 1, 28, 28), torch.randint(10, (dataset_size,)))
    return (
        cnn(tiny=False).model,
        dataset,
        lambda model, batch: class_loss(model(batch[0]), batch[1]),
        batch_size,
    )


def text(tokens):
    model, ids, labels = vocabulary(tiny=False, tokens=tokens)
    return model, TensorDataset(ids, labels), fused_loss, len(ids)


# The rounds, and what to build for each row.
TABLES = {
    "examples": (
        6,
        {
            f"batch {batch:,} of {size:,}": partial(images, batch, size)
            for size in (20_000, 200_000)
            for batch in (512, 5120)
        },
    ),
    "tokens": (2, {f"{tokens:,} tokens": partial(text, tokens) for tokens in (1024, 10_240)}),
}


def serve(build, pipe):
    model, dataset, loss_fn, batch_size = build()
    trainer = hushgrad.PrivateTrainer(
        model,
        hushgrad.FusedAdam(model.parameters()),
        dataset,
        loss_fn,
        batch_size=batch_size,
        micro_batch_size=256,
        steps=100,
        noise_multiplier=1.0,
        delta=1e-6,
    )
    resting = psutil.Process().memory_info().rss
    while pipe.recv():
        start = time.perf_counter()
        examples = trainer.step().diagnostics.batch_size
        seconds = (time.perf_counter() - start) / examples
        pipe.send((seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resting))


def main(table="examples"):
    rounds, rows = TABLES[table]
    context, pipes, replies = multiprocessing.get_context("fork"), {}, {name: [] for name in rows}
    for name, build in rows.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(build, theirs), daemon=True).start()
        theirs.close()
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            replies[name].append(pipe.recv())
    for name, figures in replies.items():
        seconds = statistics.median(seconds for seconds, _ in figures[1:])
        print(f"{name:<24} {seconds * 1e3:9.3f} ms an example, peak {figures[-1][1] / 2**20:4.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
