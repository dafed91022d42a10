"""Calls with several rows for each example, results that are distributions, and terms that a step would lose."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from torch import nn
from torch.distributions import Categorical, Independent, Normal, kl_divergence
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from hushgrad import FallbackWarning, HushgradError
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import wrap_data_loader

from .programs import Custom, assert_exact, assert_refused, class_loss, double_task, epoch, private, weights

FAKE = torch.linspace(-1, 1, 4, dtype=torch.float64)


def consistency(model, batch):
    first, second = model(torch.cat([batch[0], batch[0].flip(1)])).chunk(2)
    return (first - second).square().mean() + F.cross_entropy(first, batch[1])


def interleaved(model, batch):
    views = torch.stack([batch[0], -batch[0], batch[0].sin()], 1).flatten(0, 1)
    return F.cross_entropy(model(views), batch[1].repeat_interleave(3))


VIEWS = {
    "consistency": consistency,
    "interleaved": interleaved,
    "copies": lambda model, batch: F.cross_entropy(model(batch[0].repeat(2, 1)), batch[1].repeat(2)),
    "real and fake": lambda model, batch: (
        model(torch.cat([FAKE.expand_as(batch[0]), batch[0]])).view(2, -1, 3).diff(dim=0).exp().mean()
    ),
    "both kinds of call": lambda model, batch: consistency(model, batch) + class_loss(model, batch),
}


def slow(layers, x):
    return layers["all"](torch.from_numpy(x.numpy()))


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("fast", [True, False])
def test_an_examples_rows_are_clipped_as_one(name, fast):
    model, items = double_task("mlp")
    with warnings.catch_warnings(action="error" if fast else "ignore", category=FallbackWarning):
        assert_exact(model if fast else Custom(slow, all=model), items, VIEWS[name], fast=fast)


@pytest.mark.parametrize("limit", [1, 4])
def test_views_in_parts_and_with_an_argument_that_holds_no_data(limit):
    def loss_fn(model, batch):
        shifts = torch.cat([torch.zeros(len(batch[0])), torch.ones(len(batch[0]))]).double()
        return model(batch[0].repeat(2, 1), shifts).square().mean()

    inner, items = double_task("mlp")
    model = Custom(lambda layers, x, shifts: layers["all"](x + shifts[:, None]), all=inner)
    gradients = oracle.example_gradients(model, loss_fn, items[:5])
    bound = oracle.splitting_bound(gradients)
    wrapped, optimizer, loader = private(model, items[:5], lr=0.0, max_grad_norm=bound)
    parts = wrap_data_loader(data_loader=loader, max_batch_size=limit, optimizer=optimizer)
    for _ in range(2):
        epoch(wrapped, optimizer, parts, loss_fn)
        oracle.assert_close(oracle.released_sum(model, 5), oracle.clipped_sum(gradients, bound))
    assert wrapped.fallback_reason is None


def stacked(x):
    return torch.cat([x, x.sin()])


def side_by_side(x):
    return torch.stack([x, x.sin()], 1).flatten(0, 1)


def over_tokens(layers, x):
    return layers["all"](torch.stack([x, x.cos(), 2 * x], 1).flatten(0, 1))


@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
@pytest.mark.parametrize(
    ("forward", "first", "second"),
    [
        (lambda layers, x: layers["all"](x), stacked, side_by_side),
        (lambda layers, x: layers["all"](x).view(-1, 2, 3).prod(1), side_by_side, stacked),
        (over_tokens, torch.neg, stacked),
        (over_tokens, stacked, lambda x: stacked(stacked(x))),
    ],
)
def test_the_rows_may_lie_in_another_order_from_one_batch_to_the_next(forward, first, second):
    inner, items = double_task("mlp")
    model = Custom(forward, all=inner)
    losses = [
        lambda model, batch, view=view: model(view(batch[0])).square().mean() for view in (first, second)
    ]
    gradients = [oracle.example_gradients(model, loss_fn, items) for loss_fn in losses]
    bound = oracle.splitting_bound(gradients[1])
    front = private(model, items, lr=0.0, max_grad_norm=bound)
    for number in (0, 1, 0):
        epoch(*front, losses[number])
        oracle.assert_close(oracle.released_sum(model, 6), oracle.clipped_sum(gradients[number], bound))


def test_an_earlier_batch_does_not_pass_for_a_view_of_one_example():
    seen, (model, optimizer, loader) = [], private()

    def loss_fn(model, batch):
        seen.append(batch[0])
        return model(torch.cat([seen[0], batch[0]])).mean()

    parts = wrap_data_loader(data_loader=loader, max_batch_size=1, optimizer=optimizer)
    with pytest.raises(HushgradError, match="an earlier batch"):
        epoch(model, optimizer, parts, loss_fn)


def test_padded_pairs_are_clipped_as_one():
    def collate(pairs):
        both = pad_sequence([ids for pair in pairs for ids in pair], batch_first=True)
        return both[::2].clone(), both[1::2].clone()

    def scores(layers, ids):
        return (layers["head"](layers["embed"](ids).tanh())[..., 0] * (ids > 0)).sum(1)

    def loss_fn(model, batch):
        chosen, rejected = model(torch.cat(batch)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    model = Custom(scores, embed=nn.Embedding(9, 3), head=nn.Linear(3, 1))
    pairs = [
        (torch.randint(1, 9, [a]), torch.randint(1, 9, [b])) for a, b in [(2, 3), (9, 4), (5, 5), (1, 2)]
    ]
    assert_exact(model, pairs, loss_fn, collate_fn=collate)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda model, x: model(torch.cat([x, x.roll(1, 0)])).mean(), "Pass the whole batch"),
        (lambda model, x: model(torch.cat([x, x[:1].expand_as(x)])).mean(), "Pass the whole batch"),
        (lambda model, x: model(torch.randn(5, 4)).mean(), "Pass the whole batch"),
        (lambda model, x: model(torch.cat([x, x * x.mean()])).mean(), "Pass the whole batch"),
        (lambda model, x: model(torch.cat([x, -x])).view(-1, 6).norm(dim=1).mean(), "couples the examples"),
        (lambda model, x: model(torch.cat([x, -x])).softmax(0)[:, 0].square().mean(), "couples the examples"),
    ],
)
def test_rows_that_join_examples_are_refused(loss_fn, message):
    assert_refused(lambda *front: epoch(*front, lambda model, batch: loss_fn(model, batch[0])), message)


@pytest.mark.parametrize("pools", [True, False])
def test_targets_from_an_ordinary_call_on_views_are_data(pools):
    def forward(layers, x):
        return layers["all"](x).view(2, -1, 3).mean(0) if pools else layers["all"](x)

    def loss_fn(model, batch, shift=0):
        views = torch.cat([batch[0], batch[0].cos()])
        with torch.no_grad():
            targets = model(-views)
        return F.mse_loss(model(views), targets.roll(shift, 0))

    inner, items = double_task("mlp")
    assert_exact(Custom(forward, all=inner), items, loss_fn)
    with pytest.raises(HushgradError, match="couples the examples"):
        epoch(*private(Custom(forward, all=inner), items), lambda *both: loss_fn(*both, shift=1))


def test_another_batch_does_not_pass_for_the_views_of_one_example():
    model, optimizer, loader = private()
    parts = wrap_data_loader(data_loader=loader, max_batch_size=1, optimizer=optimizer)
    with pytest.raises(HushgradError, match="Pass the whole batch"):
        epoch(model, optimizer, parts, lambda model, _: model(torch.randn(8, 4)).mean())


def posteriors(layers, x):
    hidden = layers["all"](x)
    return Independent(Normal(hidden, hidden.exp()), 1), Categorical(logits=hidden), Normal(hidden, 2.0)


def divergences(model, batch):
    joint, classes, fixed = model(batch[0])
    assert (joint.batch_shape, fixed.batch_shape) == ((len(batch[0]),), (len(batch[0]), 3))
    terms = joint.entropy() - classes.log_prob(batch[1]) + kl_divergence(fixed, Normal(0.0, 1.0)).sum(1)
    return terms.mean()


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_may_return_distributions(fast):
    inner, items = double_task("mlp")
    model = Custom(posteriors, all=inner if fast else Custom(slow, all=inner))
    with warnings.catch_warnings(action="error" if fast else "ignore", category=FallbackWarning):
        assert_exact(model, items, divergences, fast=fast)


def without_hooks(model, x):
    model.disable_hooks()
    model(x).mean().backward()
    model.enable_hooks()


@pytest.mark.parametrize(
    "term",
    [
        lambda model: without_hooks(model, torch.randn(5, 4)),
        lambda model: next(model.parameters()).square().sum().backward(),
    ],
)
def test_a_term_that_the_step_would_drop_is_refused(term):
    def loss_fn(model, batch):
        term(model)
        return class_loss(model, batch)

    assert_refused(lambda *front: epoch(*front, loss_fn), "would drop.*PrivateTrainer")


@pytest.mark.parametrize("zeroed", ["never", "before the call", "after the call"])
def test_a_pass_for_the_inputs_gradient_warns_unless_it_is_zeroed(zeroed):
    model, optimizer, loader = private()
    with warnings.catch_warnings(record=True, action="always") as seen:
        for batch in (batch for _ in range(2) for batch in loader):
            without_hooks(model, torch.randn(5, 4, requires_grad=True))
            if zeroed == "before the call":
                optimizer.zero_grad(set_to_none=False)
            loss = class_loss(model, batch)
            if zeroed == "after the call":
                model.zero_grad()
            loss.backward()
            optimizer.step()
    assert ["would drop" in str(warning.message) for warning in seen] == [True] * 2 * (zeroed == "never")


def test_two_private_parts_on_one_batch_are_refused_before_either_steps():
    engine, data = PrivacyEngine(), DataLoader(torch.randn(6, 4), 6)
    (encoder, _, loader), (decoder, second, _) = (
        private(nn.Linear(4, 4), loader=data, engine=engine) for _ in range(2)
    )
    before = weights(decoder)
    for x in loader:
        with pytest.raises(HushgradError, match="put them into one module"):
            decoder(encoder(x))
        decoder(x).mean().backward()
        with pytest.raises(HushgradError, match=r"has not been read.*put them into one module"):
            second.step()
    assert engine.accountant.history == [] and torch.equal(weights(decoder), before)


def as_bags(items):
    lengths = torch.tensor([len(ids) for ids in items])
    return torch.cat(items), lengths.cumsum(0) - lengths


def as_graph(items):
    return torch.cat(items), torch.cat([torch.full_like(ids, number) for number, ids in enumerate(items)])


def pooled(layers, nodes, graph):
    return torch.zeros(int(graph.max()) + 1, 2).double().index_add(0, graph, layers["table"](nodes))


@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
@pytest.mark.parametrize("kind", ["bags", "graphs"])
def test_flat_ids(kind):
    items = [torch.randint(9, [length]) for length in (2, 5, 1, 3, 2, 5, 3, 3, 2, 2)]
    model = Custom(pooled, table=nn.Embedding(9, 2)) if kind == "graphs" else nn.EmbeddingBag(9, 2).double()
    collate = as_bags if kind == "bags" else as_graph
    assert_exact(model, items, lambda model, batch: model(*batch).square().mean(), collate_fn=collate)


def test_the_result_may_be_any_object_and_may_have_a_tensor_that_all_examples_share():
    def forward(layers, x):
        return SimpleNamespace(mean=layers["all"](x), scale=layers["all"][2].bias.exp())

    def loss_fn(model, batch):
        out = model(batch[0])
        return (out.mean / out.scale).square().mean()

    inner, items = double_task("mlp")
    assert_exact(Custom(forward, all=inner), items, loss_fn)
