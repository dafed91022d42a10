"""The training loop: `PrivateTrainer`'s step between the events that callbacks expect."""

import math
import statistics
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from transformers.optimization import GreedyLR
from transformers.trainer_utils import TrainOutput

from hushgrad._privacy.accounting import steps_for
from hushgrad._training import PrivateTrainer


def run(
    trainer: Any, private: PrivateTrainer, resumed: Path | None, ignore_keys: list[str] | None
) -> TrainOutput:
    """Take the remaining steps. An epoch is as many steps as read the dataset once, in expectation."""
    args = trainer.args
    size, batch_size = trainer._public_size(), trainer.get_total_train_batch_size(args)
    epochs = (private.total_steps - 1) * batch_size // size + 1
    if resumed or not private.steps_taken:
        folder = resumed and str(resumed)
        trainer._init_training_state(
            private.total_steps, steps_for(1, size, batch_size), epochs, folder, None
        )

    def count() -> None:
        trainer.state.global_step = private.steps_taken
        trainer.state.epoch = private.steps_taken * batch_size / size

    count()
    _fire(trainer, "on_train_begin")
    if args.eval_on_start:
        trainer._evaluate(None, ignore_keys, skip_scheduler=True)
    for epoch in range(private.steps_taken * batch_size // size, epochs):
        end = min(steps_for(epoch + 1, size, batch_size), private.total_steps)
        if private.steps_taken >= end or trainer.control.should_training_stop:
            break
        _fire(trainer, "on_epoch_begin")
        while private.steps_taken < end and not _is_told_to_stop(trainer):
            _fire(trainer, "on_step_begin")
            _fire(trainer, "on_pre_optimizer_step")
            if _is_told_to_stop(trainer):
                break
            rate = _step(trainer, private)
            count()
            _fire(trainer, "on_step_end")
            _log_evaluate_save(trainer, private, rate, ignore_keys)
        _fire(trainer, "on_epoch_end")
        _log_evaluate_save(trainer, private, trainer._get_learning_rate(), ignore_keys)
    return _finish(trainer, private)


def _step(trainer: Any, private: PrivateTrainer) -> float:
    """Take one step, and return the learning rate that it used."""
    trainer.model.train()
    if callable(getattr(trainer.optimizer, "train", None)):  # a schedule-free optimizer
        trainer.optimizer.train()
    # These two follow the evaluation, and are stepped after it.
    waits = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR)
    before = private.steps_taken
    try:
        result = private.step()
        trainer._diagnostics = result.diagnostics
        if result.loss is not None:
            trainer._unlogged_losses.append(result.loss)
        _fire(trainer, "on_optimizer_step")
        rate: float = trainer._get_learning_rate()
    finally:  # Ctrl-C is raised once its step has been taken
        if private.steps_taken > before and not waits:
            trainer.lr_scheduler.step()
    trainer.model.zero_grad()
    if (every := trainer.args.torch_empty_cache_steps) and private.steps_taken % every == 0:
        clear_device_cache()
    return rate


def _log_evaluate_save(
    trainer: Any, private: PrivateTrainer, rate: float, ignore_keys: list[str] | None
) -> None:
    if trainer.control.should_log:
        loss = {"loss": statistics.fmean(trainer._unlogged_losses)} if trainer._unlogged_losses else {}
        trainer._unlogged_losses.clear()
        trainer.log({**loss, "learning_rate": rate, "max_norm": private.max_norm})
    # The parent's own log has the true loss and the gradient's norm, so it is left only the other two jobs.
    trainer.control.should_log = False
    trainer._maybe_log_save_evaluate(None, None, trainer.model, None, trainer.state.epoch, ignore_keys, None)


def _finish(trainer: Any, private: PrivateTrainer) -> TrainOutput:
    report = trainer.report()
    metrics = {"delta": report.delta, "noise_multiplier": private.noise_multiplier}
    if report.losses:
        metrics["train_loss"] = statistics.fmean(report.losses)
    trainer.log(metrics)
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
        trainer.accelerator.wait_for_everyone()
        trainer._load_best_model()
    _fire(trainer, "on_train_end")
    trainer._finish_current_push()
    return TrainOutput(private.steps_taken, metrics.get("train_loss", math.nan), metrics)


def _fire(trainer: Any, event: str) -> None:
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)


def _is_told_to_stop(trainer: Any) -> bool:
    return bool(trainer.control.should_epoch_stop or trainer.control.should_training_stop)
