"""The runs behind `verify`."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._core.errors import FallbackWarning, SettingError
from hushgrad._data import Collate, MicroBatches, MicroBatchLoader, Reader
from hushgrad._distributed import ParallelStrategy
from hushgrad._optim import PendingNoise, Update
from hushgrad._per_example import (
    Engine,
    ExampleGradients,
    Method,
    Runner,
    probing,
    tolerances,
)
from hushgrad._privacy.clipping import FixedClipping
from hushgrad._privacy.mechanisms import PoissonDPSGD
from hushgrad._tools.verify.noise import measured_noise
from hushgrad._tools.verify.result import ParameterCheck, Verification
from hushgrad._torch.shards import whole
from hushgrad._training import Step, deferred_signals

# A gradient that is zero but for rounding is held against this share of the clipping norm.
_FLOOR = 0.01
# Each dtype, with a tolerance that only a narrower one gets more than.
_WIDER = (torch.float32, 1e-2), (torch.float64, 1e-6)


@deferred_signals(breakable=True)
def verify(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    examples: Iterable[Any],
    *,
    collate_fn: Collate | None = None,
    method: Method = "auto",
    recompute: bool = False,
) -> Verification:
    """Clip and sum `examples` by the private step, and compare with plain autograd on one at a time.

    It also draws the step's noise, and measures its size.
    Give three or more unlike dataset items; about eight is enough. C is put at their median norm, so
    that some are clipped and some not. Dropout is off, and no weight, gradient or random stream changes.
    A deep network can round a batch and a single example too differently to compare them, so what differs is
    compared again in a wider dtype.
    With `recompute`, it checks that form of the step.
    What a step would refuse is raised here too. The result is NOT PRIVATE: use public or made-up examples.
    On several ranks, all call it with the same examples.
    """
    items = list(examples)
    if len(items) < 3:
        raise SettingError(f"verify was given {len(items)} examples. Give at least 3 items of the dataset.")
    strategy = ParallelStrategy(model)
    loader = MicroBatchLoader(Reader(items, collate_fn), strategy, len(items), None, 0)
    runner = Runner(strategy, lambda batch: loss_fn(model, batch), loss_fn, recompute)
    held = {parameter: parameter.grad for parameter in strategy.parameters().values()}
    try:
        result = _compared(_Run(strategy, loader, runner, method), None)
        for wide, finest in _WIDER:
            if not result.exact and result.tolerance > finest:
                state = runner.python_state()
                with contextlib.suppress(RuntimeError, TypeError):  # an operator that insists on its dtype
                    result = _compared(_Run(strategy, loader, runner, method), wide)
                state.restore()  # a cache must not stay wide
        return result
    finally:
        for parameter, earlier in held.items():
            parameter.grad = earlier


def _compared(run: "_Run", wide: torch.dtype | None) -> Verification:
    strategy, engine = run.step.strategy, run.engine
    with (
        strategy.ranks.together(),
        warnings.catch_warnings(),
        probing(strategy.module, wide) as randomness,
    ):
        warnings.simplefilter("ignore", FallbackWarning)
        run.step.prepare()
        examples = run.loader.all_items()
        norms = {index: _length(gradients.values()) for index, gradients in run.alone(examples)}
        usable = {index: norm for index, norm in norms.items() if 0 < norm < math.inf}
        clipping_norm = run.step.clipping_norm = float(np.median([*usable.values()])) if usable else 1.0
        found = run.clipped_sum(examples)
        cause = engine.cause
        kept = dict(run.kept)
        # The reference shares no clipping, norm or sum with the step.
        expected = {name: torch.zeros_like(total) for name, total in found.items()}
        for index, gradients in run.alone(examples):
            if index in usable:
                for name, gradient in gradients.items():
                    expected[name].add_(
                        gradient.view_as(expected[name]), alpha=min(1.0, clipping_norm / usable[index])
                    )
        without = run.clipped_sum(_without(examples, max(usable, key=usable.__getitem__, default=0)))
        shift = _length(found[name] - without.pop(name) for name in found) / clipping_norm

    checks = {}
    for name, wanted in expected.items():
        error = _length([found[name] - wanted]) / max(_length([wanted]), _FLOOR * clipping_norm)
        how, size = kept.get(name, ("unused", 0))
        checks[name] = ParameterCheck("loop" if cause and name in kept else how, error, size)
    reason, remedy = (cause.text, cause.remedy.value) if cause else (None, None)
    return Verification(
        checks,
        shift,
        tolerances(randomness)[1],
        reason,
        remedy,
        () if cause else tuple(engine.tested),
        run.size,
        measured_noise(run.noises, clipping_norm / run.size),
        engine.is_as_written is not False,
    )


class _Run(Update):
    """A step at σ = 1, whose update only keeps the sums and their noise apart; and the same examples one at a time."""

    def __init__(
        self, strategy: ParallelStrategy, loader: MicroBatchLoader, runner: Runner, method: Method
    ) -> None:
        super().__init__()
        update: Update = self
        if strategy.sharded_tables:
            from hushgrad._embeddings.tables import TableUpdate

            update = TableUpdate(self, strategy)
        self.loader = loader
        self.size = len(loader.reader.dataset)
        self._loop, self.engine = Engine(runner, "loop"), Engine(runner, method)
        self.step = Step(
            strategy, self.engine, update, PoissonDPSGD(self.size, self.size, 1.0), FixedClipping(1.0), None
        )
        # Each parameter's method, and the bytes of its gradient factors.
        self.kept: dict[str, tuple[str, int]] = {}

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        self.noises = {(total.device, total.dtype): noise for total, noise in pending.values()}
        self._sums = {
            parameter: whole(parameter, total.to_dense()) for parameter, (total, _) in pending.items()
        }

    def clipped_sum(self, examples: MicroBatches) -> dict[str, Tensor]:
        """Return the step's clipped sum. Every rank runs the examples, and those of the first count."""
        step, total = self.step, self.step.begin()
        counts = step.strategy.ranks.rank == 0
        clipper = total.clipper if counts else total.clipper._replace(clip_factors_for=torch.zeros_like)
        for micro_batch in self.engine.gradients([examples], self.loader.survey, clipper):
            self.kept |= micro_batch.gradients.summary()
            with torch.no_grad():
                micro_batch = micro_batch._replace(real=counts and micro_batch.real)
                total.add(total.clip(micro_batch), micro_batch)
        self.engine.begin_step()  # which forgets the passes' writes
        with torch.no_grad():
            step.release(total)
        return {
            name: self._sums.pop(total.parameters[name]).to(step.strategy.device) for name in total.groups
        }

    def alone(self, examples: MicroBatches) -> Iterator[tuple[int, Mapping[str, Tensor]]]:
        """Each example's index, and its flat gradients from plain autograd; NaN if its loss is not finite."""
        self._loop.begin_step()
        for micro_batch in self._loop.gradients([examples], self.loader.survey):
            yield micro_batch.indices[0], _flat(micro_batch.gradients)


def _without(examples: MicroBatches, index: int) -> MicroBatches:
    buckets = [bucket.without(index) for bucket in examples.buckets]
    return examples._replace(buckets=[bucket for bucket in buckets if len(bucket.padded)])


def _flat(gradients: ExampleGradients) -> dict[str, Tensor]:
    spoilt = 0 * float(gradients.losses)
    return {name: factors.dense().values[0] + spoilt for name, [factors] in gradients.terms.items()}


def _length(parts: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))
