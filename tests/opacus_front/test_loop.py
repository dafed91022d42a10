"""The loop's own code around the model: what keeps the examples apart is exact, and the rest gets a remedy."""

import copy
import io
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import (
    assert_exact,
    assert_refused,
    class_loss,
    double_task,
    epoch,
    private,
    task,
    weights,
)
from support import oracle
from support.loops import SCRIPTS, each
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hushgrad import HushgradError
from hushgrad.opacus import PrivacyEngine

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit")
WEIGHTS = torch.tensor([0.2, 1.5, 3.0]).double()
TEACHER = (
    nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.ReLU(), nn.Linear(5, 3)).double().requires_grad_(False)
)
SMOOTHED = nn.CrossEntropyLoss(label_smoothing=0.1)


def of_outputs(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def in_place(out, y):
    labels = y.clone().unsqueeze_(1)
    labels[labels == 2] = 0
    target = torch.zeros(len(y), 3, dtype=out.dtype).scatter_(1, labels, 1.0)
    loss = F.binary_cross_entropy(out.sigmoid(), target)
    loss += out.square().mean()
    return loss


def clamped_gradient(out, y):
    terms = out.square().sum(1)
    terms.register_hook(lambda gradient: gradient * 3)
    return terms.mean()


def counted_first(out, y):
    loss, mask = F.cross_entropy(out, y), y == 2
    if mask.sum().item() > 0:
        loss = loss + out[mask].square().sum() / len(y)
    return loss


def masked_term(out, y):
    loss, mask = F.cross_entropy(out, y), y == 2
    if mask.any():
        extra = (out.square().sum(1) * mask).mean()
        loss += 0.5 * extra
    return loss / 2


def numpy_targets(out, y):
    targets = np.eye(3)[y.numpy()] + 0.1
    targets = targets / targets.sum(axis=1, keepdims=True)
    return F.cross_entropy(out, torch.from_numpy(targets))


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def checked(out, y):
    assert y.max() < 3 and y.min() >= 0 and torch.isfinite(out).all()
    loss = F.cross_entropy(out, y)
    if torch.isnan(loss) or not torch.isfinite(loss) or loss > 1e6:
        return None
    return loss * 2


HONEST = {
    "focal": lambda out, y: ((1 - (-each(out, y)).exp()) ** 2 * each(out, y)).mean(),
    "smoothed": lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1),
    "soft targets": lambda out, y: F.cross_entropy(out, F.one_hot(y, 3).double() * 0.9),
    "by index": lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(),
    "by gather": lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).sum() / y.size(0),
    "fixed class weights": lambda out, y: (WEIGHTS[y] * each(out, y)).mean(),
    "a mask": lambda out, y: (each(out, y) * (y > 0) + out[:, 0].square()).mean(),
    "picked and summed": lambda out, y: (each(out, y)[y > 0].sum() + out.square().sum()) / len(y),
    "a margin": lambda out, y: F.multi_margin_loss(out, y) + F.hinge_embedding_loss(out[:, 0], y % 2 * 2 - 1),
    "cosine": lambda out, y: F.cosine_embedding_loss(out, F.one_hot(y, 3).double(), torch.ones(len(y))),
    "a triplet within each": lambda out, y: F.triplet_margin_loss(out, out.flip(1), out.roll(1, 1) * 2),
    "distances to fixed points": lambda out, y: each(-torch.cdist(out, WEIGHTS.diag()), y).mean(),
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(1), F.one_hot(y, 3).double(), reduction="batchmean"),
    "a likelihood": lambda out, y: -torch.distributions.Normal(out[:, 0], out[:, 1].exp()).log_prob(y).mean(),
    "categorical": lambda out, y: -torch.distributions.Categorical(logits=out).log_prob(y).mean(),
    "gaussian": lambda out, y: F.gaussian_nll_loss(out[:, 0], y.double(), out[:, 1].exp()),
    "each flooded": lambda out, y: ((each(out, y) - 1).abs() + 1).mean(),
    "each by its row": lambda out, y: sum(-out[i].log_softmax(0)[y[i]] for i in range(len(y))) / len(y),
    "a function": lambda out, y: Squared.apply(out).mean(),
    "vmap": lambda out, y: torch.vmap(F.cross_entropy)(out, y).mean(),
    "a script": lambda out, y: SCRIPTS.focal(out, y),
    "torch's loss in a script": lambda out, y: SCRIPTS.plain(out, y),
    "copies": lambda out, y: F.cross_entropy(out, Variable(torch.tensor(copy.deepcopy(y)))),
    "a share of the size": lambda out, y: each(out, y).sum() * (1.0 / out.shape[0]),
    "a guard that never acts": lambda out, y: F.cross_entropy(out, y).nan_to_num().clamp(max=1e9),
    "counted first": counted_first,
    "checkpointed": lambda out, y: checkpoint(each, out, y, use_reentrant=False).mean(),
    "a hook": clamped_gradient,
    "checked": checked,
    "in place": in_place,
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_loss_is_exact(name):
    assert_exact(*double_task("mlp"), of_outputs(HONEST[name]))


