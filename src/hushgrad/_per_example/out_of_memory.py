"""What to tell the user when a pass runs out of memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from hushgrad._per_example.factors.gradients import ExampleGradients
from hushgrad._per_example.tape import Tape
from hushgrad._torch.devices import is_out_of_memory


def advising_on_pass(tape: Tape, recompute: bool) -> AbstractContextManager[None]:
    return _advising(
        tape.batch,
        recompute,
        lambda: (tensor for tracked in tape.tracked.values() for tensor in tracked.tensors),
    )


def advising_on_sums(gradients: ExampleGradients) -> AbstractContextManager[None]:
    return _advising(
        len(gradients.losses),
        gradients.summed is not None,
        lambda: (tensor for kept in gradients.terms.values() for term in kept for tensor in term.tensors),
    )


@contextmanager
def _advising(examples: int, recompute: bool, terms: Callable[[], Iterable[Tensor]]) -> Iterator[None]:
    """Add a note to such an error. It keeps its type, so that a program which catches it still does."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            kept = sum({tensor.data_ptr(): tensor.nbytes for tensor in terms()}.values())
            error.add_note(_advice(examples, kept, recompute))
        raise


def _advice(examples: int, kept_bytes: int, recompute: bool) -> str:
    start = f"Memory ran out in a private pass over {examples} example{'s' * (examples != 1)}"
    others = "lower micro_batch_size, " * (examples > 1) + "checkpoint activations, or shard the model"
    if recompute:
        return f"{start}, though recompute is on. To need less, {others}."
    if not kept_bytes:
        return (
            f"{start}, before it had kept anything for clipping. To need less, {others}; checkpointing needs "
            "recompute=True."
        )
    return (
        f"{start}, which had kept {kept_bytes / 2**20:,.1f} MiB of activations and gradients for clipping. "
        f"recompute=True frees each layer's at once, for about twice the time. Beside that, you can {others}."
    )
