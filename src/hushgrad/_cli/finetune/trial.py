"""Tries a model on made-up rows, so that one that cannot be trained is refused before anything is spent."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from hushgrad._cli.finetune.tasks import Item, Task
from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._data import MicroBatchLoader, Reader
from hushgrad._distributed import ParallelStrategy
from hushgrad._optim import Update
from hushgrad._per_example import Engine, Runner
from hushgrad._privacy.clipping import FixedClipping
from hushgrad._privacy.mechanisms import PoissonDPSGD
from hushgrad._training import Step

_LENGTH = 8


@contextmanager
def blaming(model: str) -> Iterator[None]:
    """Turn a failure of the model's code, or a refusal that speaks of that code, into one about the model."""
    try:
        yield
    except SettingError:
        raise
    except (
        HushgradError,
        RuntimeError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        AssertionError,
    ) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
        if isinstance(error, torch.OutOfMemoryError):
            raise SettingError(
                f"--model {model} does not fit in memory. Try --bits 4, or a smaller model."
            ) from None
        raise SettingError(
            f"--model {model} cannot be trained privately with these options, and no epsilon was spent. Give another "
            f"model, or other options for what trains. The trial on made-up rows ended with: {cause:.300}."
        ) from None


def try_step(model: Any, task: Task, loss: Callable[[Any, Item], Tensor], recompute: bool) -> None:
    """Compute a clipped sum of two made-up rows, and drop it. All processes call it."""
    strategy = ParallelStrategy(model)
    rows = [task.made_up(min(_LENGTH, task.max_length))] * 2
    loader = MicroBatchLoader(Reader(rows, task.collate), strategy, len(rows), None, 0)
    engine = Engine(Runner(strategy, lambda batch: loss(model, batch), loss, recompute), "auto")
    with strategy.ranks.together(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the run itself gives them
        total = Step(strategy, engine, Update(), PoissonDPSGD(2, 2, 1.0), FixedClipping(1.0), None).begin()
        with closing(engine.gradients([loader.all_items()], loader.survey, total.clipper)) as passes:
            for gradients in passes:
                total.add(total.clip(gradients), gradients)