def distilled(model, batch):
    x, y = batch
    with torch.no_grad():
        targets, flipped = TEACHER(x).softmax(1), model(x.flip(1)).softmax(1)
    out = model((x - 0.5) / x.norm(dim=1, keepdim=True))
    return F.cross_entropy(out, (targets + flipped) / 2) + F.cross_entropy(out, y)


def sorted_by_a_whole_number(model, batch):
    y, order = batch[1].sort(descending=True)
    return F.cross_entropy(model(batch[0][order]), y)


def beside_an_ordinary_model(model, batch):
    loss, other = F.cross_entropy(model(batch[0]), batch[1]), nn.Linear(4, 3).double()
    F.cross_entropy(other(batch[0]), batch[1], reduction="sum").sqrt().backward()
    return loss


def in_two_orders(model, batch):
    return class_loss(model, batch) + class_loss(model, [batch[0].flip(0) * 2, batch[1].flip(0)])


@pytest.mark.parametrize(
    "loss", [distilled, sorted_by_a_whole_number, beside_an_ordinary_model, in_two_orders]
)
def test_an_honest_program_is_exact(loss):
    assert_exact(*double_task("mlp"), loss)


@pytest.mark.parametrize("size", range(1, 14))
def test_a_batch_may_be_as_large_as_any_of_the_programs_own_numbers(size):
    def loss(model, batch):
        x, y = batch
        out = model(x.view(x.size(0), 2, 2).transpose(1, 2).reshape(-1, 4) / 5 + torch.linspace(0, 1, 4))
        terms = F.cross_entropy(
            out.view(len(y), 3), y, torch.tensor([0.2, 1.5, 3.0]).double(), reduction="none"
        )
        return (terms.sum() + out.topk(2)[0].sum() / 12 + (out[:, :2] * x[:, 2:4]).sum()) / float(len(y))

    model, dataset = task("mlp", size)
    assert_exact(model.double(), oracle.in_float64(list(dataset)), loss, some_clipped=size > 1)


RANDOM = {
    "noise": lambda x: x + torch.randn(x.shape, dtype=x.dtype),
    "noise like it": lambda x: x + torch.randn_like(x),
    "a fill": lambda x: x * torch.empty_like(x).uniform_(0.5, 1.5),
    "a draw for each": lambda x: x * (1 + torch.rand(len(x), 1)),
    "a draw for all": lambda x: x * np.random.uniform(0.5, 1.5),
    "dropout": lambda x: F.dropout(x, 0.3),
    "bernoulli": lambda x: x * torch.bernoulli(x.sigmoid()),
}


@pytest.mark.parametrize("name", RANDOM)
def test_each_example_is_trained_on_the_draws_that_the_loop_has_seen(name):
    (model, items), seen = double_task("mlp"), []

    def loss(model, batch):
        seen.append(noisy := RANDOM[name](batch[0]))
        return F.mse_loss(model(noisy), (noisy - batch[0])[:, :3])

    epoch(*private(model, items, lr=0.0, max_grad_norm=2.0), loss)
    pairs = [(noisy, x) for noisy, (x, _) in zip(copy.copy(seen[0]), items, strict=True)]
    found = oracle.released_sum(model, 6)
    gradients = oracle.example_gradients(model, lambda m, b: F.mse_loss(m(b[0]), (b[0] - b[1])[:, :3]), pairs)
    oracle.assert_close(found, oracle.clipped_sum(gradients, 2.0))


