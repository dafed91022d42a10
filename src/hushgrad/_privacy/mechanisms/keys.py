"""The secret behind noise and sampling. It lives in memory only."""

import hashlib
import secrets
from typing import NoReturn

from hushgrad._core.errors import NotPicklableError, check_count

_HASH_BYTES = 8
NOT_PICKLED = "A trainer holds the key to its noise, and cannot be pickled or copied. Use save()."


def new_secret(seed: int | None, use: str = "") -> bytes:
    """32 bytes from the operating system, or, given a seed, 32 bytes that whoever knows it can recompute.

    One seed gives unrelated secrets for different uses. Two releases with the same noise would give each other away.
    """
    if seed is None:
        return secrets.token_bytes(32)
    return hashlib.sha256(f"hushgrad seed {check_count('seed', seed, low=0)}{use}".encode()).digest()


def fingerprint(secret: bytes, salt: str, known: str | None = None) -> str:
    """Return a salted hash of `secret`, to tell whether a resumed run has the same seed. `known` lends its salt.

    The hash is slow, so as to be a poor way of trying seeds. The salt keeps one run's tries from serving for another.
    """
    salt = known[: -2 * _HASH_BYTES] if known else salt
    salted = f"hushgrad fingerprint{salt}".encode()
    return salt + hashlib.scrypt(secret, salt=salted, n=2**13, r=8, p=1, dklen=_HASH_BYTES).hex()


class Keys:
    """An independent ChaCha20 key for each purpose. They serve the steps from `first_step` on."""

    def __init__(self, secret: bytes, first_step: int = 0) -> None:
        self.first_step = first_step
        self.groups = _derive(secret, f"groups from {first_step}")
        self.noise = _derive(secret, "noise")
        self.sampling = _derive(secret, "sampling")
        self._torch = _derive(secret, "torch")

    def seed(self, *position: int | str) -> bytes:
        """A seed for dropout and augmentation at one position in a run."""
        return _derive(self._torch, repr(position))

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(NOT_PICKLED)


def _derive(key: bytes, purpose: str) -> bytes:
    return hashlib.blake2b(purpose.encode(), key=key, digest_size=32).digest()
