"""Logs, callbacks, evaluation, saving and resuming."""

import json
import math
import os
import re
import signal
import time

import peft
import pytest
import torch
import transformers
from hf_front import tiny
from support.paths import paths

import hushgrad
from hushgrad import HushgradError, accounting, hf
from hushgrad._cli import main

HELD_OUT = tiny.rows(seed=1)


def spent(steps, rate=0.5):
    return accounting.epsilon([(2.0, rate, steps)], 1e-5)


def without_names(report):
    """Without the hash of the weights and the run's random name."""
    return re.sub(rb'[0-9a-f]{64}|"lineage": {[^}]*}', b"", report)


def test_logs_hold_epsilon_and_evaluations(tmp_path):
    settings = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    trainer = tiny.trainer(
        tmp_path, None, settings, eval_dataset=HELD_OUT, compute_metrics=lambda p: {"rows": len(p.label_ids)}
    )
    assert trainer.epsilon() == 0
    output = trainer.train()
    first, second, evaluation, _ = trainer.state.log_history
    assert first == {
        "learning_rate": pytest.approx(0.0375),
        "max_norm": 1,
        "epsilon": spent(2),
        "epoch": 1,
        "step": 2,
    }
    assert second["epsilon"] == evaluation["epsilon"] == output.metrics["epsilon"] == spent(4)
    assert evaluation["eval_rows"] == 8 and evaluation["eval_loss"] == trainer.evaluate()["eval_loss"]
    assert output.global_step == 4 and math.isnan(output.training_loss)
    assert trainer.diagnostics.batch_size == len(trainer.diagnostics.norms)
    with pytest.raises(hushgrad.BudgetExhaustedError):
        trainer.train()


def test_only_the_weights_that_are_saved_depend_on_the_data(tmp_path):
    saved = []
    for seed in (1, 2):
        settings = {"logging_steps": 1, "save_strategy": "steps"}
        trainer = tiny.trainer(tmp_path, None, settings, train_dataset=tiny.rows(seed=seed), noise_seed=None)
        metrics = trainer.train().metrics
        trainer.save_metrics("train", metrics)
        trainer.save_state()
        trainer.save_model()
        trainer.create_model_card()
        saved.append(
            {path: without_names(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()}
        )
    differ = {path for path in saved[0].keys() | saved[1].keys() if saved[0].get(path) != saved[1].get(path)}
    names = {path.name for path in differ if not path.parent.name.startswith("tensors-")}
    assert names == {"model.safetensors", "checkpoint.json"}
    assert "# Privacy report" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_args_seed_fixes_neither_the_noise_nor_dropout(tmp_path):
    ends, draws = [], []
    for _ in range(2):
        trainer = tiny.trainer(tmp_path, None, {"max_steps": 1, "seed": 1}, noise_seed=None)
        trainer.model.register_forward_hook(lambda *_: draws.append(float(torch.rand(()))))
        trainer.train()
        ends.append((trainer.model.classifier.weight, set(draws)))
        draws.clear()
    assert not torch.equal(ends[0][0], ends[1][0]) and ends[0][1] != ends[1][1]
    assert not json.loads(trainer.report().json())["seeded"]


def test_callbacks_get_every_event_and_no_gradient_without_noise(tmp_path):
    events = []

    class Listener(transformers.TrainerCallback):
        def __getattribute__(self, name):
            def note(args, state, control, model, **others):
                events.append(name.removeprefix("on_"))
                assert name == "on_optimizer_step" or all(p.grad is None for p in model.parameters())

            return note if name.startswith("on_") else super().__getattribute__(name)

    settings = {"max_steps": -1, "num_train_epochs": 1.5, "save_strategy": "epoch"}
    tiny.trainer(tmp_path, None, settings, train_dataset=tiny.rows(count=10), callbacks=[Listener()]).train()
    step = ["step_begin", "pre_optimizer_step", "optimizer_step", "step_end"]
    epochs = [event for steps in (3, 1) for event in ["epoch_begin", *step * steps, "epoch_end", "save"]]
    assert events == ["init_end", "train_begin", *epochs, "log", "train_end"]


def test_early_stopping_loads_the_best_model_and_counts_every_step(tmp_path):
    scores = iter([1, 3, 2, 2, 9])
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 2}
    trainer = tiny.trainer(
        tmp_path,
        None,
        {"max_steps": 20, "eval_strategy": "epoch", "save_strategy": "epoch", **best},
        eval_dataset=HELD_OUT,
        compute_metrics=lambda _: {"score": next(scores)},
        callbacks=[transformers.EarlyStoppingCallback(2)],
    )
    trainer.train()
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint-4", "checkpoint-8"}
    kept = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(trainer.model.state_dict(), kept.state_dict())
    assert trainer.epsilon() == spent(8)


