"""The ledger travels in the optimizer's state, so a resume that knows nothing of privacy keeps ε."""

import copy
import io
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils.data import DataLoader, DistributedSampler

import hushgrad
from hushgrad import HushgradError
from hushgrad.opacus import PrivacyEngine

from .programs import epoch, private, task, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "error:The optimizer('s state does not say| has a state but)"
)


class Run:
    """Each epoch has one step."""

    def __init__(self, kind=torch.optim.SGD, state=None, sigma=1.0, **settings):
        self.engine, (model, dataset) = PrivacyEngine(), task("mlp")
        self.original = kind(model.parameters(), lr=0.1)
        if state:
            self.original.load_state_dict(state)
        self.front = private(
            model, dataset, engine=self.engine, optimizer=self.original, noise_multiplier=sigma, **settings
        )
        self.model, self.optimizer, _ = self.front

    def train(self, steps):
        for _ in range(steps):
            epoch(*self.front)
        return self

    def saved(self):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    @property
    def steps(self):
        return sum(steps for *_, steps in self.engine.accountant.history)


@pytest.mark.parametrize("kind", [torch.optim.SGD, hushgrad.FusedAdam])
@pytest.mark.parametrize("into", ["before make_private", "optimizer", "original"])
def test_a_resume_by_hand_keeps_the_steps(kind, into):
    state = Run(kind).train(3).saved()
    run = Run(kind, state if into == "before make_private" else None, sigma=2.0)
    if hasattr(run, into):
        getattr(run, into).load_state_dict(state)
    assert run.train(1).engine.accountant.history == [(1.0, 1.0, 3), (2.0, 1.0, 1)]
    assert "privacy_ledger" not in run.optimizer.param_groups[0]


def test_a_seeded_resume_goes_on_with_the_same_noise_and_bound():
    def run():
        return Run(noise_generator=torch.Generator().manual_seed(1), clipping="adaptive", batch_size=6)

    first, second = run().train(1), run()
    second.original.load_state_dict(first.original.state_dict())
    second.model.load_state_dict(first.model.state_dict())
    assert torch.equal(weights(first.train(1).model), weights(second.train(1).model))


@pytest.mark.parametrize("seed", range(3))
def test_every_step_that_a_run_has_heard_of_counts_once(seed):
    """Runs train, save, and load their own and each other's states. Only a fork may count a step twice."""
    chance, runs, states = random.Random(seed), [(Run(), set()) for _ in range(2)], []
    is_exact = True
    for number in range(14):
        run, known = chance.choice(runs)
        if states and chance.random() < 0.4:
            state, theirs = chance.choice(states)
            run.optimizer.load_state_dict(state)
            is_exact &= known <= theirs or theirs <= known
            known |= theirs
        else:
            run.train(1)
            known.add(number)
            states.append((run.saved(), set(known)))
        assert run.steps == len(known) if is_exact else run.steps >= len(known)


@pytest.mark.parametrize("accountant_first", [True, False])
def test_a_history_that_is_restored_as_well_is_not_counted_twice(accountant_first):
    first, run = Run().train(2), Run()
    loads = [
        lambda: setattr(run.engine.accountant, "history", first.engine.accountant.history),
        lambda: run.optimizer.load_state_dict(first.saved()),
    ]
    for load in loads if accountant_first else reversed(loads):
        load()
    assert run.train(1).steps == 3


