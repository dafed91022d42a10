"""Every module of Opacus can be imported. Each name works, or its import says that it is left out."""

import ast
import importlib
import importlib.util
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

import hushgrad.opacus as opacus
from hushgrad import HushgradError

from .programs import OURS, THEIRS, epoch, part, private, task, weights


def their_names():
    """By module, what it defines in public and what its package offers."""
    root = Path(importlib.util.find_spec(THEIRS).origin).parent
    for file in root.rglob("*.py"):
        path = [piece for piece in file.relative_to(root).with_suffix("").parts if piece != "__init__"]
        if "tests" not in path:
            body = ast.parse(file.read_text("utf-8")).body
            names = [node.name for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
            imports = [node for node in body if isinstance(node, ast.ImportFrom) and file.stem == "__init__"]
            names += [alias.name for node in imports for alias in node.names]
            yield path, [name for name in names if not name.startswith("_")]


def test_every_name_is_there_or_says_why_not():
    left_out = 0
    for path, names in their_names():
        module = opacus
        for step in path:  # as after a bare import
            module = getattr(module, step)
        assert module is importlib.import_module(".".join([OURS, *path]))
        for name in names:
            try:
                getattr(module, name)
            except (ImportError, AttributeError) as error:
                left_out += 1
                assert re.search(rf"has no {name}\. hushgrad leaves out .*(Use|Call) ", str(error))
    assert left_out
    with pytest.raises(ImportError, match="Use PRVAccountant"):
        from hushgrad.opacus.accountants import GaussianAccountant  # noqa: F401
    assert opacus.__version__ == opacus.version.__version__ == part(THEIRS, "version.__version__")
    assert opacus.privacy_engine.PrivacyEngine is opacus.PrivacyEngine
    assert not hasattr(opacus.optimizers.optimizer, "Misspelt") and not hasattr(opacus, "misspelt")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: private(grad_sample_mode="no_op"), "could not prove"),
        (lambda: private(force_functorch=True), "force_functorch is not supported. Every layer"),
        (lambda: opacus.PrivacyEngine().accountant.get_epsilon(1e-5, eps_error=0.1), "upper bound"),
        (lambda: opacus.validators.ModuleValidator.fix(nn.ReLU(), width=2), "width is not supported"),
        (lambda: type("Own", (opacus.accountants.IAccountant,), {})(), "too low an ε"),
        (lambda: setattr(opacus.PrivacyEngine(), "accountant", object()), "Give a PRVAccountant"),
        (
            lambda: opacus.accountants.utils.get_noise_multiplier(
                target_epsilon=1, target_delta=1e-5, sample_rate=0.1, steps=2, epsilon_tolerance=0.1
            ),
            "within 1%",
        ),
    ],
)
def test_an_argument_that_is_left_out_says_why(call, message):
    with pytest.raises(HushgradError, match=re.escape(message)):
        call()


def test_an_attribute_that_is_left_out_says_why():
    model, optimizer, _ = private()
    for thing, name in [(model, "del_grad_sample"), (optimizer, "pre_step")]:
        with pytest.raises(AttributeError, match=r"Call PrivacyEngine\.make_private"):
            getattr(thing, name)


def test_an_accountant_by_hand_agrees_with_opacus():
    spent = []
    for library in (OURS, THEIRS):
        accountant = part(library, "accountants.RDPAccountant")()
        for sigma in [1.0] * 30 + [2.0] * 5:
            accountant.step(noise_multiplier=sigma, sample_rate=0.05)
        assert accountant.history == [(1.0, 0.05, 30), (2.0, 0.05, 5)]
        spent.append(accountant.get_privacy_spent(delta=1e-5, alphas=[2, 4, 6, 8, 16]))
        assert accountant.get_epsilon(1e-5) == accountant.get_privacy_spent(delta=1e-5)[0] <= spent[-1][0]
    assert spent[0] == pytest.approx(spent[1])


