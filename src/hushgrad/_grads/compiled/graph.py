"""One compiled graph, which runs only once its route has passed the eager checks, and it has been proved itself."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad._grads.checks.fixed_randomness import probing
from hushgrad._grads.compiled.tracing import Trace, Untraceable
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.proof.owners import Owners, along, code, is_within
from hushgrad._grads.proof.sites import mixing
from hushgrad._grads.recording.tape import Tape
from hushgrad._grads.records.combining import wants_dense
from hushgrad._grads.records.gradients import ExampleGradients
from hushgrad._grads.records.kinds import Outer, Record, Rows


class Unchecked(Exception):
    """A graph was about to run whose route may be new. Nothing has run."""


@dataclass
class Request:
    """One call of the compiled function. The graph that Dynamo's guards pick leaves its `gradients`."""

    tape: Tape
    model: nn.Module
    flow: Callable[[], Flow]  # makes one that knows the batch
    is_checked: bool  # whether an eager pass has just been checked, with the same Python values
    gradients: ExampleGradients | None = None
    doubts: dict[str, None] = field(default_factory=dict)


class Graph:
    """What Dynamo calls in place of the user's code. `names` are the trainable parameters among the inputs."""

    def __init__(
        self,
        trace: Trace,
        compiled: Callable[..., Any],
        names: Mapping[int, str],
        request: Callable[[], Request],
    ) -> None:
        self._trace, self._compiled, self._names, self._request = trace, compiled, names, request
        self._proved_size = 0

    def __call__(self, *inputs: Any) -> Any:
        request = self._request()
        tape = request.tape
        if not (self._proved_size or request.is_checked):
            raise Unchecked
        for place, name in self._names.items():
            if inputs[place] is not tape.parameters[name]:
                raise Untraceable(f"the pass reads parameter {name!r} from another place than before")
        with torch.no_grad(), torch.autocast(inputs[min(self._names)].device.type, enabled=False):
            if tape.batch > self._proved_size:
                self._prove(request, inputs)
            request.gradients, results = self._run(inputs)
        return results

    def _run(self, inputs: Sequence[Any]) -> tuple[ExampleGradients, Any]:
        trace, tape, outputs = self._trace, self._request().tape, self._compiled(*inputs)
        records: dict[str, list[Record]] = defaultdict(list)
        for name, record in trace.records(outputs):
            # The graph's forms were chosen for the length that it was traced at.
            if isinstance(record, Outer) and wants_dense(record.tokens, *record.split, tape.form):
                record = record.multiplied_out(tape.narrow)
            records[name].append(record)
        gradients = ExampleGradients(trace.losses(outputs), records, tape.form, trace.bundles(outputs))
        return gradients, trace.results(outputs)

    def _prove(self, request: Request, inputs: Sequence[Any]) -> None:
        """Under compilation a model may take another route, so the graph's own operators are followed."""
        flow, size = request.flow(), request.tape.batch
        with probing(request.model), flow:
            outputs = self._trace.graph(*inputs)
        examples, losses = code(np.arange(size)), self._trace.losses(outputs)
        records = [own for _, own in self._trace.records(outputs)]
        records += [bundle.record for bundle in self._trace.bundles(outputs)]
        expected = [own for record in records for own in _owned(record, examples)]
        for tensor, owners in [(losses, examples), *expected]:
            if not is_within(flow.owners(tensor), along(owners, 0, tensor.dim())):
                raise Untraceable(f"in its graph, {mixing(flow, tensor).text}")
        if flow.escapes.found:
            raise Untraceable("its graph hands a value of the batch to Python")
        self._proved_size = size
        request.doubts |= flow.doubts


def _owned(record: Record, examples: Owners) -> list[tuple[Tensor, Owners]]:
    """Each tensor of values, with the example that each of its rows must belong to."""
    if isinstance(record, Rows):
        owners = code(record.owners.cpu().numpy())
        return [(record.vectors, owners), (record.ids, owners)]
    return [(tensor, examples) for tensor in record.tensors]
