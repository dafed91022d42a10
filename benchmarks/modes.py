"""The ways to take one whole step: fetch and collate the batch, forward, backward, and update."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import hushgrad
from hushgrad._training.language_models import TokenLosses

ADAM = {"lr": 1e-4, "weight_decay": 0.01}


class Stepper(NamedTuple):
    step: Callable[[], None]
    optimizer: torch.optim.Optimizer
    workarounds: tuple[str, ...] = ()


class TooLarge(Exception):
    """The mode would not fit in this machine's memory."""


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def fetch(dataset):
    """Return this rank's share of the whole dataset, which is the benchmark's one batch."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return default_collate([dataset[index] for index in range(rank, len(dataset), ranks)])


def per_example_loss(workload, model, batch):
    inputs, labels = batch
    return workload.loss(workload.logits(model, inputs, labels), labels)


def ordinary(workload, model, dataset: TensorDataset, compiled=False):
    optimizer = torch.optim.AdamW(trainable(model), fused=True, **ADAM)
    losses = torch.compile(per_example_loss, dynamic=False) if compiled else per_example_loss

    def step():
        losses(workload, model, fetch(dataset)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return Stepper(step, optimizer)


def fused_loss(model, batch):
    return TokenLosses(fuses_head=True).mean(model, {"input_ids": batch[0]}, batch[1])


def private(workload, model, dataset: TensorDataset, compiled=False, with_logits=False):
    fuses_head = workload.fuses_head and not with_logits
    optimizer = hushgrad.FusedAdam(trainable(model), **ADAM)
    trainer = hushgrad.PrivateTrainer(
        model,
        optimizer,
        dataset,
        fused_loss if fuses_head else functools.partial(per_example_loss, workload),
        # At a sampling rate of 1, every Poisson batch is the ordinary step's batch.
        batch_size=len(dataset),
        steps=10**6,
        noise_multiplier=1.0,
        delta=1e-5,
        clipping=hushgrad.FixedClipping(1.0),
        compile=compiled,
    )
    warnings.filterwarnings("error", "The step is not compiled")

    def step():
        trainer.step()
        if trainer.fallback_reason is not None:
            raise RuntimeError(f"left the fast path: {trainer.fallback_reason}")

    return Stepper(step, optimizer)


def opacus_loop(workload, model, dataset: TensorDataset):
    """An Opacus program's loop, on hushgrad.opacus."""
    from hushgrad.opacus import PrivacyEngine

    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=hushgrad.FusedAdam(trainable(model), **ADAM),
        data_loader=DataLoader(dataset, batch_size=len(dataset)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )

    def step():
        for batch in loader:
            optimizer.zero_grad()
            per_example_loss(workload, model, batch).mean().backward()
            optimizer.step()
        if model.fallback_reason is not None:
            raise RuntimeError(f"left the fast path: {model.fallback_reason}")

    return Stepper(step, optimizer.original_optimizer)


class Criterion:
    """A per-example loss in the form that Opacus asks for."""

    def __init__(self, loss):
        self.loss, self.reduction = loss, "mean"

    def __call__(self, logits, labels):
        losses = self.loss(logits, labels)
        return losses if self.reduction == "none" else losses.mean()


def untie(model):
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                setattr(module, name, nn.Parameter(parameter.detach().clone()))
            seen.add(parameter)


def opacus(grad_sample_mode, workload, model, dataset: TensorDataset):
    from opacus import PrivacyEngine

    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook|Using a non-full backward hook")
    if grad_sample_mode == "hooks":
        gradients = len(dataset) * sum(parameter.nbytes for parameter in trainable(model))
        if 2.2 * gradients > psutil.virtual_memory().available:
            raise TooLarge(f"its per-example gradients alone take {gradients / 2**30:,.0f} GiB")
    workarounds = ["explicit position ids"] if workload.needs_positions else []
    if workload.tied and grad_sample_mode == "ghost":
        untie(model)
        workarounds.append("untied")
    criterion = Criterion(workload.loss)
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(trainable(model), fused=True, **ADAM),
        criterion=criterion,
        data_loader=DataLoader(dataset, batch_size=len(dataset)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=grad_sample_mode,
    )
    if grad_sample_mode == "ghost":
        criterion = rest[0]

    def step():
        inputs, labels = fetch(dataset)
        extra = {}
        if workload.needs_positions:
            extra["position_ids"] = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)
        criterion(workload.logits(model, inputs, labels, **extra), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Stepper(step, optimizer, tuple(workarounds))


MODES = {
    "ordinary": ordinary,
    "compiled": functools.partial(ordinary, compiled=True),
    "hushgrad": private,
    "hushgrad-logits": functools.partial(private, with_logits=True),
    "hushgrad-compiled": functools.partial(private, compiled=True),
    "hushgrad-opacus": opacus_loop,
    "opacus-ghost": functools.partial(opacus, "ghost"),
    "opacus-hooks": functools.partial(opacus, "hooks"),
}
