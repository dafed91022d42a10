"""`hushgrad finetune`, from the examples to the output folder."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hushgrad._cli.files import Examples
from hushgrad._cli.finetune import frozen, memory, models, output, pooling, trial
from hushgrad._cli.finetune.head import ROWS_AT_A_TIME, Head, features
from hushgrad._cli.finetune.plan import Plan, model_name
from hushgrad._cli.finetune.prompts import note_training_file
from hushgrad._cli.finetune.settings import BETAS, Options
from hushgrad._cli.finetune.tasks import Item, Preference, task_for
from hushgrad._cli.jobs import JobTrainer, Processes, has_bf16, joined, plan_text, spent
from hushgrad._core.errors import SettingError
from hushgrad._optim import FusedAdam
from hushgrad._privacy.clipping import AdaptiveClipping, FixedClipping
from hushgrad._privacy.mechanisms import PrivateLoss
from hushgrad._storage.report import checked_description, with_weights
from hushgrad._torch.shards import is_dtensor
from hushgrad._training import hash_of_model
from hushgrad._training.adapters import frozen_base, leaving_out
from hushgrad._training.language_models import TokenLosses


def finetune(options: Options, train: Examples, held_out: Examples | None) -> bool:
    """Train and save a model. Return False if SIGTERM has stopped the run before its end."""
    with joined(options.layout) as processes:
        setup = Setup(options, train, held_out, processes)
        run = HeadRun(setup) if setup.plan.stage == "only" else ModelRun(setup)
        return run.carry_out(setup.identity, run.shown())


class Setup:
    """The plan, the encoded rows, and the model on its device. Making it spends nothing and writes nothing."""

    task: Any

    def __init__(
        self,
        options: Options,
        train: Examples,
        held_out: Examples | None,
        processes: Processes,
        plan_of: Callable[..., Plan] = Plan.of,
    ) -> None:
        name, device = model_name(options), processes.device
        self.processes = processes
        bf16 = options.precision == "bf16" if options.precision else has_bf16(device)
        with processes.ranks.together():
            config = models.load_config(name)
            kind = task_for(train.task, config)
            tokenizer = models.load_preprocessor(name, kind.auto_model)
            # On a CPU, the fused attention's backward pass is slow in bf16.
            eager = {"attn_implementation": "eager"} if bf16 and device.type == "cpu" else {}
            model = models.load(name, kind.auto_model, options.bits, device, **eager)
            self.bf16 = bf16 = bf16 and bool(options.precision or models.bears_bf16(model, kind.auto_model))
            self.plan = plan = plan_of(options, train, kind, model, processes)
            checked_description(plan.description())
            max_length = models.longest(model, tokenizer, options.max_length)
            self.identity = plan.identity(max_length)
            plan.job.folder.check(self.identity)
            task = kind(
                tokenizer, max_length, plan.labels, options.learn_prompts, bool(options.labels), config
            )
            self.encoded, self.held_out = task.encode(plan.train), task.encode(held_out) if held_out else None
        if plan.stage == "only" and processes.layout:  # the head is too small to be split
            self.processes = processes = replace(processes, layout="ddp")
        with processes.ranks.together(), trial.blaming(options.model):
            plan.give_head(model, tokenizer)
            self.output_layer = pooling.output_layer(model) if plan.stage else None
            self.model = model = plan.trainable(model)
            frozen.set_precision(model, bf16)
            self.task = (
                task if plan.labels else replace(task, token_losses=self.autocast(TokenLosses.of)(model))
            )
            self.head: Any = self.output_layer and Head(self.output_layer, self.task).to(device)
            self.loss = self.autocast(self.task.loss)
            processes.place(model)
            self.micro_batch_size = memory.fit(model, self.task, self.loss, plan, processes)
            if plan.stage:
                made_up = [self.task.made_up(min(16, max_length))]
                self.made_up_length = float(self.infer(made_up, partial(features, self.task))[0].norm())
            if plan.stage != "only":
                trial.try_step(model, self.task, self.loss, options.recompute)

    def autocast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        device_type, bf16 = self.processes.device.type, self.bf16

        def wrapped(*arguments: Any) -> Any:
            with torch.autocast(device_type, torch.bfloat16, enabled=bf16):
                return function(*arguments)

        return wrapped

    def infer(self, items: list[Item], function: Callable[[Any, Item], Tensor]) -> list[Tensor]:
        """Each item's row of `function`. No item is padded, so none depends on another's length."""
        size = self.micro_batch_size * (self.plan.job.max_rows or 1)
        shapes = list(map(self.task.shape, items))
        return self.processes.each(
            self.autocast(function), self.model, items, shapes, self.task.collate, size
        )

    def feature_rows(self) -> TensorDataset:
        items = self.encoded.items
        found = self.infer(items, partial(features, self.task))
        return TensorDataset(torch.stack(found), torch.stack([item["label"] for item in items]))

    def score(self, when: str) -> None:
        if held_out := self.held_out:
            name, value = next(self.task.scores(held_out, partial(self.infer, held_out.items)))
            self.processes.say(f"held-out {name} {value} {when} training (not private, and not saved)")

    def changed(self) -> dict[str, nn.Parameter]:
        """The parameters that a run changes."""
        fitted = set(self.output_layer.parameters() if self.output_layer else ())
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad or parameter in fitted
        }


class Run(JobTrainer):
    """What the two kinds of run share: the printed plan, and the export."""

    def __init__(self, setup: Setup, *arguments: Any, **settings: Any) -> None:
        self.setup, plan = setup, setup.plan
        super().__init__(
            plan.job,
            setup.processes,
            *arguments,
            batch_size=plan.settings.batch_size,
            epochs=plan.settings.epochs,
            private_loss=PrivateLoss(setup.task.max_loss),
            **settings,
        )

    def shown(self) -> str:
        setup, processes, settings = self.setup, self.processes, self.setup.plan.settings
        shared = f", {processes.ranks.size} processes under {processes.layout}" if processes.layout else ""
        quantised = ", a quantised base" if frozen.quantised_layers(setup.model) else ""
        is_fixed = settings.max_norm or setup.plan.stage == "only"
        return plan_text(
            setup.plan.lines(setup.encoded, setup.task.max_length)
            | self.job.lines(self, settings.batch_size, settings.epochs)
            | {
                "learning rate": f"{self.peak_rate:.3g} at its peak",
                "clipping norm": f"{self.max_norm:g}" if is_fixed else "adaptive: it follows the median norm",
                "machine": f"{processes.device.type}, {'bf16' if setup.bf16 else 'fp32'}{quantised}{shared}, "
                f"micro-batches of {setup.micro_batch_size}",
            }
        )

    def export(self) -> None:
        """Write the output folder, from a fresh model whose frozen weights were neither rounded nor sharded."""
        setup, plan, ranks = self.setup, self.setup.plan, self.processes.ranks
        weights = {name: _whole(weight.detach()).cpu() for name, weight in setup.changed().items()}
        with ranks.together():
            if ranks.rank == 0:
                name, auto_model = model_name(plan.options), plan.kind.auto_model
                # The one that encoded the data keeps the settings of its last call.
                tokenizer = models.load_preprocessor(name, auto_model)
                model = models.load(name, auto_model, plan.options.bits)
                if models.hash_of_files(name) != setup.identity["model_weights_digest"]:
                    raise SettingError(
                        f"The weights of --model {plan.options.model} have changed since this run began. Its training "
                        "is safe in the checkpoint: put them back, and the same command saves it."
                    )
                # An adapter has no place for label names, nor for another adapter beneath it.
                is_whole = not plan.rank or plan.labels or models.is_adapter(name)
                model = frozen.widened(model) if is_whole else model
                plan.give_head(model, tokenizer)
                model = plan.trainable(model)
                with torch.no_grad():
                    for key, weight in weights.items():
                        model.get_parameter(key).data = weight
                model = model.merge_and_unload() if is_whole and plan.rank else model
                with leaving_out(model, _frozen_keys(model)):
                    report = with_weights(self.final_report(), hash_of_model(model)).describe(
                        **plan.description()
                    )
                with output.writing(folder := self.job.folder):
                    self.plot_loss(report)
                    output.write(folder, model, tokenizer, setup.identity, report, plan.kind.pipeline)
                note_training_file(folder.path, plan.train, plan.options.encoding)
                print(f"saved in {folder.path}: {spent(report)}")
        setup.score("after")


class ModelRun(Run):
    """Trains adapters, or the model's own weights. Any head is fitted before them."""

    def __init__(self, setup: Setup) -> None:
        model, settings, loss = setup.model, setup.plan.settings, setup.loss
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        super().__init__(
            setup,
            setup.processes.wrapped(model),
            FusedAdam(trainable, lr=settings.learning_rate or 0.0, betas=BETAS),
            setup.encoded.items,
            lambda _, batch: loss(model, batch),
            unsaved=_frozen_keys(model) - setup.changed().keys(),
            clipping=FixedClipping(settings.max_norm) if settings.max_norm else AdaptiveClipping(1.0),
            micro_batch_size=setup.micro_batch_size,
            collate_fn=setup.task.collate,
            recompute=setup.plan.options.recompute,
        )

    def train(self) -> None:
        setup = self.setup
        if isinstance(setup.task, Preference):  # from the starting weights, also where the run resumes
            for encoded in filter(None, (setup.encoded, setup.held_out)):
                setup.task.add_references(encoded, partial(setup.infer, encoded.items))
        super().train()

    def begin(self) -> None:
        setup = self.setup
        if setup.head:
            setup.head.fit_first(setup.feature_rows(), setup.made_up_length, self.job, self.processes)
            setup.head.install(setup.model)
        if not isinstance(setup.task, Preference) and (setup.head or not setup.plan.labels):
            setup.score("after the head's" if setup.head else "before")


