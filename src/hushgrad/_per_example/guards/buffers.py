"""The guard that keeps a pass from writing private data into the model's buffers."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hushgrad._per_example.guards.writes import Write, as_bytes, same_values, written_buffer
from hushgrad._torch.devices import Download
from hushgrad._torch.private import own_buffers


@contextmanager
def restored_buffers(
    modules: Mapping[str, nn.Module], writes: dict[str, Write]
) -> Iterator[Callable[[], None]]:
    """Put back any buffer of the named `modules` that the block changes, and add its new value to `writes`.

    One that is added, removed or given another shape is refused. Reading the comparison makes the host wait for a GPU.
    So once the user's code has run, the block may queue it by calling the function that is yielded, and go on.
    """
    tables = list(map(own_buffers, modules.values()))
    before = {index: dict(table.items()) for index, table in enumerate(tables) if table}
    snapshot = _Snapshot(
        [buffer for table in before.values() for buffer in table.values() if buffer is not None]
    )
    changed: list[str] = []
    try:
        yield snapshot.compare
    finally:
        written = snapshot.restore()
        for index in sorted({*before, *itertools.compress(itertools.count(), tables)}):
            old, new = before.get(index, {}), dict(tables[index].items())
            names = [n for n in new | old if new.get(n) is not old.get(n) or id(old.get(n)) in written]
            for name in names:
                path, target = f"{list(modules)[index]}.{name}".lstrip("."), old.get(name)
                value = written.get(id(new.get(name)), new.get(name))
                if target is None or value is None or value.shape != target.shape:
                    changed.append(path)
                else:
                    writes[path] = Write(path, target, value.detach())
            if names:
                tables[index].clear()
                tables[index].update(old)
    if changed:
        raise written_buffer(changed[0])


class _Snapshot:
    """The buffers' values, since neither `.data` nor the batch-norm kernels advance a version counter.

    Buffers of one device and dtype are copied, and compared, together.
    """

    @torch.no_grad()
    def __init__(self, buffers: Sequence[Tensor]) -> None:
        kinds: dict[Hashable, list[Tensor]] = defaultdict(list)
        self._sparse = [(buffer, buffer.clone()) for buffer in buffers if buffer.layout != torch.strided]
        for buffer in buffers:
            if buffer.layout == torch.strided:
                kinds[type(buffer), buffer.device, buffer.dtype].append(buffer)
        self._copies = [(alike, list(map(_form, alike)), _joined(alike)) for alike in kinds.values()]
        self._verdicts: list[Download | None] | None = None

    @torch.no_grad()
    def compare(self) -> None:
        self._verdicts = [
            Download((as_bytes(_joined(alike)) != as_bytes(copy)).any())
            if list(map(_form, alike)) == forms
            else None
            for alike, forms, copy in self._copies
        ]

    @torch.no_grad()
    def restore(self) -> dict[int, Tensor]:
        """Put back the buffers that differ, and return their new values by their ids."""
        if self._verdicts is None:
            self.compare()
        suspects = list(self._sparse)
        for (alike, forms, copy), verdict in zip(self._copies, self._verdicts or (), strict=True):
            if verdict is None or verdict.wait():
                parts = copy.split([shape.numel() for shape, _ in forms])
                suspects += [
                    (b, part.view(form[0])) for b, part, form in zip(alike, parts, forms, strict=True)
                ]
        written = {}
        for buffer, old in suspects:
            if not same_values(buffer, old):
                written[id(buffer)] = buffer.data
                buffer.data = old.clone()
        return written


def _form(tensor: Tensor) -> tuple[torch.Size, Hashable]:
    return tensor.shape, (tensor.dtype, tensor.device)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # which refuses to join some dtypes
        return torch.cat([tensor.flatten() for tensor in tensors])
