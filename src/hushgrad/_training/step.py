"""The private step. The trainer, the Opacus front and `verify` all run on it."""

import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from hushgrad._accounting import Phase
from hushgrad._clipping import Clipping
from hushgrad._errors import BudgetExhaustedError, HushgradError, SettingError
from hushgrad._grads import Part, Weighing, WeightedGradients, advising_on_sums
from hushgrad._kernels import kernels_for
from hushgrad._layout import Layout
from hushgrad._mechanisms import (
    CorrelatedDPSGD,
    Keys,
    Ledger,
    Mechanism,
    PrivateLoss,
    fingerprint,
    new_secret,
    noised,
)
from hushgrad._optim import Update
from hushgrad._precision import full_precision
from hushgrad._shards import first_element
from hushgrad._training.results import StepResult, Tally
from hushgrad._training.signals import deferred_signals
from hushgrad._training.update import NOTHING_TRAINS

# Each parameter's noise has the stream of its position in the model.
_COUNT_STREAM, _LOSS_STREAM = 2**32 - 1, 2**32 - 2
# Norms this far below the point where clipping starts need no more digits.
_RESOLUTION = 1e-3


class GradientSource(Protocol):
    """What runs the passes of a step."""

    @property
    def independence(self) -> str: ...
    @property
    def fallback_reason(self) -> str | None: ...
    def reset(self) -> None: ...
    def begin_step(self) -> None: ...
    def apply_writes(self) -> None: ...


class ClippedSum:
    """One logical batch on its way to release. Its bound is fixed when it is made."""

    def __init__(
        self, layout: Layout, parameters: Mapping[str, nn.Parameter], clipping: Clipping, bound: float
    ) -> None:
        self.parameters, self.bound, self.tally = parameters, bound, Tally()
        self.groups = clipping._groups({name: own.requires_grad for name, own in parameters.items()})
        resolutions = [_RESOLUTION * scale for scale in clipping._scales(bound)]
        self.weighing = Weighing(
            lambda norms: clipping._weights(norms, bound), self.groups, resolutions, bound
        )
        self.sums = layout.new_sums({name: parameters[name] for name in self.groups})


