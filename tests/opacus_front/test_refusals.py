"""What hushgrad.opacus refuses, by name, before any weight or the ledger changes."""

import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import assert_refused, class_loss, epoch, private, task
from torch import nn
from torch.utils import data

from hushgrad import BudgetExhaustedError, HushgradError
from hushgrad.opacus import GradSampleModule, PrivacyEngine
from hushgrad.opacus.optimizers import DPOptimizer
from hushgrad.opacus.schedulers import ExponentialNoise, LambdaGradClip
from hushgrad.opacus.utils.adaptive_clipping import PrivacyEngineAdaptiveClipping
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager
from hushgrad.opacus.validators import ModuleValidator


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"poisson_sampling": False}, "poisson_sampling=False"),
        ({"grad_sample_mode": "no_op"}, "grad_sample_mode='no_op'"),
        ({"loss_reduction": "none"}, "loss_reduction"),
        ({"clipping": "layer"}, "clipping is 'layer'"),
        ({"max_grad_norms": 1.0}, "argument max_grad_norms"),
        ({"min_clipbound": 0.1}, "min_clipbound has no effect"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"max_grad_norm": [1.0] * 4}, "max_grad_norm is"),
        ({"clipping": "per_layer", "max_grad_norm": [1.0]}, "list of 4 norms"),
        ({"noise_multiplier": float("nan")}, "noise_multiplier is nan"),
        ({"clipping": "adaptive", "noise_multiplier": 1, "unclipped_num_std": 0.5}, "unclipped_num_std"),
        ({"clipping": "adaptive", "max_clipbound": 0.5}, "max_clipbound"),
        ({"grad_sample_mode": "ghost", "criterion": nn.MSELoss(reduction="sum")}, "criterion has reduction"),
        ({"noise_generator": 3}, "noise_generator"),
        ({"engine": PrivacyEngine(secure_mode=True), "noise_generator": torch.Generator()}, "secure_mode"),
        ({"engine": PrivacyEngineAdaptiveClipping(), "clipping": "per_layer"}, "cannot be adaptive"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "not the model's"),
    ],
)
def test_a_setting(settings, message):
    with pytest.raises(HushgradError, match=message):
        private(**settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler([1.0] * 12, 12)}, "WeightedRandomSampler"),
        ({"sampler": data.RandomSampler(range(12), replacement=True)}, "each row once"),
        ({"sampler": data.RandomSampler(range(12), num_samples=5)}, "each row once"),
        ({"sampler": data.SequentialSampler(range(5))}, "each row once"),
        ({"sampler": data.SubsetRandomSampler([1, 1, 2])}, "distinct"),
        ({"sampler": [11, -1]}, "distinct"),
        ({"sampler": data.DistributedSampler(range(12), 2, 0)}, "DistributedSampler"),
        ({"batch_sampler": [[0, 1]]}, "batch_sampler"),
        ({"batch_size": None}, "batch_size=None"),
        ({"batch_size": 13, "drop_last": True}, "no batch"),
    ],
)
def test_a_loader(options, message):
    model, dataset = task("mlp")
    with pytest.raises(HushgradError, match=message):
        private(model, loader=data.DataLoader(dataset, **options))


def test_other_constructors():
    _, optimizer, loader = private()
    for build, message in [
        (lambda: PrivacyEngine(accountant="gdp"), "accountant is 'gdp'"),
        (lambda: DPOptimizer(optimizer.original_optimizer, noise_multiplier=1), "by hand"),
        (lambda: DPOptimizer(optimizer=optimizer.original_optimizer), "by hand"),
        (lambda: ExponentialNoise(optimizer.original_optimizer, gamma=1), "make_private returned"),
        (lambda: LambdaGradClip(optimizer, scheduler_function=lambda n: -1), "max_grad_norm is -1"),
        (
            lambda: BatchMemoryManager(data_loader=loader, max_physical_batch_size=0, optimizer=optimizer),
            "physical",
        ),
        (
            lambda: BatchMemoryManager(
                data_loader=private()[2], max_physical_batch_size=2, optimizer=optimizer
            ),
            "one",
        ),
        (lambda: private(GradSampleModule(task("mlp")[0], batch_first=False), task("mlp")[1]), "batch_first"),
        (optimizer.signal_skip_step, "signal_skip_step"),
    ]:
        with pytest.raises(HushgradError, match=message):
            build()


def taken_by_a_hook(model, x, y):
    taken = []
    with model._module[0].register_forward_hook(lambda module, args, out: taken.append(out)):
        loss = F.cross_entropy(model(x), y)
    return loss + taken[-1].square().mean()


def contrastive(model, x, y):
    out = model(x)
    return F.cross_entropy(out @ out.T, torch.arange(len(x)))


def sum_with_a_second_term(model, x, y):
    out = model(x)
    loss = out.square().sum() + F.cross_entropy(out, y, reduction="sum")
    loss -= out.sum()
    return loss


