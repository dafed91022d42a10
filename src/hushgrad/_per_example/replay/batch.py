"""One batch of the loop, from its hand-over to its examples' gradients."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.factors.gradients import MicroBatchGradients
from hushgrad._per_example.guards.python_state import PythonState
from hushgrad._per_example.lockstep.checks import is_fatal
from hushgrad._per_example.lockstep.stack import Stack, is_stackable
from hushgrad._per_example.lockstep.state import leaves_below
from hushgrad._per_example.replay import modules, parts
from hushgrad._per_example.replay.arguments import Arguments
from hushgrad._per_example.replay.calls import Call, Constant, leaves_of, needed_for, opened
from hushgrad._per_example.replay.collated import Collated
from hushgrad._per_example.replay.gradients import Replayed, Written, matching_replay, replay_loss
from hushgrad._per_example.replay.model import Model
from hushgrad._per_example.replay.model_call import ModelCall
from hushgrad._per_example.replay.operands import Reading, readings
from hushgrad._per_example.replay.recording import Recording, paused, plain, shares_data
from hushgrad._per_example.replay.replay import Refused, Source
from hushgrad._per_example.replay.rows import gathered
from hushgrad._torch.private import own_buffers, own_parameters, storage_of
from hushgrad._torch.shards import local
from hushgrad._torch.trees import put_together, taken_apart

_BYPASSED = (
    "the loss sends a gradient past the model's outputs for this batch, where it cannot be clipped: to a weight, to an "
    "earlier batch, or from an activation that a hook takes. Return all that the loss needs from forward(), and run "
    "other modules under torch.no_grad(). Give a penalty on the weights to the optimizer as weight_decay, or use "
    "PrivateTrainer"
)
_ESCAPED = (
    "the model leaves a tensor behind, as in an attribute or one that a hook takes, and the loss then uses a tensor "
    "that may have been computed from it. Return all that the loss needs from forward()"
)
_SCALED = (
    "each example's loss is scaled by the number of examples, which is private. Divide by that only once, to take the "
    'mean, and give make_private loss_reduction="mean"'
)
_CHANGED = (
    "{exit.name}{exit.place} hands a value of the batch to Python, and an attribute of the model is then changed. Do "
    "both after the batch's last backward()"
)
_PADDED_TOO_SOON = (
    "a later call of the model reads the padding, or mixes examples, and an earlier one does not. Mask the padding, or "
    "pad every item to one fixed length"
)


class LoopBatch:
    """Only the replay's gradient is used. The loop's own is there to compare.

    If it is not `real`, it has one padding example. No process has more than `largest_size` examples.
    """

    def __init__(self, model: Model, collated: Collated, real: bool, largest_size: int) -> None:
        self._model, self._is_real, self._largest_size = model, real, largest_size
        self._recording = recording = Recording(self, model.public, model.strategy.device, collated.sides)
        self._source = Source(recording, collated, collated.size, model.dim, recording.call("batch"), {})
        structure, leaves = taken_apart(collated.batch)
        marked = iter(recording.given(list(filter(is_stackable, leaves)), self._source.batch))
        self.batch = put_together(
            structure, [next(marked) if is_stackable(leaf) else leaf for leaf in leaves]
        )
        if collated.has_statistic:
            recording.exit = Call(0, "collate_fn")
        self._stop_watching = weakref.finalize(self, modules.watch(model.other_modules, recording))
        self.calls: list[ModelCall] = []  # the private ones
        self._batches: list[
            Stack
        ] = []  # the examples' own, as they are padded, in the groups of the latest passes
        self._is_padded = False
        self._ends: list[tuple[Call, Reading]] = []  # of the losses that have been sent backward
        self._losses = torch.zeros(collated.size, device=model.strategy.device)
        self._state_at_exit: PythonState | None = None
        self._norms_of_weights: Tensor | None = None  # while a backward half waits
        self._refusal: Exception | None = None  # that the loop may have caught

    @property
    def has_gradients(self) -> bool:
        return any(call.has_gradients for call in self.calls)

    def zero_grad(self) -> None:
        self._ends, self._losses, self._norms_of_weights = [], torch.zeros_like(self._losses), None
        for call in self.calls:
            call.zero_grad()

    def close(self) -> None:
        """Let go of all data, since a tensor that the loop keeps would keep this too."""
        self._recording.close()
        self._stop_watching()
        for call in self.calls:
            call.drop_passes()
        self.calls, self._ends, self._batches, self.batch = [], [], [], None
        vars(self).pop("_source", None)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], seeds: tuple[bytes, bytes]) -> Any:
        """A call of the model that runs on each example alone. It is private if gradients are enabled."""
        with paused():
            tensors = [leaf for leaf in taken_apart((args, kwargs))[1] if isinstance(leaf, Tensor)]
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                raise Refused(
                    "an argument of the model has requires_grad, which could not be clipped. Detach it"
                )
            if self._source.size > 1 and self._state_at_exit and self._state_at_exit.has_changed():
                raise Refused(_CHANGED.format(exit=self._recording.exit))
            self._model.begin_call(self._source.collated.sides)
            rows = self._source.size if self._source.collated.holds_values else None
            call = self._recording.call("model", None, *opened(args, kwargs, rows))
            model_call = self._best_reading(call, (args, kwargs), seeds)
            result = model_call.result(partial(self._recording.given, call=call))
            if model_call.returns_statistic:
                self._recording.leave(call)
            self._batches = model_call.arguments.batches
            self._is_padded |= model_call.arguments.is_padded
            self._take_outputs(model_call)
        if call.has_grad:
            self.calls.append(model_call)
        return result

    def _best_reading(self, call: Call, given: Any, seeds: tuple[bytes, bytes]) -> ModelCall:
        """The first under which the examples' results are the batch's, or else the first that runs."""
        model, errors, mixing = self._model, list[Exception](), list[ModelCall]()
        for reading in readings():
            try:
                model_call = self._model_call(call, given, reading, seeds)
            except Exception as error:
                if model.strategy.peers.size > 1 or (
                    is_fatal(model.runner, error) and type(error) is not Refused
                ):
                    raise
                errors.append(error)
                continue
            if model_call.is_ordinary:
                return model_call
            mixing.append(model_call)
            if model.strategy.peers.size > 1:  # whose readings need not be as many
                break
        if not mixing:
            raise errors[0]
        model.warn_of_mixing()
        return mixing[0]

    def _model_call(self, call: Call, given: Any, reading: Reading, seeds: tuple[bytes, bytes]) -> ModelCall:
        model, peers = self._model, self._model.strategy.peers
        with peers.together():
            arguments = Arguments(self._source, call, given, reading, self._batches, model.padding)
        model_call = ModelCall(model, call, arguments, seeds)
        if not peers.any((arguments.is_padded or self._is_padded) and not model_call.takes_padding):
            return model_call
        model.padding.give_up()
        model.outputs.clear()
        if self._batches:
            raise Refused(_PADDED_TOO_SOON)
        return self._model_call(call, given, reading, seeds)

    def _take_outputs(self, call: ModelCall) -> None:
        """Later replays run in the groups of this call's passes."""
        self._source.outputs[call.call] = call.pieces()
        places = {
            row: (batch, at) for batch in self._batches for at, row in enumerate(batch.indices.tolist())
        }
        self._batches = []
        for finished in (finished for finished in call.passes if not finished.is_padding_example):
            batch, rows = places[finished.indices[0]][0], [places[row][1] for row in finished.indices]
            self._batches.append(batch if rows == [*range(len(batch))] else batch.select(rows))

    def on_exit(self) -> None:
        self._state_at_exit = self._model.runner.python_state()

    def before_write(self, storage: object) -> None:
        self._refuse_if(lambda tensor: storage_of(tensor) is storage)

    def _refuse_if(self, holds_data: Callable[[Tensor], bool]) -> None:
        for path, module in self._model.strategy.modules.items():
            for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
                if tensor is not None and holds_data(local(tensor)):
                    raise HushgradError(
                        f"The loop puts values of a private batch into the model's {f'{path}.{name}'.lstrip('.')!r}, "
                        "where no noise covers them. Take them from public data."
                    )

    def backward(self, loss: Tensor, keeps_graph: bool, run: Callable[[], None]) -> None:
        outputs = {
            id(leaf): (call, position) for call in self.calls for position, leaf in call.leaves.items()
        }
        leaves = list(leaves_below(plain(loss))) if loss.requires_grad and outputs else []
        if not (reached := [outputs[id(leaf)] for leaf in leaves if id(leaf) in outputs]):
            return run()
        try:
            with self._model.strategy.ranks.together():
                if len(reached) < len(leaves):
                    raise Refused(_BYPASSED)
                if not all(call.is_waiting for call, _ in reached):
                    raise Refused(
                        "a second loss goes through one call of the model. Give the first retain_graph=True"
                    )
                end = self._recording.call("backward", None, [loss])
                run()
                self._replay(end, reached, bool(loss.isfinite()))
                if keeps_graph:
                    self._norms_of_weights = self._model.norms_of_weights()
                else:
                    self._finish([call for call in self.calls if any(call is other for other, _ in reached)])
        except Exception as error:
            self._refusal = error
            raise

    def _replay(self, end: Call, reached: Sequence[tuple[ModelCall, int]], is_finite: bool) -> None:
        written = {}
        for call, position in reached:
            leaf = call.leaves[position]
            written[call.call, position] = Written(leaf.grad, call.outputs[position], call.arguments.order)
            leaf.grad = None
        alone = matching_replay(self._source, end, self._batches, written, self._model.reduction, is_finite)
        if self._model.follows_batch_size(alone.factors, self._source.size):
            raise Refused(_SCALED)
        self._ends.append((end, alone.reading))
        self._add(alone, self.calls)

    def _add(self, alone: Replayed, calls: Sequence[ModelCall]) -> None:
        self._losses += gathered(alone.losses, np.arange(self._source.size)).to(self._losses)
        for call in calls:
            for position in call.leaves:
                if pieces := alone.gradients.get((call.call, position)):
                    call.add_gradient(position, pieces)

    def _finish(self, calls: Sequence[ModelCall]) -> None:
        """Run the model's backward halves now, as the loop may change the weights before its step."""
        for call in reversed(calls):
            while not call.backward():
                call.run()
                self._take_outputs(call)
                places = [(call.call, position) for position in call.leaves]
                for end, reading in self._ends:
                    self._add(replay_loss(self._source, end, self._batches, places, reading), [call])
            later = [
                step for step in needed_for(end for end, _ in self._ends) if step.number > call.call.number
            ]
            operands = leaves_of([(step.args, step.kwargs) for step in later])
            if (
                any(type(leaf) is Constant and not leaf.is_public for leaf in operands)
                and call.has_left_tensors()
            ):
                raise Refused(_ESCAPED)

    def check(self) -> None:
        """Before the step, refuse unless the gradients came from the loss to the model's outputs, and nowhere else."""
        strategy = self._model.strategy
        if self._refusal:
            raise HushgradError(f"This batch's backward pass has failed. {self._refusal}")
        if not self.calls:
            raise HushgradError(
                "The private module was not called on this batch. Call the module that make_private returned, in "
                "training mode, with gradients and hooks enabled."
            )
        if name := next(
            (name for name, weight in strategy.parameters().items() if weight.grad is not None), None
        ):
            raise HushgradError(
                f"Parameter {name!r} got a gradient that cannot be clipped: the loss uses it, a part of the model or "
                "an ordinary call, outside the private call of the module. Move that into forward(), and give a "
                "penalty on the weights to the optimizer as weight_decay. PrivateTrainer runs any such term."
            )
        self._refuse_if(shares_data)
        if any(leaf.grad is not None for call in self.calls for leaf in call.leaves.values()):
            raise Refused(
                "the loss was computed outside torch, as by an extension. Compute it within the model"
            )
        if not self.has_gradients:
            raise HushgradError(
                "No gradient has reached the model's outputs. Call loss.backward() before optimizer.step(), and "
                "zero_grad() before both or after both."
            )
        if waiting := [call for call in self.calls if call.is_waiting and call.has_gradients]:
            if self._norms_of_weights is not None and not self._norms_of_weights.equal(
                self._model.norms_of_weights()
            ):
                raise Refused(
                    "the weights were changed after backward(retain_graph=True). Drop that from the last one"
                )
            self._finish(waiting)

    def gradients(self, last: bool) -> Iterator[MicroBatchGradients]:
        """`last` is whether this batch ends a logical one."""
        calls = [call for call in self.calls if call.terms]
        if self._model.strategy.peers.any(not parts.are_grouped_alike(calls)):
            found = parts.by_example(calls, self._losses, self._largest_size)
        else:
            found = parts.by_pass(calls, self._losses)
        for part in found:
            yield part._replace(real=part.real and self._is_real, last=part.last and last)