class Step:
    """Gives `update` (Σᵢ clipped gradient i + N(0, σ²C²·I)) / B, and holds what lasts from one step to the next.

    A front calls `begin`, `add` for each part of the mechanism's sample, and `finish`, within `Ranks.together`.
    Between steps it may change `mechanism`, `bound` and `limit`, the number of steps that the budget allows.
    `earlier_steps` are those of other runs on the same data, whose noise a seed must not give again.
    """

    def __init__(
        self,
        layout: Layout,
        engine: GradientSource,
        update: Update,
        mechanism: Mechanism,
        clipping: Clipping,
        seed: int | None,
        private_loss: PrivateLoss | None = None,
        earlier_steps: int = 0,
    ) -> None:
        if not isinstance(clipping, Clipping):
            raise SettingError(f"clipping is {clipping!r}. Give a rule, such as hushgrad.FixedClipping(1.0).")
        self.layout, self.engine, self.update, self.mechanism = layout, engine, update, mechanism
        self.clipping, self._seed, self._private_loss = clipping, seed, private_loss
        self.earlier_steps, self.is_seeded = earlier_steps, seed is not None
        self.limit: int | None = None
        self.is_half_loaded = False
        self._trainable: list[str] = []
        # These two refuse a rule that does not fit the noise or the model.
        self.share_noise(mechanism.noise_multiplier)
        clipping._groups({name: own.requires_grad for name, own in layout.parameters().items()})
        self.resume(Ledger(), clipping._first_bound())

    def require_whole(self) -> None:
        if self.is_half_loaded:
            raise HushgradError(
                "A load failed halfway, so the weights or the optimizer may hold steps that ε does not count. Load "
                "a checkpoint of this run, or build the model, the optimizer and the trainer anew."
            )

    def begin(self) -> ClippedSum:
        self.require_whole()
        if self.limit is not None and self.number >= self.limit:
            raise BudgetExhaustedError(
                f"All {self.limit} planned steps have been taken, and another would spend more than was planned. "
                "Stop here. To go on, give the model to a new trainer with a larger epsilon."
            )
        self.engine.begin_step()
        return ClippedSum(self.layout, self.prepare(), self.clipping, self.bound)

    def add(self, total: ClippedSum, part: Part) -> None:
        """Clip some examples, and add them to the sum."""
        weigh, groups, resolutions, _ = total.weighing
        weigh = weigh if part.real else torch.zeros_like
        clipped = part.gradients.summed or WeightedGradients(part.gradients, weigh, groups, resolutions)
        if part.last or self.layout.is_sharded:
            self.layout.ranks.raise_if_peer_failed()  # here, and not by a hang in the reduction
        with self.layout.ranks.reducing(), full_precision(part.gradients.losses.device):
            for own in total.sums:
                own.add(clipped, part.last)
        if part.real:
            norms, losses = clipped.settle()
            rows = slice(None) if part.rows is None else list(part.rows)
            total.tally.add(norms[:, rows], losses[rows], part.indices)

    @deferred_signals()
    def finish(self, total: ClippedSum) -> StepResult:
        """Reduce the sum, charge the ledger, size the noise, move the bound, and update the weights."""
        mechanism, keys, number, bound = self.mechanism, self.keys, self.number, total.bound
        multiplier, count_std, loss_std = self.share_noise(mechanism.noise_multiplier)
        max_loss = self._private_loss.max_loss if self._private_loss else 0.0
        self.layout.ranks.raise_if_peer_failed()
        sums = {name: reduced for own in total.sums for name, reduced in own.finish().items()}
        count, loss_sum, diagnostics = total.tally.finish(
            bound, max_loss, self.layout.ranks, self.engine.independence
        )

        self.ledger.record(self.cost_until(number + 1), bound, self.update.defers_noise)
        self.ledger.lineage[self._name] = number + 1
        self.ledger.distributed |= self.layout.ranks.size > 1
        noise = mechanism.noise(keys, number, multiplier * bound)
        pending = {
            parameter: (sums[name], noise(stream, first_element(parameter)))
            for stream, (name, parameter) in enumerate(total.parameters.items())
            if name in sums
        }
        loss = None
        if max_loss:
            loss_sum = noised(loss_sum, loss_std, keys, number, _LOSS_STREAM)
            loss = max_loss / 2 + loss_sum / mechanism.batch_size
            self.ledger.losses.append(loss)
        count = noised(count, count_std, keys, number, _COUNT_STREAM)
        if (moved := self.clipping._next_bound(bound, 0.5 + count / mechanism.batch_size)) != bound:
            self.bound = moved

        self.engine.apply_writes()
        self.update.apply(pending)
        if self.number == self.limit:
            self.update.flush()
        self._note_backends({total.device for total in sums.values()})
        return StepResult(number + 1, bound, diagnostics, loss)

    def _note_backends(self, devices: set[torch.device]) -> None:
        """One rank may have fallen back alone. It gets the same noise and joins the same collectives as the others."""
        ran, known = sorted({kernels_for(device).name for device in devices}), self.ledger.backends
        while new := self.layout.ranks.first(next((name for name in ran if name not in known), None)):
            known.append(new)

    def share_noise(self, noise_multiplier: float) -> tuple[float, float, float]:
        """The gradients' multiplier, and the deviations of the count and the loss, that together cost this one."""
        if self._private_loss is None:
            return *self.clipping._share_noise(noise_multiplier, self.mechanism.batch_size), 0.0
        rest, loss_std = self._private_loss._share_noise(noise_multiplier)
        try:
            return *self.clipping._share_noise(rest, self.mechanism.batch_size), loss_std
        except SettingError as error:
            raise SettingError(
                f"Beside private_loss's share of {self._private_loss.share:g}, the gradient is left nothing: {error}"
            ) from None

    def cost_until(self, steps: int) -> Phase:
        """What is still to be charged until `steps` steps have been taken."""
        now, then = (self.mechanism.cost(own - self.keys.first_step) for own in (self.number, steps))
        return then._replace(steps=then.steps - now.steps)

    def add_all(self, total: ClippedSum, parts: Iterable[Part]) -> None:
        for part in parts:
            with advising_on_sums(part.gradients):
                self.add(total, part)

    @property
    def number(self) -> int:
        """Of the next step, counted from 0."""
        return self.ledger.steps

    @property
    def keys(self) -> Keys:
        """A forked process gets new ones. With its parent's noise, the difference of their weights would have none."""
        if self.is_forked:
            if self.layout.ranks.size > 1:
                raise HushgradError(
                    "This process was forked from a rank, and cannot take its place. Train in the rank itself."
                )
            self.resume(self.ledger, self.bound)
        return self._keys

    @property
    def is_forked(self) -> bool:
        """Whether the keys were drawn by another process."""
        return self._process != os.getpid()

    @property
    def rule_settings(self) -> dict[str, Any]:
        """The clipping rule's name and settings, as reports and checkpoints hold them."""
        return self.clipping._describe()

    def prepare(self) -> Mapping[str, nn.Parameter]:
        """Between steps the user may have frozen parameters, changed the optimizer or left gradients."""
        parameters, ranks = self.layout.parameters(), self.layout.ranks
        self.update.prepare(parameters)
        trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
        if not trainable:
            raise SettingError(NOTHING_TRAINS)
        if ranks.any(trainable != self._trainable):
            ranks.require_same({"which parameters train": trainable})
            self._trainable = trainable
            self.engine.reset()
        for parameter in parameters.values():
            parameter.grad = None
        return parameters

    def repeats(self, ledger: Ledger, earlier_steps: int) -> bool:
        """Whether this step's seed is the one that the run in `ledger` had."""
        known = ledger.seed_fingerprint
        return (
            self.is_seeded
            and known is not None
            and known == fingerprint(self._secret(earlier_steps), "", known)
        )

    def _secret(self, earlier_steps: int) -> bytes:
        return new_secret(self._seed, f" after {earlier_steps} steps" if earlier_steps else "")

    def resume(self, ledger: Ledger, bound: float) -> None:
        """Go on from a state. Without a seed the keys are new, so a step that is taken again gets new noise."""
        secret, ranks, first_step = self._secret(self.earlier_steps), self.layout.ranks, 0
        ranks.raise_if_peer_failed()
        secret, self._name = ranks.share(secret), ranks.share(secrets.token_bytes(8)).hex()
        mark = None if self._seed is None else fingerprint(secret, self._name, ledger.seed_fingerprint)
        if isinstance(self.mechanism, CorrelatedDPSGD):
            first_step = ledger.note_key(mark)
        ledger.seed_fingerprint = mark
        self._keys, self._process = Keys(secret, first_step), os.getpid()
        self.ledger, self.bound = ledger, bound
        ledger.seeded |= self._seed is not None
