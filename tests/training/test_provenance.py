"""The ε in a report is never below that of its weights."""

import copy
import gc
import json
import shutil

import peft
import pytest
import torch
import transformers
from support import chats, layouts, released
from support.ranks import results_of, run_cases, run_ranks
from support.regression import regression_data, regression_model, regression_trainer

import hushgrad
from hushgrad import BudgetExhaustedError, HushgradError, accounting
from hushgrad._privacy.accounting import Phase, Spending, total_bound
from hushgrad._storage.report import Report


@pytest.fixture(autouse=True)
def _a_new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def spent(*runs):
    return total_bound([Spending((Phase(1.0, 0.2, steps),)) for steps in runs], 1e-5).epsilon


def finished(model, **options):
    trainer = regression_trainer(model, seed=None, **options)
    trainer.fit(progress=False)
    return trainer


def test_a_cell_that_is_run_three_times_counts_three_runs():
    model = regression_model()
    assert [finished(model).epsilon() for _ in range(3)] == [spent(4), spent(4, 4), spent(4, 4, 4)]
    assert finished(regression_model()).epsilon() == spent(4)


def test_copies_parts_and_saved_weights_carry_their_runs(tmp_path):
    model = regression_model()
    regression_trainer(model, seed=None).step()
    assert regression_trainer(copy.deepcopy(model)).epsilon() == spent(1)
    assert regression_trainer(
        torch.nn.Sequential(model[0], torch.nn.Linear(4, 1).double())
    ).epsilon() == spent(1)

    finished(model)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    del model
    gc.collect()  # as in a new process
    (model := regression_model()).load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert regression_trainer(model).epsilon() == spent(1, 4)
    assert regression_trainer(regression_model()).epsilon() == 0


def test_weights_count_whenever_they_arrive():
    finished(private := regression_model())
    for steps_before in (0, 2):
        trainer = regression_trainer(model := regression_model(), seed=None)
        for _ in range(steps_before):
            trainer.step()
        model.load_state_dict(private.state_dict())
        assert trainer.report().epsilon == spent(4, *[2][:steps_before])
        trainer.fit(progress=False)
        assert trainer.epsilon() == spent(4, 4)


def test_two_trainers_of_one_model_count_each_other():
    first, second = (regression_trainer(model, seed=None) for model in [regression_model()] * 2)
    first.fit(progress=False)
    second.fit(progress=False)
    assert first.report().epsilon == second.epsilon() == spent(4, 4)


def test_an_earlier_trainer_does_not_vouch_for_later_weights():
    first = finished(model := regression_model())
    finished(model)
    assert first.report().epsilon == spent(4, 4)
    weights = model.state_dict()
    del model, first
    gc.collect()
    (model := regression_model()).load_state_dict(weights)
    assert regression_trainer(model).epsilon() == spent(4, 4)


def test_a_copy_from_the_middle_of_a_run_carries_it():
    trainer = regression_trainer(model := regression_model(), seed=None)
    copies = [copy.deepcopy(model) for _ in trainer]
    assert regression_trainer(copies[1]).epsilon() == spent(4)


def test_a_checkpoint_that_is_a_start_brings_its_runs_on_other_data(tmp_path, monkeypatch):
    finished(model := regression_model())
    finished(model, other_data=True).save(tmp_path / "run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    (third := regression_trainer(earlier=tmp_path / "run")).load(tmp_path / "run")
    assert third.epsilon() == spent(4, 4)


def test_weights_that_are_put_back_hold_nothing():
    start, model = regression_model().state_dict(), regression_model()
    finished(model)
    model.load_state_dict(start)
    assert finished(model).epsilon() == spent(4)


def test_other_data_is_said_so_and_is_not_forgotten():
    finished(model := regression_model())
    content = json.loads(finished(model, other_data=True).report().json())
    assert (content["epsilon"], content["earlier"], len(content["on_other_data"])) == (spent(4), [], 1)
    assert "no one in common" in content["assumptions"]["other_data"]
    assert regression_trainer(model).epsilon() == spent(4, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 3.0, "noise_multiplier": None},
        {"dataset": hushgrad.PerPerson(regression_data(), range(40), max_rows=1)},
    ],
)
def test_a_run_that_the_weights_leave_no_room_for_takes_no_step(options):
    finished(model := regression_model())
    trainer, before = regression_trainer(model, **options), copy.deepcopy(model.state_dict())
    with pytest.raises(HushgradError, match=r"come from private training.*other_data=True"):
        trainer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    finished(model, other_data=True, **options)