def test_an_accountants_hook_charges_each_step_once():
    engine, other = opacus.PrivacyEngine(), opacus.accountants.create_accountant("rdp")
    engine.accountant = opacus.accountants.RDPAccountant()
    model, optimizer, loader = private(engine=engine, batch_size=6, noise_multiplier=1.0)
    for accountant in (engine.accountant, other):
        optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(sample_rate=0.4))
        epoch(model, optimizer, loader)
    assert (engine.accountant.history, other.history) == ([(1.0, 0.5, 4)], [(1.0, 0.5, 2)])
    assert pickle.loads(pickle.dumps(other)).history == other.history


def test_a_loader_by_hand_gives_poisson_samples_and_empty_batches():
    generator, rows = torch.Generator().manual_seed(0), [1, 4, 5, 8]
    plain = DataLoader(range(10), 1, sampler=SubsetRandomSampler(rows))
    loader = opacus.data_loader.DPDataLoader.from_data_loader(plain, generator=generator)
    batches = [batch for _ in range(100) for batch in loader]
    counts, sizes = torch.cat(batches).bincount(minlength=10), torch.tensor(list(map(len, batches)))
    assert (len(batches), loader.sample_rate, counts.nonzero().flatten().tolist()) == (400, 0.25, rows)
    assert (counts[rows] - 100).abs().max() < 35 and abs((sizes == 0).sum() - 400 * 0.75**4) < 35


@pytest.mark.parametrize("kind", ["loader", "sampler"])
def test_make_private_takes_the_rate_of_a_loader_by_hand(kind):
    engine, (model, dataset) = opacus.PrivacyEngine(), task("mlp")
    sampler = opacus.utils.uniform_sampler.UniformWithReplacementSampler(num_samples=12, sample_rate=0.25)
    given = DataLoader(dataset, batch_sampler=sampler)
    given = opacus.data_loader.DPDataLoader(dataset, sample_rate=0.25) if kind == "loader" else given
    model, optimizer, loader = private(model, engine=engine, loader=given, noise_multiplier=1.0)
    assert isinstance(loader, opacus.data_loader.DPDataLoader)
    epoch(model, optimizer, given if kind == "loader" else loader)
    before = weights(model)
    with pytest.raises(HushgradError, match="no new batch"):
        epoch(model, optimizer, opacus.data_loader.DPDataLoader(dataset, sample_rate=1.0))
    assert engine.accountant.history == [(1.0, 0.25, 4)] and torch.equal(weights(model), before)


@pytest.mark.parametrize(
    ("count", "size", "limit"), [(2000, 20, 10), (500, 3, 1), (300, 100, 64), (12, 12, 5)]
)
def test_the_length_in_parts_is_their_expected_number(count, size, limit):
    seeded = torch.Generator().manual_seed(0)
    _, optimizer, loader = private(nn.Linear(1, 1), range(count), batch_size=size, noise_generator=seeded)
    wrap = opacus.utils.batch_memory_manager.wrap_data_loader
    parts = wrap(data_loader=loader, max_batch_size=limit, optimizer=optimizer)
    epochs = 1000 // len(loader) + 1
    mean = sum(1 for _ in range(epochs) for _ in parts.batch_sampler) / epochs
    assert len(parts) == pytest.approx(mean, rel=0.04, abs=0.5)


def test_the_helpers_for_modules_agree_with_opacus():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Tanh(), nn.Sequential(nn.Linear(2, 2)))
    ours, theirs = (importlib.import_module(f"{package}.utils.module_utils") for package in (OURS, THEIRS))
    for name in ("parametrized_modules", "trainable_modules", "trainable_parameters"):
        assert list(getattr(ours, name)(model)) == list(getattr(theirs, name)(model))
    assert [ours.requires_grad(model), ours.requires_grad(model, recurse=True)] == [False, True]
    assert ours.has_trainable_params(ours.get_submodule(model, "2.0"))
    twin = ours.clone_module(model)
    assert ours.are_state_dict_equal(twin.state_dict(), model.state_dict())
    twin[0].bias.add_(1)
    assert not ours.are_state_dict_equal(twin.state_dict(), model.state_dict())
