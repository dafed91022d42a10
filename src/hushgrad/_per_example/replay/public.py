"""What a program held before it drew its first batch, and so cannot have computed from one."""

import gc
import weakref
from collections.abc import Hashable

from torch import Tensor, nn

from hushgrad._torch.private import MODULE_INTERNALS, storage_of, version


class PublicValues:
    """All tensors, for as long as they are not written to, all modules, and the numbers that those hold."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[weakref.ref[Tensor], object]] = {}
        self._floats: dict[int, float] = {}
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.ignored_labels = {-100, -1, 0, 1}
        for value in gc.get_objects():
            if (kind := type(value)) is Tensor or kind is nn.Parameter:
                self._tensors[id(value)] = weakref.ref(value), _stamp(value)
            elif (
                issubclass(kind, nn.Module)
                and vars(value).keys() >= MODULE_INTERNALS
                and issubclass(kind, Hashable)
            ):
                self.modules.add(value)
                if type(ignored := vars(value).get("ignore_index")) is int:
                    self.ignored_labels.add(ignored)
                self._floats |= {id(held): held for held in vars(value).values() if type(held) is float}

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return id(value) in self._floats
        reference, stamp = self._tensors.get(id(value), (lambda: None, None))
        return reference() is value and stamp == _stamp(value)

    def sharing(self, storage: object) -> list[Tensor]:
        """Those whose values lie in `storage`."""
        tensors = (reference() for reference, _ in self._tensors.values())
        return [tensor for tensor in tensors if type(tensor) is Tensor and storage_of(tensor) is storage]


def _stamp(tensor: Tensor) -> object:
    return tensor.is_inference() or version(tensor), id(storage_of(tensor))
