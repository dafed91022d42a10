"""The private step. The trainer, Opacus loops and `verify` all run on it."""

import os
import secrets
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hushgrad._core.errors import BudgetExhaustedError, HushgradError, SettingError
from hushgrad._data import BatchSource
from hushgrad._distributed import ParallelStrategy
from hushgrad._kernels import kernels_for
from hushgrad._optim import PendingNoise, Update
from hushgrad._per_example import Engine
from hushgrad._privacy.accounting import Phase
from hushgrad._privacy.clipping import Clipping
from hushgrad._privacy.mechanisms import (
    CorrelatedDPSGD,
    Keys,
    Ledger,
    Mechanism,
    Plan,
    PrivateLoss,
    fingerprint,
    new_secret,
    noised,
)
from hushgrad._torch.shards import first_element
from hushgrad._training.clipped_sum import ClippedSum
from hushgrad._training.results import StepResult
from hushgrad._training.signals import deferred_signals
from hushgrad._training.update import NOTHING_TRAINS

# Each parameter's noise has the stream of its position in the model.
_COUNT_STREAM, _LOSS_STREAM = 2**32 - 1, 2**32 - 2


class GradientSource(Protocol):
    """What runs the passes of a step."""

    @property
    def independence(self) -> str: ...
    @property
    def fallback_reason(self) -> str | None: ...
    def reset(self) -> None: ...
    def begin_step(self) -> None: ...
    def apply_writes(self) -> None: ...