LOSSES = {
    "a root of the mean": (lambda model, x, y: model(x).square().mean().sqrt(), "couples the examples"),
    "a softmax over the batch": (lambda model, x, y: F.nll_loss(model(x).log_softmax(0), y), "couples"),
    "contrastive": (contrastive, "couples the examples"),
    "selected rows": (lambda model, x, y: F.cross_entropy(model(x)[:7], y[:7]), "couples"),
    "a count": (lambda model, x, y: (model(x)[:, 0] * (y > 0)).sum() / (y > 0).sum(), "token count"),
    "a sum": (lambda model, x, y: F.cross_entropy(model(x), y, reduction="sum"), "loss_reduction='sum'"),
    "a sum with a second term": (sum_with_a_second_term, "loss_reduction='sum'"),
    "a penalty": (lambda model, x, y: model(x).mean() + model._module[0].weight.norm(), "weight_decay"),
    "the inner model": (lambda model, x, y: model._module(x).mean(), "was not called"),
    "eval mode": (lambda model, x, y: [model.eval()(x).mean(), model.train()][0], "training mode"),
    "a hook": (taken_by_a_hook, "a hook takes"),
    "a part of the batch": (lambda model, x, y: model(x[:5]).mean(), "Pass the whole batch"),
    "an input with a gradient": (lambda model, x, y: model(x.requires_grad_()).mean(), "requires_grad"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name):
    loss, message = LOSSES[name]
    assert_refused(lambda *front: epoch(*front, lambda model, batch: loss(model, *batch)), message)


def with_a_scaler(model, optimizer, loader):
    scaler = torch.GradScaler("cpu")
    scaler.scale(class_loss(model, next(iter(loader)))).backward()
    try:
        scaler.step(optimizer)
    finally:
        optimizer.zero_grad()


def with_the_original_loader(model, optimizer, loader):
    epoch(model, optimizer, data.DataLoader(loader.dataset, batch_size=12))


def with_stored_batches(model, optimizer, loader):
    epoch(model, optimizer, list(loader))


def with_the_original_optimizer(model, optimizer, loader):
    epoch(model, optimizer.original_optimizer, loader)


def with_the_original_model_and_optimizer(model, optimizer, loader):
    epoch(model._module, optimizer.original_optimizer, loader)


def with_the_original_loader_and_optimizer(model, optimizer, loader):
    with_the_original_loader(model, optimizer.original_optimizer, loader)


def with_a_new_optimizer(model, optimizer, loader):
    for _ in range(2):
        epoch(model, torch.optim.SGD(model.parameters()), loader)


def accumulating(model, optimizer, loader):
    for _ in range(2):
        class_loss(model, next(iter(loader))).backward()
    optimizer.step()


def adding_the_losses_of_two_batches(model, optimizer, loader):
    sum(class_loss(model, next(iter(loader))) for _ in range(2)).backward()


def zeroing_too_late(model, optimizer, loader):
    class_loss(model, next(iter(loader))).backward()
    model.zero_grad()
    optimizer.step()


def skipping_a_part(model, optimizer, loader):
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=4, optimizer=optimizer) as parts:
        epoch(model, optimizer, (batch for index, batch in enumerate(parts) if index != 1))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (with_the_original_loader, "no new batch"),
        (with_a_scaler, "GradScaler"),
        (with_stored_batches, "no new batch"),
        (with_the_original_optimizer, "original optimizer"),
        (with_the_original_model_and_optimizer, "original optimizer"),
        (with_the_original_loader_and_optimizer, "original optimizer"),
        (with_a_new_optimizer, "without a step"),
        (accumulating, "accumulated"),
        (adding_the_losses_of_two_batches, "earlier batch"),
        (zeroing_too_late, "No gradient"),
        (skipping_a_part, "left out"),
    ],
)
def test_a_loop(program, message):
    assert_refused(program, message)


def test_a_second_step_on_one_batch():
    engine = PrivacyEngine()
    model, optimizer, loader = private(engine=engine)
    with pytest.raises(HushgradError, match="no new batch"):
        epoch(model, optimizer, [next(iter(loader))] * 2)
    assert engine.accountant.history == [(0.0, 1.0, 1)]


def test_replacing_an_accountant_that_is_being_charged():
    engine, shared = PrivacyEngine(), PrivacyEngine().accountant
    engine.accountant = shared
    front = private(engine=engine)
    with pytest.raises(HushgradError, match="load_state_dict"):
        engine.accountant = PrivacyEngine().accountant
    epoch(*front)
    assert engine.accountant.history == shared.history == [(0.0, 1.0, 1)]


def test_a_step_beyond_the_target():
    engine, (model, dataset) = PrivacyEngine(), task("mlp")
    front = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=data.DataLoader(dataset, batch_size=12),
        **{"target_epsilon": 1.0, "target_delta": 1e-5, "epochs": 1, "max_grad_norm": 1.0},
    )
    epoch(*front)
    with pytest.raises(BudgetExhaustedError):
        epoch(*front)
    assert 0.99 <= engine.get_epsilon(1e-5) <= 1


def test_the_program_s_own_fault_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        epoch(*private(), lambda model, batch: model(batch[0][:, :3]))


def test_batch_norm_is_refused_in_training_mode_only():
    model, dataset = task("cnn")
    model[1] = nn.BatchNorm2d(4)
    model.insert(1, nn.InstanceNorm2d(4, track_running_stats=True))
    assert len(ModuleValidator.validate(model)) == 2 and not PrivacyEngine().is_compatible(module=model)
    with pytest.raises(HushgradError, match="InstanceNorm2d '1'"):
        private(model, dataset)
    epoch(*private(PrivacyEngine.get_compatible_module(model), dataset))
    del model[1]
    model[1].eval()
    front = private(model, dataset)
    epoch(*front)
    front[0].train()
    with pytest.raises(HushgradError, match="BatchNorm"):
        epoch(*front)
    assert not model[1].running_mean.any()
