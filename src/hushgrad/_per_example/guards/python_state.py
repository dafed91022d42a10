"""The values that some code keeps in plain Python, saved so that a change can be seen and undone."""

import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad._per_example.guards.loss_modules import MOST_ITEMS, held_by, names_in
from hushgrad._torch.private import MODULE_INTERNALS, member_tables, version

# A larger tensor is data or a table, not a running statistic.
_MOST_ELEMENTS = 1 << 16
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_WITH_STATE = (np.random.RandomState, torch.Generator)


class _Place(NamedTuple):
    """Where a value is kept. `rewind` puts the saved one back, and returns what undoes that."""

    has_changed: Callable[[], bool]
    rewind: Callable[[], Callable[[], object]]
    may_count: Callable[[], bool]  # whether the change could be a count of passes, or a size


class PythonState:
    """A shallow copy of `holders`: attributes, variables, containers, small tensors and random generators."""

    def __init__(self, holders: Iterable[object]) -> None:
        self._places: list[_Place] = []
        self._generators: list[_Place] = []
        self._outside_torch: list[_Place] = []
        # Nearly all places are small containers, and nearly always none has changed. So they are compared at once.
        self._tables: list[dict[Any, Any]] = []
        self._sequences: list[Any] = []
        self._keys: dict[int, tuple[list[Any], bool]] = {}
        self._seen: set[int] = set()
        for holder in holders:
            self._save(holder)
        self._sizes, self._values = self._contents()

    @property
    def is_current(self) -> bool:
        """Whether a new copy would be the same."""
        return not (self._generators or self._changed())

    def has_changed(self) -> bool:
        return bool(self._changed())

    def may_count(self) -> bool:
        """Whether more has changed than that tensors were stored, or a log has grown."""
        return any(place.may_count() for place in self._changed())

    def restore(self) -> None:
        for place in (*self._changed(), *self._generators):
            place.rewind()

    def rewind_generators_outside_torch(self) -> None:
        for place in self._outside_torch:
            place.rewind()

    @contextmanager
    def rewound(self, *, only_generators: bool = False) -> Iterator[None]:
        """The saved values are back for the length of the block."""
        with ExitStack() as stack:
            for place in self._generators if only_generators else (*self._changed(), *self._generators):
                stack.callback(place.rewind())
            yield

    def _contents(self) -> tuple[list[int], list[Any]]:
        each = [*map(dict.values, self._tables), *self._sequences]
        return list(map(len, each)), list(chain.from_iterable(each))

    def _changed(self) -> list[_Place]:
        places, (sizes, values) = self._places, self._contents()
        if sizes != self._sizes or not all(map(operator.is_, values, self._values)):
            saved, places = iter(self._values), list(places)
            for container, size in zip([*self._tables, *self._sequences], self._sizes, strict=True):
                before = list(islice(saved, size))
                now = container.values() if isinstance(container, dict) else container
                if len(now) != size or not all(map(operator.is_, now, before)):
                    places.append(self._place_of(container, before))
        return [place for place in places if place.has_changed()]

    def _place_of(self, container: Any, before: list[Any]) -> _Place:
        if not isinstance(container, dict):
            return _items(container, before)
        keys, is_attributes = self._keys[id(container)]
        return _entries(
            container, dict(zip(keys, before, strict=True)), _is_data if is_attributes else lambda _: True
        )

    def _save_table(self, table: dict[Any, Any], is_attributes: bool) -> None:
        self._tables.append(table)
        self._keys[id(table)] = list(dict.keys(table)), is_attributes

    def _save(self, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._save_table(attributes := vars(value), True)
            if children := member_tables([value])[1]:  # which a model may swap along with an attribute
                self._save_table(children, False)
            for name in attributes.keys() - MODULE_INTERNALS:
                if inspect.isfunction(member := attributes[name]):
                    for holder in held_by(member):
                        self._save(holder)
                elif not isinstance(member, nn.Module):
                    self._save(member)
        elif inspect.isfunction(value):
            self._save_variables(value)
        elif isinstance(value, dict | list | deque | set):
            if len(value) > MOST_ITEMS and not (isinstance(value, deque) and value.maxlen):
                self._places.append(_length(value))
            elif isinstance(value, dict):
                self._save_table(value, False)
            else:
                self._sequences.append(value)
        elif isinstance(value, Tensor):
            if type(value) is Tensor and not value.requires_grad and value.numel() <= _MOST_ELEMENTS:
                self._places += [_elements(value)] * (
                    value.layout == torch.strided and not value.is_inference()
                )
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _MOST_ELEMENTS and not value.dtype.hasobject:
                self._places.append(_value(value.copy, partial(np.copyto, value), _same_bytes))
        elif (accessors := _generator_state(value)) is not None:
            self._generators.append(_value(*accessors, lambda *_: False))
            if not isinstance(value, _WITH_STATE[1]):
                self._outside_torch.append(self._generators[-1])
        elif isinstance(getattr(value, "__dict__", None), dict) and not inspect.ismodule(value):
            self._save_table(vars(value), True)

    def _save_variables(self, function: Any) -> None:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # its variable has not been assigned yet
                self._places.append(
                    _variable(
                        partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")
                    )
                )
        scope = function.__globals__
        for name in scope.keys() & names_in(function.__code__):
            if not (callable(scope[name]) or inspect.ismodule(scope[name])):
                self._places.append(_variable(partial(scope.get, name), partial(scope.__setitem__, name)))


def _value(
    read: Callable[[], Any],
    write: Callable[[Any], object],
    same: Callable[[Any, Any], bool],
    may_count: Callable[[], bool] = lambda: True,
) -> _Place:
    saved = read()

    def rewind() -> Callable[[], object]:
        now = read()
        write(saved)
        return partial(write, now)

    return _Place(lambda: not same(saved, read()), rewind, may_count)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _ATOMS and one == other)


