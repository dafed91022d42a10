"""The size and the labels that a run is planned from. They are drawn once, with noise, and kept for its resumes."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hushgrad._cli.job_options import JobOptions
from hushgrad._cli.jobs.folder import Folder
from hushgrad._core.errors import SettingError, check_count
from hushgrad._distributed import Ranks
from hushgrad._privacy.accounting import least_noise
from hushgrad._privacy.mechanisms import EarlierRun, Keys, Selection, make_plan, new_secret
from hushgrad._storage.checkpoint import restored_selection, stored_selection
from hushgrad._storage.report import read_earlier, runs_behind
from hushgrad._training import plan_after


@dataclass(frozen=True)
class Choice:
    """The noised size and the labels, which may be published. Without a `selection` they are exact."""

    size: int
    labels: list[str]
    selection: Selection | None

    @classmethod
    def drawn(
        cls,
        options: JobOptions,
        size: int,
        given: list[str],
        counts: Counter[str] | None,
        keys: Keys | None,
        *,
        inherited: Sequence[EarlierRun] = (),
        fewest: int = 2,
    ) -> "Choice":
        """Noise the size, and select the labels from any `counts`. A dry run has no `keys`, and so draws no noise."""
        if not options.is_private:
            return cls(size, given if counts is None else sorted(counts), None)
        selection = Selection.within(options.epsilon)
        size = selection.noised_size(size, keys) if keys else max(size, selection.least_size)
        if counts is None:
            return cls(size, given, selection)
        whole = whole_noise(options, size, inherited, selects=True)
        selection = selection.with_labels(whole, options.delta_for(size), size)
        passing = sorted(label for label, count in counts.items() if count > selection.threshold)
        if len(labels := selection.labels(counts, keys) if keys else passing) < fewest:
            raise SettingError(
                f"Too few labels are common enough to be published privately: at this epsilon each needs more than "
                f"about {selection.threshold:.0f} {'people' if options.person_column else 'rows'}. "
                f"{'That is more because of the earlier runs. ' * bool(options.earlier or inherited)}"
                "If the names are known without the data, give them with --labels; or else give a larger --epsilon. "
                "Do not just try again: each draw spends a little epsilon."
            )
        return cls(size, labels, selection)

    def stored(self) -> dict[str, Any]:
        selection = self.selection and stored_selection(self.selection)
        return {"dataset_size": self.size, "labels": self.labels, "selection": selection}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Choice":
        selection = stored["selection"] and restored_selection(stored["selection"])
        return cls(
            check_count("dataset_size", stored["dataset_size"]), list(map(str, stored["labels"])), selection
        )


def inherited_runs(options: JobOptions, config: Any) -> list[EarlierRun]:
    """The runs in the weights of the model with this `config`, unless they were on other data."""
    return [] if options.other_data else runs_behind(config)


def whole_noise(
    options: JobOptions, size: int, inherited: Sequence[EarlierRun] = (), *, selects: bool
) -> float:
    """The noise on one count that took all the budget that is left by --earlier and by the model's `inherited` runs.

    A run that `selects` labels or a schema has less of δ. A run without privacy has the settings of one at ε = 8.
    """
    given = read_earlier(options.earlier)
    if not (options.is_private and (given or inherited)):
        return least_noise(options.epsilon if options.is_private else 8.0, options.delta_for(size), 1.0, 1)
    one_count = partial(
        make_plan,
        dataset_size=size,
        batch_size=size,
        epochs=None,
        steps=1,
        epsilon=options.epsilon,
        delta=options.delta_for(size),
        noise_multiplier=None,
        rows_per_person=1 if options.person_column else None,
        selection=Selection.at_most(options.epsilon, options.delta_for(size), selects=selects),
    )
    plan, refusal = plan_after(one_count, given, inherited, other_data=False)
    if refusal:
        raise refusal
    return plan.noise_multiplier


def drawn_once(
    draw: Callable[[Keys | None], dict[str, Any]], folder: Folder, options: JobOptions, ranks: Ranks, use: str
) -> dict[str, Any]:
    """The run that `folder` holds; or else the JSON that `draw` gives on the first process. All processes call it.

    `draw` gets the keys for this `use`, such as the model's name; and none in a dry run.
    """
    found = None
    if ranks.rank == 0:
        found = json.dumps(folder.stored() or draw(None if options.dry_run else keys_for(options, use)))
    return dict(json.loads(str(ranks.first(found))))


def keys_for(options: JobOptions, use: str) -> Keys:
    """Keys for what is released before the steps. With one seed, another use or a later run gets others."""
    digest = hashlib.sha256(repr((use, options.earlier, options.epsilon)).encode()).hexdigest()
    return Keys(new_secret(options.seed, f" for a plan {digest}"))
