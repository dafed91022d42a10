"""Lightning's Trainer on hushgrad.opacus: the same weights as a plain loop, and a ledger that its checkpoints keep."""

import os
import pickle
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from opacus_front.programs import epoch, private, task, weights
from support.paths import paths
from support.ranks import results_of, run_cases, run_ranks
from torch.utils.data import DataLoader

from hushgrad import BudgetExhaustedError, HushgradError
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.data_loader import DPDataLoader
from hushgrad.opacus.lightning import DPLightningDataModule
from hushgrad.opacus.utils.batch_memory_manager import wrap_data_loader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def seeded():
    return {
        "noise_multiplier": 1.0,
        "max_grad_norm": 1.5,
        "noise_generator": torch.Generator().manual_seed(3),
    }


def data(package=pl):
    class Data(package.LightningDataModule):
        def setup(self, stage):
            self.items = task("mlp")[1]

        def train_dataloader(self):
            return DataLoader(self.items, 4, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.items, 6)

        test_dataloader = val_dataloader

    return DPLightningDataModule(Data())


class Steps:
    """`how` says which module `make_private` gets, and who steps the optimizer."""

    def __init__(self, how="automatic", **settings):
        super().__init__()
        self.net, self.engine, self.how, self.settings = task("mlp")[0], PrivacyEngine(), how, settings
        self.automatic_optimization, self.dtypes = how != "manual", set()

    def forward(self, x):
        return self.net(torch.from_numpy(x.numpy()) if self.how == "slow" else x)

    def configure_optimizers(self):
        loader, settings = self.trainer.datamodule.train_dataloader(), seeded() | self.settings
        if "epochs" in settings:
            del settings["noise_multiplier"]
        _, optimizer, _ = (
            self.engine.make_private_with_epsilon if "epochs" in settings else self.engine.make_private
        )(
            module=self.net if self.how == "part" else self,
            optimizer=torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5),
            data_loader=loader,
            poisson_sampling=isinstance(loader, DPDataLoader),
            wrap_model=self.how != "part",
            **settings,
        )
        return optimizer

    def training_step(self, batch, number):
        logits = self.forward(batch[0]) if self.how == "manual" else self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.dtypes.add(logits.dtype)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        if self.how == "manual":
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, number):
        self.log("held out", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def on_train_epoch_end(self):
        self.log("steps", float(sum(steps for *_, steps in self.engine.accountant.history)))


class Classifier(Steps, pl.LightningModule):
    pass


class InParts(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        loader = self.trainer.datamodule.train_dataloader()
        self.parts = wrap_data_loader(data_loader=loader, max_batch_size=3, optimizer=optimizer)
        self.trainer.datamodule.train_dataloader = lambda: self.parts
        return optimizer

    def training_step(self, batch, number):
        assert len(batch[0]) <= 3
        return super().training_step(batch, number)


def fit(model, epochs=2, checkpoint=None, package=pl, **options):
    trainer = package.Trainer(accelerator="cpu", max_epochs=epochs, **QUIET | options)
    trainer.fit(model, datamodule=data(package), ckpt_path=checkpoint)
    return trainer


def plain_loop(epochs=2):
    model, items = task("mlp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    front = private(model, items, optimizer=optimizer, batch_size=4, **seeded())
    for _ in range(epochs):
        epoch(*front)
    return weights(model)


@pytest.mark.parametrize("how", ["automatic", "manual", "part"])
def test_fit_gives_the_weights_of_a_plain_loop(how):
    trainer = fit(model := Classifier(how), val_check_interval=2)
    torch.testing.assert_close(weights(model), plain_loop())
    assert model.engine.accountant.history == [(1.0, 1 / 3, 6)] and trainer.callback_metrics["steps"] == 6
    assert paths(trainer.optimizers[0])[:3] == (0, None, "proved")
    assert trainer.test(model, data(), verbose=False)[0]["held out"] > 0


@pytest.mark.parametrize("how", ["automatic", "part"])
def test_the_count_of_parts_does_not_follow_the_sizes(how):
    """A sample of all 12 items needs four parts."""
    trainer = fit(model := InParts(how))
    assert trainer.global_step == 2 * len(model.parts) == 24
    assert model.engine.accountant.history == [(1.0, 1 / 3, 6)]
    torch.testing.assert_close(weights(model), plain_loop())


@pytest.mark.parametrize("how", ["automatic", "part"])
def test_parts_that_are_made_before_the_fit(how):
    """There is no data module, so only the LightningModule itself leads to the Trainer."""

    class Early(Classifier):
        def configure_optimizers(self):
            return optimizer

    before = weights(model := Early(how))
    _, optimizer, loader = private(
        model.net if how == "part" else model,
        task("mlp")[1],
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
        engine=model.engine,
        batch_size=4,
        wrap_model=False,
        **seeded(),
    )
    parts = wrap_data_loader(data_loader=loader, max_batch_size=3, optimizer=optimizer)
    parts.sampler.set_epoch(0)  # as a plain loop may
    assert len(parts) < 12
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
    if how == "part":
        with pytest.raises(HushgradError, match=r"count each micro-batch as a step.*DPLightningDataModule"):
            trainer.fit(model, parts)
        assert torch.equal(weights(model), before) and model.engine.accountant.history == []
    else:
        trainer.fit(model, parts)
        assert trainer.global_step == 24
        torch.testing.assert_close(weights(model), plain_loop())


def test_the_example_of_opacus():
    class Example(Classifier):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def configure_optimizers(self):
            if hasattr(self, "kept"):
                self.kept["model"].remove_hooks()
            loader = self.trainer.fit_loop._data_source.dataloader()
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
            model, optimizer, _ = private(
                self, loader=loader, optimizer=optimizer, engine=self.engine, **seeded()
            )
            self.kept = {"model": model}
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

        def training_step(self, batch, number):
            logits = (self.kept["model"] if number else self)(batch[0])
            self.accuracy(logits, batch[1])
            self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
            return F.cross_entropy(logits, batch[1])

    trainer = fit(model := Example())
    torch.testing.assert_close(weights(model), plain_loop())
    assert model.kept["model"].fallback_reason is None and 0 < trainer.callback_metrics["accuracy"] < 1
    model.kept["model"].remove_hooks()
    assert type(model) is Example


def test_the_older_package_and_bf16():
    import pytorch_lightning as older

    model = type("Older", (Steps, older.LightningModule), {})()
    trainer = fit(model, package=older, precision="bf16-mixed")
    assert model.dtypes == {torch.bfloat16} and paths(trainer.optimizers[0]).looped == 0
    torch.testing.assert_close(weights(model), plain_loop(), atol=0.01, rtol=0)


def test_a_resume_keeps_epsilon_and_the_budget(tmp_path):
    target = {"target_epsilon": 8.0, "target_delta": 1e-2, "epochs": 2}
    fit(whole := Classifier(**target))
    fit(Classifier(**target), 1).save_checkpoint(tmp_path / "run.ckpt")
    fit(resumed := Classifier(**target), 2, tmp_path / "run.ckpt")
    assert resumed.engine.get_epsilon(1e-2) == whole.engine.get_epsilon(1e-2) > 7.9
    assert torch.equal(weights(resumed), weights(whole))
    with pytest.raises(BudgetExhaustedError):
        fit(Classifier(**target), 3, tmp_path / "run.ckpt")


def test_a_second_fit_adds_to_the_first_even_from_an_earlier_checkpoint(tmp_path):
    fit(model := Classifier(), 1).save_checkpoint(tmp_path / "run.ckpt")
    with pytest.warns(UserWarning, match="another dataset"):
        fit(model, 1)
        fit(model, 2, tmp_path / "run.ckpt")
    assert model.engine.accountant.history == [(1.0, 1 / 3, 9)]
    assert list(model.state_dict()) == list(Classifier().state_dict())


@pytest.mark.parametrize(
    "option", [{"accumulate_grad_batches": 2}, {"reload_dataloaders_every_n_epochs": 1}], ids=str
)
def test_a_setting_that_would_break_the_guarantee_is_refused(option):
    before = weights(model := Classifier())
    with pytest.raises(HushgradError, match=next(iter(option))):
        fit(model, **option)
    assert torch.equal(weights(model), before) and model.engine.accountant.history == []


@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "FSDPStrategy"])
def test_a_strategy_that_shards_the_gradients_is_refused(name):
    """Neither starts on a CPU, so the Trainer is a stand-in."""
    loader = private(model := Classifier(), task("mlp")[1])[2]
    strategy = type(name, (), {"launcher": None})()
    settings = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "world_size": 2}
    model.trainer = SimpleNamespace(training=True, strategy=strategy, model=model, **settings)
    with pytest.raises(HushgradError, match=f'{name} takes over.*strategy="ddp"'):
        next(iter(loader))


