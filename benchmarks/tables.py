"""What lazy noise costs, and what the semi-synchronous pipeline saves. The modes take their steps in turn.

    python benchmarks/tables.py lazy
    torchrun --standalone --nproc-per-node 2 benchmarks/tables.py pipeline

`lazy` is the rec workload with plain SGD, against an ordinary step with sparse gradients.
`pipeline` is the rec model with sharded tables and plain SGD. It runs with no delay, and then with a
SIMULATED link delay: a sleep before each all-to-all, sized so that a step's exchanges last about as long
as its dense work.
"""

import argparse
import itertools
import statistics
import time

import torch
import torch.distributed as dist
from modes import fetch
from torch import nn
from torch.utils.data import TensorDataset
from workloads import Recommender, class_loss

import hushgrad

BATCH, TABLES = 1024, 8
EXCHANGES = 6  # in a step: counts, ids and vectors, for the lookup and again for the gradients


def medians(steppers, rounds):
    seconds = {name: [] for name in steppers}
    for _ in range(3 + rounds):
        for name, step in steppers.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[3:]) for name, times in seconds.items()}


def examples(rows, count):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        *(torch.randint(*sizes, generator=generator) for sizes in [(rows, (count, TABLES, 4)), (2, (count,))])
    )


def private_step(model, dataset, batch_size, **options):
    return hushgrad.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        dataset,
        lambda model, batch: class_loss(model(batch[0]), batch[1]),
        batch_size=batch_size,
        steps=10**6,
        noise_multiplier=1.0,
        delta=1e-7,
        **options,
    ).step


def sparse_step(model, dataset):
    for table in model.tables:
        table.sparse = True
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        ids, labels = dataset[torch.randint(len(dataset), (BATCH,))]
        class_loss(model(ids), labels).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def lazy(args):
    steppers = {}
    for rows in (args.rows, 10 * args.rows):
        dataset = examples(rows, 200 * BATCH)
        if rows == args.rows:
            steppers["ordinary sparse SGD"] = sparse_step(Recommender(rows), dataset)
        steppers[f"lazy noise, {rows:,} rows"] = private_step(
            Recommender(rows), dataset, BATCH, lazy_noise=True
        )
    times = medians(steppers, args.repeats)
    for (name, seconds), above in zip(times.items(), [None, *times.values()], strict=False):
        print(
            f"{name:<28} {seconds * 1e3:6.1f} ms"
            + (f"  {seconds / above:.2f}× the row above" if above else "")
        )


class Sharded(Recommender):
    def __init__(self, rows, width):
        super().__init__(1)
        self.head = nn.Sequential(
            nn.Linear(256, width), nn.ReLU(), nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 2)
        )
        self.tables = nn.ModuleList(hushgrad.ShardedEmbeddingBag(rows, 32, mode="sum") for _ in range(TABLES))

    def forward(self, ids):
        return self.head(torch.cat([table(ids[:, index]) for index, table in enumerate(self.tables)], 1))


class WithLoss(Sharded):
    def forward(self, batch):
        return class_loss(super().forward(batch[0]), batch[1]) / BATCH, None


def pipeline(args):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rows, size = args.rows // 25, BATCH * dist.get_world_size()
    dataset = examples(rows, 20 * size)

    def lookups(model):
        return {table: lambda batch, i=i: batch[0][:, i] for i, table in enumerate(model.tables)}

    def private(start):
        model = Sharded(rows, args.width)
        return private_step(
            model, dataset, size, pipeline=hushgrad.SemiSync(lookups(model), start), lazy_noise=True
        )

    def ordinary(start):
        model, batches = WithLoss(rows, args.width), itertools.repeat(fetch(TensorDataset(*dataset[:size])))
        runner = hushgrad.SemiSyncPipeline(
            model, torch.optim.SGD(model.parameters(), lr=0.01), lookups(model), start
        )
        return lambda: runner.progress(batches)

    def dense_alone(make):
        """The same step without tables: the length of the dense work."""
        head = nn.parallel.DistributedDataParallel(Sharded(2, args.width).head)
        inputs = TensorDataset(torch.randn(len(dataset), 32 * TABLES), dataset.tensors[1])
        if make is private:
            return private_step(head, inputs, size)
        return lambda: class_loss(head(inputs[:BATCH][0]), inputs[:BATCH][1]).mean().backward()

    exchange = dist.all_to_all_single
    for make in (private, ordinary):
        steppers = {"sync": make(10**9), "semi-sync": make(0)}
        (dense,) = medians({"dense": dense_alone(make)}, 5).values()
        for delay in (0.0, dense / EXCHANGES):
            dist.all_to_all_single = lambda *a, delay=delay, **k: time.sleep(delay) or exchange(*a, **k)
            sync, semi = medians(steppers, args.repeats).values()
            label = f"simulated delay of {delay * 1e3:.1f} ms" if delay else "no delay"
            times = f"sync {sync * 1e3:6.1f} ms, semi-sync {semi * 1e3:6.1f} ms"
            if dist.get_rank() == 0:
                print(f"{make.__name__:<9} {label:<28} {times}: {sync / semi:.2f}× as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["lazy", "pipeline"])
    parser.add_argument("--rows", type=int, default=250_000, help="of each table; `pipeline` takes a 25th")
    parser.add_argument("--width", type=int, default=512, help="of the first dense layer, for `pipeline`")
    parser.add_argument("--repeats", type=int, default=40)
    arguments = parser.parse_args()
    {"lazy": lazy, "pipeline": pipeline}[arguments.what](arguments)
