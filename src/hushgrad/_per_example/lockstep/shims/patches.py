"""Members of torch that are replaced for the length of a pass. On any other thread they act as before."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hushgrad._per_example.lockstep.level import Lockstep
from hushgrad._per_example.lockstep.tracking import REPLACED

_INHERITED = object()
# Each is an owner, a member's name, and a function from the present member to its replacement.
_patches: list[tuple[Any, str, Callable[[Any], Any]]] = []
# One thread at a time runs a pass, since the patches and the random generators are the whole process's.
exclusive = threading.RLock()
_depth = 0


def replace(owner: Any, name: str, replacement: Callable[[Any], Any]) -> None:
    _patches.append((owner, name, functools.lru_cache(maxsize=1)(replacement)))


def patch(owner: Any, name: str, when: Callable[[], Lockstep | None]) -> Callable[[Callable[..., Any]], Any]:
    """Where `when` gives a pass, the function is called with it, torch's own function, and the arguments."""

    def register(shim: Callable[..., Any]) -> Any:
        def replacement(original: Callable[..., Any]) -> Any:
            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                lockstep = when()
                return (
                    original(*args, **kwargs)
                    if lockstep is None
                    else shim(lockstep, original, *args, **kwargs)
                )

            REPLACED[patched] = original
            return patched

        replace(owner, name, replacement)
        return shim

    return register


@contextmanager
def installed() -> Iterator[None]:
    global _depth
    with exclusive:
        before = [] if _depth else [vars(owner).get(name, _INHERITED) for owner, name, _ in _patches]
        _depth += 1
        try:
            if before:
                for owner, name, replacement in _patches:
                    setattr(owner, name, replacement(getattr(owner, name)))
            yield
        finally:
            _depth -= 1
            for (owner, name, _), member in zip(_patches, before, strict=False):
                if member is not _INHERITED:
                    setattr(owner, name, member)
                elif name in vars(owner):
                    delattr(owner, name)
