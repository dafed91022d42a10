"""`hushgrad.audit`."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hushgrad import accounting
from hushgrad._core.errors import HushgradError, SettingError, check_count, check_number
from hushgrad._distributed import ParallelStrategy
from hushgrad._optim import FusedAdam
from hushgrad._per_example import Method
from hushgrad._privacy.clipping import Clipping, FixedClipping
from hushgrad._privacy.mechanisms import CorrelatedNoise, new_secret, variance_factor
from hushgrad._tools.audit import bounds, correlated
from hushgrad._tools.audit.canaries import Floats, Observer, Slots, tally
from hushgrad._torch.shards import local, whole
from hushgrad._training import PrivateTrainer

_DEFAULT_CLIPPING = FixedClipping(1.0)
# A canary's gradient over the clipping norm: unclipped, it stands out of any noise.
_OVERSIZE = 100.0
# With this as both its rate and its eps, and no momentum, Adam is SGD at a rate of 1.
_HUGE = 2.0**60


@dataclass(frozen=True)
class Audit:
    """The outcome of `audit`. A correct mechanism passes with a probability of at least `confidence`.

    Attributes:
        passed: whether the guesses are consistent with the claim, by both bounds, and the groups were kept.
        claimed_epsilon: what the trainer reported.
        lower_bound: the mechanism is not (ε, δ)-private for any smaller ε. This assumes nothing about it.
        empirical_epsilon: the ε of the least noise that the guesses rule out, at this sampling rate and
            number of steps. It is tighter, and bounds ε from below if the noise is Gaussian.
        delta: the δ of all three.
        confidence: the probability that both bounds hold.
        kept_groups: with correlated noise, whether each canary took part only at one group's steps.
    """

    passed: bool
    claimed_epsilon: float
    lower_bound: float
    empirical_epsilon: float
    delta: float
    confidence: float
    kept_groups: bool = True

    def __str__(self) -> str:
        return (
            f"{'Passed' if self.passed else 'FAILED'}: claimed ε = {self.claimed_epsilon:.2f} at "
            f"δ = {self.delta:g}. With {100 * self.confidence:g}% confidence, ε ≥ {self.lower_bound:.2f}, "
            f"and ε ≥ {self.empirical_epsilon:.2f} if the noise is Gaussian."
            + ("" if self.kept_groups else " Canaries moved between groups, so the claim does not hold.")
        )


def audit(
    *,
    epsilon: float | None = None,
    delta: float = 1e-5,
    noise_multiplier: float | None = None,
    sample_rate: float = 0.25,
    steps: int = 20,
    clipping: Clipping = _DEFAULT_CLIPPING,
    micro_batch_size: int | None = None,
    method: Method = "auto",
    fused: bool = True,
    wrap: Callable[[nn.Module], nn.Module] | None = None,
    canaries: int = 20_000,
    confidence: float = 0.95,
    seed: int | None = None,
    mechanism: CorrelatedNoise | None = None,
) -> Audit:
    """Train on a random half of some canaries, guess which from the weights, and so bound ε from below.

    The run is a real `PrivateTrainer` on a model that is made for the purpose, with two parameters,
    "matrix.weight" and "table.weight". It checks the mechanism on this machine, and not your model:
    `verify` does that. Arguments that are not listed here are `PrivateTrainer`'s.

    Args:
        sample_rate: the expected share of the canaries in each step.
        fused: let `FusedAdam` add the noise, and not the kernel that serves other optimizers.
        wrap: gets the model and returns it as you would train it: on a device, in DDP, or sharded.
            All processes then call `audit`.
        canaries: more of them tighten the bounds. The time follows canaries · sample_rate · steps.
        confidence: the probability with which the bounds must hold.
        mechanism: with correlated noise, a second run without noise shows whether each canary keeps to one group.
    """
    canaries = check_count("canaries", canaries, low=100)
    confidence = check_number("confidence", confidence, high=1.0)
    batch_size = round(canaries * check_number("sample_rate", sample_rate, high=1.0, closed=True))
    if batch_size == 0:
        raise SettingError(f"sample_rate={sample_rate:g} takes less than one canary a step. Raise either.")
    if noise_multiplier is not None:
        check_number("noise_multiplier", noise_multiplier)
    if wrap is not None and not callable(wrap):
        raise SettingError(f"wrap is {wrap!r}. Give a function from a model to that model, wrapped or moved.")

    with torch.random.fork_rng(devices=[]):
        model: nn.Module = Slots(canaries + 1)
    if wrap is not None and not isinstance(model := wrap(model), nn.Module):
        raise SettingError(f"wrap returned {model!r}. Return the model.")
    strategy = ParallelStrategy(model)
    members = _coins(strategy.ranks.share(new_secret(seed)), canaries)
    # The others go to a spare slot that is never read, so the dataset's size and the share of it that is
    # clipped say nothing of who is a member.
    dataset = TensorDataset(torch.from_numpy(np.where(members, np.arange(canaries), canaries)))

    def build(**settings: Any) -> PrivateTrainer:
        def loss_fn(model: Any, batch: list[Tensor]) -> Tensor:
            losses: Tensor = model(batch[0]) * (_OVERSIZE * trainer.max_norm)
            return losses

        settings |= {
            "batch_size": batch_size,
            "micro_batch_size": micro_batch_size,
            "method": method,
            "seed": seed,
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "delta=.* is at least")  # the canaries are nobody's data
            trainer = PrivateTrainer(model, _plain_descent(model, fused), dataset, loss_fn, **settings)
        return trainer

    budget = {"epsilon": epsilon, "delta": delta, "noise_multiplier": noise_multiplier}
    trainer = build(steps=check_count("steps", steps), clipping=clipping, mechanism=mechanism, **budget)
    sigma, used = trainer.noise_multiplier, trainer.mechanism or CorrelatedNoise()
    groups, decay = used.groups or 1, used.decay or 0.0
    claim = accounting.Phase(sigma, groups * batch_size / canaries, -(-steps // groups))
    observer = Observer(canaries, sigma, batch_size / canaries)
    kept = []
    for sums in _sums(trainer, strategy, canaries, batch_size):
        observer.see(sums)
        if trainer.mechanism:
            kept.append(sums)
    scores = observer.scores()
    kept_groups = True
    if trainer.mechanism:
        scale = sigma * math.sqrt(variance_factor(groups, decay))
        ratios = correlated.log_ratios(np.array(kept), scale, groups, decay, claim.sample_rate)
        scores[0] = ratios - np.median(ratios)
        # Noise would hide which steps a canary took, and with it a sampler that breaks the argument's premise.
        noiseless = build(steps=min(steps, 3 * groups), noise_multiplier=0.0, mechanism=used)
        kept_groups = correlated.keeps_groups(_sums(noiseless, strategy, canaries, batch_size), groups)
    tries = [guesses for score in scores for guesses in tally(score, members)]
    result = _judge(tries, claim, trainer.epsilon(), delta, confidence)
    return replace(result, passed=result.passed and kept_groups, kept_groups=kept_groups)


def _sums(
    trainer: PrivateTrainer, strategy: ParallelStrategy, canaries: int, batch_size: int
) -> Iterator[Floats]:
    """Each step's noised sum along each canary, in units of the clipping norm, as the weights show it."""
    _take_weights(strategy)
    for step in trainer:
        sums = Slots.project(*_take_weights(strategy))[:canaries] * (-batch_size / step.max_norm)
        # A run that learns nothing leaks nothing, and must not pass for that.
        if step.diagnostics.dropped or not np.isfinite(sums).all():
            raise HushgradError(
                "The canaries' gradients overflowed, so the audit would prove nothing. Use a wider dtype, or "
                "a smaller clipping norm."
            )
        yield sums


