"""One clipping norm for each group of parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.clipping.rule import Clipping


@dataclass(frozen=True)
class PerLayerClipping(Clipping):
    """Clip groups of parameters apart. The noise follows the overall clipping norm, √(Σ max_norms²).

    `max_norms` maps names of modules or parameters to clipping norms. A parameter belongs to the longest name
    that covers it, and "" covers all. A list instead gives one norm for each trainable parameter, in the
    order of `model.parameters()`.
    """

    max_norms: Mapping[str, float] | Sequence[float]

    def __post_init__(self) -> None:
        given = self.max_norms
        checked: dict[str, float] | tuple[float, ...] = ()
        if isinstance(given, Mapping) and all(isinstance(name, str) for name in given):
            checked = {name: check_number(f"max_norms[{name!r}]", norm) for name, norm in given.items()}
        elif isinstance(given, list | tuple):
            checked = tuple(check_number(f"max_norms[{index}]", norm) for index, norm in enumerate(given))
        if not checked:
            raise SettingError(
                f"max_norms is {given!r}. Give a dict from names to clipping norms, or a list of them."
            )
        # A copy, so that the user cannot move a norm away from the noise that was sized for it.
        object.__setattr__(self, "max_norms", checked)

    def _first_norm(self) -> float:
        return math.hypot(*self._group_norms())

    def _group_norms(self) -> list[float]:
        return list(self.max_norms.values() if isinstance(self.max_norms, Mapping) else self.max_norms)

    def _scales(self, clipping_norm: float) -> Sequence[float]:
        return [norm * (clipping_norm / self._first_norm()) for norm in self._group_norms()]

    def _groups(self, trainable: Mapping[str, bool]) -> dict[str, int]:
        names = [name for name, trains in trainable.items() if trains]
        if not isinstance(self.max_norms, Mapping):
            if len(names) != len(self.max_norms):
                raise SettingError(
                    f"max_norms has {len(self.max_norms)} clipping norms for {len(names)} trainable parameters. "
                    "Give one for each, or a dict from module names to clipping norms."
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
                f'max_norms has no clipping norm for {uncovered[0]!r}. Add it, or add "" for all the rest.'
            )
        return {name: numbers[covering[name][-1]] for name in names}


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]
