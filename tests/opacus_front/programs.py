"""One Opacus program, which runs under either library."""

import importlib
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.paths import paths
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from hushgrad import HushgradError
from hushgrad.opacus import PrivacyEngine

OURS, THEIRS = "hushgrad.opacus", "opacus"


def part(library, path):
    module, _, name = f"{library}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(11, 6), nn.LayerNorm(6), nn.Linear(6, 3, bias=False)

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)).tanh())


def task(name, count=12):
    """A model and its dataset, the same at every call."""
    torch.manual_seed(1)
    if name == "tagger":
        labels = torch.randint(3, (count, 5))
        labels[torch.arange(5) > torch.arange(count)[:, None] % 5] = -100
        return Tagger(), TensorDataset(torch.randint(11, (count, 5)), labels)
    if name == "cnn":
        layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)
        inputs = torch.randn(count, 1, 5, 5)
    else:
        layers = nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)
        inputs = torch.randn(count, 4) * torch.linspace(0.1, 3, count)[:, None]
    return nn.Sequential(*layers), TensorDataset(inputs, torch.randint(3, (count,)))


def double_task(name):
    model, dataset = task(name, 6)
    return model.double(), oracle.in_float64(list(dataset))


class Custom(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run, self.layers = forward, nn.ModuleDict(layers)
        self.double()

    def forward(self, *args, **kwargs):
        return self.run(self.layers, *args, **kwargs)


def weights(model):
    whole = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return torch.cat([tensor.detach().flatten() for tensor in whole])


def train(
    library,
    name="mlp",
    *,
    engine="PrivacyEngine",
    accountant="prv",
    wrap=None,
    count=12,
    batch_size=12,
    epochs=3,
    physical=None,
    schedules=(),
    **settings,
):
    """Returns the weights, the engine and the optimizer."""
    model, dataset = task(name, count)
    model = wrap(library, model) if wrap else model
    settings = {"noise_multiplier": 0.0, "max_grad_norm": 5.0 if name == "cnn" else 1.5} | settings
    criterion = nn.CrossEntropyLoss(reduction=settings.get("loss_reduction", "mean"))
    with warnings.catch_warnings():
        if library == THEIRS:
            warnings.simplefilter("ignore")
        engine = part(library, engine)(accountant=accountant)
        make = engine.make_private
        if "target_epsilon" in settings:
            del settings["noise_multiplier"]
            make, settings["epochs"] = engine.make_private_with_epsilon, epochs
        private, optimizer, *ghost, loader = make(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
            criterion=criterion,
            data_loader=DataLoader(dataset, batch_size=batch_size),
            **settings,
        )
        call = private if settings.get("wrap_model", True) else model
        if library == THEIRS and "Adaptive" in type(engine).__name__:
            criterion.reduction = "none"  # it would get a scalar, and clip no example by itself
        criterion = ghost[0] if ghost else criterion
        schedulers = [
            part(library, f"schedulers.{kind}")(optimizer, **schedule) for kind, schedule in schedules
        ]
        manager = part(library, "utils.batch_memory_manager.BatchMemoryManager")
        for _ in range(epochs):
            limit = {"data_loader": loader, "max_physical_batch_size": physical, "optimizer": optimizer}
            with manager(**limit) if physical else nullcontext(loader) as batches:
                for x, y in batches:
                    optimizer.zero_grad()
                    out = call(x)
                    extra = {"shape": out.shape} if ghost and name == "tagger" else {}
                    criterion(out.flatten(0, -2), y.flatten(), **extra).backward()
                    optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
    assert library == THEIRS or private.fallback_reason is None
    return weights(model), engine, optimizer


def private(model=None, dataset=None, *, engine=None, lr=0.1, batch_size=None, loader=None, **settings):
    """What make_private returns; by default for full batches of the mlp task, without noise."""
    if model is None:
        model, dataset = task("mlp")
    return (engine or PrivacyEngine()).make_private(
        module=model,
        optimizer=settings.pop("optimizer", None) or torch.optim.SGD(model.parameters(), lr=lr),
        data_loader=DataLoader(dataset, batch_size=batch_size or len(dataset)) if loader is None else loader,
        **{"noise_multiplier": 0.0, "max_grad_norm": 1.0} | settings,
    )


def class_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def epoch(model, optimizer, loader, loss_fn=class_loss):
    for batch in loader:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()


def assert_exact(
    model,
    items,
    loss_fn,
    *,
    alone=None,
    tolerance=1e-9,
    fast=True,
    collate_fn=None,
    some_clipped=True,
    **settings,
):
    """Two steps with `loss_fn` each release the float64 loop over `alone`, by default the same function."""
    gradients = oracle.example_gradients(model, alone or loss_fn, items, collate_fn)
    bound = oracle.splitting_bound(gradients) if some_clipped else 0.01
    loader = DataLoader(items, batch_size=len(items), collate_fn=collate_fn or default_collate)
    wrapped, optimizer, *ghost, loader = private(
        model, loader=loader, lr=0.0, max_grad_norm=bound, **settings
    )
    for _ in range(2):
        epoch(wrapped, optimizer, loader, lambda model, batch: loss_fn(model, batch, *ghost))
        expected = oracle.clipped_sum(gradients, bound)
        divisor = len(items) if optimizer.loss_reduction == "mean" else 1
        oracle.assert_close(oracle.released_sum(model, divisor), expected, tolerance)
    assert (paths(optimizer).looped == 0) == fast
    return wrapped


def assert_refused(program, message, name="mlp", **settings):
    """Nothing changes, and a sound loop can go on afterwards."""
    engine, (model, dataset) = PrivacyEngine(), task(name)
    front = private(model, dataset, engine=engine, **settings)
    before = weights(model)
    with pytest.raises(HushgradError, match=message):
        program(*front)
    assert torch.equal(weights(model), before) and engine.accountant.history == []
    epoch(*front[:2], front[-1], lambda model, batch: model(batch[0]).square().mean(0).sum())
    assert engine.accountant.history and not torch.equal(weights(model), before)