def _coins(secret: bytes, count: int) -> NDArray[np.bool_]:
    """Toss `count` fair coins, independent of the keys that the trainer derives from the same seed."""
    return np.frombuffer(hashlib.shake_256(b"canaries" + secret).digest(count), np.uint8) < 128


def _plain_descent(model: nn.Module, fused: bool) -> torch.optim.Optimizer:
    if fused:
        return FusedAdam(model.parameters(), lr=_HUGE, betas=(0.0, 0.0), eps=_HUGE)
    return torch.optim.SGD(model.parameters(), lr=1.0)


def _take_weights(strategy: ParallelStrategy) -> list[Tensor]:
    """The whole weights. They are then zeroed, so that the next ones are one step's update, unrounded."""
    found = []
    for parameter in strategy.parameters().values():
        found.append(whole(parameter, local(parameter)).to("cpu", copy=True))
        local(parameter).zero_()
    return found


def _judge(
    tries: list[bounds.Guesses], claim: accounting.Phase, claimed: float, delta: float, confidence: float
) -> Audit:
    # The best of many tests is reported, so they share the chance of a false alarm.
    level = (1 - confidence) / (2 * len(tries))
    lower = max(bounds.lower_bound(guesses, delta, level) for guesses in tries)
    noise = bounds.least_rejected_noise(tries, claim, delta, level)
    empirical = 0.0
    if noise < math.inf:
        empirical = accounting.epsilon([claim._replace(noise_multiplier=noise)], delta)
    passed = noise > claim.noise_multiplier and max(lower, empirical) <= claimed
    return Audit(passed, claimed, lower, empirical, delta, confidence)
