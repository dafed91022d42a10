"""One piece of work on a thread of its own, and on CUDA a stream of its own."""

import functools
import threading
from collections.abc import Callable

import torch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Worker:
    """Runs `work` on a new thread, at once. Tensors that cross between the two threads must outlive `wait`."""

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self.error: BaseException | None = None
        self._done = threading.Event()
        self._stream = _side_stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))
        self._thread = threading.Thread(target=self._run, args=(work,), name="hushgrad tables", daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            if self._stream:
                torch.cuda.set_stream(self._stream)
            work()
        except BaseException as error:
            self.error = error
        finally:
            self._done.set()

    def wait(self) -> None:
        self._done.wait()  # a join that Ctrl-C cuts short takes the thread for ended
        self._thread.join()
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
