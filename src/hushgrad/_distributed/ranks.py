"""The processes that train together, and the small collectives by which they agree and share errors."""

import contextlib
import json
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from hushgrad._core.errors import PeerError, PeerOutOfMemoryError, SettingError
from hushgrad._per_example.causes import Cause, Remedy
from hushgrad._torch.devices import is_out_of_memory
from hushgrad._torch.private import chosen_timeout, collectives_issued

_FINE, _CAUSE, _OUT_OF_MEMORY, _RAISED = range(4)
_ACTIONS = (None, "save", "load")
# How long a process that has raised waits for the others to hear of it. Under FSDP2 they may be
# held in an all-gather that it will never join.
_PATIENCE = timedelta(seconds=10)
_RESTART = "The ranks' collectives no longer pair up, so their connections were closed. Restart the job."
_sides: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = weakref.WeakKeyDictionary()
_severed: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def _side_of(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A gloo group of the same ranks, made once. All of them must ask together.

    The ranks wait for each other in it, so it has the time-out that the user gave, if there is one.
    """
    if group not in _sides:
        ranks = dist.get_process_group_ranks(group)
        partial = group.size() < dist.get_world_size()
        timeout = chosen_timeout(group) or chosen_timeout(dist.group.WORLD)
        _sides[group] = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=partial)
    return _sides[group]


class Ranks:
    """The processes that train together. All must call the same methods, in the same order.

    Their collectives use a gloo group of their own, `side`, so that they can never be paired with a model's.
    `others` are the groups that the model uses beside `group`, in the same order on all ranks.
    """

    def __init__(self, group: dist.ProcessGroup | None, others: Iterable[dist.ProcessGroup] = ()) -> None:
        self.join(group, others)

    def join(self, group: dist.ProcessGroup | None, others: Iterable[dist.ProcessGroup] = ()) -> None:
        """Join `group`, before the first pass. A framework may replicate a model that was built for one process."""
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.side = _side_of(group) if group is not None and self.size > 1 else None
        self._model_groups = [] if group is None else list(dict.fromkeys([group, *others]))
        self._issued_before: list[int] | None = None  # in each of those, when `together` was entered

    @property
    def is_severed(self) -> bool:
        return self.side is not None and self.side in _severed

    def require_all_to(self, action: Literal["save", "load"]) -> None:
        """Raise on all processes unless all are about to do `action`, as when a signal has reached only some."""
        if self.side is not None:
            self._message_or_raise(*self._all_reduce_status(_FINE, "", action))

    def raise_if_peer_failed(self) -> None:
        """Raise if another process has raised within `together`. `any` and `first` do this too."""
        self.first(None)

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds on any process."""
        return self.first("yes" if condition else None) is not None

    def first_cause(self, cause: Cause | None) -> Cause | None:
        """The cause from the lowest rank that gives one."""
        if (found := self.first(cause and f"{cause.remedy.name} {cause.text}")) is None:
            return None
        remedy, _, text = found.partition(" ")
        return Cause(text, Remedy[remedy])

    def first(self, message: str | None) -> str | None:
        """The message from the lowest rank that gives one."""
        if self.side is None:
            return message
        level = _FINE if message is None else _CAUSE
        return self._message_or_raise(*self._all_reduce_status(level, message or ""))

    def _message_or_raise(self, level: int, rank: int, text: str) -> str | None:
        if level > _CAUSE:
            kind = PeerError if level == _RAISED else PeerOutOfMemoryError
            advice = _RESTART if self.is_severed else ""
            raise kind(f"Rank {rank} stopped, so all ranks do. {text} {advice}".strip())
        return text if level == _CAUSE else None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Make an exception in the block an error on every process, at its next collective here."""
        if self.side is None:
            yield
            return
        if self.is_severed:
            raise PeerError(_RESTART)
        outer = self._issued_before
        self._issued_before = outer or list(map(collectives_issued, self._model_groups))
        try:
            try:
                yield
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                if not isinstance(error, PeerError):
                    self._announce(error)
                raise
            self.raise_if_peer_failed()
        finally:
            self._issued_before = outer

    def _announce(self, error: BaseException) -> None:
        level = _OUT_OF_MEMORY if is_out_of_memory(error) else _RAISED
        try:
            outcome = self._all_reduce_status(level, f"{type(error).__name__}: {error}")
        except (RuntimeError, PeerError):
            self._sever()
        else:
            if outcome[0] > level:  # less memory would not mend what another rank has met
                self._message_or_raise(*outcome)
        if self.is_severed:
            error.add_note(_RESTART)

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """End the job on an exception in the block, since that leaves the others' reductions unpaired for good."""
        try:
            yield
        except BaseException:
            self._sever()
            raise

    def _all_reduce_status(self, level: int, text: str, action: str | None = None) -> tuple[int, int, str]:
        assert self.side is not None
        if self.is_severed and level <= _CAUSE:
            raise PeerError(_RESTART)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        if level > _CAUSE:
            options.timeout = _PATIENCE
        priority = level * self.size + self.size - 1 - self.rank
        code = _ACTIONS.index(action)
        status = torch.tensor([priority, code, -code], device="cpu")
        self.side.allreduce([status], options).wait()
        highest, greatest_code, least_code = status.abs().tolist()
        level, from_last = divmod(highest, self.size)
        rank = self.size - 1 - from_last
        if level <= _CAUSE and greatest_code != least_code:
            raise PeerError(
                f"Only some ranks have called {_ACTIONS[greatest_code]}. Call it on all of them, after the same step. "
                "In a signal handler, call trainer.stop(), and save after the loop."
            )
        text = "" if level == _FINE else self.share(text.encode(), rank).decode()
        if level > _CAUSE and not self._are_paired():
            self._sever()
        return level, rank, text

    def _are_paired(self) -> bool:
        """Whether all ranks have issued as many collectives.

        NCCL only queues one, so a rank can come here with gathers that a rank which has raised never joined.
        A second try would pair them with other blocks.
        """
        now = list(map(collectives_issued, self._model_groups))
        issued = [count - before for count, before in zip(now, self._issued_before or now, strict=True)]
        extremes = torch.tensor([[count, -count] for count in issued], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.side)
        return not extremes.sum(1).any()

    def _sever(self) -> None:
        """Close the model's connections, so that the others fail even if this process lives on."""
        if self.side is None or self.is_severed:
            return
        _severed.add(self.side)
        for group in self._model_groups:
            with contextlib.suppress(RuntimeError):
                if dist.get_backend(group) != "gloo":
                    group.abort()
                elif group.size() > 1:  # gloo has no abort, but closes a group in which a wait times out
                    peer = (group.rank() + 1) % group.size()
                    group.recv([torch.empty(1, device="cpu")], peer, 2**30).wait(timedelta(milliseconds=1))

    def share(self, message: bytes, rank: int = 0) -> bytes:
        """The message that process `rank` gives."""
        if self.side is None:
            return message
        length = torch.tensor([len(message)], device="cpu")
        dist.broadcast(length, group=self.side, group_src=rank)
        values = list(message) if self.rank == rank else [0] * int(length)
        content = torch.tensor(values, dtype=torch.uint8, device="cpu")
        dist.broadcast(content, group=self.side, group_src=rank)
        return content.numpy().tobytes()

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over the processes."""
        if self.side is None:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(sums, group=self.side)
        return list(sums.tolist())

    def least(self, number: int) -> int:
        """The least that any process gives."""
        self.raise_if_peer_failed()
        numbers = [number if rank == self.rank else 0 for rank in range(self.size)]
        return int(min(self.total(numbers)))

    def require_same(self, settings: Mapping[str, Any]) -> None:
        """Raise on this process if its `settings` differ from rank 0's. Call it inside `together`."""
        if self.side is None:
            return
        encoded = json.dumps(settings, default=repr)
        self.raise_if_peer_failed()
        first = json.loads(self.share(encoded.encode()))
        for name, value in json.loads(encoded).items():
            if value != first.get(name):
                raise SettingError(
                    f"The ranks disagree on {name}: {str(first.get(name))[:200]} on rank 0, {str(value)[:200]} on "
                    f"rank {self.rank}. Give every rank the same model, the same settings and the whole dataset."
                )
        self.raise_if_peer_failed()
