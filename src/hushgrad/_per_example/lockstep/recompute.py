"""Clipping that keeps no term beyond its layer: one backward pass measures the terms, and a second sums them.

Both go through the graph of one forward pass, so they meet the same batch and the same random draws.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hushgrad._kernels import products_for
from hushgrad._per_example.causes import Cause, Remedy
from hushgrad._per_example.factors.combining import combine
from hushgrad._per_example.factors.gradients import Clipper, in_float64, kinds_and_bytes
from hushgrad._per_example.factors.held import HeldSums
from hushgrad._per_example.factors.kinds import Factors, copied
from hushgrad._per_example.factors.norms import measure, safe_norms
from hushgrad._per_example.guards.buffers import restored_buffers
from hushgrad._per_example.guards.writes import Write
from hushgrad._per_example.lockstep.level import no_pass
from hushgrad._per_example.lockstep.passes import Pass, Runner
from hushgrad._per_example.tape import Tape, TrackedParameter
from hushgrad._torch.devices import upload, upload_numbers
from hushgrad._torch.precision import full_precision
from hushgrad._torch.private import without_dispatch_modes, without_torch_function
from hushgrad._torch.randomness import generator_rewinder

# The most passes that measure: to find the shared parameters, to find who needs float64, with that, and a spare.
_ROUNDS = 4
# Kernels with atomics do not repeat exactly. Norms that move by more than this share have another cause.
_REPEATS_WITHIN = 0.01
# One pass is enough if no group holds more than this share of the parameters, or more than one.
_SMALL_GROUP = 1 / 4
_DIFFERS = Cause("the backward pass gives other gradients when it is run again", Remedy.NO_RECOMPUTE)
_RAISED_AGAIN = "With recompute=True the backward pass runs twice, and only the first succeeded."


def recomputed(
    runner: Runner,
    tape: Tape,
    clipper: Clipper,
    uses: dict[str, int],
    start: Callable[[Tape], Callable[..., Pass]],
) -> Pass:
    """A pass whose tape holds weighted sums in place of terms. `start` gives `Runner.run` on a fresh batch."""
    run, rewind = start(tape), generator_rewinder(runner.strategy.device)
    for may_be_one_pass in (True, False):
        recomputation = Recomputation(runner, tape, clipper, uses, may_be_one_pass)
        with runner.strategy.between_blocks(recomputation.between_blocks):
            result = run(repeat=recomputation.run)
        if not recomputation.needs_two_passes:
            break
        tape.clear()
        run = start(tape := tape.blank())
        rewind()
    return result


class Recomputation:
    """One micro-batch's backward passes. All processes run as many, and leave the sums in `tape.summed`.

    `uses` has, for each parameter, the most terms that any pass has given it. A parameter's norm has cross terms, so
    its terms wait until that many have come. One that comes later spoils the pass, which is then run again.
    A term that waits is copied, as a backward function may write its result over the gradient that it was given.

    Under per-layer clipping a group can be weighed as soon as it is whole, so one pass both measures and sums. If that
    meets a late term or a doubtful norm, it sets `needs_two_passes`, and the caller must start from the forward pass.
    """

    def __init__(
        self, runner: Runner, tape: Tape, clipper: Clipper, uses: dict[str, int], may_be_one_pass: bool
    ) -> None:
        self._runner, self._tape, self._clipper, self._uses = runner, tape, clipper, uses
        self._sizes = Counter(clipper.groups.values())
        largest = max(self._sizes.values())
        self._is_one_pass = may_be_one_pass and largest <= max(1, _SMALL_GROUP * self._sizes.total())
        self.needs_two_passes = False
        self._scatterer = runner.strategy.scatterer()
        self._sums: HeldSums | None = None  # during a pass that sums
        self._seen: Counter[str] = Counter()
        self._take: Callable[[str, Sequence[Factors]], None] = self._measure
        self._kept: dict[str, tuple[str, int]] = {}
        self._in_float64: list[int] = []  # the examples whose norms would be lost to rounding
        self._ceilings: dict[str, Tensor] = {}  # [batch]: the most that each parameter's squared norm can be
        self._waiting: dict[int, dict[str, Sequence[Factors]]] = defaultdict(
            dict
        )  # for the rest of their group
        self._writes: dict[str, Write] = {}
        self._has_run = False
        tape.sink = self._receive

    def run(self, losses: Tensor, backpropagate: Callable[[bool], None]) -> None:
        """`backpropagate` is told whether to keep the graph."""
        tape, ranks, groups = self._tape, self._runner.strategy.peers, len(self._clipper.resolutions)
        self._backpropagate, self._rewind = backpropagate, generator_rewinder(losses.device)
        with self._aside():
            self._losses = losses.detach().double()
            self._resolutions = upload_numbers(self._clipper.resolutions, losses.device)
        for _ in range(_ROUNDS):
            with self._aside():
                self._measured = self._losses.new_zeros(groups, 3, tape.batch)
            self._ceilings.clear()
            sums = self._pass(self._measure, sums=self._is_one_pass)
            if ranks.any(tape.failure is not None):
                return
            with self._aside():
                is_settled = self._settle()
            if not ranks.any(not is_settled):
                break
            if self._is_one_pass:
                self.needs_two_passes = True
                return
        else:
            tape.failure = _DIFFERS
            return
        sums = sums or self._summing_pass()
        sums.summary, sums.kept, tape.summed = self._summary, self._kept, sums
        for write in self._writes.values():
            write.apply()

    def between_blocks(self) -> None:
        """All processes come here at the same places of a backward pass, and send off the sums that they have."""
        if self._sums is not None and self._scatterer:
            with self._aside():
                self._scatterer.advance(self._sums)

    def _pass(self, take: Callable[[str, Sequence[Factors]], None], *, sums: bool) -> HeldSums | None:
        """Hand each parameter's terms to `take`. A recomputed forward pass finds the same buffers each time.

        A pass that `sums` is the last, and frees the graph as it goes.
        """
        self._take, self._sums, self._seen, self._writes = take, HeldSums() if sums else None, Counter(), {}
        self._rewind()
        with restored_buffers(self._runner.watched_modules(), self._writes):
            try:
                self._backpropagate(not sums)
            except (RuntimeError, AttributeError) as error:
                if self._has_run and not isinstance(error, torch.OutOfMemoryError):
                    error.add_note(f"{_RAISED_AGAIN} {Remedy.NO_RECOMPUTE}")
                raise
        self._has_run = True
        with self._aside():
            for tracked in self._tape.tracked.values():
                self._release(tracked)
            for group in list(self._waiting):
                self._add_group(group)
            if self._sums is not None and self._scatterer:
                self._scatterer.finish(self._sums)
        made, self._sums = self._sums, None
        return made

    def _receive(self, tracked: TrackedParameter) -> None:
        self._seen[name := tracked.parameters[0]] += 1
        if self._seen[name] > self._uses.get(name, 1):
            tracked.take()
        elif self._seen[name] == self._uses.get(name, 1):
            with self._aside():
                self._release(tracked)
        else:
            with self._aside():
                tracked.copy_latest()

    def _release(self, tracked: TrackedParameter) -> None:
        if (terms := tracked.take()) and not self._tape.failure:
            self._take(tracked.parameters[0], combine(terms, self._tape.form))

    def _late_uses(self) -> dict[str, int]:
        return {name: count for name, count in self._seen.items() if count > self._uses.get(name, 1)}

    def _measured_now(self, terms: Sequence[Factors]) -> Tensor:
        """The rows of `measure`, [3, batch]."""
        products = products_for(terms[0].tensors[0].device)
        measured = measure([terms], products)
        for index in self._in_float64:
            measured[:, index] = measure([in_float64(terms, index)], products)[:, 0]
        return measured.to(self._losses.device)

    def _measure(self, name: str, terms: Sequence[Factors]) -> None:
        group = self._clipper.groups[name]
        if self._sums is not None and len(self._waiting[group]) + 1 < self._sizes[group]:
            terms = [copied(term) for term in terms]
        measured = self._measured_now(terms)
        self._measured[group] += measured
        self._ceilings[name], self._kept[name] = _ceiling(measured), kinds_and_bytes(terms)
        if self._sums is not None:
            self._waiting[group][name] = terms
            if len(self._waiting[group]) == self._sizes[group]:
                self._add_group(group)

    def _add_group(self, group: int) -> None:
        """Its norms are taken on trust. If `_settle` then doubts one, all of this pass's sums are dropped."""
        clip_factors = self._clipper.clip_factors_for(safe_norms(self._measured, self._resolutions)[0])[group]
        clip_factors = clip_factors.where(self._losses.isfinite(), 0)
        for name, terms in self._waiting.pop(group).items():
            self._add(name, terms, clip_factors)

    def _settle(self) -> bool:
        """Find the clip factors, for which the host waits. False if the terms must be measured again."""
        if late := self._late_uses():
            self._uses |= late
            return False
        norms, trusted = safe_norms(self._measured, self._resolutions)
        fetched = torch.cat([norms, self._losses[None], trusted[None]]).cpu()
        norms, counts = fetched[:-2], fetched[-2].isfinite()
        doubtful = (counts & (fetched[-1] == 0)).nonzero()[:, 0].tolist()
        if new := [index for index in doubtful if index not in self._in_float64]:
            self._in_float64 += new
            return False
        counts &= norms.isfinite().all(0)
        norms[:, ~counts] = torch.nan
        self._summary = fetched[:-1]
        self._clip_factors = upload(
            self._clipper.clip_factors_for(norms).where(counts, 0), self._losses.device
        )
        return True

    def _summing_pass(self) -> HeldSums:
        with self._aside():
            self._moved = torch.zeros_like(self._losses)  # the squared distance between the two passes' norms
        sums = self._pass(self._add_again, sums=True)
        assert sums is not None
        with self._aside():
            moved = (
                sum(self._ceilings.values(), self._moved).sqrt().cpu()
            )  # with those that have not come again
            norms = self._summary[:-1].norm(dim=0).clamp(min=min(self._clipper.resolutions))
            if self._late_uses() or not ((moved <= _REPEATS_WITHIN * norms) | norms.isnan()).all():
                self._tape.failure = self._tape.failure or _DIFFERS
        return sums

    def _add_again(self, name: str, terms: Sequence[Factors]) -> None:
        """No parameter may add more than it was measured at, so that no example's whole gradient passes the bound."""
        now = _ceiling(self._measured_now(terms))
        before = self._ceilings.pop(name) if name in self._ceilings else torch.zeros_like(now)
        self._moved += (now.sqrt() - before.sqrt()).square()
        # One that has more than doubled is left out, as a tiny weight could round up.
        trim = (before / now).sqrt().where(now > before, 1).where(now <= 4 * before, 0)
        self._add(name, terms, self._clip_factors[self._clipper.groups[name]] * trim)

    def _add(self, name: str, terms: Sequence[Factors], clip_factors: Tensor) -> None:
        assert self._sums is not None
        clip_factors = clip_factors.to(terms[0].tensors[0].device, copy=True)
        alone = [
            (term, clip_factors[index, None].clone())
            for index in self._in_float64
            for term in in_float64(terms, index)
        ]
        for index in self._in_float64:
            clip_factors[index] = 0
        parameter = self._tape.parameters[name]
        whole = self._runner.strategy.is_under_fsdp(name, parameter)
        self._sums.add(name, parameter, [*((term, clip_factors) for term in terms), *alone], whole)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The library's own arithmetic, in the midst of a pass whose checks must not take it for the model's."""
        with (
            no_pass(),
            without_dispatch_modes(),
            without_torch_function(),
            full_precision(self._runner.strategy.device),
        ):
            yield


def _ceiling(measured: Tensor) -> Tensor:
    """A squared norm with the bound on its error."""
    return (measured[0] + measured[1]).clamp_(min=0)
