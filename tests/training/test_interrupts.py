"""Signals, forks, and other ways to come between the parts of a step."""

import copy
import os
import pickle
import random
import signal
import threading
import time

import pytest
import torch
from support.interrupts import run_interrupted, traces_in
from support.layouts import TinyModel, tiny_trainer
from support.recommender import Recommender, lookups_of, private_trainer
from support.regression import (
    flat_weights,
    regression_data,
    regression_model,
    regression_trainer,
    squared_error,
)
from torch.utils.data import DataLoader

import hushgrad
from hushgrad._training import signals
from hushgrad.opacus import PrivacyEngine


@pytest.fixture(autouse=True)
def _handlers():
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGINT, before[0])
    signal.signal(signal.SIGTERM, before[1])


def test_interrupts_at_random_moments_change_nothing(tmp_path):
    def start():
        model = TinyModel()
        return model, tiny_trainer(model, "adaptive", "adam", steps=1000, noise_multiplier=1.0)

    assert run_interrupted(start, 8, tmp_path, random.Random(0)).total() == 8


def state_after(steps):
    trainer = regression_trainer(model := regression_model())
    for _ in range(steps):
        trainer.step()
    return flat_weights(model).tolist(), steps


def saved_state(folder):
    trainer = regression_trainer(model := regression_model())
    trainer.load(folder)
    return flat_weights(model).tolist(), trainer.steps_taken


@pytest.mark.parametrize("caller", ["handler", "hook", "thread"])
def test_a_save_between_the_charge_and_the_update_holds_the_whole_step(tmp_path, caller):
    trainer = regression_trainer()
    signal.signal(signal.SIGTERM, lambda *_: trainer.save(tmp_path))
    thread = threading.Thread(target=trainer.save, args=[tmp_path])
    calls = {
        "handler": lambda: signal.raise_signal(signal.SIGTERM),
        "hook": lambda: trainer.save(tmp_path),
        "thread": lambda: (thread.start(), thread.join(0.1)),
    }
    trainer._optimizer.register_step_pre_hook(lambda *_: calls[caller]() and None)
    trainer.step()
    if caller == "thread":
        thread.join()
    assert saved_state(tmp_path) == state_after(1)


def test_an_insistent_ctrl_c_breaks_off_a_pass_but_never_an_update(monkeypatch):
    def insist(*_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.002)

    monkeypatch.setattr(signals, "_PATIENCE", 0.001)
    trainer = regression_trainer(model := regression_model())
    trainer.step()
    before = traces_in(model)
    with model.register_forward_hook(insist), pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert (flat_weights(model).tolist(), trainer.steps_taken) == state_after(1)
    with trainer._optimizer.register_step_pre_hook(insist), pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert (flat_weights(model).tolist(), trainer.steps_taken) == state_after(2)
    assert traces_in(model) == before


def test_stop_ends_the_loop_after_its_body():
    trainer, bodies = regression_trainer(model := regression_model()), []
    signal.signal(signal.SIGTERM, lambda *_: trainer.stop())
    model.register_forward_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if trainer.steps_taken else None
    )
    assert not trainer.should_stop()
    bodies += (step.step for step in trainer)
    assert bodies == [1, 2] and trainer.should_stop() and list(trainer) == []


def in_a_fork(action):
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            os.write(write, pickle.dumps(action()))
        finally:
            os._exit(0)
    os.close(write)
    with open(read, "rb") as stream:
        result = pickle.load(stream)
    os.waitpid(child, 0)
    return result


def model_and_step(kind):
    """A model, and a function that takes a step of almost pure noise."""
    model = Recommender() if kind == "pipeline" else regression_model()
    options = {"seed": None, "noise_multiplier": 1e4}
    if kind == "pipeline":
        trainer = private_trainer(model, pipeline=hushgrad.SemiSync(lookups_of(model)), **options)
        return model, lambda: (trainer.step(), trainer.flush())
    if kind != "opacus":
        mechanism = hushgrad.CorrelatedNoise(2, 0.5) if kind == "correlated" else None
        return model, regression_trainer(model, mechanism=mechanism, **options).step
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(regression_data(), 8),
        noise_multiplier=1e4,
        max_grad_norm=1.0,
    )
    batches = iter(loader)

    def step():
        optimizer.zero_grad()
        squared_error(private, next(batches)).mean().backward()
        optimizer.step()

    return model, step


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", ["trainer", "correlated", "pipeline", "opacus"])
def test_a_forked_process_draws_noise_of_its_own(kind):
    model, step = model_and_step(kind)
    step()

    def stepped():
        step()
        return flat_weights(model).tolist()

    runs = torch.tensor([in_a_fork(stepped), in_a_fork(stepped), stepped()])
    assert torch.pdist(runs).min() > 100


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:A resumed run has a new key")
def test_a_forked_loop_ends_where_the_budget_does_not_pay_for_a_new_round():
    options = {"seed": None, "noise_multiplier": None, "epsilon": 1.0, "steps": 2}
    trainer = regression_trainer(mechanism=hushgrad.CorrelatedNoise(2, 0.5), **options)
    trainer.step()
    assert in_a_fork(lambda: (list(trainer), trainer.total_steps)) == ([], 1)


@pytest.mark.parametrize("action", [pickle.dumps, copy.deepcopy])
def test_what_holds_the_key_is_not_pickled_or_copied(action):
    model = regression_model()
    loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=DataLoader(regression_data(), 8),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )[2]
    for holder in loader, regression_trainer():
        with pytest.raises(hushgrad.HushgradError, match="cannot be pickled or copied"):
            action(holder)
