"""What a backend is asked to do, and the table in which compiled kernels read it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._kernels.formulas import BLOCK, Coefficients

_NO_UPDATE = Coefficients()


@dataclass(frozen=True)
class Noise:
    """Turns a sum x into (x + std·z)/divisor, where z depends only on (key, step, stream, global index).

    With a `decay`, z is this step's draw less `decay` times that of the step before, which is made again.
    """

    key: bytes = field(repr=False)
    step: int
    stream: int
    offset: int
    """The global row-major index of the tensor's first element."""
    std: float
    divisor: float
    carried_variance: float = 0.0
    """The variance of the noise that x holds already. Only `noise_correction` reads it."""
    decay: float = 0.0

    def __post_init__(self) -> None:
        check_address(self.key, self.step, self.stream)
        if not 0 <= self.offset < 2**64:
            raise SettingError(f"The noise's offset is {self.offset}. Give an index below 2**64.")
        if not (0 <= self.std < math.inf and 0 < self.divisor < math.inf):
            raise SettingError(
                f"The noise's std is {self.std} and its divisor {self.divisor}. "
                "Give a finite std of at least 0 and a finite divisor above 0."
            )
        if not 0 <= self.decay < 1 or (self.decay and not self.step):
            raise SettingError(
                f"The noise's decay is {self.decay} at step {self.step}. Keep it in [0, 1), and at 0 for step 0."
            )

    def __reduce__(self) -> NoReturn:
        raise HushgradError("Noise holds a secret key, so it cannot be pickled. Store its step instead.")

    @property
    def variance(self) -> float:
        """The variance of all the noise in the result."""
        return (self.std**2 * (1 + self.decay**2) + self.carried_variance) / self.divisor**2

    @property
    def draws(self) -> int:
        """How many normals each element needs."""
        return 0 if not self.std else 2 if self.decay else 1


def check_address(key: bytes, step: int, stream: int) -> None:
    """Refuse what would be padded or wrapped, since two streams could then be one."""
    if not isinstance(key, bytes) or len(key) != 32:
        raise SettingError("The noise's key is not 32 bytes. Give a `bytes` of that length.")
    if not (0 <= step < 2**32 and 0 <= stream < 2**32):
        raise SettingError(f"The noise's step is {step} and its stream {stream}. Keep both in [0, 2**32).")


@dataclass(slots=True)
class Task:
    """One pass over contiguous tensors of `size` elements: g = (grad + std·z)·scale.

    `tensors` is the gradient alone, which g replaces. Or the parameter, its two moments and perhaps its
    master copy follow, and g goes into an Adam update.
    """

    size: int
    tensors: list[Tensor]
    addresses: list[int]
    scale: float
    noise: Noise | None  # None where std is 0
    coefficients: Coefficients = _NO_UPDATE
    rows: Tensor | None = None  # [n], rising: the gradient is then [n, width], and the other rows are zero


DTYPES = (None, torch.float32, torch.float64, torch.bfloat16, torch.float16)
ABSENT, FLOAT32, FLOAT64, BFLOAT16, FLOAT16 = range(5)
ITEM_SIZES = (0, 4, 8, 2, 2)


class Kind(NamedTuple):
    """What the tasks of one compiled kernel share: each tensor's place in `DTYPES`, and `Noise.draws`."""

    grad: int
    param: int
    mean: int
    square: int
    master: int
    draws: int

    @classmethod
    def of(cls, dtypes: Sequence[torch.dtype], *, draws: int) -> "Kind":
        codes = [DTYPES.index(dtype) for dtype in dtypes]
        return cls._make([*codes, *[ABSENT] * (MASTER + 1 - len(codes)), draws])

    def holds(self, dtype: int) -> bool:
        return dtype in self[: MASTER + 1]


# A row of the table is one task, in slots of 8 bytes. The addresses come first, in the order of `Kind`.
GRAD, PARAM, MEAN, SQUARE, MASTER, ROWS, ROW_COUNT, WIDTH, SIZE = range(9)
FIRST_CHUNK, END_CHUNK = 9, 10  # the task's share of the launch's chunks
FIRST_BLOCK, SKEW = 11, 12  # the first element is word SKEW of this block; chunks begin with that block
CIPHER = 13  # ten 32-bit words: the key, the stream and the step
STD, DECAY, SCALE, COEFFICIENTS = 18, 19, 20, 21  # doubles
SLOTS = COEFFICIENTS + len(Coefficients._fields)

# By the number of addresses, with zeros for the tensors that are absent.
_ADDRESSES = [struct.Struct(f"={count}q{8 * (ROWS - count)}x").pack for count in range(ROWS + 1)]
_ROWS, _EXTENT = struct.Struct("=3q"), struct.Struct("=3q").pack
_DENSE = bytes(_ROWS.size)
_NOISE = struct.Struct("=2q32s2I2d")
_SILENCE = bytes(_NOISE.size)
_SCALARS = struct.Struct(f"={SLOTS - SCALE}d")


def pack(tasks: Sequence[Task], chunk: int) -> tuple[bytearray, int]:
    """The table of `tasks`, and how many chunks of `chunk` elements they make."""
    parts: list[bytes] = []
    chunks = 0
    last = None
    for task in tasks:
        cipher, skew = _SILENCE, 0
        if (noise := task.noise) is not None:
            block, skew = divmod(noise.offset, BLOCK)
            cipher = _NOISE.pack(block, skew, noise.key, noise.stream, noise.step, noise.std, noise.decay)
        if last is None or task.coefficients is not last.coefficients or task.scale != last.scale:
            last, scalars = task, _SCALARS.pack(task.scale, *task.coefficients)
        first, chunks = chunks, chunks + (task.size + skew + chunk - 1) // chunk
        rows = _DENSE if task.rows is None else _ROWS.pack(task.rows.data_ptr(), *task.tensors[GRAD].shape)
        addresses = task.addresses
        parts += (
            _ADDRESSES[len(addresses)](*addresses),
            rows,
            _EXTENT(task.size, first, chunks),
            cipher,
            scalars,
        )
    return bytearray().join(parts), chunks
