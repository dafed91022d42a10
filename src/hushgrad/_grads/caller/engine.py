"""The forward half of a private call: on the fast path where the examples are proved apart, else one at a time."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hushgrad._errors import HushgradError
from hushgrad._grads.caller.calls import Call, owners_of
from hushgrad._grads.caller.following import Findings
from hushgrad._grads.caller.inputs import IndivisibleError, InputReader, Inputs
from hushgrad._grads.caller.losses import BuiltInLosses
from hushgrad._grads.caller.outputs import Places, find_places, tensors_in, with_idle, with_padding
from hushgrad._grads.caller.stand_in import mark_inputs, stand_in_losses
from hushgrad._grads.checks.fixed_randomness import probing
from hushgrad._grads.engine import ProvingEngine
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.proof.owners import UNEVEN, is_within, total
from hushgrad._grads.proof.sites import mixing
from hushgrad._grads.recording.passes import ModelLayout, PassRunner
from hushgrad._grads.recording.split_pass import SplitPass
from hushgrad._grads.recording.tape import Tape, is_tracked
from hushgrad._trees import Path


def _collate(items: Sequence[tuple[Inputs, int]]) -> Inputs:
    return items[0][0].rows([index for _, index in items])


class CallerEngine:
    """Runs the model's calls. `reduction` is how the caller's loss combines the examples: "mean" or "sum"."""

    def __init__(
        self, layout: ModelLayout, model: Callable[..., Any], batch_first: bool, reduction: str
    ) -> None:
        self.layout, self._model = layout, model
        self.batch_first, self.reduction = batch_first, reduction
        self._places: dict[Hashable, Places] = {}
        self._settled: set[Hashable] = set()
        # For each folding, the state of the fast path and the batch's size at its latest proof.
        self._foldings: dict[Hashable, tuple[object, int]] = {}
        self._changes_inputs = False  # whether the model writes to its arguments
        self.reader = InputReader(batch_first)
        self.findings = Findings()
        self.mixed: set[Path] = set()  # the outputs that hold values of the whole batch, and have no gradient
        self._losses = BuiltInLosses()
        self._runner = PassRunner(layout, self._probe_losses, _collate, mark=mark_inputs)
        self.engine = ProvingEngine(self._runner)

    def record(self, inputs: Inputs, largest_size: int) -> tuple[Call, Places | None]:
        """Run the model. Where no process has more than one example, nothing has to be found."""
        if largest_size == 1:
            self._check_roads_first(inputs)
            return Call(inputs, [self._alone(inputs)], [], alone=True), None
        try:
            return self._record(inputs, largest_size)
        except IndivisibleError:
            # Among several processes, a second try would not be matched by the others.
            for other in inputs.other_readings() if self.layout.ranks.size == 1 else ():
                with suppress(IndivisibleError):
                    return self._record(other, largest_size)
            raise

    def check_roads(self, calls: Sequence[Call]) -> None:
        """Once the step has begun, and before anything is added to it."""
        self.engine.fast_path.doubts |= self.findings.doubts
        self.engine.count_batch()
        for call in calls:
            for row, one in enumerate(call.passes):
                suspects = [(call.inputs, row if row < call.inputs.size else 0)] if call.alone else []
                self.engine.roads.note(one.calls, one.writes, suspects)
            with self._losses:
                self.engine.check_roads(call.inputs)

    def _check_roads_first(self, inputs: Inputs) -> None:
        """So that a refusal leaves nothing of the first batch in the model."""
        if not self.engine.roads.is_checked:
            with self._losses:
                self.engine.check_roads(inputs)

    def _record(self, inputs: Inputs, largest_size: int) -> tuple[Call, Places]:
        ranks, signature = self.layout.ranks, inputs.signature
        if ranks.any(signature not in self._settled):
            self._find_places(inputs)
        self._check_roads_first(inputs)
        # Entered first, this mode leaves the pass's own to see the model's calls as they are made.
        has_loss = any(place and place.reduction for place in self._places[signature].values())
        shared: set[Path] = set()
        given, inputs = inputs, inputs.copy() if self._changes_inputs else inputs
        with self._losses if has_loss else nullcontext():
            whole = self._on_fast_path(inputs, largest_size, partial(self._together, given, inputs, shared))
        if whole is None and self.engine.given_up and inputs.undivided():
            raise inputs.indivisible(f"The examples must run one at a time, as {self.engine.fallback_reason}")
        rows = [row if row < inputs.size else 0 for row in range(largest_size)]
        passes = [whole] if whole else [self._alone(inputs.rows([row])) for row in rows]
        found = tensors_in(passes[0].output)
        if ranks.any(not found.keys() <= self._places[signature].keys()):
            self._find_places(inputs)
        places = self._places[signature]
        if all(
            place.sure for path, value in found.items() if value.requires_grad and (place := places.get(path))
        ):
            self._settled.add(signature)
        return Call(inputs, passes, [], whole is None, shared if whole else ()), places

    def _on_fast_path(
        self, inputs: Inputs, largest_size: int, run: Callable[[Tape, bool], SplitPass]
    ) -> SplitPass | None:
        """A route is the same whichever way the views lie, so one folding's proof must not serve for another.

        Nor does a proof outlast a probe of another folding, which may find the examples in other rows.
        """
        path, folding = self.engine.fast_path, inputs.folding
        state, size = self._foldings.setdefault(folding, (None, 0))
        is_proved = inputs.size == 1 or (state == (path, path.probes) and inputs.size <= size)
        if self.layout.ranks.any(len(self._foldings) > 1 and not is_proved):
            path.forget_proofs()
        whole = self.engine.on_fast_path(inputs, largest_size, run)
        if whole and whole.flow:
            self._foldings[folding] = (path, path.probes), inputs.size
        return whole

    def _find_places(self, inputs: Inputs) -> None:
        pair, ranks = inputs.varied(2), self.layout.ranks

        def output_for(part: Inputs) -> Any:
            forward = torch.no_grad()(partial(self._run, part, apart=False))
            versions = part.versions()
            output = SplitPass(self._runner, Tape(1, "auto", {}), forward, intercept=False).output
            self._changes_inputs |= part.versions() != versions
            return output

        with ExitStack() as stack, probing(self.layout.module), self._losses, warnings.catch_warnings():
            stack.callback(self._runner.python_state().restore)
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            once, twice = (output_for(inputs.rows(rows, ())) for rows in (pair, pair * 2))
            usual = (1, None) if self.batch_first else (None, 1)
            places = find_places(once, twice, [*inputs.outer_sizes, *usual], self.reduction)
            if ranks.any(any(place and place.reduction for place in places.values())):
                places = with_idle(places, once, [output_for(inputs.rows([row])) for row in pair])
            waiting = list(enumerate(inputs.groups))
            while ranks.any(bool(waiting)):
                group, lengths = waiting.pop() if waiting else (0, None)
                part = inputs.rows([lengths.own.index(min(lengths.own))] * 2 if lengths else pair, [group])
                short = output_for(part)
                if lengths:
                    places = with_padding(places, once, short, group, lengths, part.groups[group])
        self._places[inputs.signature] = places

    def _alone(self, inputs: Inputs) -> SplitPass:
        with self._losses:
            forward = partial(self._run, inputs, apart=False)
            return SplitPass(self._runner, Tape(1, "auto", {}), forward, intercept=False)

    def _together(
        self, inputs: Inputs, kept: Inputs, shared: set[Path], tape: Tape, follows: bool
    ) -> SplitPass:
        """`kept` has the values that the arguments had before an earlier attempt."""
        if kept is not inputs:
            inputs.restore(kept)

        def forward() -> Any:
            output = self._run(inputs, apart=True)
            shared.update(path for path, value in tensors_in(output).items() if is_tracked(value))
            return output

        flow = self._runner.flow_over(inputs, inputs.size, inputs.all_items) if follows else None
        result = SplitPass(self._runner, tape, forward, flow=flow)
        if flow:
            self._check_outputs(inputs, result, flow)
        return result

    def _check_outputs(self, inputs: Inputs, result: SplitPass, flow: Flow) -> None:
        """Each row must be its own example's. Of a scalar, the probe has followed the gradient instead."""
        places = self._places[inputs.signature]
        for path, value in tensors_in(result.output).items():
            owners, place = flow.owners(value), places.get(path)
            is_apart = is_within(owners, owners_of(value.shape, place, replace(inputs, order=None)))
            if not (is_apart or (place and value.requires_grad)):
                self.mixed.add(path)
            elif not is_apart and (value.dim() or total(owners) & UNEVEN):
                result.tape.failure = result.tape.failure or mixing(flow, value)

    def _run(self, inputs: Inputs, *, apart: bool) -> Any:
        args, kwargs = inputs.tree
        try:
            return self._losses.run(lambda: self._model(*args, **kwargs), inputs.size, apart=apart)
        except (RuntimeError, ValueError, IndexError, AssertionError, HushgradError) as error:
            if inputs.origin is None or isinstance(error, torch.OutOfMemoryError):
                raise
            failure = error
        if self.layout.ranks.size == 1:
            with torch.no_grad():  # a fault that has nothing to do with the dividing is raised as it is
                self._run(inputs.origin, apart=False)
        elif isinstance(failure, HushgradError):
            raise failure
        raise inputs.indivisible(f"The model failed on a part of its batch ({failure})") from failure

    def _probe_losses(self, inputs: Inputs) -> Tensor:
        output = self._run(inputs, apart=True)
        return stand_in_losses(output, inputs, self._places.get(inputs.signature), self.layout.device)