def test_the_same_model_resumes_its_own_run_within_its_budget(tmp_path):
    model, budget = regression_model(), {"epsilon": 3.0, "noise_multiplier": None, "seed": None}
    first = regression_trainer(model, **budget)
    for _ in range(3):
        first.step()
    first.save(tmp_path / "run")
    (second := regression_trainer(model, **budget)).load(tmp_path / "run")
    second.fit(progress=False)
    assert 2.97 < second.epsilon() <= 3 and not json.loads(second.report().json())["earlier"]


def saving_each_step(folder, **options):
    trainer = regression_trainer(seed=None, **options)
    for result in trainer:
        trainer.save(folder / f"step-{result.step}")
    return trainer


def test_steps_after_an_older_checkpoint_stay_charged(tmp_path):
    first = saving_each_step(tmp_path / "run")
    for again in (6, 8):
        (trainer := regression_trainer(seed=None)).load(tmp_path / "run/step-2")
        trainer.fit(progress=False)
        trainer.save(tmp_path / f"run/again-{again}")
        assert trainer.epsilon() == Report.load(tmp_path / f"run/again-{again}").epsilon == spent(again)
    assert "4 more that a return to an older checkpoint undid" in str(trainer.report())
    assert regression_trainer(earlier=trainer.report()).epsilon() == spent(8)

    shutil.copytree(tmp_path / "run/step-1", tmp_path / "alone/step-1")
    first.load(tmp_path / "alone/step-1")
    assert (first.steps_taken, first.epsilon()) == (1, spent(4))


@pytest.mark.parametrize("mechanism", [None, hushgrad.CorrelatedNoise(2, 0.5)])
def test_they_use_up_the_budget(mechanism, tmp_path):
    budget = {"epsilon": 3.0, "noise_multiplier": None, "steps": 6, "mechanism": mechanism}
    first = regression_trainer(seed=None, **budget)
    for step in range(1, 5):
        first.step()
        first.save(tmp_path / f"step-{step}")
    trainer = regression_trainer(seed=None, **budget)
    trainer.load(tmp_path / "step-2")
    trainer.fit(progress=False)
    content = json.loads(trainer.report().json())
    charged = [tuple(phase.values()) for phase in (*content["phases"], *content["beside_steps"]["phases"])]
    assert 2.9 < accounting.epsilon(charged, 1e-5) == trainer.epsilon() <= 3
    assert (trainer.steps_taken, len(content["abandoned"])) == (6 if mechanism else 4, 1)
    with pytest.raises(BudgetExhaustedError):
        trainer.step()


def test_a_seed_takes_the_same_steps_again_for_nothing(tmp_path):
    (first := regression_trainer()).step()
    first.save(tmp_path)
    first.fit(progress=False)
    first.load(tmp_path)
    assert first.epsilon() == spent(1)


def test_another_seed_pays_for_them(tmp_path):
    trainer = regression_trainer(seed=0)
    for result in trainer:
        trainer.save(tmp_path / f"step-{result.step}")
    (other := regression_trainer(seed=1)).load(tmp_path / "step-2")
    other.fit(progress=False)
    assert other.epsilon() == spent(6)


def private_bert(folder, model, **options):
    rows = [{"input_ids": torch.tensor([4, 5 + n % 7]), "label": n % 2} for n in range(40)]
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=8, max_steps=4, save_steps=2)
    return hushgrad.hf.Trainer(model, args, train_dataset=rows, **(options or {"noise_multiplier": 1.0}))


def classifier():
    return transformers.BertForSequenceClassification(chats.bert().config)


@pytest.mark.parametrize("kept", ["config.json", "privacy_report.json"])
def test_from_pretrained_brings_the_runs_to_another_machine(kept, tmp_path, monkeypatch):
    (first := private_bert(tmp_path / "first", classifier())).train()
    first.save_model(tmp_path / "model")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    if kept == "config.json":
        (tmp_path / "model/privacy_report.json").unlink()
    else:
        first.model.config.save_pretrained(tmp_path / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "model", dtype=torch.bfloat16
    )
    second = private_bert(tmp_path / "second", model.float())
    assert second.epsilon() == spent(4)
    assert second.train().metrics["epsilon"] == spent(4, 4)
    assert json.loads(second.report().json())["description"]["model"] == "model"


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"]))


