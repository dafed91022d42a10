"""Chooses the backend for a device, and lets no tuned kernel run before it has passed its self-check."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from hushgrad._core.errors import SettingError
from hushgrad._kernels import plain, self_check
from hushgrad._kernels.guard import Guard
from hushgrad._kernels.products.plain import TorchProducts
from hushgrad._kernels.tasks import Kind, Noise, Task

Launches = Mapping[tuple[torch.device, Kind], Sequence[Task]]


class Backend(Protocol):
    """The kernels for one kind of device: a module with these members."""

    NAME: str

    def prepare(self, kind: Kind, tasks: Sequence[Task]) -> Callable[[], None]:
        """Compile what `tasks` need, and return the call that runs them."""

    def normals(self, noise: Noise, blocks: Tensor) -> Tensor:
        """The standard normals [n, 16] of the blocks [n] of the stream of `noise`."""

    def words(self, noise: Noise, blocks: Tensor) -> Tensor:
        """The ChaCha20 output, int32 [n, 16], of those blocks."""

    def products(self, guard: Guard) -> TorchProducts:
        """The norms and weighted sums on the guard's device, under the user's present TF32 flags."""


def tuned_backend(device_type: str) -> Backend:
    if device_type == "cpu":
        from hushgrad._kernels import cpu

        return cpu
    if device_type != "cuda":
        raise NotImplementedError("there are none for this kind of device")
    try:
        from hushgrad._kernels import cuda

        cuda.check_driver()
    except Exception as error:
        raise ImportError(f"they need hushgrad[cuda], and a C compiler for Triton: {error}") from error
    return cuda


class Kernels:
    """The kernels of one device: the tuned ones until one of them fails, and plain torch from then on."""

    def __init__(self, device: torch.device, is_tuned: bool) -> None:
        self._device, self._guard = device, Guard(device)
        self._guard.has_failed = not is_tuned
        self._backend: Backend = self._guard.either(lambda: tuned_backend(device.type), lambda: plain)

    @property
    def name(self) -> str:
        return plain.NAME if self._guard.has_failed else self._backend.NAME

    def prepare(self, kind: Kind, tasks: Sequence[Task]) -> Callable[[], None]:
        guard, prepare, in_torch = self._guard, self._backend.prepare, plain.prepare(kind, tasks)

        def tuned() -> Callable[[], None]:
            guard.check(kind, lambda: self_check.check_tasks(prepare, kind, self._device))
            return functools.partial(guard.either, prepare(kind, tasks), in_torch)

        return guard.either(tuned, lambda: in_torch)

    def normals(self, noise: Noise, blocks: Tensor) -> Tensor:
        def tuned() -> Tensor:
            self._guard.check(
                "normals", lambda: self_check.check_normals(self._backend.normals, self._device)
            )
            return self._backend.normals(noise, blocks)

        return self._guard.either(tuned, lambda: plain.normals(noise, blocks))

    def words(self, noise: Noise, blocks: Tensor) -> Tensor:
        def tuned() -> Tensor:
            self._guard.check("words", lambda: self_check.check_words(self._backend.words, self._device))
            return self._backend.words(noise, blocks)

        return self._guard.either(tuned, lambda: plain.words(noise, blocks))

    def products(self) -> TorchProducts:
        """The backend's norms and sums. They fall back by themselves, so that a sum is rounded as its norm was."""
        return self._backend.products(self._guard)


_kernels = functools.cache(Kernels)


def kernels_for(device: torch.device) -> Kernels:
    asked = os.environ.get("HUSHGRAD_BACKEND") or "auto"
    if asked not in ("auto", plain.NAME):
        raise SettingError(f"HUSHGRAD_BACKEND is {asked!r}. Set it to torch or auto, or unset it.")
    return _kernels(device, asked == "auto")


def run(launches: Launches) -> None:
    # Everything is compiled first, so that an interrupt during the slow part leaves no update half done.
    calls = [kernels_for(device).prepare(kind, tasks) for (device, kind), tasks in launches.items()]
    for call in calls:
        call()
