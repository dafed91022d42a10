"""Fits a linear head to a frozen model's features, which are computed once."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor
from torch.utils.data import TensorDataset

from hushgrad._cli.finetune.pooling import output_layer
from hushgrad._cli.finetune.settings import CENTRE_SHARE, HEAD_SHARE, HEAD_STEPS
from hushgrad._cli.finetune.tasks import Item, Pooled
from hushgrad._cli.jobs import Job, Processes, keys_for, rate_factor
from hushgrad._privacy.clipping import FixedClipping
from hushgrad._privacy.mechanisms import Keys, noised
from hushgrad._torch.shards import is_dtensor
from hushgrad._training import PrivateTrainer

ROWS_AT_A_TIME = 4096
_CONSTANT = 0.2  # a feature that stands for the bias
_NOISE_IN_ALL = 0.1  # on each weight, over the run
_KEPT_HEAD = 0.25  # a head that was trained already takes steps of this share of a new one's
# The two lengths are taken to lie within e^±2 of a guess. They get this share of the centre's budget.
_LOG_RANGE, _LENGTHS_SHARE = 2.0, 0.25


class Head(nn.Module):
    """Adds to an output layer a linear function of its input, less that input's common direction and rescaled.

    Features lie close to their mean. Left in, it would use up each example's clipping norm, and tell nothing.
    """

    start: Tensor  # [outputs, width + 1]: the layer's weights and its bias
    direction: Tensor  # [width]
    lengths: Tensor  # the features' usual length along the direction, and across it

    def __init__(self, layer: nn.Linear, task: Pooled) -> None:
        super().__init__()
        self.task, self._has_bias, self._is_new = task, layer.bias is not None, not layer.weight.any(1).all()
        bias = layer.bias if self._has_bias else layer.weight.new_zeros(layer.out_features)
        self.register_buffer("start", torch.column_stack([layer.weight, bias]).detach())
        self.start[:, -1] += torch.where(self.start.any(1), 0, task.head_settings.offset)
        self.register_buffer("direction", self.start.new_zeros(layer.in_features))
        self.register_buffer("lengths", self.start.new_ones(2))
        self.weight = nn.Parameter(torch.zeros_like(self.start))

    def forward(self, features: Tensor) -> Tensor:
        """The outputs, [batch, outputs], for `features` [batch, width]."""
        along = (features * self.direction).sum(1, keepdim=True)
        # In a layer without a bias, the common direction must stand in for one.
        one = torch.ones_like(along) if self._has_bias else along / self.lengths[0]
        centred = torch.cat([(features - along * self.direction) / self.lengths[1], _CONSTANT * one], 1)
        added = self.task.head_settings.gain * F.linear(centred, self.weight)
        return added + F.linear(torch.cat([features, one], 1), self.start)

    def loss(self, _: Any, batch: Sequence[Tensor]) -> Tensor:
        return self.task.loss_of(self(batch[0]), batch[1])

    def peak_rate(self, trainer: PrivateTrainer, batch_size: int) -> float:
        """The learning rate at which the run's noise adds up to a set size, if such steps are short enough."""
        noise = trainer.noise_multiplier * math.sqrt(trainer.total_steps) / batch_size
        step = min(_NOISE_IN_ALL / noise if noise else math.inf, self.task.head_settings.longest_step)
        return (
            2 * step * (1 if self._is_new else _KEPT_HEAD) / trainer.max_norm
        )  # the mean rate is half the peak

    def centre(self, rows: TensorDataset, guess: float, job: Job, processes: Processes, noise: float) -> None:
        """Release the direction and the lengths, at the cost of one Gaussian of multiplier `noise`.

        `guess` is the length of a made-up row's features.
        """
        found = None
        if processes.ranks.rank == 0:
            keys = keys_for(job.options, f"the centre of {self.task.config.name_or_path}")
            found = json.dumps(
                noised_centre(rows.tensors[0], job.owners, job.choice.size, guess, noise, keys)
            )
        for buffer, values in zip(
            (self.direction, self.lengths), json.loads(str(processes.ranks.first(found))), strict=True
        ):
            buffer.copy_(torch.tensor(values))

    def fit_first(self, rows: TensorDataset, guess: float, job: Job, processes: Processes) -> None:
        """Centre and fit the head before a run's steps, at the cost of its selection's `head_noise`."""
        options, size = job.options, job.choice.size
        noise, share = (
            job.choice.selection.head_noise if job.choice.selection else 0.0,
            CENTRE_SHARE / HEAD_SHARE,
        )
        self.centre(rows, guess, job, processes, noise / math.sqrt(share))
        optimizer = torch.optim.SGD([self.weight])
        seed = int.from_bytes(keys_for(options, f"the head of {self.task.config.name_or_path}").seed())
        trainer = PrivateTrainer(
            processes.wrapped(self),
            optimizer,
            job.dataset(rows),
            self.loss,
            batch_size=size,
            steps=HEAD_STEPS,
            noise_multiplier=noise * math.sqrt(HEAD_STEPS / (1 - share)),
            delta=job.delta,
            clipping=FixedClipping(self.task.head_settings.max_norm),
            micro_batch_size=max(1, ROWS_AT_A_TIME // (job.max_rows or 1)),
            seed=None if options.seed is None else seed,
        )
        peak = self.peak_rate(trainer, size)
        for step in range(HEAD_STEPS):
            optimizer.param_groups[0]["lr"] = peak * rate_factor(step, HEAD_STEPS)
            trainer.step()

    @torch.no_grad()
    def install(self, model: nn.Module) -> None:
        """Make the model's output layer compute what the head does."""
        added, direction = self.task.head_settings.gain * self.weight, self.direction
        across = added[:, :-1] - torch.outer(added[:, :-1] @ direction, direction)
        weight, bias = (
            self.start[:, :-1] + across / self.lengths[1],
            self.start[:, -1] + _CONSTANT * added[:, -1],
        )
        values = (
            [weight, bias] if self._has_bias else [weight + torch.outer(bias, direction) / self.lengths[0]]
        )
        parameter: Any
        for parameter, value in zip(output_layer(model).parameters(), values, strict=True):
            if is_dtensor(parameter):
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
            parameter.copy_(value)


def features(task: Pooled, model: nn.Module, batch: Item) -> Tensor:
    """What the output layer makes each row's outputs from, [batch, width].

    The layer hands its input on, so that a model which pools the layer's outputs, as a decoder does, pools that.
    """
    layer = output_layer(model)
    with layer.register_forward_hook(lambda _, inputs, __: inputs[0]):
        return task.logits(model, batch).float().nan_to_num(0, 0, 0).view(-1, layer.in_features)


def noised_centre(
    rows: Tensor, owners: Sequence[str] | None, size: int, guess: float, noise: float, keys: Keys
) -> tuple[list[float], list[float]]:
    """The mean direction of `rows` [n, width], and their geometric mean lengths along it and across it."""
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners or ()))}
    units = torch.tensor([numbers[owner] for owner in owners]) if owners else torch.arange(len(rows))
    shares = 1 / units.bincount().double()[units]

    def released(values: Tensor, bound: float, share: float, step: int) -> Tensor:
        """The noised mean of each unit's mean. A row of `values` is no longer than `bound`."""
        std = bound * noise / math.sqrt(share)
        totals = enumerate((shares @ values).tolist())
        return values.new_tensor([noised(total, std, keys, step, stream) for stream, total in totals]) / size

    rows = rows.double()
    direction = F.normalize(released(F.normalize(rows), 1, 1 - _LENGTHS_SHARE, 0), dim=0)
    along = rows @ direction
    guesses = rows.new_tensor([1, 1 / 3]) * (guess or 1)
    lengths = torch.stack([along.abs(), (rows - torch.outer(along, direction)).norm(dim=1)], 1)
    logs = (lengths / guesses).log().clamp(-_LOG_RANGE, _LOG_RANGE)
    mean = released(logs, _LOG_RANGE * math.sqrt(2), _LENGTHS_SHARE, 1).clamp(-_LOG_RANGE, _LOG_RANGE)
    return direction.tolist(), (guesses * mean.exp()).tolist()
