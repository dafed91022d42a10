"""Batches that are padded to their longest example: a step is that of each example alone, or is refused."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import Custom, assert_exact, epoch, private, weights
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from hushgrad import FallbackWarning, HushgradError


def items_of(lengths=(3, 7, 2, 5, 6, 4)):
    torch.manual_seed(0)
    return [(torch.randint(1, 11, (n,)), torch.randint(3, (n,)), torch.tensor(n % 3)) for n in lengths]


def collate(items, side="right"):
    ids, tags, labels = zip(*items, strict=True)
    return {
        "ids": pad_sequence(ids, True, 0, side),
        "tags": pad_sequence(tags, True, -100, side),
        "lengths": torch.tensor(list(map(len, ids))),
        "labels": torch.stack(labels),
    }


def on_the_left(items):
    return collate(items, "left")


def model_of(forward):
    layers = {"embed": nn.Embedding(11, 4), "lstm": nn.LSTM(4, 4, batch_first=True), "head": nn.Linear(4, 3)}
    return Custom(forward, **layers, attend=nn.MultiheadAttention(4, 2, batch_first=True))


def tagger(layers, ids):
    return layers["head"](layers["embed"](ids).tanh())


def reader(layers, ids):
    return layers["head"](layers["lstm"](layers["embed"](ids))[0])


def packed(layers, ids, lengths):
    rows = pack_padded_sequence(layers["embed"](ids), lengths, True, enforce_sorted=False)
    return layers["head"](pad_packed_sequence(layers["lstm"](rows)[0], True)[0])


def causal(layers, ids, mask):
    x = layers["embed"](ids)
    return layers["head"](layers["attend"](x, x, x, attn_mask=mask, need_weights=False)[0])


def tags(out, batch):
    return F.cross_entropy(out.mT, batch["tags"])


def label(out, batch):
    return F.cross_entropy(out, batch["labels"])


def of_ids(loss):
    return lambda model, batch: loss(model(batch["ids"]), batch)


def next_token(model, batch):
    out = model(batch["ids"][:, :-1].clamp(max=10))
    return F.cross_entropy(out.flatten(0, 1), batch["tags"][:, 1:].flatten())


def masked_mean(out, batch):
    mask = batch["ids"] > 0
    return label((out * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), batch)


def with_a_causal_mask(model, batch):
    length = batch["ids"].size(1)
    return tags(model(batch["ids"], torch.ones(length, length).triu(1).bool()), batch)


def by_its_sizes(out, batch):
    size, length, classes = out.shape
    return F.cross_entropy(out.view(size * length, classes), batch["tags"].view(size * length))


def sorted_by_length(model, batch):
    order = batch["lengths"].argsort(descending=True)
    return F.cross_entropy(model(batch["ids"][order]).mT, batch["tags"][order])


def over_a_constant(out, batch, longest=7):
    terms = F.cross_entropy(out.reshape(-1, out.shape[-1]), batch["tags"].flatten(), reduction="none")
    return terms.sum() / len(out) / longest


EXACT = {
    "tags": (reader, of_ids(tags)),
    "flattened in the model": (
        lambda layers, ids: reader(layers, ids).flatten(0, 1),
        of_ids(lambda out, batch: F.cross_entropy(out, batch["tags"].flatten())),
    ),
    "the next token": (reader, next_token),
    "each one's last position": (
        reader,
        of_ids(lambda out, batch: label(out[torch.arange(len(out)), batch["lengths"] - 1], batch)),
    ),
    "the first position": (reader, of_ids(lambda out, batch: label(out[:, 0], batch))),
    "the length as an argument": (
        lambda layers, ids, length: causal(layers, ids, torch.ones(length, length).triu(1).bool()),
        lambda model, batch: tags(model(batch["ids"], batch["ids"].size(1)), batch),
    ),
    "a masked mean": (reader, of_ids(masked_mean)),
    "by its sizes": (reader, of_ids(by_its_sizes)),
    "with noise": (reader, of_ids(lambda out, batch: tags(out + 0 * torch.randn_like(out), batch))),
    "a weight after the first size": (reader, of_ids(lambda out, batch: 0.5 * over_a_constant(out, batch))),
    "sorted by length": (reader, sorted_by_length),
    "a constant divisor": (reader, of_ids(over_a_constant)),
    "a masked mean in the model": (
        lambda layers, ids, mask: (tagger(layers, ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
        lambda model, batch: label(model(batch["ids"], batch["ids"] > 0), batch),
    ),
    "the model's own loss": (
        lambda layers, ids, tags: F.cross_entropy(reader(layers, ids).mT, tags),
        lambda model, batch: model(batch["ids"], batch["tags"]),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_result_that_ignores_the_padding_stays_on_the_fast_path(name):
    forward, loss = EXACT[name]
    assert_exact(model_of(forward), items_of(), loss, collate_fn=collate)


def test_two_calls_on_fields_of_different_lengths():
    def pairs(items):
        return [pad_sequence(field, True) for field in zip(*items, strict=True)]

    def loss(model, batch):
        chosen, rejected = ((model(ids)[..., 0] * (ids > 0)).sum(1) for ids in batch)
        return -F.logsigmoid(chosen - rejected).mean()

    items = [(a[0], b[0]) for a, b in zip(items_of(), items_of([8, 3, 4, 2, 9, 5]), strict=True)]
    assert_exact(model_of(reader), items, loss, collate_fn=pairs)


def test_padding_on_the_left():
    loss = of_ids(lambda out, batch: tags(out, batch) + label(out[:, -1], batch))
    assert_exact(model_of(tagger), items_of(), loss, collate_fn=on_the_left)


@pytest.mark.parametrize("reads_padding", [False, True])
def test_two_lengths_with_the_batch_second(reads_padding):
    def pairs(items):
        source, target = zip(*items, strict=True)
        return pad_sequence(source), pad_sequence(target)

    def forward(layers, source, target):
        summary = (layers["embed"](source) * (reads_padding | (source > 0))[..., None]).sum(0)
        return layers["head"]((layers["embed"](target) + summary).tanh()).flatten(0, 1)

    def loss(model, batch):
        source, target = batch
        return F.cross_entropy(
            model(source, target[:-1]), torch.where(target > 0, target % 3, -100)[1:].flatten()
        )

    items = [(a[0], b[0]) for a, b in zip(items_of(), items_of([8, 3, 4, 2, 9, 5]), strict=True)]
    with pytest.warns(FallbackWarning) if reads_padding else nullcontext():
        assert_exact(model_of(forward), items, loss, collate_fn=pairs, batch_first=False)


@pytest.mark.parametrize("lengths", [(4, 12, 8, 6, 10, 6), (5, 12, 9, 3, 8, 7)])
def test_a_model_that_shortens_the_sequence(lengths):
    def loss(model, batch):
        return F.cross_entropy(model(batch["ids"]).mT, batch["tags"][:, ::2])

    model = model_of(lambda layers, ids: reader(layers, ids)[:, ::2])
    assert_exact(model, items_of(lengths), loss, collate_fn=collate)


@pytest.mark.filterwarnings("ignore", category=FallbackWarning)
def test_packing_within_the_model():
    def loss(model, batch):
        return tags(model(batch["ids"], batch["lengths"]), batch)

    assert_exact(model_of(packed), items_of(), loss, collate_fn=collate, fast=False)


@pytest.mark.parametrize(
    ("forward", "loss", "collate_fn"),
    [
        (lambda layers, ids: reader(layers, ids)[:, -1], label, collate),
        (lambda layers, ids: tagger(layers, ids).mean(1), label, collate),
        (lambda layers, ids: (tagger(layers, ids) * (ids > 0)[..., None]).mean(1), label, collate),
        (lambda layers, ids: causal(layers, ids, None), tags, collate),
        (lambda layers, ids: causal(layers, ids, None).flatten(0, 1), None, collate),
        (reader, tags, on_the_left),
    ],
)
def test_a_model_that_reads_the_padding_runs_each_example_at_its_own_length(forward, loss, collate_fn):
    loss = of_ids(loss or (lambda out, batch: F.cross_entropy(out, batch["tags"].flatten())))
    with pytest.warns(FallbackWarning, match="reads the padding"):
        assert_exact(model_of(forward), items_of(), loss, collate_fn=collate_fn)


def masked_terms(out, batch):
    return F.cross_entropy(out.mT, batch["tags"], reduction="none")


REFUSED = {
    "the last position": (lambda out, batch: label(out[:, -1], batch), "padded positions"),
    "an unmasked sum": (lambda out, batch: label(out.sum(1), batch), "padded positions"),
    "an unmasked mean": (lambda out, batch: label(out.mean(1), batch), "padded length"),
    "padding as a class": (
        lambda out, batch: F.cross_entropy(out.mT, batch["ids"] % 3),
        "padded positions",
    ),
    "a mean of masked terms": (lambda out, batch: masked_terms(out, batch).mean(), "padded length"),
    "a masked torch loss": (
        lambda out, batch: F.mse_loss(out[..., 0] * (batch["ids"] > 0), batch["ids"].double()),
        "padded length",
    ),
    "the length as a divisor": (
        lambda out, batch: masked_terms(out, batch).sum(1).mean() / out.shape[1],
        "padded length",
    ),
    "the length as a factor": (
        lambda out, batch: masked_terms(out, batch).sum(1).mean() * (1.0 / len(out[0])),
        "__len__ .* hands a value",
    ),
    "the number of elements": (
        lambda out, batch: masked_terms(out, batch).sum() / batch["ids"].numel(),
        "padded length",
    ),
    "a share of the length": (
        lambda out, batch: (masked_terms(out, batch).sum(1) * (batch["ids"] > 0).double().mean(1)).mean(),
        "padded length",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_reads_the_padding_is_refused(name):
    (loss, message), model = REFUSED[name], model_of(reader)
    before = weights(model)
    with pytest.raises(HushgradError, match=message):
        epoch(*private(model, loader=DataLoader(items_of(), 6, collate_fn=collate)), of_ids(loss))
    assert torch.equal(weights(model), before)


def test_a_mask_that_the_loop_builds_from_the_padded_length_is_sent_to_the_model():
    front = private(model_of(causal), loader=DataLoader(items_of(), 6, collate_fn=collate))
    with pytest.raises(
        HushgradError, match=r"size at test_padding.py, line \d+ hands a value.*within the model"
    ):
        epoch(*front, with_a_causal_mask)


@pytest.mark.parametrize("in_model", [False, True])
def test_batches_without_padding_vouch_for_none_that_has_it(in_model):
    def last(out):
        return out[:, -1] if out.dim() == 3 else out

    items, model = (
        items_of([4] * 20),
        model_of(lambda layers, ids: (last if in_model else torch.clone)(reader(layers, ids))),
    )
    front, loss = (
        private(model, loader=DataLoader(items, 20, collate_fn=collate)),
        of_ids(lambda out, batch: label(last(out), batch)),
    )
    for _ in range(2):
        epoch(*front, loss)
    items[3] = items_of([5])[0]
    with pytest.raises(FallbackWarning if in_model else HushgradError, match="padd"):
        epoch(*front, loss)


def test_poisson_batches_of_many_lengths_stay_on_the_fast_path():
    loader = DataLoader(items_of([2 + n % 9 for n in range(60)]), 4, collate_fn=collate)
    front = private(model_of(reader), loader=loader, noise_generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        epoch(*front, next_token)
    assert front[1]._step.engine.independence == "proved"
