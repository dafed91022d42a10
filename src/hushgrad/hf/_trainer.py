"""The private `Trainer` and `Seq2SeqTrainer`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from hushgrad._core.errors import BudgetExhaustedError, HushgradError, SettingError
from hushgrad._data import Collate, PerPerson, PublicSize, check_held_out, dataset_size, rows_of
from hushgrad._distributed import ParallelStrategy
from hushgrad._privacy.accounting import total_bound
from hushgrad._privacy.clipping import Clipping
from hushgrad._privacy.mechanisms import CorrelatedNoise, PrivateLoss, distinct
from hushgrad._storage.report import (
    Earlier,
    Report,
    beside_model,
    checked_description,
    is_counted,
    read_earlier,
)
from hushgrad._training import Diagnostics, PrivateTrainer, Provenance
from hushgrad._training.adapters import frozen_base, leaving_out, public_name
from hushgrad.hf import _checkpoints, _loop, _losses, _people, _refusals


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose weights are (ε, δ)-private for each item or person. The dataset's size is public.

    The expected batch size is per_device_train_batch_size × gradient_accumulation_steps × processes, and the
    first of these is the micro-batch. Arguments that are not listed here are those of the parent class.

    Args:
        epsilon: the ε that the whole run may spend, together with the `earlier` ones.
        delta: the δ that goes with every ε.
        noise_multiplier: σ, in place of `epsilon`.
        clipping: the clipping rule. By default each example's gradient is clipped to `args.max_grad_norm`.
        loss_fn: `loss_fn(model, batch)` gives one loss for each example. By default, each has the loss
            that the model would compute for it alone.
        noise_seed: makes the run repeatable, which `args.seed` does not. Whoever knows it can remove the noise.
        mechanism: `CorrelatedNoise`, in place of Poisson sampling with independent noise.
        private_loss: a `PrivateLoss`, to log a noised training loss within the same ε.
        earlier: runs on the same data whose spending counts too: reports, checkpoints or folders of `save_model`.
        description: the keywords of `Report.describe`, for the reports that are saved and for the model card.
        person_column: the column of `train_dataset` that names each row's person, who is then the unit of privacy.
            Batch sizes and epochs count people. A `PerPerson` as `train_dataset` does the same.
        max_rows: with `person_column`, the most rows of one person that a step reads; 4 by default.
        recompute: as for `PrivateTrainer`. Activation checkpointing saves memory only together with it.
        other_data: the private runs that the model's weights hold had no one in common with this data.
    """

    # The parent allows None for these, but they are set wherever this class reads them.
    model: Any
    lr_scheduler: Any
    train_dataset: Any

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        epsilon: float | None = None,
        delta: float = 1e-5,
        noise_multiplier: float | None = None,
        clipping: Clipping | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        noise_seed: int | None = None,
        mechanism: CorrelatedNoise | None = None,
        private_loss: PrivateLoss | None = None,
        earlier: Earlier = (),
        description: Mapping[str, str] | None = None,
        person_column: str | None = None,
        max_rows: int | None = None,
        recompute: bool = False,
        other_data: bool = False,
        **options: Any,
    ) -> None:
        if (epsilon is None) == (noise_multiplier is None):
            raise SettingError(
                "Give exactly one of epsilon and noise_multiplier: each follows from the other."
            )
        # Before the parent acts on them, or refuses them in its own words.
        if args is not None:
            _refusals.check_arguments(args)
        if options.get("train_dataset") is not None:
            dataset_size(options["train_dataset"])
        self._budget: dict[str, Any] = {
            "epsilon": epsilon,
            "delta": delta,
            "noise_multiplier": noise_multiplier,
            "mechanism": mechanism,
            "private_loss": private_loss,
            "earlier": read_earlier(earlier),
            "other_data": other_data,
        }
        self._description = checked_description({} if description is None else description)
        self._unlogged_losses: list[float] = []
        self._clipping, self._loss_fn, self._noise_seed = clipping, loss_fn, noise_seed
        self._held_out: list[tuple[object, object]] = []  # the pairs of datasets that have been compared
        self._private: PrivateTrainer | None = None
        self._diagnostics: Diagnostics | None = None
        self._person_column, self._recompute = person_column, recompute
        _people.check(options.get("train_dataset"), person_column, max_rows)
        if others:
            super().__init__(model, args, *others, **options)
        else:  # by name, as TRL's DPOTrainer has it in another place
            super().__init__(model, args=args, **options)
        if person_column is not None:
            self.train_dataset = _people.by_column(self.train_dataset, person_column, max_rows)
        _refusals.check_trainer(self, loss_fn is not None)
        self._check_held_out(self.train_dataset, self.eval_dataset)
        _refusals.clipping_for(self.args, clipping)

    def epsilon(self, delta: float | None = None) -> float:
        """The ε that the steps so far have spent, with the earlier runs, at the run's δ or at another."""
        if self._private is not None:
            return self._private.epsilon(delta)
        held = () if self._budget["other_data"] else Provenance(ParallelStrategy(self.model)).inherited
        spent = [run.spending for run in distinct([*held, *self._budget["earlier"]])]
        return total_bound(spent, self._budget["delta"] if delta is None else delta).epsilon

    def report(self) -> Report:
        """The privacy report on the steps so far."""
        if self._private is None:
            raise HushgradError("There is no run to report on yet. Call train() first.")
        with self._without_base():  # so that the hash is that of a checkpoint
            report = self._private.report()
        model = public_name(getattr(getattr(self.model, "config", None), "name_or_path", ""))
        return report.describe(model=model, task=self._task()).describe(**self._description)

    def _task(self) -> str:
        """The task, as the report names it."""
        inner = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        return f"that of a {type(inner).__name__}" + ", with a loss of the user's own" * bool(self._loss_fn)

    @property
    def diagnostics(self) -> Diagnostics | None:
        """NOT PRIVATE: the last step's loss, norms and batch size. They reach no log and no file."""
        return self._diagnostics

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Take the remaining steps. The result's `training_loss` is the mean noised loss, or NaN if there is none."""
        if trial is not None:
            self.hyperparameter_search()
        _refusals.check_trainer(self, self._loss_fn is not None)
        if self.train_dataset is None:
            raise SettingError("There is nothing to train on. Give train_dataset=.")
        dataset_size(self.train_dataset)
        self._check_held_out(self.train_dataset, self.eval_dataset)
        wanted, private = resume_from_checkpoint, self._private
        self._resumed = _checkpoints.find(wanted, str(self.args.output_dir)) if wanted else None
        if self._resumed and self._budget["earlier"] and is_counted(self._resumed, self._budget["earlier"]):
            raise SettingError(
                f"{self._resumed} is a checkpoint of one of the earlier runs, whose schedule is not this run's. Load "
                "its weights with from_pretrained, give another output_dir, and leave out resume_from_checkpoint."
            )
        if private and any(now is not then for now, then in zip(self._parts(), self._bound_to, strict=True)):
            raise SettingError(
                "The model, the optimizer or the data was replaced after training began. Build a new trainer: "
                "give it this one's report() as earlier=."
            )
        if private:
            _refusals.check_unchanged(self.args, self._planned)
        if private and not wanted and private.steps_taken == private.total_steps:
            raise BudgetExhaustedError(
                f"All {private.total_steps} planned steps have been taken. To go on, build a trainer with a "
                "larger epsilon, and give it this one's report() as earlier=."
            )
        try:
            return super().train(ignore_keys_for_eval=ignore_keys_for_eval)
        finally:
            self.is_in_train = False

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Run the private loop. The first four arguments repeat `self.args`, or are None."""
        private = self._private = self._private or self._build()
        if self._resumed:
            schedule = _checkpoints.scheduler_state(self._resumed)
            with self._without_base():
                private.load(self._resumed)
            if private.steps_taken == private.total_steps < self._planned_steps:
                raise BudgetExhaustedError(
                    f"The steps that followed {self._resumed} lie beside it, and have spent the rest of epsilon. "
                    "Resume from the newest checkpoint, or give these weights and a larger epsilon to a new trainer."
                )
            self.lr_scheduler.load_state_dict(schedule)
            self._unlogged_losses.clear()
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        return _loop.run(self, private, self._resumed, ignore_keys_for_eval)

    def _build(self) -> PrivateTrainer:
        args, model, dataset = self.args, self.model, self.train_dataset
        collate = _people.without_column(self._training_collator(), self._person_column)
        # This adds autocast, and no wrapper that reduces: gradients never pass through Accelerate.
        prepared = self.accelerator.prepare_model(model, evaluation_mode=True)
        loss_fn = self._loss_fn or self._default_loss(collate)
        private = PrivateTrainer(
            nn.parallel.DistributedDataParallel(prepared) if args.world_size > 1 else prepared,
            self.create_optimizer(),
            PublicSize(dataset, self._public_size()),
            lambda _, batch: loss_fn(model, batch),
            batch_size=self.get_total_train_batch_size(args),
            epochs=None if args.max_steps > 0 else args.num_train_epochs,
            steps=args.max_steps if args.max_steps > 0 else None,
            clipping=_refusals.clipping_for(args, self._clipping),
            micro_batch_size=args.per_device_train_batch_size,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            seed=self._noise_seed,
            compile=bool(args.torch_compile),
            recompute=self._recompute,
            **self._budget,
        )
        self.create_scheduler(private.total_steps)
        self._planned_steps = private.total_steps
        self._bound_to, self._base = self._parts(), frozen_base(model)
        self._planned = _refusals.planned(args)
        return private

    def _training_collator(self) -> Collate:
        return self._get_collator_with_removed_columns(self.data_collator, description="training")

    def _default_loss(self, collate: Collate) -> Callable[[Any, Any], Tensor]:
        return _losses.default_loss(self, collate)

    def _parts(self) -> tuple[object, ...]:
        return self.model, self.optimizer, self.train_dataset, self.data_collator

    def _public_size(self) -> int:
        return len(self.train_dataset)

    def _check_held_out(self, train: Any, held_out: Any) -> None:
        """Refuse held-out data that overlaps the training data. Each pair is compared once, since both are read."""
        pair = rows_of(train), held_out
        if not any(pair[0] is known[0] and pair[1] is known[1] for known in self._held_out):
            check_held_out(train, held_out, self._person_column)
            self._held_out.append(pair)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        self._check_held_out(self.train_dataset, given)
        return super().get_eval_dataloader(rows_of(given) if isinstance(given, PerPerson) else eval_dataset)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._private is not None:
            logs["epsilon"] = self.epsilon()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model as the parent does, with the privacy report beside it."""
        is_reported = self._private is not None and self.args.should_save
        with (
            beside_model(Path(str(output_dir or self.args.output_dir)), self.report())
            if is_reported
            else nullcontext()
        ):
            super().save_model(output_dir, _internal_call)

    def create_model_card(self, *details: Any, **options: Any) -> None:
        """Write the parent's card, with the privacy report at its end."""
        super().create_model_card(*details, **options)
        if self._private is not None and self.is_world_process_zero():
            with Path(str(self.args.output_dir), "README.md").open("a", encoding="utf-8") as card:
                card.write("\n" + self.report().markdown())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self._private is not None
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _checkpoints.SCHEDULER))
        with self._without_base():
            self._private.save(output_dir)

    def _without_base(self) -> Any:
        return leaving_out(self.model, self._base & frozen_base(self.model))

    def _save_rng_state(self, output_dir: str) -> None:
        """Save nothing. How far a generator has advanced tells the sizes of the batches."""

    def training_step(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse. Only the parent's loop calls this, so a version of transformers that reaches that loop fails here."""
        raise HushgradError(
            "training_step would train without privacy. Call train(); if you did, this version of "
            f"transformers ({transformers.__version__}) does not work with hushgrad.hf, so install an earlier one."
        )

    def hyperparameter_search(self, *_: Any, **__: Any) -> NoReturn:
        raise SettingError("In a hyperparameter_search each trial would spend ε again. Tune on public data.")


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`Trainer`, with the evaluation of `transformers.Seq2SeqTrainer`, which can generate."""