def _same_bytes(one: Any, other: Any) -> bool:
    return bool(one.tobytes() == other.tobytes())


def _is_data(value: object) -> bool:
    """Other new attributes, such as a flag that hooks have been added, go with changes that cannot be undone."""
    return (
        isinstance(value, int | float | Tensor | np.ndarray | np.generic | list | dict)
        and type(value) is not bool
    )


def _variable(read: Callable[[], Any], write: Callable[[Any], object]) -> _Place:
    return _value(read, write, _is_same, lambda: not isinstance(read(), Tensor))


def _entries(table: dict[Any, Any], saved: dict[Any, Any], is_removed: Callable[[object], bool]) -> _Place:
    def changed() -> list[object]:
        return [value for key, value in table.items() if key not in saved or not _is_same(value, saved[key])]

    def has_changed() -> bool:
        return len(table) != len(saved) or bool(changed())

    def rewind() -> Callable[[], object]:
        now = dict(table)
        for key in [key for key in table if key not in saved and is_removed(table[key])]:
            del table[key]
        put(saved)
        return partial(put, now)

    def put(entries: dict[Any, Any]) -> None:
        for key, value in entries.items():  # a Counter's `update` would add
            table[key] = value

    return _Place(has_changed, rewind, lambda: not all(isinstance(value, Tensor) for value in changed()))


def _items(values: Any, saved: list[Any]) -> _Place:
    def put(items: list[Any]) -> None:
        values.clear()
        (values.update if isinstance(values, set) else values.extend)(items)

    def rewind() -> Callable[[], object]:
        now = list(values)
        put(saved)
        return partial(put, now)

    def has_changed() -> bool:
        return len(values) != len(saved) or not all(map(_is_same, values, saved))

    return _Place(has_changed, rewind, lambda: len(values) <= len(saved) or isinstance(values, set))


def _length(values: Any) -> _Place:
    """Of a long container, only that is kept."""
    length = len(values)

    def rewind() -> Callable[[], object]:
        take = values.popitem if isinstance(values, dict) else values.pop
        tail = [take() for _ in range(0 if isinstance(values, set) else len(values) - length)][::-1]
        return lambda: values.update(dict(tail)) if isinstance(values, dict | set) else values.extend(tail)

    return _Place(lambda: len(values) != length, rewind, lambda: False)


def _elements(tensor: Tensor) -> _Place:
    """Its version tells of a change, for which the host need not wait."""
    place, before = _value(tensor.clone, tensor.data.copy_, lambda *_: False), version(tensor)
    return place._replace(has_changed=lambda: version(tensor) != before and type(tensor) is Tensor)


def _generator_state(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(value, np.random.Generator):
        return partial(getattr, value.bit_generator, "state"), partial(setattr, value.bit_generator, "state")
    if isinstance(value, _WITH_STATE):
        return value.get_state, value.set_state
    return (value.getstate, value.setstate) if type(value) is random.Random else None
