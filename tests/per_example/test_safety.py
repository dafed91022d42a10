"""Models and losses that could be silently wrong: each is exact, or refused by name."""

import copy
import gc
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.modules import Net, floats, wavy_loss
from support.oracle import (
    assert_close,
    assert_step_is_exact,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    released_sum,
    splitting_bound,
)
from support.paths import paths
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import hushgrad
from hushgrad import HushgradError


def two_layers(between=torch.tanh, **parts):
    return Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2), **parts).double()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


def test_a_loss_of_shape_b_by_1():
    assert_step_is_exact(two_layers(), lambda m, x: wavy_loss(m, x)[:, None], floats(3))


MIXING = {
    "mean of activations": (lambda: two_layers(lambda h: h.tanh() - h.mean(0)), wavy_loss),
    "mean of inputs": (two_layers, lambda m, x: wavy_loss(m, x - x.mean(0) / 2)),
    "detached mean": (lambda: two_layers(lambda h: h.tanh() - h.mean(0).detach()), wavy_loss),
    "token count": (two_layers, lambda m, x: wavy_loss(m, x) / (x.abs() > 0.01).sum()),
    "batch size": (two_layers, lambda m, x: wavy_loss(m, x) / len(x)),
    "contrastive": (two_layers, lambda m, x: (m(x) @ m(x).T).logsumexp(1)),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_trains_on_each_batch_of_one(name):
    make, loss_fn = MIXING[name]
    trainer = assert_step_is_exact(make(), loss_fn, floats(3), mixes=True)
    trainer.step()  # a second warning would be an error


class ClampInPlace(torch.autograd.Function):
    """The identity. Its backward pass overwrites the `target`, but only where an example is an outlier."""

    @staticmethod
    def forward(ctx, x, target):
        ctx.target = target
        ctx.save_for_backward(output := x.clone())
        return output

    @staticmethod
    def backward(ctx, gradient):
        tensor = gradient if ctx.target == "gradient" else ctx.saved_tensors[0]
        if tensor.abs().max() > 50:
            tensor.clamp_(-50, 50)
        return gradient, None


@pytest.mark.parametrize("target", ["input", "gradient"])
@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d, nn.ConvTranspose1d])
def test_a_factor_that_is_overwritten_after_it_was_recorded(kind, target):
    def run(m, x):
        clamped = ClampInPlace.apply(x * m.scale, target)
        return m.layer(clamped) if target == "input" else clamped + m.layer(x)

    def loss_fn(model, x):
        return model(x).square().flatten(1).sum(1)

    layer = kind(3, 3) if kind is nn.Linear else kind(3, 3, 3, padding=1)
    model = Net(run, scale=nn.Parameter(torch.ones(1)), layer=layer).double()
    items = [torch.randn(3, 3, dtype=torch.float64) * (100 if index == 5 else 1) for index in range(8)]
    gradients = example_gradients(model, loss_fn, items)
    trainer = full_batch_trainer(model, loss_fn, items, bound := splitting_bound(gradients), method="ghost")
    with pytest.warns(hushgrad.FallbackWarning, match="overwrites"):
        trainer.step()
    assert_close(released_sum(model, 8), clipped_sum(gradients, bound))
    with warnings.catch_warnings(action="ignore"):
        assert "return new tensors" in hushgrad.verify(model, loss_fn, items, method="ghost").remedy


def test_the_loop_keeps_a_gradient_whose_neighbour_in_memory_is_overwritten():
    def run(m, x):
        return torch.cat([m.w, ClampInPlace.apply((x * m.scale).flatten(), "gradient")])[None]

    model = Net(run, w=(2,), scale=(3,)).double()
    assert_step_is_exact(model, lambda m, x: 1000 * wavy_loss(m, x), floats(3), method="loop")


class Boxed:
    def __init__(self, rows):
        self.rows = rows