class HeadRun(Run):
    """Fits a head, and nothing else."""

    def __init__(self, setup: Setup) -> None:
        head, settings, items = setup.head, setup.plan.settings, setup.encoded.items
        # The trainer is given the frozen model too, so that it counts the private runs which that holds.
        both = nn.ModuleDict({"head": head, "frozen": setup.model})
        labels = torch.stack([item["label"] for item in items])
        self._rows = TensorDataset(torch.zeros(len(items), len(head.direction)), labels)  # `train` fills it
        super().__init__(
            setup,
            setup.processes.wrapped(both),
            torch.optim.SGD([head.weight]),
            self._rows,
            head.loss,
            unsaved={key for key in both.state_dict() if key.startswith("frozen.")},
            clipping=FixedClipping(settings.max_norm or setup.task.head_settings.max_norm),
            micro_batch_size=math.ceil(ROWS_AT_A_TIME / (setup.plan.job.max_rows or 1)),
        )
        self.peak_rate = settings.learning_rate or head.peak_rate(self, settings.batch_size)

    def train(self) -> None:
        self._rows.tensors[0].copy_(self.setup.feature_rows().tensors[0])
        super().train()

    def begin(self) -> None:
        noise = selection.head_noise if (selection := self.job.choice.selection) else 0.0
        self.setup.head.centre(self._rows, self.setup.made_up_length, self.job, self.processes, noise)

    def export(self) -> None:
        self.setup.head.install(self.setup.model)
        super().export()


def _frozen_keys(model: Any) -> set[str]:
    """The keys of an adapter's base, with those in which a quantised layer keeps its scales."""
    layers = tuple(f"{name}." for name in frozen.quantised_layers(model))
    return frozen_base(model) | {key for key in model.state_dict() if key.startswith(layers)}


def _whole(weight: Any) -> Tensor:
    whole: Tensor = weight.full_tensor() if is_dtensor(weight) else weight
    return whole
