"""A pass in two halves, with the caller's own loss between them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from hushgrad._grads.checks.buffers import restored_buffers
from hushgrad._grads.checks.writes import Write, redone
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.recording.intercept import mark
from hushgrad._grads.recording.passes import PassRunner, recording
from hushgrad._grads.recording.tape import Tape, source_of


class SplitPass:
    """A pass whose loss is computed by the caller. Between its halves the model is an ordinary one."""

    def __init__(
        self,
        runner: PassRunner,
        tape: Tape,
        forward: Callable[[], Any],
        *,
        intercept: bool = True,
        flow: Flow | None = None,
    ) -> None:
        """A `flow` follows the first half."""
        self.tape, self.flow, layout = tape, flow, runner.layout
        self._runner, self._intercept = runner, intercept
        self._gathered: dict[str, nn.Parameter] = {}
        self.writes: dict[str, Write] = {}
        with (
            restored_buffers(layout.modules, self.writes),
            recording(layout, tape, intercept, self._gathered, self.writes, flow) as guard,
        ):
            with guard:
                self.output = forward()
            self._derived = [(reference, source_of(reference())) for reference in tape.derived]
        self.calls, self.answers, self.route = guard.route, guard.answers, guard.route | tape.sites
        tape.observer = None

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Backpropagate once, from tensors within `output`."""
        layout, writes = self._runner.layout, dict[str, Write]()
        with (
            redone(self.writes),
            restored_buffers(layout.modules, writes),
            recording(layout, self.tape, self._intercept, self._gathered, writes),
        ):
            # A checkpointed block may be recomputed from them.
            for reference, source in self._derived:
                if source and (tensor := reference()) is not None:
                    mark(tensor, source)
            self.tape.in_backward = True
            if outputs:
                self._runner.backpropagate(self.tape, self.calls, outputs, gradients)
            self.tape.in_backward = False
        self.output, self._derived = None, []
        for name in writes.keys() - self.writes.keys():
            raise writes[name].refusal()
