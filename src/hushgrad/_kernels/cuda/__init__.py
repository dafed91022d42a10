"""The CUDA backend. Noise and Adam take one Triton launch for all the tensors of a kind, and never wait."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from hushgrad._kernels import plain
from hushgrad._kernels.cuda import adam_kernels
from hushgrad._kernels.cuda.tensor_cores import TritonProducts
from hushgrad._kernels.formulas import BLOCK
from hushgrad._kernels.guard import Guard
from hushgrad._kernels.products.plain import TorchProducts
from hushgrad._kernels.tasks import Kind, Noise, Task, pack
from hushgrad._torch.devices import upload

NAME = "triton"
# ChaCha blocks in one program: one for each thread of four warps.
BLOCKS = 128
# A contracted multiply-add rounds once where the other backends round twice.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

words = plain.words  # samples are drawn on the CPU


def check_driver() -> None:
    triton.runtime.driver.active.get_current_target()


def products(guard: Guard) -> TorchProducts:
    return TritonProducts(guard) if _has_tensor_cores(guard.device) else TorchProducts()


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    """Triton uses those of NVIDIA's GPUs from Ampere on. Its interpreter runs the kernels on CPU tensors."""
    return device.type != "cuda" or (
        not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def prepare(kind: Kind, tasks: Sequence[Task]) -> Callable[[], None]:
    tasks = [task if task.rows is None else _with_places(task, task.rows) for task in tasks]
    table, chunks = _upload(tasks)
    constants = (*kind, BLOCKS)
    with torch.cuda.device_of(table):
        adam_kernels.run_tasks.warmup(table, len(tasks), *constants, grid=(chunks,), **OPTIONS)

    def launch() -> None:
        # Naming `tasks` here also keeps alive the tensors whose addresses the table holds.
        with torch.cuda.device_of(table):
            adam_kernels.run_tasks[(chunks,)](table, len(tasks), *constants, **OPTIONS)

    return launch


def normals(noise: Noise, blocks: Tensor) -> Tensor:
    blocks = blocks.contiguous()
    out = blocks.new_empty(len(blocks), BLOCK, dtype=torch.float32)
    table, chunks = _upload([Task(out.numel(), [out], [out.data_ptr()], 1.0, noise)])
    with torch.cuda.device_of(table):
        adam_kernels.draw_normals[(chunks,)](table, blocks, out, len(blocks), BLOCKS, **OPTIONS)
    return out


def _with_places(task: Task, rows: Tensor) -> Task:
    """Replace the list of touched rows by each row's place in that list, or -1, so that no thread searches."""
    places = rows.new_full((task.size // task.tensors[0].shape[1],), -1)
    return dataclasses.replace(
        task, rows=places.scatter_(0, rows, torch.arange(len(rows), device=rows.device))
    )


def _upload(tasks: Sequence[Task]) -> tuple[Tensor, int]:
    packed, chunks = pack(tasks, BLOCKS * BLOCK)
    return upload(torch.frombuffer(packed, dtype=torch.int64), tasks[0].tensors[0].device), chunks
