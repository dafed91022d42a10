"""Train a DLRM-style rating model privately on a ratings file, on one process or many.

    torchrun --standalone --nproc-per-node 2 examples/movielens.py --data ratings.csv --schedule stash

The file is CSV with a header, and has a user, an item and a rating in each row. One rating is the unit of
privacy, or with --per-person one user. The RMSE is on a held-out tenth, and is outside the guarantee.
"""

import argparse
import math
import re
import zlib

import torch
import torch.distributed as dist
from _shared import InputError, positive, read_csv, run
from torch import nn
from torch.utils.data import TensorDataset

import hushgrad

WIDTH = 4


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True)
    for role, name in {"user": "userId", "item": "movieId", "rating": "rating"}.items():
        add(f"--{role}-column", default=name, help=f"default: {name}")
    add("--encoding", help="of the file (default: UTF-8)")
    add(
        "--schedule",
        choices=["sync", "no-stash", "stash"],
        default="sync",
        help="the last two are semi-synchronous",
    )
    add("--no-privacy", action="store_true")
    add(
        "--per-person",
        type=positive(int),
        metavar="K",
        help="protect users, taking at most K ratings of each",
    )
    add("--lazy-noise", action="store_true")
    add("--epsilon", type=positive(float), default=8.0)
    add("--delta", type=positive(float), default=1e-6)
    add("--epochs", type=positive(int), default=10)
    add("--batch-size", type=positive(int), default=4096, help="ratings, or users with --per-person")
    add("--max-norm", type=positive(float), default=2.0)
    add("--lr", type=positive(float), default=0.1, help="for the dense layers")
    add("--table-lr", type=positive(float), default=20.0)
    add("--rows", type=positive(int), default=2**17, help="of each table; ids are hashed into them")
    add("--middle", type=float, default=3.0, help="of the rating scale, where predictions start")
    add("--seed", type=int, help="makes the run repeatable; whoever knows it can remove the noise")
    args = parser.parse_args(argv)
    if args.no_privacy and (args.per_person or args.lazy_noise):
        parser.error("--per-person and --lazy-noise do not go with --no-privacy")
    return args


def read_ratings(path, columns, encoding=None):
    """Return the users, the items and the ratings, from the three `columns` in that order."""
    lines, users, items, ratings = zip(*read_csv(path, columns, encoding), strict=True)
    for line, rating in zip(lines, ratings, strict=True):
        if not re.fullmatch(r"[+-]?\d{1,9}(\.\d*)?", rating):
            raise InputError(f"{path}: line {line} has the rating {rating!r}. Give a number such as 3.5.")
    return users, items, list(map(float, ratings))


class RatingModel(nn.Module):
    """Each table's first column is a bias. The others meet in a dot product, and then in a small network."""

    def __init__(self, rows, middle):
        super().__init__()
        self.users, self.items = (hushgrad.ShardedEmbeddingBag(rows, 1 + WIDTH) for _ in range(2))
        self.top = nn.Sequential(nn.Linear(2 * WIDTH + 1, 16), nn.ReLU(), nn.Linear(16, 1))
        with torch.no_grad():
            self.users.weight.mul_(0.01)
            self.items.weight.mul_(0.01)
            self.top[-1].bias.fill_(middle)

    def forward(self, batch):
        users, items, ratings = batch
        user, item = self.users(users), self.items(items)
        dot = (user[:, 1:] * item[:, 1:]).sum(1, keepdim=True)
        predictions = user[:, 0] + item[:, 0] + self.top(torch.cat([user[:, 1:], item[:, 1:], dot], 1))[:, 0]
        return (predictions - ratings).square() / 2, predictions


def hashed(names, rows):
    """Hash each id to a table row, [ids, 1]. A list of the ids in the file would itself be private."""
    return torch.tensor([[zlib.crc32(name.encode()) % rows] for name in names])


def train_privately(args, model, optimizer, schedule, dataset, owners):
    if args.per_person:
        dataset = hushgrad.PerPerson(dataset, owners, max_rows=args.per_person)
    trainer = hushgrad.PrivateTrainer(
        model,
        optimizer,
        dataset,
        lambda model, batch: model(batch)[0],
        batch_size=args.batch_size,
        epochs=args.epochs,
        epsilon=args.epsilon,
        delta=args.delta,
        clipping=hushgrad.FixedClipping(args.max_norm),
        pipeline=hushgrad.SemiSync(*schedule),
        lazy_noise=args.lazy_noise,
        seed=args.seed,
    )
    trainer.fit()
    return (
        f"ε = {trainer.epsilon():.2f} at δ = {args.delta:g} for one {'user' if args.per_person else 'rating'}"
    )


def train_ordinarily(args, model, optimizer, schedule, dataset, rank, ranks):
    size = min(args.batch_size, len(dataset))
    for group in optimizer.param_groups:
        group["lr"] *= ranks / size  # the pipeline sums each rank's losses, and averages over the ranks
    pipeline = hushgrad.SemiSyncPipeline(model, optimizer, *schedule)
    generator = torch.Generator().manual_seed(args.seed or 0)
    for _ in range(args.epochs):
        orders = torch.randperm(len(dataset), generator=generator).split(size)
        batches = (dataset[order[rank::ranks]] for order in orders)
        for _ in orders:
            pipeline.progress(batches)
    pipeline.flush()
    return "no privacy"


def main(argv=None):
    args = parse_arguments(argv)
    columns = [args.user_column, args.item_column, args.rating_column]
    users, items, ratings = read_ratings(args.data, columns, args.encoding)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tensors = hashed(users, args.rows), hashed(items, args.rows), torch.tensor(ratings)
    # By its own ids, so that no other row decides whether a row is trained on.
    held_out = hashed(map("/".join, zip(users, items, strict=True)), 10)[:, 0] == 0
    training, test = (TensorDataset(*(t[chosen] for t in tensors)) for chosen in (~held_out, held_out))

    if args.seed is not None:
        torch.manual_seed(args.seed)
    model = RatingModel(args.rows, args.middle)
    tables = {"params": [model.users.weight, model.items.weight], "lr": args.table_lr}
    optimizer = torch.optim.SGD([tables, {"params": model.top.parameters()}], lr=args.lr)
    lookups = {model.users: lambda batch: batch[0], model.items: lambda batch: batch[1]}
    schedule = lookups, 2**62 if args.schedule == "sync" else 0, args.schedule == "stash"
    if args.no_privacy:
        privacy = train_ordinarily(args, model, optimizer, schedule, training, rank, ranks)
    else:
        owners = [user for user, out in zip(users, held_out.tolist(), strict=True) if not out]
        privacy = train_privately(args, model, optimizer, schedule, training, owners)

    with torch.no_grad():
        rmse = math.sqrt(2 * model(test.tensors)[0].mean())
    baseline = (test.tensors[2] - training.tensors[2].mean()).square().mean().sqrt()
    if rank == 0:
        print(f"RMSE {rmse:.4f} (the global mean: {baseline:.4f}), {privacy}")
    if dist.is_initialized():
        dist.destroy_process_group()
    return rmse


if __name__ == "__main__":
    run(main)
