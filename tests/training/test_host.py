"""What a step costs the host, counted and never timed: operators, waits for the device, and padding."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from support.modules import Net, floats, wavy_loss
from support.oracle import full_batch_trainer
from support.paths import engine_of, pass_sizes, paths
from support.triton_backend import triton_backend
from torch import nn

import hushgrad
from hushgrad._kernels import cuda, dispatch
from hushgrad._kernels.cuda import launching, tensor_cores
from hushgrad._per_example.lockstep import passes
from hushgrad._torch.devices import Download
from hushgrad._torch.private import TorchDispatchMode
from hushgrad._training import PlainUpdate


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[func] += 1
        return func(*args, **(kwargs or {}))


def deep(layers):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh()) for _ in range(layers))
    )


@pytest.mark.parametrize("backend", [contextlib.nullcontext, triton_backend])
def test_no_operator_is_spent_on_each_parameter_after_the_pass(backend, monkeypatch):
    def after_the_pass(layers):
        model, counts = deep(layers), []
        trainer = hushgrad.PrivateTrainer(
            model,
            hushgrad.FusedAdam(model.parameters()),
            torch.randn(4, 8, 32),
            wavy_loss,
            batch_size=4,
            steps=3,
            noise_multiplier=1.0,
        )
        trainer.step(), trainer.step()  # which have checks of their own
        backward = passes.backward_to
        with Operators() as operators, monkeypatch.context() as patch:
            patch.setattr(
                passes,
                "backward_to",
                lambda *given, **named: (backward(*given, **named), counts.append(operators.seen.total())),
            )
            trainer.step()
        return operators.seen.total() - counts[0]

    with backend():
        assert after_the_pass(4) == after_the_pass(8)


def test_the_model_is_walked_again_only_once_it_has_changed(monkeypatch):
    model, walks = deep(2), []
    trainer = full_batch_trainer(model, wavy_loss, torch.randn(4, 32))
    trainer.step()
    walk = nn.Module.named_parameters
    monkeypatch.setattr(
        nn.Module, "named_parameters", lambda *given, **options: walks.append(1) or walk(*given, **options)
    )
    trainer.step()
    assert not walks
    for change in (
        lambda: setattr(model[0][0], "bias", nn.Parameter(model[0][0].bias.detach().clone())),
        lambda: model[1].append(nn.Linear(32, 32)),
    ):
        kept = copy.copy(model[0][0]._parameters)
        change()
        with pytest.raises(hushgrad.HushgradError, match=r"not the model's|does not hold"):
            trainer.step()
        model[0][0]._parameters.update(kept)
    del model[1][-1]
    assert trainer.step().step == 3


def test_the_host_waits_once_a_micro_batch_with_sums_queued(monkeypatch):
    """Meta tensors take a GPU's branches, and raise where the host would read a value."""
    parts = {"table": nn.Embedding(20, 16), "conv": nn.Conv1d(16, 16, 3), "norm": nn.LayerNorm(16)}
    model = Net(lambda m, x: m.norm(m.conv(m.table(x).mT).mT * m.scale) @ m.table.weight.T, **parts)
    model.register_buffer("scale", torch.ones(16))
    items, events = list(torch.randint(20, (6, 12))), []
    options = {"micro_batch_size": 3, "method": "ghost", "clipping": hushgrad.AdaptiveClipping()}
    trainer = full_batch_trainer(model.to("meta", torch.bfloat16), wavy_loss, items, **options)
    monkeypatch.setattr(engine_of(trainer), "reset", lambda: None)
    engine_of(trainer)._steps = 2  # the next step has no checks

    def queue(download, tensor):
        download.copy = torch.ones(tensor.shape) if tensor.dim() else torch.tensor(False)
        events.append(download)

    def wait(download):
        if download in events:  # once a later copy has arrived, so has this one
            queued = events[events.index(download) + 1 :]
            waits.append({name for name in queued if isinstance(name, str)})
            events[:] = queued
        return download.copy

    waits, tuned_backend = [], dispatch.tuned_backend
    monkeypatch.setattr(Download, "__init__", queue)
    monkeypatch.setattr(Download, "wait", wait)
    monkeypatch.setattr(
        dispatch, "tuned_backend", lambda kind: cuda if kind == "meta" else tuned_backend(kind)
    )
    monkeypatch.setattr(tensor_cores.TritonProducts, "_try", lambda *_: None)
    monkeypatch.setattr(launching, "launch", lambda kernel, *_, **__: events.append(kernel.__name__))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    monkeypatch.setattr(torch, "get_device_module", lambda device: mock.Mock())
    monkeypatch.setattr(torch, "Generator", lambda device="cpu", real=torch.Generator: real())
    monkeypatch.setattr(PlainUpdate, "apply", lambda *_: None)
    assert trainer.step().diagnostics.norms.tolist() == [1.0] * 6
    assert waits == [{"weighted_product", "weighted_sum"}] * 2 and paths(trainer).looped == 0


@pytest.mark.parametrize(
    ("count", "most", "expected"), [(9, 8, [5, 4]), (10, 3, [3, 3, 2, 2]), (6, 3, [3, 3])]
)
def test_micro_batches_are_of_even_size(count, most, expected, monkeypatch):
    sizes = pass_sizes(monkeypatch)
    full_batch_trainer(
        nn.Linear(3, 3).double(), wavy_loss, floats(3, count=count), micro_batch_size=most
    ).step()
    assert sizes == expected
