"""Which private runs a model's weights hold, so that the next run counts them.

They are found in three ways: by the model object; by a Hugging Face model's configuration or folder; and, since a
`state_dict` has no room for them, by the weights' own values, under which this machine keeps a note.
"""

import hashlib
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from hushgrad._core import notes
from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._distributed import ParallelStrategy
from hushgrad._privacy.mechanisms import EarlierRun, Plan, distinct
from hushgrad._storage.checkpoint import restored_runs, stored_runs
from hushgrad._storage.report import runs_behind
from hushgrad._torch.private import version
from hushgrad._torch.shards import local

# Noise moves every coordinate that trains, so the first few of a few parameters tell these weights from all others.
_VALUES, _PARAMETERS = 16, 4
_STEPS_UNREAD = 256  # so many steps' values stay on the device, so that no step waits for it
_of_module: "weakref.WeakKeyDictionary[nn.Module, Provenance]" = weakref.WeakKeyDictionary()


class Provenance:
    """Tracks which private runs one model's weights hold, without keeping it alive. All ranks make it together."""

    def __init__(self, strategy: ParallelStrategy) -> None:
        parameters = strategy.parameters()
        self._is_first = strategy.ranks.rank == 0
        self._modules = weakref.WeakSet(strategy.modules.values())
        self._parameters = weakref.WeakValueDictionary[str, Tensor](parameters)
        self._trained: set[str] = set()
        self._followed = weakref.WeakSet[nn.Module]()
        self._prefetched = strategy.prefetched_tables  # which a pipeline or lazy noise may change at any time
        self._versions: dict[str, tuple[int, int]] | None = None  # after this run's latest step or load
        self._past: set[str] = set()  # a fingerprint for each step
        self._unread: list[Tensor] = []
        self._runs: tuple[EarlierRun, ...] = ()
        self.inherited = self._runs = self.arrived(strategy)

    def arrived(self, strategy: ParallelStrategy) -> tuple[EarlierRun, ...]:
        """The runs in the weights, if anything but this run has changed them since its last step. All ranks ask."""
        if self._versions is not None and not strategy.ranks.any(self._is_disturbed()):
            return ()
        self._parameters.update(parameters := strategy.parameters())
        found = self.others() if self._is_first else ()
        shared = strategy.ranks.first(json.dumps(stored_runs(found)) if found else None)
        runs = (
            tuple(restored_runs(json.loads(shared), "The list of the model's earlier runs")) if shared else ()
        )
        if not self._trained:
            self.inherited, self._start = runs, _summaries(parameters)
            self._frozen = {
                name: _first_values(parameter)
                for name, parameter in parameters.items()
                if not parameter.requires_grad
            }
        return runs

    def others(self) -> tuple[EarlierRun, ...]:
        """What `arrived` finds, as far as this process can tell alone."""
        if not self._is_disturbed():
            return ()
        # A seeded run may have the very values that it had when it was run before.
        kept = {name for name, _ in self._present_versions().items() & (self._versions or {}).items()}
        return _runs_in(
            self._modules, dict(self._parameters), kept | self._prefetched if self._versions else set(), self
        )

    def note(self, strategy: ParallelStrategy, runs: Iterable[EarlierRun]) -> None:
        """Note that the weights now hold `runs`."""
        self._runs = tuple(runs)
        parameters = strategy.parameters(look_again=False)
        trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        if not self._trained.issuperset(trained) or self._is_superseded():
            self._trained.update(trained)
            for module in strategy.modules.values():  # all above them too, as adapters are merged into those
                if any(parameter.requires_grad for parameter in module.parameters()):
                    _of_module[module] = self
                    self._followed.add(module)
        self._versions = self._present_versions()
        values = (_values(parameters[name]) for name in reversed(trained))
        last = next((found for found in values if found is not None and found.numel() > 1), None)
        if last is not None:
            self._unread.append(last.detach().flatten()[:_VALUES].clone())
        if len(self._unread) > _STEPS_UNREAD:
            self._read_past()

    @contextmanager
    def own_changes(self) -> Iterator[None]:
        """Do not take the block's changes to the weights for another run's: it applies updates that were put off."""
        was_disturbed = self._is_disturbed()
        yield
        self._versions = self._versions if was_disturbed else self._present_versions()

    def publish(self) -> None:
        """Store the runs under the weights' fingerprints, so that they are found however the weights are saved."""
        if self._is_first and self._runs:
            runs = stored_runs(distinct([*self._runs, *self.others()]))
            for fingerprint in self._fingerprints():
                notes.write("weights", fingerprint, runs)

    def _is_disturbed(self) -> bool:
        return self._versions != self._present_versions() or self._is_superseded()

    def _present_versions(self) -> dict[str, tuple[int, int]]:
        named = self._parameters.items()
        return {
            name: (id(parameter), version(parameter))
            for name, parameter in named
            if name not in self._prefetched
        }

    def _is_superseded(self) -> bool:
        return any(_of_module[module] is not self for module in self._followed)

    def _alive(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self._parameters.items() if name in self._trained}

    def _fingerprints(self) -> list[str]:
        """The fingerprints of some parameters that have moved, from the first to the last."""
        alive = list(self._alive().items())
        moved = []
        for name, parameter in alive[:: max(1, len(alive) // _PARAMETERS)] + alive[-1:]:
            values = _first_values(parameter)
            if values != self._start.get(name, (None,))[0] and (fingerprint := _fingerprint(values)):
                moved.append(fingerprint)
        return moved

    def _read_past(self) -> set[str]:
        moved = {_first_values(values) for values in self._unread} - {
            first for first, _ in self._start.values()
        }
        self._past.update(filter(None, map(_fingerprint, moved)))
        self._unread.clear()
        return self._past

    def _held(self, parameters: Iterable[Tensor]) -> tuple[EarlierRun, ...]:
        """The runs in `parameters`. A model that was reset, or lost its adapters unmerged, has only its first ones."""
        present = set(map(id, parameters))
        trained = self._alive()
        now = _summaries(trained)
        is_reset = len(now) == len(self._trained) and now.items() <= self._start.items()
        is_unloaded = present.isdisjoint(map(id, trained.values())) and all(
            id(frozen := self._parameters.get(name)) in present and _first_values(frozen) == values  # type: ignore[arg-type]
            for name, values in self._frozen.items()
        )
        return self.inherited if is_reset or (is_unloaded and self._frozen) else self._runs


def plan_after(
    make_plan: Callable[..., Plan],
    given: Sequence[EarlierRun],
    inherited: Sequence[EarlierRun],
    other_data: bool,
) -> tuple[Plan, HushgradError | None]:
    """The plan with the runs that were given and those that the weights hold, and why it may take no step.

    A refusal that is due to the weights waits for the first step, since a checkpoint may yet replace them.
    """
    if not isinstance(other_data, bool):
        raise SettingError(f"other_data is {other_data!r}. Give True or False.")
    unknown = tuple(run for run in inherited if not any(other.covers(run) for other in given))
    if other_data or not unknown:
        return replace(make_plan(earlier=tuple(given)), on_other_data=unknown), None
    runs = distinct([*inherited, *given])
    try:
        return make_plan(earlier=runs), None
    except HushgradError as error:
        refusal = type(error)(
            f"The model's weights come from private training, which counts too. {error} Or start from a new model; or, "
            "if that training had no one in common with this data, say so with other_data=True (--other-data)."
        )
    return replace(make_plan(earlier=tuple(given)), earlier=runs), refusal


def _runs_in(
    modules: Iterable[nn.Module], parameters: Mapping[str, Tensor], unchanged: Set[str], asking: Provenance
) -> tuple[EarlierRun, ...]:
    modules = list(modules)
    runs = list[EarlierRun]()
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    for config in configs.values():
        runs += runs_behind(config)
    fingerprints = [
        found
        for name, parameter in parameters.items()
        if name not in unchanged and (found := _fingerprint(_first_values(parameter)))
    ]
    found_notes = {name: note for name in fingerprints if (note := notes.read("weights", name)) is not None}
    for name, note in found_notes.items():
        runs += restored_runs(note, str(notes.path("weights", name)))
    followed = {_of_module[module] for module in modules if module in _of_module}
    for provenance in dict.fromkeys(_of_module.values()):
        if provenance is asking:
            continue
        shared = set(fingerprints).intersection([*provenance._fingerprints(), *provenance._read_past()])
        if provenance in followed:
            runs += provenance._held(parameters.values())
        elif shared and not shared & found_notes.keys():
            runs += provenance._runs  # a copy, in this process, of weights that were never saved
    return distinct(runs)


def _values(parameter: Tensor) -> Tensor | None:
    """The local shard, if it is of plain floats. The first rank's begins alike under any parallel strategy."""
    if nn.parameter.is_lazy(parameter) or type(values := local(parameter)) not in (Tensor, nn.Parameter):
        return None
    return (
        values
        if values.layout == torch.strided and values.is_floating_point() and not values.is_meta
        else None
    )


def _first_values(parameter: Tensor) -> tuple[float, ...]:
    values = _values(parameter)
    return () if values is None else tuple(values.detach().flatten()[:_VALUES].tolist())


def _summaries(parameters: Mapping[str, Tensor]) -> dict[str, tuple[tuple[float, ...], float]]:
    summaries = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad and (values := _values(parameter)) is not None:
            summaries[name] = _first_values(parameter), float(values.detach().sum())
    return summaries


def _fingerprint(values: tuple[float, ...]) -> str | None:
    """A hash of `values`, or None for values that others could have too, such as zeros."""
    if len(set(values)) <= max(1, len(values) // 2) or any(value != value for value in values):
        return None
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
