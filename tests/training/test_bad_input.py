import copy
import math
import pickle

import pytest
import torch
from support.regression import (
    flat_weights,
    regression_data,
    regression_model,
    regression_trainer,
    squared_error,
    trained,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import hushgrad
from hushgrad import HushgradError


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": []}, "empty"),
        ({"dataset": Stream()}, "map-style"),
        ({"dataset": iter([1])}, "map-style"),
        ({"dataset": {"x": [1], "y": [2]}}, "dict of columns"),
        ({"dataset": DataLoader(regression_data(), sampler=SubsetRandomSampler([0, 1]))}, "Subset"),
        ({"batch_size": 41}, "has 40 items"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "whole number"),
        ({"epsilon": 1.0}, "exactly one of epsilon"),
        ({"noise_multiplier": None}, "exactly one of epsilon"),
        ({"epochs": 1}, "exactly one of epochs"),
        ({"steps": None}, "exactly one of epochs"),
        ({"steps": -1}, "steps"),
        ({"steps": None, "epochs": math.inf}, "epochs"),
        ({"noise_multiplier": -1.0}, "noise_multiplier"),
        ({"noise_multiplier": math.nan}, "noise_multiplier"),
        ({"noise_multiplier": None, "epsilon": math.inf}, "epsilon"),
        ({"delta": 0.0}, "delta"),
        ({"delta": 1.0}, "delta"),
        ({"micro_batch_size": 0}, "micro_batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"seed": "secret"}, "seed"),
        ({"method": "hooks"}, "'ghost'"),
        ({"clipping": 1.0}, "FixedClipping"),
        ({"loss_fn": "mse"}, "loss_fn"),
        ({"clipping": hushgrad.PerLayerClipping([1.0])}, "1 clipping norms for 4"),
        ({"clipping": hushgrad.PerLayerClipping({"0": 1.0})}, "no clipping norm for '2.weight'"),
        ({"clipping": hushgrad.PerLayerClipping({"": 1.0, "head": 1.0})}, "'head'"),
        ({"clipping": hushgrad.AdaptiveClipping(count_noise_std=0.5)}, "more than half"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "not the model's"),
    ],
    ids=lambda value: value if isinstance(value, str) else None,
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(HushgradError, match=message):
        regression_trainer(**options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hushgrad.FixedClipping(0),
        lambda: hushgrad.FixedClipping(math.inf),
        lambda: hushgrad.AutomaticClipping(-1),
        lambda: hushgrad.PerLayerClipping({}),
        lambda: hushgrad.PerLayerClipping([1.0, math.nan]),
        lambda: hushgrad.AdaptiveClipping(target_quantile=1.5),
        lambda: hushgrad.AdaptiveClipping(initial_norm=1e-9),
    ],
)
def test_a_bad_rule_is_refused(make):
    with pytest.raises(HushgradError, match="Give"):
        make()


def test_the_optimizer_must_hold_every_trainable_parameter():
    model = regression_model()
    with pytest.raises(HushgradError, match=r"does not hold.*'2\.weight'"):
        regression_trainer(model, optimizer=torch.optim.SGD(model[0].parameters()))
    with pytest.raises(HushgradError, match="LBFGS"):
        regression_trainer(model, optimizer=torch.optim.LBFGS(model.parameters()))


def test_a_large_delta_is_warned_of():
    with pytest.warns(UserWarning, match="at least 1/40"):
        regression_trainer(delta=1 / 40)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.mean, 'reduction="none"'),
        (lambda losses: losses.repeat(3), "each example's own tokens"),
        (lambda losses: losses[:, None].expand(-1, 2), "each example's own tokens"),
        (lambda losses: losses.tolist(), "returned a list"),
        (torch.Tensor.detach, "does not depend"),
    ],
)
def test_a_bad_loss_changes_nothing(spoil, message):
    model = regression_model()
    trainer = regression_trainer(model, loss_fn=lambda m, batch: spoil(squared_error(m, batch)))
    with pytest.raises(HushgradError, match=message):
        trainer.step()
    assert torch.equal(flat_weights(model), flat_weights(regression_model()))
    assert (trainer.steps_taken, trainer.epsilon()) == (0, 0)


def test_a_step_past_the_plan_changes_nothing():
    model = regression_model()
    trainer = regression_trainer(model)
    trainer.fit(progress=False)
    before = flat_weights(model), trainer.epsilon()
    with pytest.raises(hushgrad.BudgetExhaustedError, match="All 4 planned steps"):
        trainer.step()
    assert torch.equal(flat_weights(model), before[0]) and trainer.epsilon() == before[1]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 5, 8, 11])
def test_an_exception_leaves_the_model_ordinary_and_the_trainer_usable(error, failing_call):
    calls, is_failing = iter(range(1, 1000)), True

    def loss_fn(model, batch):
        losses = squared_error(model, batch)
        if next(calls) >= failing_call and is_failing:
            raise error
        return losses

    model = regression_model()
    trainer = regression_trainer(model, loss_fn=loss_fn, micro_batch_size=3)
    with pytest.raises(error):
        trainer.fit(progress=False)
    is_failing = False
    assert all(type(p) is nn.Parameter and not vars(p) for p in model.parameters())
    twin = copy.deepcopy(model)
    for each in model, twin:
        each.zero_grad()
        squared_error(each, regression_data()[:5]).sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)
    trainer.fit(progress=False)
    torch.testing.assert_close(flat_weights(model), trained(), rtol=0, atol=1e-12)


def test_a_dataset_that_changes_its_length_is_refused():
    items = list(regression_data())
    trainer = regression_trainer(dataset=items)
    items.pop()
    with pytest.raises(HushgradError, match="has 39 items"):
        trainer.step()


def test_the_key_cannot_be_pickled():
    with pytest.raises(HushgradError, match="cannot be pickled"):
        pickle.dumps(regression_trainer(dataset=TensorDataset(torch.ones(9)))._step.keys)
