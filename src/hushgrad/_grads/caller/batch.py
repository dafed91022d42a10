"""One batch, from the model's calls on it to its examples' gradients."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from hushgrad._errors import HushgradError
from hushgrad._grads.caller.calls import Call, Cut
from hushgrad._grads.caller.detaching import detached_outputs
from hushgrad._grads.caller.engine import CallerEngine
from hushgrad._grads.caller.following import follower_of
from hushgrad._grads.caller.loss_side import LossSide
from hushgrad._grads.caller.outputs import sealed_in, tensors_in
from hushgrad._grads.caller.padding import Arrangement, groups_in
from hushgrad._grads.caller.sources import folded_alone, follow_batch, follow_unchecked, traced_back
from hushgrad._grads.recording.split_pass import SplitPass
from hushgrad._grads.records.gradients import ExampleGradients, Part
from hushgrad._grads.records.kinds import Record
from hushgrad._torch_private import without_interception


class CallerBatch:
    """`size` examples on this process, or one row of filler if that is 0. No process has more than `largest_size`."""

    def __init__(
        self, engine: CallerEngine, size: int, largest_size: int, batch: Any, arrangement: Arrangement
    ) -> None:
        self._engine, self._size, self._largest_size = engine, size, largest_size
        self.calls: list[Call] = []
        self._groups, numbers = groups_in(arrangement)
        is_padded = any(own.shown > 2 for own in self._groups)  # by more than a shift cuts off
        self.side = LossSide(max(1, size), engine.reduction, engine.findings, is_padded)
        # What a batch with little padding has not shown, it must not vouch for.
        self.side.extend_route(*numbers.items(), *(own.shown for own in self._groups))
        # A single example is followed only to tell several rows of its own from those of another batch.
        self._waiting = [(batch, arrangement)] if size > 1 or engine.reader.may_meet_folds else []

    def follow(self, watches: bool = False) -> None:
        """Follow the batch's tensors from now on. One that is read for evaluation is spared that."""
        while self._waiting:
            follow_batch(self.side, *self._waiting.pop())
            if watches:
                self.side.watch()

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model, and return its result with each tensor cut off from it."""
        side = self.side
        if self._waiting:
            side.findings.doubts["what the program did with a batch before it turned to training"] = None
            self.follow()
        with without_interception(), side.watcher.paused():
            inputs = self._engine.reader.read(args, kwargs, side.size)
            if isinstance(inputs, str):
                raise HushgradError(f"The model {inputs}.")
            if side.size > 1:
                inputs = traced_back(side, inputs, self._groups)
            else:
                inputs = folded_alone(side, inputs, int(not self._engine.batch_first))
            inputs = self._engine.reader.settled(inputs)
        if self.calls and inputs.order != self.calls[0].inputs.order:
            raise HushgradError(
                "The model was given the examples in another order than in its first call on this batch, so one "
                "row's gradient would hold two examples. Keep one order, and put rows that must be compared into "
                "one item of the dataset."
            )
        with side.suspended():
            call, places = self._engine.record(inputs, self._largest_size)
        self.calls.append(call)
        side.extend_route(call.alone, *self._engine.mixed)
        with side.watcher.paused():
            return detached_outputs(call, places, self._engine.mixed, side)

    def ordinary(self, forward: Callable[[], Any], arguments: Any) -> Any:
        """A call of the model that is not private. Its outputs for the batch are data, which may serve as targets."""
        side = self.side
        with side.suspended():
            output = forward()
        if side.size > 1 and follower_of(*tensors_in(arguments).values()):
            follow_unchecked(
                side, tensors_in(arguments).values(), tensors_in(output).values(), self._engine.batch_first
            )
        return output

    def check(self) -> None:
        """Refuse unless the gradients came from the loss to the cuts, and went nowhere else."""
        self.side.stop_watching()
        if self.side.refusal:
            raise HushgradError(self.side.refusal)
        for cut in filter(Cut.reads_padding, self.side.cuts):
            raise HushgradError(
                f"The loss depends on the model's {cut.name} at padded positions, whose number follows the batch's "
                "longest example. Mask them (pad labels with ignore_index, and after padding on the left ignore the "
                "first token's too), take each example's own last position, or pad every item to one fixed length."
            )
        parameters = self._engine.layout.parameters()
        if self.calls and (escaped := [name for name, p in parameters.items() if p.grad is not None]):
            self._refuse_sealed()
            raise HushgradError(
                f"Parameter {escaped[0]!r} got a gradient that cannot be clipped: the loss uses it, a part of the "
                "model or an ordinary call, outside the private call of the module. Move that into forward(), and give "
                "a penalty on the weights to the optimizer as weight_decay. PrivateTrainer runs any such term."
            )
        if not self.calls:
            raise HushgradError(
                "The private module was not called on this batch. Call the module that make_private returned, in "
                "training mode, with gradients and hooks enabled."
            )
        if not self.side.has_gradients:
            self._refuse_sealed()
            raise HushgradError(
                "No gradient has reached the model's outputs. Call loss.backward() before optimizer.step(), and "
                "zero_grad() before both or after both."
            )

    def _refuse_sealed(self) -> None:
        for call in self.calls:
            if sealed := sealed_in(call.passes[0].output):
                raise HushgradError(sealed)

    def gradients(self, last: bool) -> Iterator[Part]:
        """Run the model's backward pass for every call. `last` is whether this batch ends a logical one."""
        size, device = self.side.size, self._engine.layout.device
        self.side.release()
        self._engine.check_roads(self.calls)
        for cut in self.side.cuts:
            if self._engine.reduction == "mean" and cut.leaf.grad is not None:
                cut.leaf.grad.mul_(size)
        whole: dict[str, list[Record]] = defaultdict(list)
        self._take((one for call in self.calls for one in call.passes), whole)
        together, alone = [c for c in self.calls if not c.alone], [c for c in self.calls if c.alone]
        for call in reversed(together):
            call.backward(0, size)
        self._take((call.passes[0] for call in together), whole)
        if not alone:
            gradients = ExampleGradients(torch.zeros(size, device=device), whole, "auto")
            whole.clear()
            yield Part(gradients, self._size > 0, last)
            return
        for index in range(self._largest_size):
            own: dict[str, list[Record]] = defaultdict(list)
            own |= {name: [record.example(index % size) for record in kept] for name, kept in whole.items()}
            for call in reversed(alone):
                call.backward(index, size)
            self._take((call.passes[index] for call in alone), own)
            gradients = ExampleGradients(torch.zeros(1, device=device), own, "auto")
            yield Part(gradients, index < self._size, last and index == self._largest_size - 1)

    def _take(self, passes: Iterable[SplitPass], records: dict[str, list[Record]]) -> None:
        """Move the passes' records into `records`. Refuse if any, on any process, must not be used."""
        failure = None
        for one in passes:
            for name, source in one.tape.sources.items():
                records[name] += source.take()
            failure = failure or one.tape.failure
        if failure := self._engine.layout.ranks.first_cause(failure):
            self._refuse_sealed()
            raise HushgradError(
                f"The examples' gradients cannot be told apart, because {failure.text}. Compute the loss from "
                "tensors that the model returns, not from ones that it stores or a hook takes, or use "
                "PrivateTrainer."
            )