def test_generation_in_evaluation(tmp_path):
    model, pairs = tiny.t5(), lambda seed: tiny.rows(lambda _, ids: ids[:2], seed=seed)
    kind = transformers.Seq2SeqTrainingArguments
    trainer = hf.Seq2SeqTrainer(
        model,
        tiny.arguments(tmp_path, kind, max_steps=1, predict_with_generate=True, generation_max_length=4),
        transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), model),
        pairs(0),
        pairs(1),
        compute_metrics=lambda p: {"dimensions": p.predictions.ndim},
        noise_multiplier=2.0,
        noise_seed=0,
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert (metrics["eval_dimensions"], metrics["epsilon"]) == (2, spent(1))


def resumable(folder, lora=False, **options):
    model = tiny.with_lora(tiny.bert(dropout=0.1), "SEQ_CLS") if lora else tiny.bert(dropout=0.1)
    settings = {"max_steps": 5, "warmup_steps": 2, "logging_steps": 1} | options.pop("settings", {})
    return tiny.trainer(folder, model, settings, clipping=hushgrad.AdaptiveClipping(), **options)


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_goes_on_as_if_it_had_never_stopped(lora, tmp_path, capsys):
    whole = resumable(tmp_path / "whole", lora)
    whole.train()
    stopped = resumable(tmp_path, lora, callbacks=[tiny.StopAt(3)])
    stopped.train()
    resumed = resumable(tmp_path, lora, settings={"dataloader_num_workers": int(lora)})
    resumed.train(resume_from_checkpoint=True)
    stopped.train()
    for other in (resumed, stopped):
        torch.testing.assert_close(other.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
        assert other.report().markdown() == whole.report().markdown()
    assert resumed.state.log_history == whole.state.log_history

    capsys.readouterr()
    assert main(["report", str(tmp_path / "checkpoint-3"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["epsilon"] == spent(3)
    assert ("word_embeddings" in (tmp_path / "checkpoint-3/checkpoint.json").read_text()) != lora


def test_a_saved_adapter_loads_without_hushgrad(tmp_path):
    trainer = resumable(tmp_path, lora=True)
    trainer.train()
    trainer.save_model(str(tmp_path / "out"))
    loaded = peft.PeftModel.from_pretrained(tiny.bert(), tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict())
    assert json.loads((tmp_path / "out/privacy_report.json").read_text())["epsilon"] == spent(5)


def test_a_save_that_was_cut_short_is_passed_over(tmp_path):
    first = resumable(tmp_path, settings={"save_strategy": "steps", "save_steps": 3})
    first.train()
    (tmp_path / "checkpoint-5/trainer_state.json").write_text('{"best_')
    second = resumable(tmp_path)
    with pytest.raises(HushgradError, match="damaged"):
        second.train(str(tmp_path / "checkpoint-5"))
    with pytest.warns(UserWarning, match="checkpoint-5"):
        second.train(True)
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


def test_after_ctrl_c_training_goes_on_with_the_schedule_in_step(tmp_path):
    def interrupt(*_):
        if trainer.state.global_step == 2:
            hook.remove()
            signal.raise_signal(signal.SIGINT)

    unbroken, trainer = resumable(tmp_path / "unbroken"), resumable(tmp_path / "broken")
    unbroken.train()
    hook = trainer.model.register_forward_hook(interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    finally:
        signal.signal(signal.SIGINT, handler)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_sigterm_saves_and_stops(tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **others):
            if state.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                while not jit.jit_manager.is_checkpoint_requested:
                    time.sleep(0.05)

    trainer = resumable(tmp_path, settings={"enable_jit_checkpoint": True}, callbacks=[Preempt()])
    [jit] = [callback for callback in trainer.callback_handler.callbacks if hasattr(callback, "jit_manager")]
    jit.jit_manager.kill_wait = 0
    handler = signal.getsignal(signal.SIGTERM)
    try:
        assert trainer.train().global_step == 2
    finally:
        signal.signal(signal.SIGTERM, handler)
    resumed = resumable(tmp_path)
    resumed.train(True)
    assert resumed.epsilon() == spent(5)


@pytest.mark.parametrize(
    ("saved", "resumed", "cause"),
    [
        ({}, {"max_steps": 9}, "steps 5 against 9"),
        ({}, {"gradient_accumulation_steps": 1}, "batch_size 4 against 2"),
        ({"save_only_model": True}, {}, "how much privacy was spent"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(saved, resumed, cause, tmp_path):
    resumable(tmp_path, settings=saved, callbacks=[tiny.StopAt(1)]).train()
    trainer = resumable(tmp_path, settings=resumed)
    before = tiny.weights(trainer.model)
    with pytest.raises(HushgradError, match=cause):
        trainer.train(tmp_path / "checkpoint-1")
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert trainer.epsilon() == 0


@pytest.mark.heavy
def test_torch_compile_gives_the_eager_runs_weights(tmp_path, monkeypatch, without_inductor):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # TrainingArguments writes the backend there
    settings = {
        "max_steps": 2,
        "per_device_train_batch_size": 6,
        "gradient_accumulation_steps": 1,
        "optim": "sgd",
    }
    runs = [
        tiny.trainer(tmp_path, None, settings | extra, noise_seed=0)
        for extra in ({}, {"torch_compile": True})
    ]
    for trainer in runs:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in runs))
    assert paths(runs[1]).compiled >= 2 and paths(runs[1]).looped == 0


def test_correlated_noise_a_private_loss_and_earlier_runs(tmp_path):
    options = {"mechanism": hushgrad.CorrelatedNoise(2, 0.5), "private_loss": hushgrad.PrivateLoss(2.0)}
    description = {"dataset": "<b>notes</b>\n# Title"}
    settings = {"logging_steps": 2, "save_strategy": "steps", "save_steps": 3}
    first = tiny.trainer(tmp_path, None, settings, description=description, **options)
    output, losses = first.train(), first.report().losses
    logged = [entry["loss"] for entry in first.state.log_history[:2]]
    assert [*logged, output.training_loss] == pytest.approx(
        [sum(losses[:2]) / 2, sum(losses[2:]) / 2, sum(losses) / 4]
    )
    assert first.epsilon() == spent(2, rate=1.0)
    first.create_model_card()
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "- Dataset: `<b>notes</b> # Title`" in card and "has not been peer-reviewed" in card

    resumed = tiny.trainer(tmp_path / "resumed", None, settings, **options)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-3")
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)

    first.save_model(str(tmp_path / "model"))
    second = tiny.trainer(
        tmp_path, first.model, earlier=tmp_path / "model", epsilon=4.0, noise_multiplier=None
    )
    assert second.epsilon() == first.epsilon()
    with pytest.raises(HushgradError, match="one of the earlier runs"):
        second.train(resume_from_checkpoint=True)
    assert 3.96 <= second.train().metrics["epsilon"] <= 4
    with pytest.raises(HushgradError, match="any of dataset, curator"):
        tiny.trainer(tmp_path, description={"owner": "x"})
