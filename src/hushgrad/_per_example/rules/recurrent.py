"""`nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells, unrolled into linear layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.rules.registry import COMPOSITES

State = tuple[Tensor, ...]
# From the input's share of the gates, the hidden state's share, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return (candidate + keep * (state[0] - candidate),)


def _simple(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_hidden, state: (activation(from_input + from_hidden),)


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> Tensor | State:
    state = _as_state(hx)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _scan(
    cell: Cell, inputs: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, State]:
    """One layer in one direction, over inputs [time, batch, width]."""
    b_ih, b_hh = weights[2:4] if has_biases else (None, None)
    outputs = []
    for from_input in F.linear(inputs, weights[0], b_ih).unbind():
        state = cell(from_input, F.linear(state[0], weights[1], b_hh), state)
        if len(weights) % 2:  # an LSTM's proj_size
            state = (F.linear(state[0], weights[-1]), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs), state


def _all_steps(cell: Cell, input: Tensor, hx: Any, weights: Any, has_biases: Any, *settings: Any) -> object:
    if not isinstance(has_biases, bool):  # the overload for packed sequences
        return NotImplemented
    layers, dropout, training, bidirectional, batch_first = settings
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    sequence = input.transpose(0, 1) if batch_first else input
    finals = []
    for layer in range(layers):
        sequence = F.dropout(sequence, dropout, training) if layer else sequence
        outputs = []
        for reverse in range(directions):
            index = layer * directions + reverse
            state = tuple(part[index] for part in _as_state(hx))
            of_layer = weights[index * each : (index + 1) * each]
            output, state = _scan(
                cell, sequence.flip(0) if reverse else sequence, state, of_layer, has_biases
            )
            outputs.append(output.flip(0) if reverse else output)
            finals.append(state)
        sequence = torch.cat(outputs, 2)
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*finals, strict=True))


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _simple(torch.tanh), "rnn_relu": _simple(torch.relu)}
for _name, _cell in _CELLS.items():
    COMPOSITES[getattr(torch, _name)] = partial(_all_steps, _cell)
    COMPOSITES[getattr(torch, f"{_name}_cell")] = partial(_one_step, _cell)
