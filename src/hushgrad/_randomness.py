"""The global generators of torch, NumPy and Python, from which dropout and augmentation draw."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from hushgrad._torch_private import cpu_generator_state


def reseed(seed: bytes | int, device: torch.device) -> None:
    """A secret is given as bytes. They fill each generator's whole state, of which `manual_seed` would set 32 bits."""
    if isinstance(seed, int):
        seed = str(seed).encode()
    words = np.frombuffer(hashlib.shake_256(seed).digest(4 * 642), np.uint32)
    torch.set_rng_state(cpu_generator_state(words[:624]))
    np.random.seed(words[624:632])
    random.seed(words[632:640].tobytes())
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(int.from_bytes(words[640:].tobytes())).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def generator_rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts the generators back to where they are now."""
    module = None if device.type == "cpu" else torch.get_device_module(device)
    on_host, on_device = torch.get_rng_state(), module and module.get_rng_state(device)
    of_numpy, of_python = np.random.get_state(), random.getstate()

    def rewind() -> None:
        torch.set_rng_state(on_host)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        if module:
            module.set_rng_state(on_device, device)

    return rewind


@contextlib.contextmanager
def seeded(seed: bytes | int | None, device: torch.device) -> Iterator[None]:
    """Run the block on the generators at `seed`, and put them back. None leaves them alone."""
    if seed is None:
        yield
        return
    rewind = generator_rewinder(device)
    try:
        reseed(seed, device)
        yield
    finally:
        rewind()
