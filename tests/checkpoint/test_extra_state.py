"""Schedulers and other objects in a checkpoint, and optimizers that combine others."""

import collections
import random

import numpy as np
import pytest
import torch
from support.regression import flat_weights, regression_model, regression_trainer
from torch.optim import lr_scheduler as lr

from hushgrad import HushgradError

SCHEDULERS = {
    "step": lambda optimizer: lr.StepLR(optimizer, 2),
    "lambda": lambda optimizer: lr.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: lr.OneCycleLR(optimizer, 0.1, total_steps=6),
    "sequential": lambda optimizer: lr.SequentialLR(
        optimizer, [lr.LinearLR(optimizer), lr.MultiStepLR(optimizer, [0, 1])], [3]
    ),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_resumed_run_has_the_rates_and_the_average_of_an_unbroken_one(tmp_path, name):
    def run(resumes):
        optimizer = torch.optim.SGD((model := regression_model()).parameters(), lr=0.1, momentum=0.9)
        extra = {
            "scheduler": SCHEDULERS[name](optimizer),
            "average": torch.optim.swa_utils.AveragedModel(model),
        }
        trainer, rates = regression_trainer(model, optimizer=optimizer, steps=5), []
        if resumes:
            trainer.load(tmp_path, extra=extra)
        for step in trainer:
            extra["scheduler"].step()
            extra["average"].update_parameters(model)
            rates.append(optimizer.param_groups[0]["lr"])
            if step.step == 2:
                trainer.save(tmp_path, extra=extra)
        return rates[-3:], flat_weights(model).tolist(), flat_weights(extra["average"]).tolist()

    assert run(False) == run(True)


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


def random_state(rng, depth):
    leaves = [None, True, 3, -0.5, float("inf"), "é", torch.bfloat16, {1, 2}, collections.Counter("aab")]
    leaves += [torch.randn(2, 3), torch.zeros(0), np.arange(6.0).reshape(2, 3).T]
    items = [random_state(rng, depth - 1) for _ in range(rng.randrange(4) if depth else 0)]
    return rng.choice([items, tuple(items), dict(enumerate(items))] if depth else leaves)


def nested(depth, wrap=lambda inner: {"a": inner}):
    return wrap(nested(depth - 1, wrap)) if depth else 1


def test_any_plain_state_comes_back_as_it_was(tmp_path):
    rng, trainer = random.Random(0), regression_trainer()
    content = [random_state(rng, rng.randrange(4)) for _ in range(100)] + [nested(30)]
    trainer.save(tmp_path, extra={"box": Box(content)})
    trainer.load(tmp_path, extra={"box": (box := Box())})
    assert repr(box.content) == repr(content)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([Box()], "Give a dict"),
        ({"box": 1}, "with state_dict and load_state_dict"),
        ({"box": Box(print)}, "stored only as code"),
        ({"box": Box(nested(32))}, "nested more than 32 deep"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_leaves_nothing(tmp_path, extra, message):
    with pytest.raises(HushgradError, match=message):
        regression_trainer().save(tmp_path / "run", extra=extra)
    assert list(tmp_path.iterdir()) == []


def test_objects_that_do_not_match_the_checkpoints_are_told_of(tmp_path):
    trainer = regression_trainer()
    trainer.step()
    trainer.save(tmp_path, extra={"box": Box()})
    trainer = regression_trainer()
    for extra, message in [({"other": Box()}, "holds no 'other'"), ({"box": regression_model()}, "is a Box")]:
        with pytest.raises(HushgradError, match=message):
            trainer.load(tmp_path, extra=extra)
        assert trainer.steps_taken == 0
    with pytest.warns(UserWarning, match="also holds 'box'"):
        trainer.load(tmp_path)


class Keyed(torch.optim.Optimizer):
    """What hushgrad meets in TorchRec's keyed optimizers: state by key, and no groups."""

    def __init__(self, params, kind):
        self.params, self._inner = params, kind(params.values(), lr=0.1)
        self.state, self.param_groups, self.step = (
            self._inner.state,
            self._inner.param_groups,
            self._inner.step,
        )

    def state_dict(self):
        return {
            "state": {
                key: self.state[parameter]
                for key, parameter in self.params.items()
                if parameter in self.state
            }
        }

    def post_load_state_dict(self):
        pass


class Combined(Keyed):
    def __init__(self, parts):
        self.optimizers = [("", part) for part in parts]

    params = property(lambda self: {k: v for _, inner in self.optimizers for k, v in inner.params.items()})
    state = property(lambda self: {k: v for _, inner in self.optimizers for k, v in inner.state.items()})
    param_groups = property(
        lambda self: [group for _, inner in self.optimizers for group in inner.param_groups]
    )

    def step(self):
        for _, inner in self.optimizers:
            inner.step()


def test_a_combined_optimizer_resumes(tmp_path):
    def run(resumes):
        named = list((model := regression_model()).named_parameters())
        parts = Keyed(dict(named[:2]), torch.optim.Adagrad), Keyed(dict(named[2:]), torch.optim.Adam)
        trainer = regression_trainer(model, optimizer=Combined(parts))
        if resumes:
            trainer.load(tmp_path)
        for step in trainer:
            parts[1].param_groups[0]["lr"] /= 2
            if step.step == 2:
                trainer.save(tmp_path)
        return flat_weights(model).tolist()

    assert run(False) == run(True)