class Step:
    """One step of DP-SGD, which gives `update` (Σᵢ min(1, C/‖gᵢ‖)·gᵢ + N(0, σ²C²·I)) / B; and the state between steps.

    Call its methods within `Ranks.together`. Between steps its owner may change `mechanism`, `clipping_norm`, which
    is C, and `limit`, the number of steps that the budget allows. `earlier_steps` are those of other runs on the
    same data, whose noise a seed must not give again.
    """

    def __init__(
        self,
        strategy: ParallelStrategy,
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
        self.strategy, self.engine, self.update, self.mechanism = strategy, engine, update, mechanism
        self.clipping, self._seed, self._private_loss = clipping, seed, private_loss
        self.earlier_steps = earlier_steps
        self.is_seeded = seed is not None
        self.limit: int | None = None
        self.is_half_loaded = False
        self._trainable: list[str] = []
        # These two refuse a rule that does not fit the noise or the model.
        self.share_noise(mechanism.noise_multiplier)
        clipping._groups({name: parameter.requires_grad for name, parameter in strategy.parameters().items()})
        self.resume(Ledger(), clipping._first_norm())

    def take(self, plan: Plan, batches: BatchSource, engine: Engine) -> StepResult:
        """Sample, take per-example gradients, clip, sum, and release the sum.

        An Opacus loop draws its own batches, so it calls `begin`, `ClippedSum.add` and `release` itself.
        """
        total = self.begin()
        with (
            batches.micro_batches(plan, self.keys, self.number) as sample,
            closing(engine.gradients(sample, batches.survey, total.clipper)) as per_example_gradients,
        ):
            for gradients in per_example_gradients:
                total.add(total.clip(gradients), gradients)
        return self.release(total)

    @deferred_signals()
    def release(self, total: ClippedSum) -> StepResult:
        """Charge, noise, divide and update. The charge comes first, so that no failure leaves a step unpaid."""
        number = self.number
        max_loss = self._private_loss.max_loss if self._private_loss else 0.0
        sums = total.over_all_ranks()
        count, loss_sum, diagnostics = total.tally.finish(
            total.clipping_norm, max_loss, self.strategy.ranks, self.engine.independence
        )
        self._charge(total.clipping_norm)
        noised_means = self._noise_and_divide(sums, total, number)
        loss = self._release_scalars(count, loss_sum, total.clipping_norm, number)
        self.engine.apply_writes()
        self.update.apply(noised_means)
        if self.number == self.limit:
            self.update.flush()
        self._note_backends({summed.device for summed in sums.values()})
        return StepResult(number + 1, total.clipping_norm, diagnostics, loss)

    def begin(self) -> ClippedSum:
        """Start a step, and return its empty sum, whose clipping norm holds for the whole step."""
        self.require_room()
        self.engine.begin_step()
        return ClippedSum(self.strategy, self.prepare(), self.clipping, self.clipping_norm)

    def _charge(self, clipping_norm: float) -> None:
        steps = self.number + 1
        self.ledger.record(self.cost_until(steps), clipping_norm, self.update.defers_noise)
        self.ledger.lineage[self._name] = steps
        self.ledger.distributed |= self.strategy.ranks.size > 1

    def _noise_and_divide(self, sums: Mapping[str, Tensor], total: ClippedSum, number: int) -> PendingNoise:
        """Each sum with its noise of deviation σC and its divisor B. The update applies both as it reads the sum."""
        multiplier, _, _ = self.share_noise(self.mechanism.noise_multiplier)
        noise = self.mechanism.noise(self.keys, number, multiplier * total.clipping_norm)
        return {
            parameter: (sums[name], noise(stream, first_element(parameter)))
            for stream, (name, parameter) in enumerate(total.parameters.items())
            if name in sums
        }

    def _release_scalars(
        self, count: float, loss_sum: float, clipping_norm: float, number: int
    ) -> float | None:
        """Move an adaptive C by the noised count of unclipped examples, and return the noised loss if there is one."""
        _, count_std, loss_std = self.share_noise(self.mechanism.noise_multiplier)
        batch_size = self.mechanism.batch_size
        unclipped = 0.5 + noised(count, count_std, self.keys, number, _COUNT_STREAM) / batch_size
        if (moved := self.clipping._next_norm(clipping_norm, unclipped)) != clipping_norm:
            self.clipping_norm = moved
        if self._private_loss is None:
            return None
        loss = (
            self._private_loss.max_loss / 2
            + noised(loss_sum, loss_std, self.keys, number, _LOSS_STREAM) / batch_size
        )
        self.ledger.losses.append(loss)
        return loss

    def require_room(self) -> None:
        """Refuse unless another step may be taken."""
        self.require_whole()
        if self.limit is not None and self.number >= self.limit:
            raise BudgetExhaustedError(
                f"All {self.limit} planned steps have been taken, and another would spend more than was planned. "
                "Stop here. To go on, give the model to a new trainer with a larger epsilon."
            )

    def require_whole(self) -> None:
        if self.is_half_loaded:
            raise HushgradError(
                "A load failed halfway, so the weights or the optimizer may hold steps that ε does not count. Load "
                "a checkpoint of this run, or build the model, the optimizer and the trainer anew."
            )

    def _note_backends(self, devices: set[torch.device]) -> None:
        """Note every rank's kernels. One that fell back alone has the same noise and collectives as the others."""
        ran, known = sorted({kernels_for(device).name for device in devices}), self.ledger.backends
        while new := self.strategy.ranks.first(next((name for name in ran if name not in known), None)):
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
        now, then = (self.mechanism.cost(count - self.keys.first_step) for count in (self.number, steps))
        return then._replace(steps=then.steps - now.steps)

    @property
    def number(self) -> int:
        """The number of the next step, counted from 0."""
        return self.ledger.steps

    @property
    def keys(self) -> Keys:
        """The secret keys. A fork gets new ones: with its parent's noise, their weights' difference would have none."""
        if self.is_forked:
            if self.strategy.ranks.size > 1:
                raise HushgradError(
                    "This process was forked from a rank, and cannot take its place. Train in the rank itself."
                )
            self.resume(self.ledger, self.clipping_norm)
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
        """Check and return the parameters: the user may have frozen some, changed the optimizer or left gradients."""
        parameters, ranks = self.strategy.parameters(), self.strategy.ranks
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

    def resume(self, ledger: Ledger, clipping_norm: float) -> None:
        """Go on from a state. Without a seed the keys are new, so a step that is taken again gets new noise."""
        secret = self._secret(self.earlier_steps)
        ranks = self.strategy.ranks
        first_step = 0
        ranks.raise_if_peer_failed()
        secret, self._name = ranks.share(secret), ranks.share(secrets.token_bytes(8)).hex()
        mark = None if self._seed is None else fingerprint(secret, self._name, ledger.seed_fingerprint)
        if isinstance(self.mechanism, CorrelatedDPSGD):
            first_step = ledger.note_key(mark)
        ledger.seed_fingerprint = mark
        self._keys, self._process = Keys(secret, first_step), os.getpid()
        self.ledger, self.clipping_norm = ledger, clipping_norm
        ledger.seeded |= self._seed is not None
