"""The self-check of the kernels for noise and Adam: public work that a backend must do as plain torch does."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hushgrad._kernels import plain
from hushgrad._kernels.formulas import BLOCK, SAMPLER_BLOCKS, Coefficients
from hushgrad._kernels.guard import WrongResult
from hushgrad._kernels.tasks import ABSENT, DTYPES, MASTER, Kind, Noise, Task

_KEY, _STEP, _STREAM = bytes(range(32)), 3, 5
# In that stream, this element is drawn by the rare path that makes the Gaussian's tails.
_TAIL_ELEMENT = 295_556_854
_ADAMW = Coefficients(0.0, 1e-3, 0.9, 0.1, 0.99, 0.01, 0.05, 1e-8, 0.0, 0.0)
_CORRECTED_ADAM = Coefficients(0.1, 0.0, 0.8, 0.2, 0.9, 0.1, 0.05, 1e-6, 0.3, 0.003)
# The first task is large enough for several threads or programs, and ends in the middle of a chunk.
_LARGE, _ROWS, _WIDTH = 36_000, 300, 7
# Backends are written to agree in every bit. This many roundings are left for a device's own arithmetic.
_ROUNDINGS = 2


def check_tasks(
    prepare: Callable[[Kind, Sequence[Task]], Callable[[], None]], kind: Kind, device: torch.device
) -> None:
    found, expected = _made_up_tasks(kind, device), _made_up_tasks(kind, device)
    prepare(kind, found)()
    plain.prepare(kind, expected)()
    for task, reference in zip(found, expected, strict=True):
        first = 1 if kind.param else 0  # an update may overwrite its gradient
        for tensor, wanted in zip(task.tensors[first:], reference.tensors[first:], strict=True):
            _require_close(tensor, wanted, "Adam" if kind.param else "the noise")


def check_normals(normals: Callable[[Noise, Tensor], Tensor], device: torch.device) -> None:
    noise, blocks = _noise(0, 1), _blocks(_TAIL_ELEMENT // BLOCK - 9, device)
    _require_close(normals(noise, blocks), plain.normals(noise, blocks), "the noise of a table's rows")


def check_words(words: Callable[[Noise, Tensor], Tensor], device: torch.device) -> None:
    noise, blocks = _noise(0, 1), _blocks(SAMPLER_BLOCKS, device)
    if not torch.equal(words(noise, blocks), plain.words(noise, blocks)):
        raise WrongResult("the sampler's cipher differs from plain torch")


def _blocks(first: int, device: torch.device) -> Tensor:
    return torch.arange(_LARGE // BLOCK, device=device) + first


def _noise(offset: int, draws: int) -> Noise:
    return Noise(_KEY, _STEP, _STREAM, offset, 0.7, 3.0, decay=0.9 if draws > 1 else 0.0)


def _made_up_tasks(kind: Kind, device: torch.device) -> list[Task]:
    """The same at every call: one aligned task, one at odd addresses and offsets, and for Adam a sparse one."""
    generator = torch.Generator().manual_seed(0)
    dtypes = [DTYPES[code] for code in kind[: MASTER + 1] if code != ABSENT]

    def task(size: int, start: int, offset: int, coefficients: Coefficients) -> Task:
        values = torch.randn(MASTER + 1, start + size, generator=generator, dtype=torch.float64, device="cpu")
        grad, param, mean, square, master = values
        square.square_()
        master[1::2] = param[1::2]  # the others are as if the weight had been set from outside
        tensors = [
            part.to(device, dtype, copy=True)[start:]
            for part, dtype in zip((grad, param, mean, square, master), dtypes, strict=False)
        ]
        noise = _noise(offset, kind.draws) if kind.draws else None
        return Task(size, tensors, [tensor.data_ptr() for tensor in tensors], 1 / 3, noise, coefficients)

    tasks = [task(_LARGE, 0, 2**36, _ADAMW), task(_ROWS * _WIDTH, 1, _TAIL_ELEMENT - 9, _CORRECTED_ADAM)]
    if kind.param:
        tasks.append(sparse := task(_ROWS * _WIDTH, 0, 21, _ADAMW))
        sparse.rows = torch.tensor([0, 2, 3, _ROWS - 1], device=device)
        sparse.tensors[0] = sparse.tensors[0].view(_ROWS, _WIDTH)[: len(sparse.rows)]
    return tasks


def _require_close(found: Tensor, expected: Tensor, what: str) -> None:
    """The made-up values are of order 1, so that one tolerance serves as the relative and the absolute one."""
    tolerance = _ROUNDINGS * torch.finfo(expected.dtype).eps
    if not torch.allclose(found.double(), expected.double(), tolerance, tolerance):
        raise WrongResult(f"{what} differs from plain torch in {expected.dtype}")