def test_clipping_by_the_trainer_warns_and_the_data_module_pickles():
    with pytest.warns(UserWarning, match="gradient_clip_val has no effect"):
        fit(Classifier(), 1, gradient_clip_val=0.1)
    twin = pickle.loads(pickle.dumps(DPLightningDataModule(pl.LightningDataModule())))
    assert isinstance(twin, DPLightningDataModule) and isinstance(twin, pl.LightningDataModule)


def on_each_rank(folder):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), MASTER_ADDR="127.0.0.1")

    def run(how, epochs=2, checkpoint=None, model=None, strategy="ddp"):
        model = model or Classifier(how)
        trainer = fit(model, epochs, checkpoint, strategy=strategy, devices=2)
        return model, trainer

    def result(model, trainer):
        return weights(model), model.engine.accountant.history, paths(trainer.optimizers[0]).cause is not None

    def resumed():
        model, trainer = run("automatic", 1)
        trainer.save_checkpoint(folder / "run.ckpt")
        return result(*run("automatic", 2, folder / "run.ckpt")), result(*run("automatic", 1, model=model))

    def part():
        with pytest.raises(HushgradError, match="the LightningModule itself"):
            run("part")

    def slow():
        with pytest.warns(UserWarning, match="one at a time"):
            return result(*run("slow"))

    cases = {how: lambda how=how: result(*run(how)) for how in ("automatic", "manual")}
    cases["parts"] = lambda: result(*run(None, model=InParts(), strategy="ddp_find_unused_parameters_true"))
    return run_cases(cases | {"slow": slow, "resumed": resumed, "part": part})