@pytest.mark.parametrize("ahead", ["nothing", "worker", "pipeline"])
def test_a_collate_fn_that_reuses_its_buffer_counts_each_example_once(ahead):
    buffer = torch.empty(8, 1, dtype=torch.int64)

    def collate(items):
        return Boxed(torch.stack(items, out=buffer[: len(items)]))

    def loss_fn(model, batch):
        if ahead == "worker":
            time.sleep(0.01)  # the worker goes on meanwhile
        return model(batch.rows)[:, 0, 0] * (batch.rows[:, 0] + 2)

    table = nn.Embedding(8, 1).double()
    nn.init.zeros_(table.weight)
    options = {
        "nothing": {},
        "worker": {"num_workers": 1, "micro_batch_size": 4},
        "pipeline": {"pipeline": hushgrad.SemiSync({table: lambda batch: batch.rows}), "micro_batch_size": 4},
    }[ahead]
    trainer = hushgrad.PrivateTrainer(
        table,
        torch.optim.SGD(table.parameters(), lr=8.0),
        list(torch.arange(8)[:, None]),
        loss_fn,
        batch_size=8,
        steps=3,
        noise_multiplier=0.0,
        collate_fn=collate,
        **options,
    )
    trainer.fit(progress=False)
    assert paths(trainer).looped == 0
    assert table.weight.flatten().tolist() == pytest.approx([-3.0] * 8)


def test_a_batch_that_cannot_be_copied_is_refused():
    trainer = full_batch_trainer(
        two_layers(), wavy_loss, floats(3), collate_fn=lambda items: (x for x in items)
    )
    with pytest.raises(HushgradError, match="collate_fn cannot be copied"):
        trainer.step()
    assert trainer.steps_taken == 0


def test_an_unknown_function_that_takes_a_parameter():
    model = Net(lambda m, x: Scale.apply(m.a(x), m.w), a=nn.Linear(3, 4), w=(4,)).double()
    assert_step_is_exact(model, wavy_loss, floats(3))


def test_an_operation_without_a_rule():
    model = Net(lambda m, x: torch.linalg.cross(x, m.w[None]), w=(3,)).double()
    assert_step_is_exact(model, wavy_loss, floats(3))


def test_a_weight_penalty_in_the_loss():
    assert_step_is_exact(two_layers(), lambda m, x: wavy_loss(m, x) + m.a.weight.square().sum(), floats(3))


def test_a_gradient_penalty_in_the_loss():
    def loss_fn(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum(1)

    assert_step_is_exact(two_layers(), loss_fn, floats(3), falls_back="calls torch.autograd.grad")


def test_padding_that_counts_is_mixing():
    model = Net(lambda m, x: m.table(x).mean(1), table=nn.Embedding(7, 3)).double()
    items = [torch.randint(1, 7, (length,)) for length in (2, 5, 3, 4)]
    assert_step_is_exact(
        model, wavy_loss, items, collate_fn=lambda rows: pad_sequence(rows, True), mixes=True
    )


def test_mixing_that_begins_later_is_told_of_at_the_next_comparison():
    model = two_layers(lambda h: h - h.mean(0) / 2 if trainer.steps_taken > 4 else h)
    trainer = full_batch_trainer(model, wavy_loss, floats(3))
    for _ in range(15):
        trainer.step()
    with pytest.warns(hushgrad.FallbackWarning, match="not the loss as written"):
        trainer.step()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"run": lambda m, x: m.norm(x), "norm": nn.BatchNorm1d(3)}, "module 'norm'.*replace_batch_norm"),
        ({"run": lambda m, x: F.batch_norm(x, None, None, training=True)}, "BatchNorm in the forward pass"),
        ({"run": lambda m, x: x + m.seen.add_(x.detach().sum())}, "buffer 'seen'"),
        ({"run": lambda m, x: x + m.seen.data.add_(x.detach().sum())}, "buffer 'seen'"),
        ({"run": lambda m, x: setattr(m, "seen", x.detach().sum()) or x}, "buffer 'seen'"),
        ({"run": lambda m, x: x + m.w.data.add_(x.detach().mean(0)), "w": (3,)}, "writes to parameter '1.w'"),
        ({"run": lambda m, x: setattr(m.w, "data", x[0]) or x, "w": (3,)}, "writes to parameter '1.w'"),
        (
            {"run": lambda m, x: m.table((x > 0).long()), "table": nn.Embedding(2, 3, max_norm=0.1)},
            "max_norm",
        ),
    ],
)
def test_data_that_would_be_written_into_the_model_is_refused(parts, message):
    model = nn.Sequential(nn.Linear(3, 3), Net(**parts)).double()
    model[1].register_buffer("seen", torch.zeros((), dtype=torch.float64))
    before = copy.deepcopy(model.state_dict())
    trainer = full_batch_trainer(model, wavy_loss, floats(3))
    with pytest.raises(HushgradError, match=message.replace("'norm", "'1.norm").replace("'seen", "'1.seen")):
        trainer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert trainer.steps_taken == 0