def log(history, out, y, loss=None):
    history += [(out.argmax(1) == y).sum().item() / len(y), out.detach().numpy().mean(), y.tolist()]
    history += [
        out.topk(2)[1].t().eq(y).any(0).float().mean(),
        torch.bincount(3 * y + out.argmax(1), minlength=9),
    ]
    if loss is not None:
        history += [loss.item(), float(loss.detach()) * y.size(0), f"{loss:.3f}", math.isinf(loss.item())]
        if loss > 1.0:
            history.append("still learning")


@pytest.mark.parametrize("place", ["before the model", "before the loss", "after the loss"])
@pytest.mark.parametrize(
    "criterion", [F.cross_entropy, SMOOTHED, nn.CrossEntropyLoss(torch.ones(3).double())]
)
def test_logging_is_harmless_around_a_plain_criterion(place, criterion):
    history, criterion = [], copy.deepcopy(criterion)  # out of the frozen heap

    def loss_fn(model, batch):
        x, y = batch
        if place == "before the model":
            history.extend([y.sum().item(), x.numpy().std(), len(y[y > 0])])
        out = model(x.to("cpu").view(x.size(0), -1))
        if place == "before the loss":
            log(history, out, y)
        loss = criterion(out.view(-1, 3), y.long())
        if place == "after the loss":
            log(history, out, y, loss)
        return loss / 1  # as Accelerate and Lightning do

    assert_exact(*double_task("mlp"), loss_fn)


def test_the_loop_sees_an_ordinary_batch():
    (model, items), seen = double_task("tagger"), []
    x, y = torch.utils.data.default_collate(items)

    def loss_fn(model, batch):
        loss = F.cross_entropy((out := model(batch[0])).mT, batch[1])
        seen.append((out.tolist(), loss.item()))
        return loss

    loss_fn(model, (x, y))
    epoch(*private(model, items), loss_fn)
    torch.testing.assert_close(*seen)


def scaled_after_a_log(out, y):
    loss = F.cross_entropy(out, y)
    loss.item()
    return 0.5 * loss


REMEDIES = {
    scaled_after_a_log: r"item at test_loop.py, line \d+ hands a value.*the float 0.5.*after the batch's last backward",
    numpy_targets: r"numpy at test_loop.py, line \d+ hands a value.*within the model or the dataset",
    masked_term: r"branches at test_loop.py, line \d+.*drop the branch",
    lambda out, y: F.cross_entropy(Reversed.apply(out), y): "apply that within the model",
    lambda out, y: F.l1_loss(out[:, 0], y / y.double().std()): "couples the examples",
    lambda out, y: each(out, y).topk(4)[0].mean(): "topk fails on one example alone",
    lambda out, y: each(out, y).sum(): "Take their mean.*loss_reduction='sum'",
}


@pytest.mark.parametrize("loss", REMEDIES)
def test_a_refusal_names_the_line_and_the_change(loss):
    assert_refused(lambda *front: epoch(*front, of_outputs(loss)), REMEDIES[loss])


def test_a_refusal_that_the_loop_catches_still_stops_the_step():
    def program(model, optimizer, loader):
        for x, y in loader:
            F.cross_entropy(out := model(x), y).backward(retain_graph=True)
            with pytest.raises(HushgradError, match="couples"):
                out.std().backward()
            optimizer.step()

    assert_refused(program, "backward pass has failed.*couples")


@pytest.mark.parametrize(
    ("loss", "reduction"),
    [
        (lambda out, n: out.square().mean() * n, "mean"),
        (lambda out, n: out.square().mean() / (2.0 * n), "mean"),
        (lambda out, n: out.square().sum() / out.numel(), "sum"),
        (lambda out, n: out.square().sum() * (0.5 / n), "sum"),
    ],
)
def test_a_factor_that_follows_the_batchs_size_is_refused_once_that_changes(loss, reduction):
    front = private(*task("mlp", 60), batch_size=20, loss_reduction=reduction)
    with pytest.raises(HushgradError, match="scaled by the number of examples"):
        for _ in range(3):
            epoch(*front, lambda model, batch: loss(model(batch[0]), len(batch[0])))


def test_a_schedule_is_not_taken_for_the_batchs_size():
    front, steps = (
        private(*task("mlp", 60), batch_size=10, noise_generator=torch.Generator().manual_seed(0)),
        itertools.count(1),
    )
    for _ in range(10):
        epoch(
            *front, lambda model, batch: model(batch[0]).square().sum() / len(batch[0]) * (next(steps) / 60)
        )
    assert next(steps) == 61


