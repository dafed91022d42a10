"""What programs do around the step: load, schedule, evaluate, copy, save and resume."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from opacus_front.programs import THEIRS, class_loss, epoch, part, private, task, weights
from torch import nn
from torch.utils import data

from hushgrad import HushgradError
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.schedulers import ExponentialNoise, LambdaGradClip
from hushgrad.opacus.utils.adaptive_clipping import PrivacyEngineAdaptiveClipping
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager


def seeded():
    return {"noise_multiplier": 1.0, "noise_generator": torch.Generator().manual_seed(0)}


@pytest.mark.parametrize(("size", "batch_size"), [(999, 100), (1001, 100), (49, 1)])
def test_the_sum_is_divided_by_the_batch_size_that_was_asked_for(size, batch_size):
    model, engine = nn.Linear(1, 1, bias=False), PrivacyEngine()
    front, optimizer, loader = private(model, torch.ones(size, 1), batch_size=batch_size, engine=engine)
    assert len(loader) == -(-size // batch_size)
    drawn, rows = next(
        numbered for numbered in enumerate((x for _ in range(9) for x in loader), 1) if len(numbered[1]) > 1
    )
    front(rows).mean().backward()
    optimizer.step()
    assert float(model.weight.grad) == pytest.approx(len(rows) / batch_size)
    assert engine.accountant.history == [(0.0, batch_size / size, drawn)]


def test_a_subset_sampler_is_honoured_and_batches_are_poisson():
    loader = data.DataLoader(
        torch.arange(400), batch_size=50, sampler=data.SubsetRandomSampler(range(1, 400, 2))
    )
    loader = private(nn.Linear(1, 1), loader=loader, **seeded())[2]
    batches = [batch for _ in range(100) for batch in loader]
    assert set(torch.cat(batches).tolist()) == set(range(1, 400, 2))
    sizes = torch.tensor([float(len(batch)) for batch in batches])
    assert loader.sample_rate == 0.25 and float(sizes.mean()) == pytest.approx(50, abs=1.5)
    assert float(sizes.var()) == pytest.approx(50 * 0.75, rel=0.25)


def test_an_empty_batch_of_dicts_and_strings_is_a_step_of_noise_alone():
    items = [{"x": torch.tensor([2.0 + index]), "name": "a"} for index in range(50)]
    model = nn.Linear(1, 1, bias=False)
    settings = {"batch_size": 1, "noise_generator": torch.Generator().manual_seed(0)}
    front, optimizer, loader = private(model, items, **settings)
    sums = []
    for batch in loader:
        front(batch["x"]).mean().backward()
        optimizer.step()
        sums.append((len(batch["name"]), round(float(model.weight.grad), 4)))
    assert {(1, 0.0), (1, 1.0), (2, 2.0)} <= set(sums)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_parts_and_workers_leave_a_noisy_adaptive_run_as_it_is(options):
    def run(limit, **options):
        model, dataset = task("mlp", 30)
        loader = data.DataLoader(dataset, batch_size=10, **options)
        engine = PrivacyEngineAdaptiveClipping()
        front, optimizer, loader = private(model, loader=loader, engine=engine, min_clipbound=0.1, **seeded())
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer
        ) as parts:
            for _ in range(2):
                epoch(front, optimizer, (batch for batch in parts if len(batch[0]) <= limit))
        assert optimizer.max_grad_norm != 1 and engine.accountant.history == [(1.0, 1 / 3, 6)]
        return weights(model)

    torch.testing.assert_close(run(3, **options), run(30))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_noise_follows_the_bound_and_is_new_in_every_run(reduction):
    def noise():
        model = nn.Linear(100, 100, bias=False)
        settings = {"noise_multiplier": 3.0, "clipping": "per_layer", "max_grad_norm": [4.0]}
        front = private(model, torch.zeros(5, 100), loss_reduction=reduction, **settings)
        front[1].max_grad_norm /= 2
        torch.manual_seed(0)
        epoch(*front, lambda model, x: getattr(model(x), reduction)())
        return model.weight.grad * (5 if reduction == "mean" else 1)

    first, second = noise(), noise()
    assert float(first.std()) == pytest.approx(6, rel=0.05)
    assert abs(float((first * second).mean())) < 36 * 0.06


def test_the_usual_additions_to_a_loop_change_nothing():
    plain, (model, optimizer, loader) = private(), private()
    scheduler, steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
    optimizer.attach_step_hook(lambda stepping: steps.append(stepping.param_groups[0]["lr"]))
    optimizer.register_step_post_hook(lambda *_: steps.append("inner"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rate in (0.1, 0.05):
            plain[1].param_groups[0]["lr"] = rate
            epoch(*plain)
            for x, y in loader:
                loss = class_loss(model, (x, y))
                assert float(f"{loss:.9f}") == pytest.approx(loss.item()) and repr(loss).startswith("tensor(")
                with torch.no_grad():
                    model(x[:2])
                model.disable_hooks()
                assert torch.autograd.grad(model(x[:2].requires_grad_()).sum(), model._module[0].bias)
                model.enable_hooks()
                optimizer.zero_grad(set_to_none=False)
                loss.backward()
                optimizer.step()
            scheduler.step()
            model(torch.ones(3, 4)).sum().backward()
    assert steps == ["inner", 0.1, "inner", 0.05]
    assert torch.equal(weights(model), weights(plain[0]))


def test_a_closure_and_a_compiled_module():
    plain, (model, optimizer, loader) = private(), private()
    epoch(*plain)
    compiled = torch.compile(model, backend="eager")
    batch = next(iter(loader))
    optimizer.step(lambda: class_loss(compiled, batch).backward())
    assert torch.equal(weights(model), weights(plain[0]))


@pytest.mark.parametrize("wrap_model", [True, False])
def test_copies_of_the_model_are_ordinary_and_hold_no_key(wrap_model):
    model, dataset = task("mlp")
    front, optimizer, loader = private(model, dataset, wrap_model=wrap_model)
    target, (x, _) = front if wrap_model else model, next(iter(loader))
    assert next(iter(target.state_dict())) == ("_module.0.weight" if wrap_model else "0.weight")
    for twin in (copy.deepcopy(target), pickle.loads(pickle.dumps(target))):
        twin(x).sum().backward()
        assert all(parameter.grad is not None for parameter in twin.parameters())
    with pytest.raises(HushgradError, match="state_dict"):
        pickle.dumps(optimizer)
    front.cleanup()
    assert type(model) is nn.Sequential and type(target(torch.ones(2, 4))) is torch.Tensor


def test_a_second_phase_adds_to_the_ledger_and_may_freeze_layers():
    engine = PrivacyEngine()
    model, optimizer, loader = private(engine=engine, noise_multiplier=1.0)
    epoch(model, optimizer, loader)
    frozen = model._module[0].requires_grad_(False).weight.clone()
    epoch(*private(model, loader=loader, optimizer=optimizer, engine=engine, noise_multiplier=2.0))
    assert engine.accountant.history == [(1.0, 1.0, 1), (2.0, 1.0, 1)]
    assert torch.equal(model._module[0].weight, frozen)


@pytest.mark.parametrize("switch", ["disable_hooks", "to_standard_module"])
def test_the_original_optimizer_serves_for_ordinary_training_once_the_hooks_are_off(switch):
    (plain, dataset), (model, optimizer, _) = task("mlp"), private()
    getattr(model, switch)()
    epoch(model, optimizer.original_optimizer, [dataset.tensors])
    epoch(plain, torch.optim.SGD(plain.parameters(), lr=0.1), [dataset.tensors])
    assert torch.equal(weights(model), weights(plain))


def test_an_optimizer_may_be_made_private_twice():
    model, dataset = task("mlp")
    optimizer, plain = private(model, dataset)[1], private()
    epoch(*private(model, dataset, optimizer=optimizer))
    epoch(*plain)
    assert torch.equal(weights(model), weights(plain[0]))


def test_a_sum_with_a_second_term_may_be_divided_by_the_batch_s_size():
    def loss(model, batch):
        out = model(batch[0])
        return (nn.functional.cross_entropy(out, batch[1], reduction="sum") + 0 * out.sum()) / len(out)

    front, plain = private(), private()
    epoch(*front, loss)
    epoch(*plain)
    torch.testing.assert_close(weights(front[0]), weights(plain[0]))


class Run:
    def __init__(self, **settings):
        self.engine, (model, dataset) = PrivacyEngine(), task("mlp", 24)
        settings = seeded() | {"optimizer": torch.optim.Adam(model.parameters(), 0.1)} | settings
        self.front = model, optimizer, _ = private(
            model, dataset, engine=self.engine, batch_size=8, **settings
        )
        self.parts = {"module": model, "optimizer": optimizer}
        self.schedulers = {"noise_scheduler": ExponentialNoise(optimizer, gamma=0.8)}
        if "clipping" not in settings:
            self.schedulers["grad_clip_scheduler"] = LambdaGradClip(
                optimizer, scheduler_function=lambda n: 1 + n
            )
        self.parts |= self.schedulers

    def epoch(self):
        epoch(*self.front)
        for scheduler in self.schedulers.values():
            scheduler.step()
        return weights(self.front[0])


@pytest.mark.parametrize("settings", [{}, {"clipping": "adaptive"}], ids=str)
def test_a_resumed_run_equals_one_that_went_on(settings, tmp_path):
    first, second = Run(**settings), Run(**settings)
    first.epoch()
    first.engine.save_checkpoint(path=tmp_path / "run.pt", checkpoint_dict={"epoch": 1}, **first.parts)
    assert second.engine.load_checkpoint(path=tmp_path / "run.pt", **second.parts)["epoch"] == 1
    for _ in range(2):
        assert torch.equal(first.epoch(), second.epoch())
    assert first.engine.accountant.history == second.engine.accountant.history
    assert [file.name for file in tmp_path.iterdir()] == ["run.pt"]


def test_going_back_warns_and_meets_new_noise():
    engine, file, model = PrivacyEngine(), io.BytesIO(), nn.Linear(4, 4)
    front = private(model, torch.zeros(3, 4), engine=engine, noise_multiplier=1.0)
    engine.save_checkpoint(path=file, module=front[0])
    noises = []
    for _ in range(2):
        epoch(*front, lambda model, x: model(x).mean())
        noises.append(model.weight.grad)
        with pytest.warns(UserWarning, match="ε no longer counts 1 "):
            engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=front[0])
    assert not torch.equal(*noises)


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
def test_checkpoints_go_from_either_library_to_the_other(tmp_path):
    pytest.importorskip("opacus")
    engines = part(THEIRS, "PrivacyEngine")(), PrivacyEngine()
    fronts = [private(engine=engine, noise_multiplier=1.0) for engine in engines]
    for turn in (0, 1):
        epoch(*fronts[turn])
        places = [
            {"path": tmp_path / "run.pt", "module": front[0], "optimizer": front[1]} for front in fronts
        ]
        engines[turn].save_checkpoint(**places[turn])
        engines[1 - turn].load_checkpoint(**places[1 - turn])
        assert torch.equal(weights(fronts[0][0]), weights(fronts[1][0]))
        assert engines[1 - turn].accountant.history == [(1.0, 1.0, turn + 1)]


def test_a_bad_checkpoint_changes_nothing(tmp_path):
    first, second, path = Run(), Run(), tmp_path / "run.pt"
    first.epoch()
    first.engine.save_checkpoint(path=path, **first.parts)
    whole, content, before = path.read_bytes(), torch.load(path), weights(second.front[0])
    for change, message in [
        (whole[: len(whole) // 2], "cannot be read"),
        (b"", "cannot be read|is damaged"),  # by the version of torch
        ({"hushgrad": {"format": 99}}, "Upgrade"),
        ({"extra": range(3)}, "weights_only"),
        ({"module_state_dict": first.front[0]._module.state_dict()}, "does not fit"),
        ({"privacy_accountant_state_dict": {"history": [(1.0, 2.0, 3)]}}, "sample_rate"),
    ]:
        path.write_bytes(change) if isinstance(change, bytes) else torch.save(content | change, path)
        with pytest.raises(HushgradError, match=message):
            second.engine.load_checkpoint(path=path, **second.parts)
        assert torch.equal(weights(second.front[0]), before) and not second.front[1].state
        assert second.engine.get_epsilon(1e-5) == 0
    with pytest.raises(HushgradError, match="writable"):
        first.engine.save_checkpoint(path=tmp_path / "absent" / "run.pt", **first.parts)
