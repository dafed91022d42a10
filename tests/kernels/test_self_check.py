"""A tuned kernel that is wrong, or that raises, is noticed before its result is used, and the step is still right."""

import contextlib
import dataclasses
import functools
import json
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import layouts
from support.modules import floats
from support.oracle import assert_close, assert_step_is_exact
from support.ranks import results_of, run_cases, run_ranks
from support.regression import regression_data, regression_model, regression_trainer, squared_error
from support.triton_backend import new_kernels, triton_backend
from torch import nn

import hushgrad
from hushgrad._kernels import cpu, cuda, dispatch, formulas, plain, products_for, row_noise
from hushgrad._kernels.cuda import launching
from hushgrad._kernels.products.self_check import SelfCheck
from hushgrad._storage.report import Report
from hushgrad._torch.precision import full_precision, round_to_tf32

FELL_BACK = "tuned kernels cannot be used"
interpreted = pytest.mark.skipif(
    torch.cuda.is_available(), reason="it spoils kernels in Triton's interpreter"
)


@pytest.fixture(autouse=True)
def _new_kernels():
    with new_kernels():
        yield


@contextlib.contextmanager
def falls_back_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(FELL_BACK in str(warning.message) for warning in caught) == 1


def backend_of(report):
    return json.loads(report.json())["backend"]


def with_noise(change):
    return lambda task: dataclasses.replace(task, noise=task.noise and change(task.noise))


def at_odd_addresses(task):
    return dataclasses.replace(task, scale=task.scale * (1.01 if task.addresses[0] % 16 else 1))


def broken(*_, **__):
    raise RuntimeError("no kernel image is available")


SPOILT_TASKS = {
    "no noise": with_noise(lambda noise: dataclasses.replace(noise, std=1e-30)),
    "1% less noise": with_noise(lambda noise: dataclasses.replace(noise, std=0.99 * noise.std)),
    "the same noise at every step": with_noise(lambda noise: dataclasses.replace(noise, step=1)),
    "wrong at odd addresses": at_odd_addresses,
    "an error in compiling": broken,
}


def spoilt(backend, change):
    prepare = backend.prepare
    return mock.patch.object(backend, "prepare", lambda kind, tasks: prepare(kind, list(map(change, tasks))))