@pytest.mark.parametrize(("removal", "runs"), [("unload", [4]), ("merge_and_unload", [4, 4])])
def test_adapters_count_only_if_they_were_merged(removal, runs, tmp_path):
    private_bert(tmp_path / "a", model := with_adapters(classifier())).train()
    second = private_bert(tmp_path / "b", with_adapters(getattr(model, removal)()))
    assert second.train().metrics["epsilon"] == spent(*runs)


def test_a_folders_report_covers_the_weights_that_an_earlier_save_left(tmp_path):
    for model, runs in ((classifier(), [4]), (classifier(), [4]), (with_adapters(classifier()), [4, 4])):
        (trainer := private_bert(tmp_path / str(id(model)), model)).train()
        trainer.save_model(tmp_path / "model")
        assert json.loads((tmp_path / "model/privacy_report.json").read_text())["epsilon"] == spent(*runs)


def test_the_hugging_face_trainer_counts_or_refuses_a_return_to_an_older_checkpoint(tmp_path):
    private_bert(tmp_path / "a", classifier()).train()
    assert private_bert(tmp_path / "a", classifier()).train(tmp_path / "a/checkpoint-2").metrics[
        "epsilon"
    ] == spent(6)
    private_bert(tmp_path / "b", classifier(), epsilon=3.0).train()
    with pytest.raises(BudgetExhaustedError, match="Resume from the newest"):
        private_bert(tmp_path / "b", classifier(), epsilon=3.0).train(tmp_path / "b/checkpoint-2")


def test_a_new_privacy_engine_counts_the_weights_runs_once(tmp_path):
    def going_on(weights, history=None, late=False, **options):
        network, engine = regression_model(), hushgrad.opacus.PrivacyEngine(**options)
        if not late:
            network.load_state_dict(weights)
        if history:
            engine.accountant.history = history
        model, optimizer, loader = engine.make_private(
            module=network,
            optimizer=torch.optim.SGD(network.parameters(), lr=0.1),
            data_loader=torch.utils.data.DataLoader(regression_data(), batch_size=8),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        network.load_state_dict(weights)
        for x, y in loader:
            optimizer.zero_grad()
            (model(x)[:, 0] - y).square().mean().backward()
            optimizer.step()
        assert engine.report().epsilon == engine.get_epsilon(1e-5)
        return engine, network.state_dict()

    first, weights = going_on(regression_model().state_dict())
    second = going_on(weights)[0]
    assert second.get_epsilon(1e-5) == spent(5, 5)
    assert going_on(weights, first.accountant.history)[0].get_epsilon(1e-5) == spent(10)
    assert going_on(weights, late=True)[0].get_epsilon(1e-5) == spent(5, 5)
    assert going_on(weights, other_data=True)[0].get_epsilon(1e-5) == spent(5)
    (resumed := hushgrad.opacus.PrivacyEngine().accountant).load_state_dict(second.accountant.state_dict())
    assert resumed.get_epsilon(1e-5) == spent(5, 5)


def test_an_engine_that_loads_an_older_checkpoint_keeps_the_later_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(hushgrad.opacus.PrivacyEngine, "_seed", lambda *_: None)
    engine, model, optimizer, epoch = released.opacus_program()
    epoch()
    engine.save_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer)
    after_two = epoch()[2]
    engine.load_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer)
    assert engine.get_epsilon(1e-5) == after_two < epoch()[2]


def on_two_ranks():
    def twice():
        model = layouts.spread(layouts.TinyModel(), "ddp")
        layouts.tiny_trainer(model, noise_multiplier=1.0).fit(progress=False)
        sharded = layouts.spread(copy.deepcopy(model.module), "fsdp")
        return len(json.loads(layouts.tiny_trainer(sharded, noise_multiplier=1.0).report().json())["earlier"])

    return run_cases({"twice": twice})


def test_all_ranks_hear_of_the_runs_under_another_layout():
    assert list(results_of(run_ranks(on_two_ranks, 2), "twice")) == [1, 1]