class Masked(nn.Module):
    """Its branch and its function's gradient could not be replayed step by step."""

    def forward(self, out, y):
        loss = each(Reversed.apply(out), y).mean()
        return loss + (out.square().sum(1) * (y == 2)).mean() if (y == 2).any() else loss


def test_a_criterion_that_is_a_module_runs_on_each_example_alone():
    assert_exact(*double_task("mlp"), of_outputs(Masked()))


def test_a_module_cannot_bring_back_a_value_that_has_left():
    def loss(out, y):
        criterion.register_forward_hook(lambda *both: both[2] * share)
        share = len(y[y == 2]) / len(y)
        return criterion(out, y)

    criterion = Masked()
    assert_refused(lambda *front: epoch(*front, of_outputs(loss)), "hands a value")


def test_a_tensor_that_the_loop_keeps_holds_no_operand():
    kept = []

    def loss(model, batch):
        kept.append(total := class_loss(model, [batch[0] + torch.randn_like(batch[0]), batch[1]]))
        return total

    epoch(*private(), loss)
    assert (kept[0]._value.call.args, kept[0]._value.call.needs) == ((), [])


def into_a_list(bank, features):
    bank.append(features * 2)


def into_a_queue(bank, features):
    bank[0][: len(features)] = features


def through_its_data(bank, features):
    bank[0].data[: len(features)].copy_(features)


@pytest.mark.parametrize("keep", [into_a_list, into_a_queue, through_its_data])
def test_a_memory_bank_is_refused_even_if_it_is_filled_after_the_step(keep):
    bank, engine, (model, dataset) = [torch.ones(20, 3)], PrivacyEngine(), task("mlp")
    front, optimizer, loader = private(model, dataset, engine=engine)
    with pytest.raises(HushgradError, match="earlier batch"):
        for x, _ in (batch for _ in range(2) for batch in loader):
            before, out = weights(model), front(x)
            (out @ bank[-1].clone().T).logsumexp(1).mean().backward()
            optimizer.step()
            keep(bank, out.detach())
    assert torch.equal(weights(model), before) and engine.accountant.history[0][2] == 1


def by_copy(layer, mean):
    layer.bias.data.copy_(mean)


def in_place_without_gradients(layer, mean):
    with torch.no_grad():
        layer.bias -= mean


@pytest.mark.parametrize("write", [by_copy, in_place_without_gradients])
def test_the_loop_cannot_write_a_batch_into_a_weight(write):
    def program(model, optimizer, loader):
        write(model._module[2], next(iter(loader))[0].mean(0)[:3])

    assert_refused(program, r"puts values of a private batch into the model's '2.bias'")


def test_no_step_is_taken_on_a_weight_that_was_bound_to_a_batchs_memory():
    def loss(model, batch):
        model._module[2].bias.data = batch[0].mean(0)[:3]
        return class_loss(model, batch)

    with pytest.raises(HushgradError, match=r"puts values of a private batch into the model's '2.bias'"):
        epoch(*private(engine=(engine := PrivacyEngine())), loss)
    assert engine.accountant.history == []


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc, self.is_ready = nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if not self.is_ready:
            self.loc.data.copy_(-x.mean(0))
            self.is_ready = True
        return x + self.loc


@pytest.mark.parametrize("is_read_without_gradients", [False, True])
def test_the_model_cannot_start_a_weight_from_a_batch(is_read_without_gradients):
    model, _, loader = private(norm := ActNorm(), task("mlp")[1])
    with torch.set_grad_enabled(not is_read_without_gradients):
        x, _ = next(iter(loader))
    with pytest.raises(HushgradError, match="writes to parameter 'loc'"), torch.no_grad():
        model(x)
    assert not norm.loc.any() and not norm.is_ready


