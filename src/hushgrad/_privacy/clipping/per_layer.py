"""One bound for each group of parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.clipping.rule import Clipping


@dataclass(frozen=True)
class PerLayerClipping(Clipping):
    """Clip groups of parameters apart. The noise follows the overall bound, √(Σ bound²).

    `max_norms` maps names of modules or parameters to bounds. A parameter belongs to the longest name
    that covers it, and "" covers all. A list instead gives one bound for each trainable parameter, in the
    order of `model.parameters()`.
    """

    max_norms: Mapping[str, float] | Sequence[float]

    def __post_init__(self) -> None:
        given = self.max_norms
        own: dict[str, float] | tuple[float, ...] = ()
        if isinstance(given, Mapping) and all(isinstance(name, str) for name in given):
            own = {
                name: check_number(f"max_norms[{name!r}]", clipping_norm)
                for name, clipping_norm in given.items()
            }
        elif isinstance(given, list | tuple):
            own = tuple(
                check_number(f"max_norms[{index}]", clipping_norm)
                for index, clipping_norm in enumerate(given)
            )
        if not own:
            raise SettingError(
                f"max_norms is {given!r}. Give a dict from names to bounds, or a list of bounds."
            )
        # A copy, so that the caller cannot move a bound away from the noise that was sized for it.
        object.__setattr__(self, "max_norms", own)

    def _first_norm(self) -> float:
        return math.hypot(*self._bounds())

    def _bounds(self) -> list[float]:
        return list(self.max_norms.values() if isinstance(self.max_norms, Mapping) else self.max_norms)

    def _scales(self, clipping_norm: float) -> Sequence[float]:
        return [own * (clipping_norm / self._first_norm()) for own in self._bounds()]

    def _groups(self, trainable: Mapping[str, bool]) -> dict[str, int]:
        names = [name for name, trains in trainable.items() if trains]
        if not isinstance(self.max_norms, Mapping):
            if len(names) != len(self.max_norms):
                raise SettingError(
                    f"max_norms has {len(self.max_norms)} bounds for {len(names)} trainable parameters. "
                    "Give one for each, or a dict from module names to bounds."
                )
            return {name: index for index, name in enumerate(names)}
        numbers = {prefix: index for index, prefix in enumerate(self.max_norms)}
        covering = {name: [prefix for prefix in _prefixes(name) if prefix in numbers] for name in trainable}
        if unused := numbers.keys() - {prefix for prefixes in covering.values() for prefix in prefixes}:
            raise SettingError(
                f"max_norms names {min(unused)!r}, which the model lacks. See named_parameters()."
            )
        if uncovered := [name for name in names if not covering[name]]:
            raise SettingError(
                f'max_norms has no bound for {uncovered[0]!r}. Add it, or add "" for all the rest.'
            )
        return {name: numbers[covering[name][-1]] for name in names}


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]
