"""Chooses the micro-batch size from made-up input, since a size that followed the data would reveal it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hushgrad._cli.finetune.plan import Plan
from hushgrad._cli.finetune.tasks import Item, Task
from hushgrad._cli.jobs import Processes, blocks_of, reshard
from hushgrad._core.errors import SettingError
from hushgrad._torch.devices import free_bytes, to_device
from hushgrad._training import step_bytes

# A pass holds its activations, and beside them the per-example gradient factors, which are no larger.
_WITH_FACTORS = 2
# The rest is for one layer's temporary values, and for the allocator.
_SHARE = 0.7
# Larger ones are no faster.
_MOST_ROWS = {"cpu": 64, "cuda": 512}
_FROZEN_ROWS = 16


def fit(model: Any, task: Task, loss: Callable[[Any, Item], Tensor], plan: Plan, processes: Processes) -> int:
    """Checkpoint the layers if that was asked for, and return the size of a micro-batch."""
    options = plan.options

    def run_on(rows: int) -> None:
        loss(model, to_device(task.collate([task.made_up(task.max_length)] * rows), processes.device))

    if plan.stage == "only":  # nothing is kept for a backward pass
        return options.micro_batch_size or _FROZEN_ROWS
    one_row = 0 if options.micro_batch_size else _row_bytes(run_on)
    if options.recompute:
        _checkpoint_blocks(model)
    if options.micro_batch_size:
        return options.micro_batch_size
    if options.recompute:  # what lies between the layers, and all of one of them
        between = _row_bytes(run_on)
        one_row = between + (one_row - between) // max(1, len(blocks_of(model)))
    return _micro_batch_size(model, one_row, plan.job.max_rows or 1, processes, options.recompute)


def _checkpoint_blocks(model: Any) -> None:
    """Checkpoint each layer's activations. transformers' switch needs training mode, which would turn dropout on."""
    for block in blocks_of(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _row_bytes(run_on: Callable[[int], object]) -> int:
    """What one row leaves for the backward pass. `run_on(n)` is the forward pass of n made-up rows."""
    # The weights are saved too, but only once.
    return max(1, _saved_bytes(run_on, 2) - _saved_bytes(run_on, 1))


def _micro_batch_size(model: Any, one_row: int, rows: int, processes: Processes, recompute: bool) -> int:
    """How many units of `rows` rows fit on every process, if a row's activations take `one_row` bytes at a time."""
    each = rows * _WITH_FACTORS * one_row
    reshard(model)
    # With recompute, the micro-batch's own sum takes the place of the whole one, and is sharded.
    needed = step_bytes(model.parameters(), whole_sums=not recompute)
    free = processes.ranks.least(free_bytes(processes.device) - needed)
    if each > free:
        other = "--micro-batch-size 1" if recompute else "--recompute"
        raise SettingError(
            f"One unit of the greatest length needs about {each / 2**30:.1f} GiB, and {max(0, free) / 2**30:.1f} "
            f"GiB are free. Lower --max-length or --max-rows, or try {other}."
        )
    return max(1, min(int(_SHARE * free) // each, _MOST_ROWS[processes.device.type] // rows))


def _saved_bytes(run_on: Callable[[int], object], rows: int) -> int:
    """What the pass would keep for its backward pass. Nothing is kept, so this cannot fill the memory itself."""
    sizes = []

    def count(tensor: Tensor) -> None:
        sizes.append(tensor.numel() * tensor.element_size())

    with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
        run_on(rows)
    return sum(sizes)