@pytest.mark.parametrize("retain_graph", [False, True])
def test_weights_may_be_put_back_between_backward_and_the_step(retain_graph):
    model, items = double_task("mlp")
    real = model[2].weight.data.clone()
    model[2].weight.data.sign_()
    gradients = oracle.example_gradients(model, class_loss, items)
    front, optimizer, loader = private(
        model, items, lr=0.0, max_grad_norm=(bound := oracle.splitting_bound(gradients))
    )
    class_loss(front, next(iter(loader))).backward(retain_graph=retain_graph)
    model[2].weight.data.copy_(real)
    if retain_graph:
        with pytest.raises(HushgradError, match=r"weights were changed.*Drop that"):
            optimizer.step()
    else:
        optimizer.step()
        oracle.assert_close(oracle.released_sum(model, 6), oracle.clipped_sum(gradients, bound))


def test_a_value_that_has_left_cannot_come_back_as_an_attribute():
    def loss(model, batch):
        model._module[1].scale = batch[0].max().item()
        return class_loss(model, batch)

    assert_refused(lambda *front: epoch(*front, loss), "an attribute of the model is then changed")


def test_an_activation_that_a_hook_takes_cannot_come_back_detached():
    def loss(model, batch):
        taken = []
        with model._module[0].register_forward_hook(lambda module, args, out: taken.append(out.detach())):
            total = class_loss(model, batch)
        kept.append(taken)
        return total * taken[-1].abs().max()

    kept = []
    assert_refused(lambda *front: epoch(*front, loss), "leaves a tensor behind")


def tokenized(texts):
    ids = nn.utils.rnn.pad_sequence([torch.tensor([ord(c) % 10 + 1 for c in text]) for text in texts], True)
    return {"ids": ids, "mask": ids > 0}


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 3).double()

    def forward(self, texts=None, ids=None, mask=None):
        ids, mask = tokenized(texts).values() if texts else (ids, mask)
        return (self.embed(ids) * mask[..., None]).sum(1).tanh()


@pytest.mark.filterwarnings("ignore:Examples run one at a time")
@pytest.mark.parametrize("in_loop", [True, False])
def test_a_tokenizer_is_exact_and_the_report_says_that_it_was_not_seen(in_loop):
    def loss(model, batch):
        return F.cross_entropy(model(**tokenized(batch[0])) if in_loop else model(batch[0]), batch[1])

    items, engine = (
        [(text, len(text) % 3) for text in ["a", "few words", "of", "unequal", "length", "here"]],
        PrivacyEngine(),
    )
    assert_exact(Pooled(), items, loss, fast=in_loop, engine=engine)
    assert engine.report().independence == "assumed" and "strings" in engine.report().markdown()


def test_a_count_that_collate_fn_gives_as_a_python_number_has_left():
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return x, y, 1 + int((y > 0).sum())

    model, dataset = task("mlp")
    front = private(model, loader=DataLoader(dataset, 12, collate_fn=collate))
    epoch(*front)
    with pytest.raises(HushgradError, match="collate_fn hands a value of the batch to Python"):
        epoch(*front, lambda model, batch: class_loss(model, batch) / batch[2])


def test_running_totals_are_no_part_of_the_loss_and_can_be_saved():
    model, optimizer, loader = private(*task("mlp", 60), batch_size=10)
    total, history, file = torch.zeros(()), [], io.BytesIO()
    for x, y in (batch for _ in range(3) for batch in loader):
        total += (loss := F.cross_entropy(model(x), y)).detach()
        (0.5 * loss).backward()
        history.append([loss.item(), y.sum().item(), x.size(1)])
        optimizer.step()
    torch.save([history, total], file)
    file.seek(0)
    assert list(map(type, history[0])) == [float, int, int] and torch.load(file) == [history, total]
    assert type(pickle.loads(pickle.dumps(total))) is torch.Tensor
    assert total.item() == pytest.approx(sum(loss for loss, *_ in history))


def test_evaluation_keeps_torchs_own_losses():
    model, _, loader = private(*task("mlp", 60), batch_size=20)
    for x, y in loader:
        found = F.cross_entropy(model.eval()(x), y, WEIGHTS.float())
        assert found == F.cross_entropy(model._module(copy.copy(x)), copy.copy(y), WEIGHTS.float())


def test_a_compiled_loss():
    def loss(out, y):
        return F.cross_entropy(out, y) + out.square().mean()

    assert_exact(
        *double_task("mlp"), of_outputs(torch.compile(loss, backend="aot_eager")), alone=of_outputs(loss)
    )


def test_other_work_in_the_loop_is_still_compiled():
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    epoch(*private(), lambda model, batch: class_loss(model, batch) * doubled(torch.ones(())))
    assert graphs