@pytest.mark.parametrize("steps", [0, 2])
def test_a_distributed_checkpoint_keeps_the_steps(steps, tmp_path):
    dcp.save({"optimizer": Run().train(steps).optimizer}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": (run := Run()).optimizer}, checkpoint_id=tmp_path)
    assert run.steps == steps


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("asks", [True, False])
def test_a_distributed_checkpoint_before_make_private_gives_the_ledger_or_a_warning(asks, is_flat, tmp_path):
    first, options = Run(torch.optim.Adam).train(2), StateDictOptions(flatten_optimizer_state_dict=is_flat)
    stored = get_optimizer_state_dict(first.model._module, first.optimizer, options=options)
    dcp.save(stored, checkpoint_id=tmp_path)
    engine, (model, items) = PrivacyEngine(), task("mlp")
    optimizer = torch.optim.Adam(model.parameters())
    if asks:
        optimizer.param_groups[0]["privacy_ledger"] = ""
    dcp.load(state := get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    with nullcontext() if asks else pytest.warns(UserWarning, match=r'have spent.*\["privacy_ledger"\] = ""'):
        private(model, items, optimizer=optimizer, engine=engine)
    assert engine.accountant.history == ([(1.0, 1.0, 2)] if asks else [])
    assert [moments["step"] for moments in optimizer.state.values()] == [2] * 4


def test_the_weights_of_a_distributed_checkpoint_count_where_the_optimizer_has_no_state(tmp_path):
    first = Run().train(2)
    dcp.save({"model": first.model._module, "optimizer": first.optimizer}, checkpoint_id=tmp_path)
    engine, (model, items) = PrivacyEngine(), task("mlp")
    optimizer = torch.optim.SGD(model.parameters())
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    private(model, items, optimizer=optimizer, engine=engine)
    assert engine.get_epsilon(1e-5) >= first.engine.get_epsilon(1e-5) > 0


def test_a_distributed_checkpoint_without_a_ledger_loads_in_part(tmp_path):
    def load(optimizer, **options):
        dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(**options))

    fresh, trained = Run(clipping="adaptive"), Run().train(1)
    dcp.save({"optimizer": torch.optim.SGD(fresh.model.parameters(), lr=0.7)}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*privacy_ledger"):
        load(trained.optimizer)
    with pytest.warns(UserWarning, match="ε starts from 0"):
        load(fresh.optimizer, allow_partial_load=True)
    load(trained.optimizer, allow_partial_load=True)
    found = [(run.optimizer.param_groups[0]["lr"], run.steps) for run in (fresh, trained)]
    assert found == [(0.7, 0), (0.7, 1)]

    model, items = task("mlp")
    (plain := torch.optim.SGD(model.parameters())).param_groups[0]["privacy_ledger"] = ""
    load(plain, allow_partial_load=True)
    with pytest.warns(UserWarning, match="ε starts from 0"):
        private(model, items, optimizer=plain)
    assert plain.param_groups[0]["lr"] == 0.7 and "privacy_ledger" not in plain.param_groups[0]


def test_a_state_whose_steps_are_known_brings_no_warning():
    run, items = Run(torch.optim.Adagrad).train(1), task("mlp")[1]
    private(run.model.to_standard_module(), items, optimizer=run.original, engine=(engine := PrivacyEngine()))
    assert engine.get_epsilon(1e-5) >= run.engine.get_epsilon(1e-5) > 0


def test_the_state_does_not_tell_how_far_the_loader_has_read_ahead():
    run = Run().train(1)
    before = run.saved()["param_groups"]
    with torch.no_grad():
        list(run.front[2])
    assert run.saved()["param_groups"] == before


def test_a_state_without_a_ledger_warns_and_a_bad_one_changes_nothing():
    run, state = Run(), Run().train(1).saved()
    for record, message in [("{", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 99}', "Upgrade")]:
        bad = copy.deepcopy(state)
        bad["param_groups"][0] |= {"privacy_ledger": record, "lr": 9.0}
        with pytest.raises(HushgradError, match=message):
            run.optimizer.load_state_dict(bad)
    assert (run.steps, run.optimizer.param_groups[0]["lr"]) == (0, 0.1)
    del state["param_groups"][0]["privacy_ledger"]
    with pytest.warns(UserWarning, match="ε starts from 0"):
        run.optimizer.load_state_dict(state)


def test_a_refused_make_private_leaves_the_ledger_in_the_optimizer():
    model, items = task("mlp")
    optimizer, engine = torch.optim.SGD(model.parameters()), PrivacyEngine()
    optimizer.load_state_dict(Run().train(2).saved())
    for_two = DataLoader(items, 3, sampler=DistributedSampler(items, 2, 0))
    with pytest.raises(HushgradError, match="for 2 processes"):
        private(model, loader=for_two, optimizer=optimizer)
    private(model, items, optimizer=optimizer, engine=engine)
    assert engine.accountant.history == [(1.0, 1.0, 2)]


def test_ledgers_that_each_joined_two_runs_lose_no_step():
    shared = Run(sigma=5.0).train(1).saved()
    joined = [Run(state=shared) for _ in range(2)]
    for run in joined:
        run.optimizer.load_state_dict(Run(sigma=0.5).train(1).saved())
    joined[0].optimizer.load_state_dict(joined[1].saved())
    assert sum(steps for sigma, _, steps in joined[0].engine.accountant.history if sigma == 0.5) == 2
