"""Fine-tune a pretrained Hugging Face classifier privately on a CSV file of labelled text.

    python examples/classify_text.py --data reviews.csv --labels negative positive --epsilon 8

The guarantee covers the weights, and one row is its unit. It does not cover the number of rows, an
accuracy measured on private rows, or anything else taken from them: give the label names with --labels,
and use a model whose vocabulary was not built from these texts.
"""

import argparse
import functools
import itertools
import math
import random
import sys
import time

import torch
import torch.nn.functional as F
from _shared import InputError, load_pretrained, positive, read_labelled, run, tokenize
from tqdm.auto import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import hushgrad


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, help="a CSV file with a header")
    add("--eval-data", help="a file to measure accuracy on (default: a tenth of --data, held out)")
    add("--text-column", default="text", help="default: text")
    add("--label-column", default="label", help="default: label")
    add("--encoding", help="of the files (default: UTF-8)")
    add("--labels", nargs="+", help="the label names (default: those found in --data)")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the Hub, or a folder")
    add("--output", help="a folder to save the model in")
    add("--epsilon", type=positive(float), help="default: 8")
    add("--delta", type=positive(float), default=1e-5)
    add("--no-privacy", action="store_true", help="train without clipping or noise, for comparison")
    add("--noise-correction", action="store_true", help="take the noise out of Adam's second moment")
    add("--train-layers", type=positive(int), metavar="N", help="train only the last N blocks and the head")
    add("--epochs", type=positive(float), default=2)
    add("--batch-size", type=positive(int), default=256)
    add("--micro-batch-size", type=positive(int), default=32, help="bounds memory; the result is the same")
    add("--max-length", type=positive(int), default=128, help="in tokens")
    add("--lr", type=positive(float), help="falls to 0 (default: 1e-3, or 2e-4 with --no-privacy)")
    add("--seed", type=int, help="makes the run repeatable; whoever knows it can remove the noise")
    args = parser.parse_args(argv)
    if args.no_privacy and (args.epsilon or args.noise_correction):
        parser.error("--no-privacy goes with neither --epsilon nor --noise-correction")
    return args


def read_data(args):
    """Return the training rows, the evaluation rows and the label names."""
    train = read_labelled(args.data, args)
    held_out = read_labelled(args.eval_data, args) if args.eval_data else []
    names = list(dict.fromkeys(args.labels or sorted({row.label for row in train})))
    if len(names) < 2 or (not args.labels and len(names) > max(len(train) / 2, 2)):
        raise InputError(
            f"{args.data} has {len(train)} rows and {len(names)} distinct labels. "
            "A classifier needs two or more, each with several rows: check --label-column and --labels."
        )
    for path, rows in ((args.data, train), (args.eval_data, held_out)):
        if stray := next((row for row in rows if row.label not in names), None):
            raise InputError(f"{path}: line {stray.line} has the label {stray.label!r}, not one of {names}.")
    if not (args.labels or args.no_privacy):
        print("The label names come from the data, outside the guarantee. See --labels.", file=sys.stderr)
    if not held_out:
        # A secret coin for each row, so that no row's side depends on which other rows there are.
        coin = random.SystemRandom() if args.seed is None else random.Random(args.seed)
        rows, train = train, []
        for row in rows:
            (held_out if coin.random() < 0.1 else train).append(row)
    if not held_out or len(train) < args.batch_size:
        raise InputError(
            f"{len(train)} rows to train on and {len(held_out)} to evaluate on are too few. "
            f"Give a --batch-size below {args.batch_size}, more rows, or --eval-data."
        )
    return train, held_out, names


def encode(rows, names, tokenizer, max_length):
    encoded = tokenize(tokenizer, [row.text for row in rows], max_length)
    items = [
        {"input_ids": ids, "labels": names.index(row.label)} for ids, row in zip(encoded, rows, strict=True)
    ]
    # A batch keeps the dataset's order, so this gives each micro-batch texts of like length, and
    # little padding. Poisson sampling takes no notice of order.
    return sorted(items, key=lambda item: len(item["input_ids"]))