@pytest.mark.heavy
def test_two_processes_give_the_weights_of_one(tmp_path):
    outcomes, expected = run_ranks(on_each_rank, 2, tmp_path, timeout=200), plain_loop()
    results_of(outcomes, "part")
    found = {how: results_of(outcomes, how) for how in ("automatic", "manual", "slow", "parts")}
    found["resumed"], found["again"] = zip(*results_of(outcomes, "resumed"), strict=True)
    for how, (first, second) in found.items():
        assert torch.equal(first[0], second[0]) and first[1] == second[1] == [(1.0, 1 / 3, 6)]
        assert first[2] == (how == "slow")
        if how != "again":  # which starts without momentum
            torch.testing.assert_close(first[0], expected)


@pytest.mark.heavy
@pytest.mark.parametrize(("how", "devices"), [("automatic", 2), ("part", 1)])
def test_a_strategy_that_hands_back_the_weights_alone_is_refused(how, devices, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="would report an ε of 0"):
        fit(Classifier(how), strategy="ddp_fork", devices=devices)


@pytest.mark.heavy
def test_a_process_that_the_program_starts_itself_may_fit():
    def work(rank):
        fit(model := Classifier("part"), 1)
        histories.put(model.engine.accountant.history)

    histories = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(work, start_method="fork")
    assert histories.get() == [(1.0, 1 / 3, 3)]