def test_batch_norm_is_accepted_in_eval_mode_or_once_replaced():
    model = nn.Sequential(
        nn.Conv1d(2, 6, 2), nn.BatchNorm1d(6), nn.Flatten(), nn.Linear(18, 4), nn.BatchNorm1d(4)
    )
    trainer = assert_step_is_exact(model.double().eval(), wavy_loss, floats(2, 4))
    model.train()
    with pytest.raises(HushgradError, match="BatchNorm"):
        trainer.step()
    hushgrad.replace_batch_norm(model)
    assert [type(model[index]) for index in (1, 4)] == [nn.GroupNorm] * 2
    assert_step_is_exact(model, wavy_loss, floats(2, 4))


def test_a_scaled_loss_is_refused():
    scaler = torch.amp.GradScaler("cpu")
    trainer = full_batch_trainer(two_layers(), lambda m, x: scaler.scale(wavy_loss(m, x)), floats(3))
    with pytest.raises(HushgradError, match="GradScaler"):
        trainer.step()


@pytest.mark.parametrize("how", ["module", "in place", "loss"])
def test_torch_compile_gives_the_right_result_and_one_notice(how):
    model, loss_fn = two_layers(), wavy_loss
    reference, outer = copy.deepcopy(model), model
    if how == "module":
        outer = torch.compile(model, backend="eager")
    elif how == "loss":
        loss_fn = torch.compile(wavy_loss, backend="eager")
    else:
        model.compile(backend="eager")
    items = floats(3)
    gradients = example_gradients(reference, wavy_loss, items)
    with pytest.warns(UserWarning, match="runs eagerly") as caught:
        trainer = full_batch_trainer(outer, loss_fn, items, splitting_bound(gradients), steps=2)
        trainer.fit(progress=False)
    assert sum("eagerly" in str(notice.message) for notice in caught) == 1 and paths(trainer).looped == 0
    assert_close(released_sum(model, 5), clipped_sum(gradients, trainer.max_norm))


def registered(rule, forward=np.multiply):
    """With a kernel that `vmap` cannot run."""

    class Kernel(Scale):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return torch.from_numpy(forward(x.detach().numpy(), weight.detach().numpy()))

    hushgrad.register_rule(Kernel, rule)
    return Net(lambda m, x: Kernel.apply(m.a(x), m.w), a=nn.Linear(3, 4), w=(4,)).double()


def test_a_registered_rule_takes_the_fast_path():
    model = registered(lambda gradient, x, w: (None, gradient * x))
    assert_step_is_exact(model, wavy_loss, floats(3), independence="tested")
    assert hushgrad.verify(model, wavy_loss, floats(3)).tested == ("Kernel",)
    lookup = hushgrad.register_rule(
        lambda table, x: table.flip(0)[x.tolist()],
        lambda g, table, x: (F.one_hot(6 - x, 7)[..., None] * g[:, None], None),
    )
    model = Net(lambda m, x: lookup(m.w, x), w=(7, 2)).double()
    assert_step_is_exact(model, wavy_loss, list(torch.arange(5)), independence="tested")


