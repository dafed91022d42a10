"""Roads by which data could reach the model, or another example, without passing the noise."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import epoch, private
from support.modules import Net, floats, ids, wavy_loss
from support.oracle import assert_step_is_exact, full_batch_trainer
from torch import nn
from torch.utils.data import DataLoader

import hushgrad
from hushgrad import HushgradError


def drive(front, model, items, loss_fn=wavy_loss):
    if front == "opacus":
        parts = private(model, loader=DataLoader(items, batch_size=len(items)))
        epoch(*parts, lambda model, batch: loss_fn(model, batch).mean())
    elif front == "verify":
        hushgrad.verify(model, loss_fn, items)
    else:
        full_batch_trainer(model, loss_fn, items, method=front).step()


def assert_refused(message, front, model, items, loss_fn=wavy_loss):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(HushgradError, match=message):
        drive(front, model, items, loss_fn)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


every_front = pytest.mark.parametrize("front", ["auto", "loop", "verify", "opacus"])


def frozen(x):
    return nn.Parameter(x.detach().mean(0), requires_grad=False)


CHANGES = {
    "mean": lambda m, x: setattr(m, "mean", frozen(x)),
    "added": lambda m, x: setattr(m, "added", frozen(x)),
    "child": lambda m, x: setattr(m, "child", nn.ParameterList([frozen(x)])),
    "spare": lambda m, x: setattr(m, "spare", nn.Identity()),
    "list.0": lambda m, x: m.list.append(frozen(x)),
}


@every_front
@pytest.mark.parametrize("name", CHANGES)
def test_a_member_that_is_added_or_replaced_is_put_back(name, front):
    def run(m, x):
        CHANGES[name](m, x)
        return m.a(x)

    parts = {"mean": frozen(torch.zeros(1, 3)), "spare": nn.Linear(1, 1), "list": nn.ParameterList()}
    assert_refused(
        f"replaces or removes '{name}'", front, Net(run, a=nn.Linear(3, 3), **parts).double(), floats(3)
    )


def test_a_new_submodule_without_tensors_is_harmless():
    model = Net(lambda m, x: setattr(m, "activation", nn.Tanh()) or m.activation(m.a(x)), a=nn.Linear(3, 3))
    assert_step_is_exact(model.double(), wavy_loss, floats(3))


@torch.library.custom_op("hushgrad_tests::undeclared_update", mutates_args=())
def undeclared_update(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    table.numpy()[rows.numpy()] += 1
    return torch.zeros(())


UPDATES = {
    "in place": lambda table, rows: table.index_fill_(0, rows, 1.0),
    "through a view": lambda table, rows: table[1:].add_(rows.sum()),
    "out": lambda table, rows: torch.add(table, rows.sum(), out=table),
    "by assignment": None,
    "by an operator that does not declare it": undeclared_update,
}


@pytest.mark.filterwarnings("ignore:Examples run one at a time")
@every_front
@pytest.mark.parametrize("update", UPDATES)
def test_a_write_in_the_backward_pass_is_refused(update, front):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, table):
            ctx.rows, ctx.table = rows, table.data
            return table[rows]

        @staticmethod
        def backward(ctx, gradient):
            if UPDATES[update]:
                UPDATES[update](ctx.table, ctx.rows.flatten())
            else:
                model.table.data = ctx.table + ctx.rows.sum()
            return None, None

    model = Net(lambda m, x: m.a(Fused.apply(x, m.table)), table=(7, 3), a=nn.Linear(3, 3)).double()
    assert_refused("writes to parameter 'table'", front, model, ids(2))


@every_front
@pytest.mark.parametrize("leaf", [nn.Parameter, torch.Tensor.requires_grad_], ids=["parameter", "tensor"])
def test_a_gradient_for_a_tensor_outside_the_model_is_refused(leaf, front):
    centres = leaf(torch.zeros(3).double())
    model = Net(lambda m, x: m.a(x) - centres, a=nn.Linear(3, 3)).double()
    assert_refused("no parameter of the model", front, model, floats(3))
    assert centres.grad is None
    centres.requires_grad_(False)
    assert_step_is_exact(model, wavy_loss, floats(3))


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("leaf", [nn.Parameter, torch.Tensor.requires_grad_], ids=["parameter", "tensor"])
def test_a_pass_may_make_leaves_of_its_own(leaf, method):
    model = Net(lambda m, x: m.a(leaf(x.clone())), a=nn.Linear(3, 3)).double()
    assert_step_is_exact(model, wavy_loss, floats(3), method=method)


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()).double())

    def forward(self, model, x):
        losses = wavy_loss(model, x)
        self.scale = self.scale.lerp(losses.detach().abs().mean(), 1e-6)
        return losses / self.scale


class Task:
    def __init__(self, loss):
        self.criteria = {"main": loss}

    def __call__(self, model, x):
        return self.criteria["main"](model, x)

    def closure(self):
        return lambda model, x: self.criteria["main"](model, x)


HOLDERS = {
    "a callable object": Task,
    "a closure over self": lambda loss: Task(loss).closure(),
    "itself": lambda loss: loss,
    "a method": lambda loss: loss.forward,
    "a closure": lambda loss: lambda model, x: loss(model, x),
    "a partial": lambda loss: functools.partial(lambda function, model, x: function(model, x), loss),
}


@pytest.mark.parametrize("front", ["auto", "loop", "verify"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_loss_that_changes_its_buffer_is_refused(holder, front):
    loss = RunningScale()
    assert_refused(
        "buffer 'RunningScale.scale'", front, nn.Linear(3, 3).double(), floats(3), HOLDERS[holder](loss)
    )
    assert loss.scale == 1


def test_a_teacher_that_is_unfrozen_later_is_noticed():
    teacher = nn.Linear(3, 3).double().requires_grad_(False)
    trainer = full_batch_trainer(nn.Linear(3, 3).double(), lambda m, x: (m(x) * teacher(x)).sum(1), floats(3))
    trainer.step()
    teacher.requires_grad_()
    with pytest.raises(HushgradError, match="no parameter of the model"):
        trainer.step()
    assert teacher.weight.grad is None


def contrastive(model, x):
    return F.cross_entropy(model(x) @ model(x.flip(-1)).T, torch.arange(len(x)), reduction="none")


def cox(model, x):
    risks = model(x)[:, 0]
    return risks.logcumsumexp(0) - risks


def standardised(model, x):
    scores = model(x)[:, 0]
    return (scores - scores.mean()) / (scores - scores.mean()).square().mean().sqrt() * x[:, 0]


@pytest.mark.parametrize("front", ["auto", "loop", "verify"])
@pytest.mark.parametrize("loss_fn", [contrastive, cox, standardised])
def test_a_loss_without_meaning_for_one_example_is_refused_and_the_remedy_works(loss_fn, front):
    model = nn.Linear(3, 3).double()
    assert_refused("Make the group the item", front, model, floats(3), loss_fn)

    def by_group(model, groups):
        return torch.stack([loss_fn(model, group).sum() for group in groups])

    assert_step_is_exact(model, by_group, floats(4, 3), method="loop")


def test_a_warning_says_when_it_trains_on_another_loss():
    def loss_fn(model, x):
        return contrastive(model, x) + wavy_loss(model, x)

    assert_step_is_exact(nn.Linear(3, 3).double(), loss_fn, floats(3), mixes=True)
