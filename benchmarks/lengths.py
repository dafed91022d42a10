"""A whole private step over an ordinary one, where items differ in length. The two take turns.

    python benchmarks/lengths.py sentences FILE     a text on each line, such as SST-2's
    python benchmarks/lengths.py bags

sentences   a BERT of 4 layers and width 256, against random batches that are padded to their longest
bags        four EmbeddingBags of 50,000 × 32 with offsets, and 1 to 19 ids in a bag

Both steps read and collate their items. The first is left out of the median, and given in ordinary steps.
"""

import argparse
import itertools
import random
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import hushgrad


def sentences(file):
    sys.path.sort(
        key=lambda entry: Path(entry) == Path(__file__).resolve().parent
    )  # `kernels` is a package too
    from transformers import BertConfig, BertForSequenceClassification

    # Only the lengths matter: one token for each word or mark, and two around them.
    lengths = [2 + len(re.findall(r"\w+|\S", line)) for line in file.read_text("utf-8").splitlines()]
    items = [(torch.randint(1, 30522, (length,)), length % 2) for length in lengths]
    config = BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)

    def collate(items):
        ids = pad_sequence([ids for ids, _ in items], batch_first=True)
        return ids, (ids > 0).long(), torch.tensor([label for _, label in items])

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0], batch[1]).logits, batch[2], reduction="none")

    return lambda: BertForSequenceClassification(config), items, collate, loss_fn, 256


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(50_000, 32) for _ in range(4))
        self.head = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, bags):
        return self.head(torch.cat([table(*bag) for table, bag in zip(self.tables, bags, strict=True)], 1))


def bags(_):
    items = [
        ([torch.randint(50_000, (random.randint(1, 19),)) for _ in range(4)], index % 2)
        for index in range(8192)
    ]

    def collate(items):
        columns = zip(*(ids for ids, _ in items), strict=True)
        joined = [
            (torch.cat(column), torch.tensor([0, *itertools.accumulate(map(len, column[:-1]))]))
            for column in columns
        ]
        return joined, torch.tensor([label for _, label in items])

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    return Bags, items, collate, loss_fn, 512


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["sentences", "bags"])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    if (args.workload == "sentences") != bool(args.file):
        parser.error("sentences, and only that, needs a FILE")
    build, items, collate, loss_fn, size = {"sentences": sentences, "bags": bags}[args.workload](args.file)
    size, model, twin = args.batch_size or size, build(), build()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    options = {"batch_size": size, "steps": 10**4, "noise_multiplier": 1.0, "collate_fn": collate}
    trainer = hushgrad.PrivateTrainer(
        twin, hushgrad.FusedAdam(twin.parameters(), 1e-4), items, loss_fn, **options
    )

    def ordinary():
        loss_fn(model, collate(random.sample(items, size))).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    times = {ordinary: [], trainer.step: []}
    for _ in range(1 + args.rounds):
        for step, seconds in times.items():
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    (_, *plain), (first, *private) = times.values()
    unit, median = statistics.median(plain), statistics.median(private)
    print(f"ordinary {unit:.3f} s, private {median / unit:.2f}×, first step {(first - median) / unit:+.1f}")
    sys.exit(trainer.fallback_reason)


if __name__ == "__main__":
    main()
