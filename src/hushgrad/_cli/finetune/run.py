"""`hushgrad finetune`, from the examples to the output folder."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch

from hushgrad._cli.files import Examples
from hushgrad._cli.finetune import memory, models, output
from hushgrad._cli.finetune.encoding import Encoder, Item
from hushgrad._cli.finetune.losses import log_likelihoods, objective_for, under_autocast
from hushgrad._cli.finetune.plan import Job
from hushgrad._cli.finetune.processes import Processes, blocks_of, has_bf16, joined
from hushgrad._cli.finetune.prompts import note_training_file
from hushgrad._cli.finetune.settings import BETAS, Options, rate_factor
from hushgrad._core.rounding import round_up
from hushgrad._data import PerPerson, PublicSize
from hushgrad._optim import FusedAdam
from hushgrad._privacy.clipping import AdaptiveClipping, FixedClipping
from hushgrad._privacy.mechanisms import CorrelatedNoise, PrivateLoss
from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.report import CHECKPOINT_FOLDER, Report, checked_description, with_weights
from hushgrad._torch.devices import to_device
from hushgrad._torch.shards import is_dtensor
from hushgrad._training import PrivateTrainer, StepResult, hash_of_model
from hushgrad._training.adapters import frozen_base, leaving_out


def finetune(options: Options, train: Examples, held_out: Examples | None) -> bool:
    """Train and save a model. Return False if SIGTERM has stopped the run before its end."""
    with joined(options.layout) as processes, contextlib.ExitStack() as stack:
        run = Run(Job.of(options, train, processes.ranks), held_out, processes)
        processes.say(run.plan)
        if options.dry_run:
            return True
        with processes.ranks.together():
            if processes.ranks.rank == 0:
                stack.enter_context(output.claimed(options.output, run.identity))
        run.train()
        if run.steps_taken < run.total_steps:
            processes.say(
                f"saved and stopped after step {run.steps_taken} of {run.total_steps}; the same command resumes"
            )
            return False
        run.export()
        run.evaluate("after")
    return True


class Run(PrivateTrainer):
    """The job's trainer, with its schedule and its checkpoints. Making one spends nothing and writes nothing."""

    def __init__(self, job: Job, held_out: Examples | None, processes: Processes) -> None:
        options, settings, task, device = job.options, job.settings, job.train.task, processes.device
        self._job, self._processes = job, processes
        self._has_left = False  # on SIGTERM, with a checkpoint
        self._bf16 = bf16 = options.precision == "bf16" if options.precision else has_bf16(device)
        with processes.ranks.together():
            checked_description(job.description())
            tokenizer = models.load_tokenizer(job.model, causal=not job.labels)
            # On a CPU, the fused attention's backward pass is slow in bf16.
            model = models.build(job.model, tokenizer, job.labels, job.rank, bf16 and device.type == "cpu")
            max_length = models.longest(model, tokenizer, options.max_length)
            self.identity = job.identity(max_length)
            output.check(options.output, self.identity)
            self._encoder = encoder = Encoder(
                tokenizer, max_length, job.labels, options.learn_prompts, bool(options.labels)
            )
            encoded = encoder.encode(job.train)
            self._items, self._held_out = encoded.items, encoder.encode(held_out).items if held_out else []
        if bf16 and processes.layout != "fsdp":
            models.narrow_frozen(model)
        processes.place(model)
        self._model, self._objective = model, objective_for(task, len(job.labels))
        self._frozen = frozen_base(model)
        self._micro = self._fit_in_memory()
        loss = under_autocast(self._objective.loss, bf16)
        self._adam = FusedAdam(
            [parameter for parameter in model.parameters() if parameter.requires_grad], betas=BETAS
        )
        dataset = (
            PerPerson(self._items, job.owners, max_rows=job.max_rows or 1) if job.owners else self._items
        )
        super().__init__(
            processes.wrapped(model),
            self._adam,
            PublicSize(dataset, job.choice.size, job.choice.selection),
            lambda _, batch: loss(model, batch),
            batch_size=settings.batch_size,
            epochs=settings.epochs,
            epsilon=options.epsilon,
            delta=settings.delta,
            clipping=FixedClipping(settings.max_norm) if settings.max_norm else AdaptiveClipping(1.0),
            micro_batch_size=self._micro,
            collate_fn=encoder.collate,
            seed=options.seed,
            mechanism=CorrelatedNoise() if options.mechanism == "correlated" else None,
            private_loss=PrivateLoss(self._objective.max_loss),
            earlier=options.earlier,
            recompute=options.recompute,
            other_data=options.other_data,
        )
        if not (options.output / CHECKPOINT_FOLDER / manifest.FILE).exists():
            self.check_budget()
        shared = f", {processes.ranks.size} processes under {processes.layout}" if processes.layout else ""
        machine = f"{device.type}, {'bf16' if bf16 else 'fp32'}{shared}, micro-batches of {self._micro}"
        self.plan = job.shown(self, encoded, max_length, machine)

    def _fit_in_memory(self) -> int:
        """Checkpoint the layers if that was asked for, and return the size of a micro-batch."""
        task, encoder, options, model = self._job.train.task, self._encoder, self._job.options, self._model
        forward = under_autocast(
            log_likelihoods if task == "preference" else self._objective.loss, self._bf16
        )

        def run_on(rows: int) -> None:
            batch = encoder.collate([encoder.made_up(task)] * rows)
            forward(self._model, to_device(batch, self._processes.device))

        one_row = 0 if options.micro_batch_size else memory.row_bytes(run_on)
        if options.recompute:
            memory.checkpoint_blocks(model)
        if options.micro_batch_size:
            return options.micro_batch_size
        if options.recompute:  # what lies between the layers, and all of one of them
            between = memory.row_bytes(run_on)
            one_row = between + (one_row - between) // max(1, len(blocks_of(model)))
        return memory.micro_batch_size(
            model, one_row, self._job.max_rows or 1, self._processes, options.recompute
        )

    def train(self) -> None:
        task, checkpoint = self._job.train.task, self._job.options.output / CHECKPOINT_FOLDER
        if task == "preference":  # from the starting weights, so that no second model is held
            for items in filter(None, (self._items, self._held_out)):
                for item, reference in zip(items, self._pairs(log_likelihoods, items).float(), strict=True):
                    item["reference"] = reference.clone()
        if (checkpoint / manifest.FILE).exists():
            with leaving_out(self._model, self._frozen):
                self.load(checkpoint)
            self._processes.say(f"resumed after step {self.steps_taken} of {self.total_steps}")
        elif task not in ("classification", "preference"):
            self.evaluate("before")
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(
                    signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: self.stop())
                )
            self.fit()

    def __iter__(self) -> Iterator[StepResult]:
        options, groups = self._job.options, self.mechanism.groups if self.mechanism else 1
        # A checkpoint in the middle of a round of correlated noise would cost the rest of the round.
        every = math.ceil((options.save_every or self.total_steps / 20) / (groups or 1)) * (groups or 1)
        while self.steps_taken < self.total_steps and not self._has_left:
            factor = rate_factor(self.steps_taken, self.total_steps)
            self._adam.param_groups[0]["lr"] = factor * self._job.settings.learning_rate
            result = self.step()
            self._has_left = self.steps_taken % (groups or 1) == 0 and self.should_stop()
            if self._has_left or self.steps_taken % every == 0 or self.steps_taken == self.total_steps:
                with leaving_out(self._model, self._frozen):
                    self.save(options.output / CHECKPOINT_FOLDER)
            yield result

    def export(self) -> None:
        """Write the output folder, from a fresh model whose frozen weights were neither rounded nor sharded."""
        job, folder, ranks = self._job, self._job.options.output, self._processes.ranks
        trained = {
            name: weight.detach() for name, weight in self._model.named_parameters() if weight.requires_grad
        }
        weights = {name: _whole(weight).cpu() for name, weight in trained.items()}
        with ranks.together():
            if ranks.rank == 0:
                # The one that encoded the data keeps the settings of its last call.
                tokenizer = models.load_tokenizer(job.model, causal=not job.labels)
                model = models.build(job.model, tokenizer, job.labels, job.rank)
                model.load_state_dict(weights, strict=False)
                # An adapter has no place for label names, nor for another adapter beneath it.
                if job.rank and (job.labels or models.is_adapter(job.model)):
                    model = model.merge_and_unload()
                with leaving_out(model, frozen_base(model)):
                    report = with_weights(Report.load(folder / CHECKPOINT_FOLDER), hash_of_model(model))
                output.write(folder, model, tokenizer, self.identity, report.describe(**job.description()))
                note_training_file(folder, job.train, job.options.encoding)
                print(
                    f"saved in {folder}, with epsilon {round_up(report.epsilon)} at delta {report.delta:.3g}"
                )

    def evaluate(self, when: str) -> None:
        if self._held_out:
            total, count = self._pairs(self._objective.measure, self._held_out).sum(0).tolist()
            score = self._objective.score.format(total / count)
            self._processes.say(f"held-out {score} {when} training (not private, and not saved)")

    def _pairs(self, function: Any, items: list[Item]) -> torch.Tensor:
        size, collate = self._micro * (self._job.max_rows or 1), self._encoder.collate
        return self._processes.pairs(under_autocast(function, self._bf16), self._model, items, collate, size)


def _whole(weight: Any) -> torch.Tensor:
    whole: torch.Tensor = weight.full_tensor() if is_dtensor(weight) else weight
    return whole
