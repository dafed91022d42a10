"""Runs a kernel on torch's number of threads, without the GIL.

The threads of a launch claim chunks from one counter, so any number of them finishes the job. They are those
of torch's own OpenMP pool where it can be reached: a second pool would compete with that one, which spins
between operations.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

Kernel = Callable[[int], None]

# An OpenMP pool does not survive a fork: a child that entered it would wait for ever.
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def run(kernel: Kernel, job: bytearray, *, parallel: bool) -> None:
    address = ctypes.addressof(ctypes.c_char.from_buffer(job))
    count = torch.get_num_threads() if parallel else 1
    if count == 1:
        kernel(address)
    elif not _forked and (start_team := _openmp()) is not None:
        start_team(kernel, address, count, 0)
    else:
        with ThreadPoolExecutor(count - 1) as pool:
            with contextlib.suppress(RuntimeError):  # no more threads can be started
                for _ in range(count - 1):
                    pool.submit(kernel, address)
            kernel(address)


@functools.cache
def _openmp() -> Callable[[Kernel, int, int, int], None] | None:
    """`GOMP_parallel`, from the runtime that torch is linked with."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:
            function = ctypes.CDLL(str(path)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        function.restype = None
        return function
    return None