def test_a_wrong_rule_is_caught():
    for wrong in (
        lambda gradient, x, w: (None, gradient),
        lambda gradient, x, w: (None, (gradient * x).sum(0)),
    ):
        assert_step_is_exact(registered(wrong), wavy_loss, floats(3), falls_back="differs from autograd")
    model = registered(lambda gradient, x, w: (None, gradient * x), lambda x, w: x * w + x.mean(0) - x)
    assert_step_is_exact(model, wavy_loss, floats(3), falls_back="mixes rows", mixes=True)


@pytest.mark.parametrize("place", ["loss", "collate_fn"])
def test_mixup_becomes_the_identity_and_the_user_is_told(place):
    def mixup(x):
        share = float(np.random.beta(2, 2))
        return share * x + (1 - share) * x[torch.randperm(len(x))]

    loss_fn = (lambda m, x: wavy_loss(m, mixup(x))) if place == "loss" else wavy_loss
    collate = (lambda rows: mixup(torch.stack(rows))) if place == "collate_fn" else None
    assert_step_is_exact(nn.Linear(3, 3).double(), loss_fn, floats(3), collate_fn=collate, mixes=True)


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize(
    "write",
    [
        lambda w, row: w.data.copy_(row),
        lambda w, row: w.detach().__setitem__(0, row[0]),
        lambda w, row: torch.add(row, 1, out=w.data),
        lambda w, row: w.data[:2].__iadd__(row[:2]),
    ],
)
def test_a_write_to_a_parameter_is_refused_at_any_step(write, method):
    def run(m, x):
        if trainer.steps_taken:
            write(m.w, x[0])
        return x * m.w

    model = Net(run, w=(3,)).double()
    trainer, before = full_batch_trainer(model, wavy_loss, floats(3), method=method), model.w.tolist()
    trainer.step()
    with pytest.raises(HushgradError, match="writes to parameter 'w'"):
        trainer.step()
    assert model.w.tolist() == before


def test_a_second_attempt_gets_a_batch_that_the_first_has_not_changed():
    def loss_fn(model, x):
        x /= 10
        return wavy_loss(model, x.sin() if later and x[0, 0] > 0 else x)

    later, model, items = False, nn.Linear(3, 3).double(), floats(3)
    trainer = full_batch_trainer(model, loss_fn, items)
    trainer.step()
    later = True
    trainer.step()
    assert_close(released_sum(model, 5), clipped_sum(example_gradients(model, loss_fn, items), 1.0))
    assert paths(trainer).looped == 0


def test_an_input_that_is_overwritten_before_the_backward_pass_is_never_recorded():
    def run(m, x):
        hidden = m.a(x)
        outputs = m.b(hidden)
        if m.late:
            hidden.mul_(2)
        return outputs

    model = Net(run, a=nn.Linear(3, 3), b=nn.Linear(3, 3), late=False).double()
    trainer = full_batch_trainer(model, wavy_loss, floats(3))
    trainer.step()
    model.late = True
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trainer.step()


def test_a_penalty_on_the_weights_gradient_is_not_lost():
    def loss_fn(model, x):
        losses = wavy_loss(model, x)
        [slope] = torch.autograd.grad(losses.sum(), model.b.weight, create_graph=True, allow_unused=True)
        return losses if slope is None else losses + slope.square().sum()

    assert_step_is_exact(two_layers(), loss_fn, floats(3), falls_back="calls torch.autograd.grad", mixes=True)


@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
def test_a_buffer_that_only_a_later_batch_changes_is_put_back_and_nothing_is_released():
    model = Net(lambda m, x: (m.seen.add_(x.sum() * m.late), m.a(x))[1], a=nn.Linear(3, 3), late=0).double()
    model.register_buffer("seen", torch.zeros(2, 3, dtype=torch.float64).T)
    trainer = full_batch_trainer(model, wavy_loss, floats(3))
    trainer.step()
    model.late = 1
    with pytest.raises(HushgradError, match="buffer 'seen'"):
        trainer.step()
    assert (
        not model.seen.any() and trainer.steps_taken == 1 and model.a.weight.grad is None and gc.isenabled()
    )
