"""One call of the private model on one batch: its passes, the result that the loop gets, and its backward half."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad._per_example.engine import Finished
from hushgrad._per_example.factors.kinds import Factors
from hushgrad._per_example.guards.fixed_randomness import probing, tolerances
from hushgrad._per_example.lockstep.halves import ForwardHalf
from hushgrad._per_example.lockstep.level import Diverged
from hushgrad._per_example.replay.arguments import Arguments
from hushgrad._per_example.replay.calls import Call
from hushgrad._per_example.replay.model import Model
from hushgrad._per_example.replay.outputs import Output, Results, differ_in_values, outputs_in, pieces_of
from hushgrad._per_example.replay.replay import Failure, Refused
from hushgrad._per_example.replay.rows import Piece, Placement, gathered
from hushgrad._torch.trees import put_together

_NO_ROWS = (
    "the loss uses an output of the model that has no row for each example, such as a statistic of the batch or a row "
    "for each node of a graph. Let the model return each example's loss, or use PrivateTrainer"
)


class ModelCall:
    """The first call of each form is compared with an ordinary one, which shows where its result has its rows."""

    def __init__(self, model: Model, call: Call, arguments: Arguments, seeds: tuple[bytes, bytes]) -> None:
        self._model, self.call, self.arguments, self._seeds = model, call, arguments, seeds
        self._size = len(arguments.order)
        self.passes: list[Finished] = []
        self.returns_statistic = False  # a Python value that is no function of each example alone
        self.is_waiting = False  # for its backward halves
        self.terms: list[dict[str, list[Factors]]] = []  # of each pass, after those
        self._gradients: list[dict[int, Tensor]] = []  # for each pass, by the place among the result's leaves
        self._escaped: list[Callable[[], Tensor | None]] = []
        # By the position of each tensor that the loop gets: its place among those leaves, its form, and where the
        # loop's gradient for it ends.
        self._places: list[int] = []
        self.outputs: list[Output] = []
        self.leaves: dict[int, Tensor] = {}

        form = arguments.form, model.modes
        known = self._probe() if model.strategy.peers.any(form not in model.outputs) else model.outputs[form]
        self._forms, self.is_ordinary = (
            model.outputs.setdefault(form, known) if self._size > 1 else ([], True)
        )

    @property
    def has_gradients(self) -> bool:
        return bool(self.terms) or any(self._gradients)

    @property
    def takes_padding(self) -> bool:
        """Not if a result ends where its example does, however that is padded, as after packing."""
        is_cut = any(output.placement and not all(output.follows) for output in self._forms)
        return self.is_ordinary and not (is_cut and not self._model.grows_with_padding)

    def run(self) -> list[Results]:
        """The forward halves. The results have the examples' rows in the loop's arguments."""
        with self.call.settings():
            self.passes = self._model.forward_halves(self.arguments.stacks, self.call.has_grad, self._seeds)
        self._gradients, self.is_waiting = [{} for _ in self.passes], True
        return [result._replace(rows=self.arguments.order[result.rows]) for result in self._results()]

    def _results(self) -> list[Results]:
        def counted(finished: Finished) -> Results:
            leaves, members = _half(finished).leaves, finished.members
            if members is not None:
                leaves = [leaf[list(members)] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return Results(np.array(finished.indices), leaves, self.arguments.shortfalls[finished.indices[0]])

        return [counted(finished) for finished in self.passes if not finished.is_padding_example]

    def _probe(self) -> tuple[list[Output], bool]:
        """The form of the result, and whether it is an ordinary call's. Random draws are held constant for that."""
        model = self._model
        if not model.strategy.peers.any(self._size > 1):
            return [], True
        with probing(model.strategy.module) as randomness:
            ordinary = model.on_batch(self.arguments.given)
            is_left_to_chance, tolerance = randomness.left_to_chance, tolerances(randomness)[0]
            results = self.run()
        # Each example's tokens have their own mean, so such a loss is no ordinary call's.
        has_counted = any(_half(finished).lockstep.has_counted for finished in self.passes)
        outputs, differing = outputs_in(
            ordinary,
            results,
            model.sides,
            tolerance,
            ["mean"] if has_counted else sorted(["mean", "sum"], key=model.reduction.__ne__),
        )
        differing = [leaf for leaf in differing if leaf.dim() or not has_counted]
        self.drop_passes()
        return outputs, is_left_to_chance or not differing

    def result(self, mark: Callable[[list[Tensor]], list[Tensor]]) -> Any:
        """Run the model, and join the examples' results. Their tensors are cut off from it, and given to `mark`."""
        results, model = self.run(), self._model
        first = next(_half(finished) for finished in self.passes if not finished.is_padding_example)
        forms = self._forms or [Output(reduction="same") for _ in first.leaves]
        ordinary: Sequence[Any] = [None] * len(forms)
        self.returns_statistic = differ_in_values(results)
        has_read = any(
            half.lockstep.has_exposed or half.lockstep.level is None for half in map(_half, self.passes)
        )
        is_enough = all(form.is_enough(results, place) for place, form in enumerate(forms))
        if model.strategy.peers.any(not is_enough or (self.returns_statistic and has_read)):
            with probing(model.strategy.module):
                ordinary = model.on_batch(self.arguments.given)
        places = {id(leaf): place for place, leaf in enumerate(first.leaves) if isinstance(leaf, Tensor)}
        self._places, tensors = list(places.values()), []
        for position, place in enumerate(self._places):
            tensor = forms[place].joined(results, place, ordinary[place]).detach()
            if any(result.leaves[place].requires_grad for result in results):
                self.leaves[position] = tensor.requires_grad_()
            tensors.append(tensor.clone(memory_format=torch.contiguous_format))
            self.outputs.append(forms[place] if self._forms else Output(Placement(None)))
        marked = dict(zip(places, mark(tensors), strict=True))
        leaves = (
            marked[id(leaf)] if id(leaf) in marked else forms[place].joined(results, place, ordinary[place])
            for place, leaf in enumerate(first.leaves)
        )
        return put_together(first.structure, leaves)

    def pieces(self) -> list[Sequence[Piece] | Failure]:
        """For each tensor that the loop has got, the examples' own."""
        results, found = self._results(), list[Sequence[Piece] | Failure]()
        for place, output in zip(self._places, self.outputs, strict=True):
            pieces, placement = pieces_of(results, place), output.placement
            if placement and placement.is_squeezed and placement.dim is not None:
                pieces = [Piece(rows, values.unsqueeze(placement.dim + 1)) for rows, values in pieces]
            found.append(pieces if placement or output.reduction else Failure(Refused(_NO_ROWS)))
        return found

    def add_gradient(self, position: int, pieces: Sequence[Piece]) -> None:
        """A padding example gets one too, so that it makes the same collectives."""
        place = self._places[position]
        for finished, gradients in zip(self.passes, self._gradients, strict=True):
            if (leaf := _half(finished).leaves[place]).requires_grad:
                part = (
                    torch.zeros_like(leaf)
                    if finished.is_padding_example
                    else gathered(pieces, finished.rows).reshape(leaf.shape)
                )
                gradients[place] = gradients[place] + part if place in gradients else part

    def zero_grad(self) -> None:
        self._gradients, self.terms = [{} for _ in self.passes], []
        for leaf in self.leaves.values():
            leaf.grad = None

    def backward(self) -> bool:
        """The backward halves. False if they have failed, and the examples must run again one at a time."""
        terms = list[dict[str, list[Factors]]]()
        try:
            for finished in reversed(self.passes):
                half, error = _half(finished), None
                try:
                    with self._model.strategy.peers.together():
                        half.backward(self._gradients.pop())
                except (Exception, Diverged) as caught:
                    error = half.lockstep.failure or caught
                terms.insert(0, {name: tracked.take() for name, tracked in half.tape.tracked.items()})
                if self._model.engine.falls_back(half.lockstep, error, half.tape.failure):
                    return False
                self._escaped += [retired.tensor for retired in half.retired if retired.differs]
        finally:
            self.drop_passes()
        self.terms = terms
        return True

    def has_left_tensors(self) -> bool:
        """Whether a tensor of its passes has outlived them, as through a hook or an attribute."""
        if any(tensor() is not None for tensor in self._escaped):
            gc.collect()
        return any(tensor() is not None for tensor in self._escaped)

    def drop_passes(self) -> None:
        """Free their graphs. Which examples each has held is still known."""
        for finished in self.passes:
            _half(finished).free()
        self._gradients, self.is_waiting = [{} for _ in self.passes], False


def _half(finished: Finished) -> ForwardHalf:
    assert isinstance(finished.done, ForwardHalf)
    return finished.done
