"""The runs behind `verify`."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._clipping import FixedClipping
from hushgrad._data import Collate, MicroBatch, MicroBatchLoader, Reader
from hushgrad._errors import FallbackWarning, SettingError
from hushgrad._grads import (
    Engine,
    ExampleGradients,
    Method,
    PassRunner,
    Tape,
    one_loss_each,
    probing,
    tolerances,
)
from hushgrad._layout import Layout
from hushgrad._mechanisms import PoissonDPSGD
from hushgrad._optim import PendingNoise, Update
from hushgrad._shards import whole
from hushgrad._training import Step, deferred_signals
from hushgrad._verify.noise import measured_noise
from hushgrad._verify.result import ParameterCheck, Verification

# A gradient that is zero but for rounding is held against this share of the bound.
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
    Give three or more unlike dataset items; about eight is enough. The bound is put at their median norm, so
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
    layout = Layout(model)
    loader = MicroBatchLoader(Reader(items, collate_fn), layout, None, 0, method == "loop")
    runner = PassRunner(
        layout, lambda batch: loss_fn(model, batch), loader.collate, loss_fn, recompute=recompute
    )
    held = {parameter: parameter.grad for parameter in layout.parameters().values()}
    try:
        result = _compared(_Run(layout, loader, runner, method), None)
        for wide, finest in _WIDER:
            if not result.exact and result.tolerance > finest:
                state = runner.python_state()
                with contextlib.suppress(RuntimeError, TypeError):  # an operator that insists on its dtype
                    result = _compared(_Run(layout, loader, runner, method), wide)
                state.restore()  # a cache must not stay wide
        return result
    finally:
        for parameter, earlier in held.items():
            parameter.grad = earlier


def _compared(run: "_Run", wide: torch.dtype | None) -> Verification:
    layout, engine, everyone = run.step.layout, run.step.engine, np.arange(run.size)
    with layout.ranks.together(), warnings.catch_warnings(), probing(layout.module, wide) as randomness:
        warnings.simplefilter("ignore", FallbackWarning)
        run.step.prepare()
        norms = np.array([_length(own.values()) for own in run.alone(everyone)])
        usable = np.nan_to_num(norms, posinf=0)
        bound = run.step.bound = float(np.median(usable[usable > 0])) if usable.any() else 1.0
        batch = run.loader.given(everyone)
        found, cause, kept = run.clipped_sum(batch, randomness.rewind), engine.latest_cause, dict(run.kept)
        # Draws from NumPy or Python cannot be held constant, so the reference must meet the batch's own.
        by_chance, largest = layout.ranks.any(randomness.left_to_chance), usable.argmax()
        randomness.rewind()
        reference = run.within(batch, randomness.rewind) if by_chance and not cause else run.alone(everyone)
        # The reference shares no clipping, norm or sum with the step.
        expected = {name: torch.zeros_like(total) for name, total in found.items()}
        without = {name: torch.zeros_like(total) for name, total in found.items() if by_chance}
        for index, gradients in enumerate(reference):
            norm = _length(gradients.values())
            for name, gradient in gradients.items() if 0 < norm < math.inf else ():
                for sums in (expected, without)[: 1 + (by_chance and index != largest)]:
                    sums[name].add_(gradient.view_as(sums[name]), alpha=min(1.0, bound / norm))
        without = without or run.clipped_sum(
            run.loader.given(np.delete(everyone, largest)), randomness.rewind
        )
        shift = _length(found[name] - without.pop(name) for name in found) / bound

    checks = {}
    for name, wanted in expected.items():
        error = _length([found[name] - wanted]) / max(_length([wanted]), _FLOOR * bound)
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
        measured_noise(run.noises, bound / run.size),
    )


class _Run(Update):
    """A step at σ = 1, whose update only keeps the sums and their noise apart; and the same examples one at a time."""

    def __init__(self, layout: Layout, loader: MicroBatchLoader, runner: PassRunner, method: Method) -> None:
        super().__init__()
        update: Update = self
        if layout.sharded_tables:
            from hushgrad._tables import TableUpdate

            update = TableUpdate(self, layout)
        self.loader, self._runner = loader, runner
        self._loop, self.size = Engine(runner, "loop"), len(loader.reader.dataset)
        engine = Engine(runner, method, loader.reader.has_fixed_shapes)
        self.step = Step(
            layout, engine, update, PoissonDPSGD(self.size, self.size, 1.0), FixedClipping(1.0), None
        )
        self.kept: dict[str, tuple[str, int]] = {}  # each parameter's method, and the bytes of its records

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        self.noises = {(total.device, total.dtype): noise for total, noise in pending.values()}
        self._sums = {
            parameter: whole(parameter, total.to_dense()) for parameter, (total, _) in pending.items()
        }

    def clipped_sum(self, batch: MicroBatch, rewind: Callable[[], None]) -> dict[str, Tensor]:
        """Every rank runs the examples, and those of the first count."""
        step, total = self.step, self.step.begin()
        counts = step.layout.ranks.rank == 0
        weighing = total.weighing if counts else total.weighing._replace(weigh=torch.zeros_like)
        for part in step.engine.gradients(_Repeatable(**vars(batch), restart=rewind), True, weighing):
            self.kept |= part.gradients.summary()
            step.add(total, part._replace(real=counts))
        step.engine.roads.begin_step()  # which forgets the passes' writes
        step.finish(total)
        return {name: self._sums.pop(total.parameters[name]).to(step.layout.device) for name in total.groups}

    def alone(self, indices: Any) -> Iterator[Mapping[str, Tensor]]:
        """Each example's flat gradients from plain autograd; NaN if its loss is not finite."""
        for gradients, _, _ in self._loop.gradients(self.loader.given(indices, True), last=True):
            yield _flat(gradients)

    def within(self, batch: MicroBatch, rewind: Callable[[], None]) -> Iterator[Mapping[str, Tensor]]:
        """As `alone`, from each example's loss in the whole batch."""
        for index in range(batch.size):

            def loss_of(whole: Any, index: int = index) -> Tensor:
                return one_loss_each(self._runner.losses_of(whole), batch.size)[index]

            rewind()
            runner, tape = replace(self._runner, losses_of=loss_of), Tape(1, "auto", {})
            yield _flat(runner.run(copy.deepcopy(batch.batch), tape, intercept=False).gradients())


@dataclass(frozen=True, kw_only=True)
class _Repeatable(MicroBatch):
    """Each pass over it meets the same random draws."""

    restart: Callable[[], None]

    def rewind(self) -> None:
        self.restart()


def _flat(gradients: ExampleGradients) -> dict[str, Tensor]:
    spoilt = 0 * float(gradients.losses)
    return {name: own.dense().values[0] + spoilt for name, [own] in gradients.records.items()}


def _length(parts: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))