def collate(tokenizer, items):
    return dict(tokenizer.pad(items, padding_side="right", return_tensors="pt"))


def logits_of(model, batch):
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def loss_fn(model, batch):
    return F.cross_entropy(logits_of(model, batch), batch["labels"], reduction="none")


def freeze_below(model, layers):
    """Freeze all that comes before the last `layers` blocks, so that the backward pass can end there."""
    blocks = next((module for module in model.modules() if isinstance(module, torch.nn.ModuleList)), [])
    if layers > len(blocks):
        raise InputError(f"--train-layers is {layers}, but the model has {len(blocks)} blocks.")
    first = next(blocks[-layers].parameters())
    for parameter in itertools.takewhile(lambda parameter: parameter is not first, model.parameters()):
        parameter.requires_grad_(False)


def decay_linearly(optimizer, steps):
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    optimizer.register_step_post_hook(lambda *_: schedule.step())


def train_privately(model, dataset, collate_fn, args):
    """Train, and return the ε that was spent."""
    optimizer = hushgrad.FusedAdam(
        model.parameters(), args.lr or 1e-3, noise_correction=args.noise_correction
    )
    trainer = hushgrad.PrivateTrainer(
        model,
        optimizer,
        dataset,
        loss_fn,
        batch_size=args.batch_size,
        epochs=args.epochs,
        epsilon=args.epsilon or 8.0,
        delta=args.delta,
        clipping=hushgrad.FixedClipping(1.0),
        micro_batch_size=args.micro_batch_size,
        collate_fn=collate_fn,
        seed=args.seed,
    )
    decay_linearly(optimizer, trainer.total_steps)
    trainer.fit()
    return trainer.epsilon()


def train_ordinarily(model, dataset, collate_fn, args):
    optimizer = hushgrad.FusedAdam(model.parameters(), lr=args.lr or 2e-4)
    steps = math.ceil(args.epochs * len(dataset) / args.batch_size)
    decay_linearly(optimizer, steps)
    for _ in trange(steps):
        items = [dataset[index] for index in sorted(torch.randperm(len(dataset))[: args.batch_size].tolist())]
        for batch in micro_batches(items, collate_fn, args.micro_batch_size, model.device):
            (loss_fn(model, batch).sum() / len(items)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return math.inf


def micro_batches(items, collate_fn, size, device):
    for start in range(0, len(items), size):
        yield {key: value.to(device) for key, value in collate_fn(items[start : start + size]).items()}


@torch.no_grad()
def accuracy(model, dataset, collate_fn, size):
    batches = micro_batches(dataset, collate_fn, size, model.device)
    right = sum((logits_of(model, batch).argmax(1) == batch["labels"]).sum().item() for batch in batches)
    return right / len(dataset)


def main(argv=None):
    args = parse_arguments(argv)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    train, held_out, names = read_data(args)
    tokenizer = load_pretrained(AutoTokenizer, args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = load_pretrained(
        AutoModelForSequenceClassification,
        args.model,
        id2label=dict(enumerate(names)),
        label2id={name: index for index, name in enumerate(names)},
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    ).to("cuda" if torch.cuda.is_available() else "cpu")
    if args.train_layers:
        freeze_below(model, args.train_layers)
    train, held_out = (encode(rows, names, tokenizer, args.max_length) for rows in (train, held_out))
    collate_fn = functools.partial(collate, tokenizer)

    wall, cpu = time.perf_counter(), time.process_time()
    spent = (train_ordinarily if args.no_privacy else train_privately)(model.train(), train, collate_fn, args)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    score = accuracy(model.eval(), held_out, collate_fn, args.micro_batch_size)
    print(f"accuracy {score:.1%} on {len(held_out)} held-out rows")
    print("epsilon inf: no privacy" if args.no_privacy else f"epsilon {spent:.2f} at delta {args.delta:g}")
    print(f"training took {wall:.0f} s, and {cpu:.0f} s of CPU time")


if __name__ == "__main__":
    run(main)
