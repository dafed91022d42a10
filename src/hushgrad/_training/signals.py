"""Keeping signal handlers out of work that must not be cut in two."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# What a terminal or a cluster's scheduler sends. A time-out's alarm is meant to break in, and is left alone.
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
# A second Ctrl-C this many seconds after the first means that the user will not wait.
_PATIENCE = 2.0


@contextmanager
def deferred_signals(*, breakable: bool = False) -> Iterator[None]:
    """Run Python's handlers only once the block has ended. If `breakable`, an insistent Ctrl-C gets through.

    A handler runs between any two instructions of the main thread, where no `finally` can protect against it.
    """
    with ExitStack() as stack:
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in _SIGNALS:
            if is_main_thread and callable(handler := signal.getsignal(number)):
                deferral = _Deferral(number, handler, breakable and number == signal.SIGINT)
                stack.callback(deferral.end)
                signal.signal(number, deferral)
        yield


class _Deferral:
    """Stands in for one signal's handler."""

    def __init__(
        self, number: int, handler: Callable[[int, FrameType | None], object], breakable: bool
    ) -> None:
        self._number, self._handler, self._breakable = number, handler, breakable
        self._owner: int | None = os.getpid()  # a process that is forked within the block never sees its end
        self._arrived: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        insists = self._breakable and self._arrived is not None and now - self._arrived > _PATIENCE
        if insists or self._owner != os.getpid():
            self._arrived = None
            self._handler(number, frame)
        elif self._arrived is None:
            self._arrived = now

    def end(self) -> None:
        is_in_place = signal.getsignal(self._number) is self  # the block may have set a handler of its own
        if is_in_place:
            signal.signal(self._number, self._handler)
        self._owner = None
        if self._arrived is not None:
            self._handler(self._number, None)