def seeded_run(optimizer=hushgrad.FusedAdam, **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    settings = {"batch_size": 4, "steps": 3, "noise_multiplier": 1.0, "seed": 1} | options
    trainer = hushgrad.PrivateTrainer(
        model,
        optimizer(model.parameters(), lr=0.1),
        list(torch.randn(12, 3)),
        lambda model, x: model(x).square().sum(1),
        **settings,
    )
    trainer.fit(progress=False)
    return torch.cat([model.weight.flatten(), model.bias]), backend_of(trainer.report())


@pytest.mark.parametrize("fault", SPOILT_TASKS)
@pytest.mark.parametrize(
    ("backend", "optimizer"),
    [
        pytest.param(cpu, hushgrad.FusedAdam, id="numba-FusedAdam"),
        pytest.param(cpu, torch.optim.SGD, id="numba-SGD"),
        pytest.param(cuda, hushgrad.FusedAdam, id="triton-FusedAdam", marks=interpreted),
        pytest.param(cuda, torch.optim.SGD, id="triton-SGD", marks=[interpreted, pytest.mark.heavy]),
    ],
)
@pytest.mark.quick_every(3)
def test_spoilt_noise_gives_way_to_plain_torch(backend, fault, optimizer):
    expected, name = seeded_run(optimizer)
    assert name == "numba"
    with new_kernels(backend), spoilt(backend, SPOILT_TASKS[fault]), falls_back_once():
        found, name = seeded_run(optimizer)
    torch.testing.assert_close(found, expected)
    assert name == "torch"


@pytest.mark.parametrize("coefficient", ["coupled_decay", "decoupled_decay", "beta2", "step_size", "floor"])
def test_a_spoilt_adam_gives_way_without_privacy_too(coefficient):
    def doubled(task):
        wrong = task.coefficients._replace(**{coefficient: 2 * getattr(task.coefficients, coefficient)})
        return dataclasses.replace(task, coefficients=wrong)

    ours, theirs = (nn.Parameter(torch.arange(5.0)) for _ in range(2))
    ours.grad = theirs.grad = torch.randn(5)
    torch.optim.AdamW([theirs], weight_decay=0.1).step()
    with spoilt(cpu, doubled), falls_back_once():
        hushgrad.FusedAdam([ours], weight_decay=0.1).step()
    torch.testing.assert_close(ours, theirs)


def test_a_launch_that_fails_after_its_check_is_done_once_by_plain_torch():
    expected, prepare, launches = seeded_run()[0], cpu.prepare, iter(range(9))
    with (
        new_kernels(),
        mock.patch.object(cpu, "prepare", lambda *job: prepare(*job) if next(launches) < 2 else broken),
        falls_back_once(),
    ):
        found, name = seeded_run()
    assert torch.equal(found, expected) and name == "numba, torch"


def test_a_spoilt_sampler_and_spoilt_rows_of_noise_give_way():
    rows = functools.partial(row_noise, bytes(32), 0, 0, torch.arange(4), 8)
    expected, words, normals = (seeded_run()[0], rows()), cpu.words, cpu.normals
    with new_kernels(), mock.patch.object(cpu, "words", lambda *job: words(*job) >> 1), falls_back_once():
        assert torch.equal(seeded_run()[0], expected[0])
    with new_kernels(), mock.patch.object(cpu, "normals", lambda *job: normals(*job) / 2), falls_back_once():
        assert torch.equal(rows(), expected[1])


def test_running_out_of_memory_is_not_a_fault_of_the_kernels():
    with mock.patch.object(cpu, "normals", side_effect=torch.OutOfMemoryError), pytest.raises(RuntimeError):
        row_noise(bytes(32), 0, 0, torch.arange(4), 8)
    assert dispatch.kernels_for(torch.device("cpu")).name == "numba"


def test_plain_torch_can_be_asked_for(monkeypatch, tmp_path):
    expected = seeded_run()[0]
    monkeypatch.setenv("HUSHGRAD_BACKEND", "torch")
    monkeypatch.setattr(dispatch, "tuned_backend", broken)
    with warnings.catch_warnings(action="error"):
        found, name = seeded_run()
    assert torch.equal(found, expected) and name == "torch"

    trainer = regression_trainer()
    assert backend_of(trainer.report()) is None
    trainer.step()
    trainer.save(tmp_path)
    assert backend_of(Report.load(tmp_path)) == "torch"
    monkeypatch.setenv("HUSHGRAD_BACKEND", "cuda")
    with pytest.raises(hushgrad.HushgradError, match="HUSHGRAD_BACKEND is 'cuda'"):
        trainer.step()
    assert trainer.steps_taken == 1


@pytest.mark.parametrize("factor", [0.0, 0.97, 1.0, 1.03])
def test_verify_measures_the_noise(factor, monkeypatch):
    """No self-check can see a fault in what it compares with."""
    box_muller = formulas.box_muller
    monkeypatch.setenv("HUSHGRAD_BACKEND", "torch")
    monkeypatch.setattr(plain.formulas, "box_muller", lambda *args: [factor * z for z in box_muller(*args)])
    result = hushgrad.verify(regression_model(), squared_error, regression_data(5))
    assert result.noise == pytest.approx(factor, abs=0.01) and result.exact == (factor == 1)
    assert ("NOT EXACT" in str(result)) == (factor != 1)


# For each kernel of the norms and sums: the place of its result among its arguments, and a method that runs it.
PRODUCT_KERNELS = {
    "gram": (13, "ghost"),
    "weighted_product": (13, "ghost"),
    "example_products": (13, "fast"),
    "squares": (1, "fast"),
    "weighted_sum": (2, "fast"),
    "layer_norm": (2, "ghost"),
    "group_norm": (2, "ghost"),
}


def spoilt_product(name, change, when=lambda args: True):
    launch = launching.launch

    def wrong(kernel, grid, *args, **options):
        launch(kernel, grid, *args, **options)
        if kernel.__name__ == name and when(args):
            change(args[PRODUCT_KERNELS[name][0]])

    return mock.patch.object(launching, "launch", wrong)


def sine_loss(model, x):
    return model(x).flatten(1).sin().sum(1)


@interpreted
@pytest.mark.parametrize("change", [lambda result: result.mul_(0.98), broken], ids=["2% low", "raises"])
@pytest.mark.parametrize("name", PRODUCT_KERNELS)
@pytest.mark.quick_every(3)
def test_spoilt_norms_and_sums_give_way_to_plain_torch(name, change):
    layers = nn.Conv1d(4, 8, 3), nn.GroupNorm(2, 8), nn.LayerNorm(6), nn.Linear(6, 5)
    items, method = floats(4, 8, dtype=torch.float32), PRODUCT_KERNELS[name][1]
    with triton_backend() as backend, spoilt_product(name, change), warnings.catch_warnings(action="ignore"):
        backend.use("fp32")
        trainer = assert_step_is_exact(
            nn.Sequential(*layers), sine_loss, items, method=method, tolerance=1e-4
        )
    assert backend_of(trainer.report()) == "torch"


@interpreted
def test_each_variant_is_checked_once_at_the_real_shape_and_without_the_real_values():
    def squared_norms(tokens, examples=4):
        left, right = torch.ones(examples, tokens, 48).half(), torch.ones(examples, tokens, 16).half()
        return products_for(left.device).gram_sums([(left, right)])[0, :, 0].tolist()

    checked, check = [], SelfCheck.gram_sums

    def listening(self, left, right):
        checked.append(left.shape[1:])
        check(self, left.mul(torch.nan), right.mul(torch.nan))

    only_long = spoilt_product("gram", torch.Tensor.zero_, lambda args: args[4] > 64)
    with triton_backend(), only_long, mock.patch.object(SelfCheck, "gram_sums", listening):
        assert squared_norms(20) + squared_norms(30, 1) == [20**2 * 48 * 16] * 4 + [30**2 * 48 * 16]
        with falls_back_once():
            assert squared_norms(70) == [70**2 * 48 * 16] * 4
    assert checked == [(20, 48), (70, 48)]


@interpreted
def test_a_sum_that_falls_back_is_rounded_as_its_norm_was():
    left, right, out = torch.randn(1, 9, 16), torch.randn(1, 9, 16), torch.empty(256)
    with triton_backend() as backend, spoilt_product("weighted_product", broken), falls_back_once():
        backend.use("tf32")
        measuring = products_for(out.device)
        squared = measuring.gram_sums([(left, right)])[0, 0, 0]
        for products in (measuring, products_for(out.device)):
            with full_precision(out.device):
                products.add_product(left, right, torch.ones(1), out, True)
            torch.testing.assert_close(out.view(16, 16), round_to_tf32(left)[0].T @ round_to_tf32(right)[0])
            assert float(out.square().sum()) == pytest.approx(float(squared), rel=1e-6)


def with_one_rank_spoilt():
    def train(layout, is_spoilt):
        fault = spoilt(cpu, SPOILT_TASKS["no noise"]) if is_spoilt else contextlib.nullcontext()
        with new_kernels(), fault, warnings.catch_warnings(action="ignore"):
            model = layouts.spread(layouts.TinyModel().float(), layout)
            trainer = layouts.tiny_trainer(model, "adaptive", "adam", noise_multiplier=1.0, steps=3)
            trainer.fit(progress=False)
        return layouts.weights_of(model), backend_of(trainer.report())

    def both(layout):
        return train(layout, False), train(layout, dist.get_rank() == 1)

    return run_cases({layout: functools.partial(both, layout) for layout in ("ddp", "fsdp")})


@pytest.mark.heavy
def test_ranks_stay_in_step_when_one_falls_back():
    outcomes = run_ranks(with_one_rank_spoilt, 2)
    for layout in ("ddp", "fsdp"):
        for (expected, tuned), (found, mixed) in results_of(outcomes, layout):
            assert (tuned, mixed) == ("numba", "numba, torch")
            assert_close(found, expected, 0)
