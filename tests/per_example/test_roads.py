"""Writes and state are judged by whether data has reached them."""

import copy

import pytest
import torch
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
from torch.nn.utils import parametrizations

import hushgrad

every_method = pytest.mark.parametrize("method", ["auto", "loop"])


@every_method
@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.parametrize("wrap", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_is_exact_and_iterates_once_a_step(wrap, micro_batch_size, method):
    model, items = nn.Sequential(wrap(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 2)).double(), floats(3)
    with torch.no_grad():
        for buffer in model.buffers():
            buffer.normal_()
        reference = copy.deepcopy(model)
    gradients = [example_gradients(reference, wavy_loss, [item])[0] for item in items]
    bound, options = splitting_bound(gradients), {"method": method, "micro_batch_size": micro_batch_size}
    trainer = full_batch_trainer(model, wavy_loss, items, bound, **options)
    trainer.step()
    assert (paths(trainer).looped > 0) == (method == "loop")
    assert_close(released_sum(model, 5), clipped_sum(gradients, bound))
    reference(items[0])
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@every_method
def test_a_counter_tells_the_steps_and_not_the_passes(method):
    model = Net(lambda m, x: (m.calls.add_(1), m.a(x))[1], a=nn.Linear(3, 3)).double()
    model.register_buffer("calls", torch.zeros(()))
    options = {"batch_size": 1, "micro_batch_size": 1, "method": method, "seed": 0}
    trainer = full_batch_trainer(model, wavy_loss, floats(3), **options)
    sizes = {len(trainer.step().diagnostics.norms) for _ in range(12)}
    assert {0, 1, 2} <= sizes and model.calls == 12


@every_method
def test_a_frozen_layer_may_rebind_its_own_data(method):
    def run(m, x):
        m.base.data = m.base.data.T.contiguous().T
        return x @ m.base + m.adapter(x)

    model = Net(run, base=nn.Parameter(torch.randn(3, 3), requires_grad=False), adapter=nn.Linear(3, 3))
    assert_step_is_exact(model.double(), wavy_loss, floats(3), method=method)


WRITES = {
    "directly": lambda m, x: m.seen.add_(1e-9 * x.sum()),
    "through a Python number": lambda m, x: m.seen.add_(x.sum().item()),
    "through a branch that all examples take": lambda m, x: m.seen.add_(2 if x.any() else 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_data_could_reach_is_refused(name):
    model = Net(lambda m, x: (WRITES[name](m, x), m.a(x))[1], a=nn.Linear(3, 3)).double()
    model.register_buffer("seen", torch.zeros((), dtype=torch.float64))
    trainer = full_batch_trainer(model, wavy_loss, floats(3))
    with pytest.raises(hushgrad.HushgradError, match="buffer 'seen'"):
        trainer.step()
    assert model.seen == 0 and trainer.steps_taken == 0


class Baseline:
    def __init__(self, convert):
        self.convert, self.value = convert, 1.0

    def __call__(self, model, x):
        losses = wavy_loss(model, x) / self.value
        self.value = 0.999 * self.value + 0.001 * self.convert(losses.detach().abs().mean())
        return losses


@every_method
@pytest.mark.parametrize(
    "convert", [torch.clone, float, torch.Tensor.numpy], ids=["tensor", "float", "array"]
)
def test_a_loss_that_keeps_state_outside_any_module_is_refused(convert, method):
    loss_fn = Baseline(convert)
    trainer = full_batch_trainer(
        nn.Linear(3, 3).double(), loss_fn, floats(3), method=method, micro_batch_size=3
    )
    with pytest.raises(hushgrad.HushgradError, match="keeps a value from one pass"):
        trainer.step()
    assert loss_fn.value == 1.0 and trainer.steps_taken == 0


@every_method
@pytest.mark.parametrize("convert", [torch.clone, float], ids=["tensor", "float"])
def test_a_loss_may_log(convert, method):
    log = []

    def loss_fn(model, x):
        losses = wavy_loss(model, x)
        log.append(convert(losses.detach().mean()))
        return losses

    falls_back = "leaves for Python" if (convert, method) == (float, "auto") else None
    assert_step_is_exact(nn.Linear(3, 3).double(), loss_fn, floats(3), method=method, falls_back=falls_back)


@every_method
def test_state_that_a_rare_branch_changes_is_refused(method):
    settings = {"scale": 1.0}

    def loss_fn(model, x):
        losses = wavy_loss(model, x) * settings["scale"]
        assert losses.isfinite().all()
        if x.max() > 1e3:
            settings["scale"] /= 2
        return losses

    trainer = full_batch_trainer(nn.Linear(3, 3).double(), loss_fn, items := floats(3), method=method)
    trainer.step(), trainer.step()
    items[1].fill_(1e4)
    with pytest.raises(hushgrad.HushgradError, match="keeps a value from one pass"):
        trainer.step()
    assert settings == {"scale": 1.0}


class Observer(nn.Linear):
    top = 1e3

    def forward(self, x):
        self.top = max(self.top, x.abs().max().item())
        return super().forward(x)

    def get_extra_state(self):
        return {"top": self.top}

    def set_extra_state(self, state):
        self.top = state["top"]


@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
@every_method
def test_data_in_a_modules_extra_state_is_refused(method):
    model, items = Observer(3, 3).double(), floats(3)
    trainer = full_batch_trainer(model, wavy_loss, items, method=method)
    trainer.step()
    items[1].fill_(1e4)
    with pytest.raises(hushgrad.HushgradError, match="_extra_state"):
        trainer.step()
    assert model.top == 1e3 and trainer.steps_taken == 1


def test_data_in_a_plain_attribute_gets_a_warning():
    model = Net(lambda m, x: setattr(m, "mean", x.mean(0)) or m.a(x), a=nn.Linear(3, 3)).double()
    with pytest.warns(UserWarning, match="attribute 'mean' keeps private data"):
        full_batch_trainer(model, wavy_loss, floats(3)).step()
