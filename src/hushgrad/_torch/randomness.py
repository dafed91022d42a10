"""The global generators of torch, NumPy and Python, from which dropout and augmentation draw."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from hushgrad._torch.private import cpu_generator_state


def reseed(seed: bytes | int, device: torch.device, outside_torch: bytes | None = None) -> None:
    """Seed the global generators of torch, NumPy and Python. The last two follow `outside_torch`, if it is given.

    A secret is given as bytes. They fill each generator's whole state, of which `manual_seed` would set 32 bits.
    """
    if isinstance(seed, int):
        seed = str(seed).encode()
    words = np.frombuffer(hashlib.shake_256(seed).digest(4 * 642), np.uint32)
    torch.set_rng_state(cpu_generator_state(words[:624]))
    others = (
        words[624:640]
        if outside_torch is None
        else np.frombuffer(hashlib.sha512(outside_torch).digest(), np.uint32)
    )
    np.random.seed(others[:8])
    random.seed(others[8:].tobytes())
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(int.from_bytes(words[640:].tobytes())).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def torch_states(device: torch.device) -> list[torch.Tensor]:
    """Return the states of torch's generators for the host and for `device`."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def states_outside_torch() -> tuple[object, ...]:
    """A value that changes with each draw from Python's or NumPy's global generator."""
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())


def host_states() -> tuple[object, ...]:
    """A value that changes with each draw from the global generator of Python, NumPy or torch on the host."""
    return torch.get_rng_state().numpy().tobytes(), *states_outside_torch()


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
