"""The size and the labels that a run is planned from. They are drawn once, with noise, and kept for its resumes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from hushgrad._cli.finetune.settings import Options, delta_for
from hushgrad._core.errors import SettingError, check_count
from hushgrad._privacy.mechanisms import Keys, Selection
from hushgrad._storage.checkpoint import restored_selection, stored_selection


@dataclass(frozen=True)
class Choice:
    """The noised size and the labels, which may be published. An output folder of format 1 has the exact size."""

    size: int
    labels: list[str]
    selection: Selection | None

    @classmethod
    def drawn(
        cls, options: Options, size: int, given: list[str], counts: Counter[str] | None, keys: Keys | None
    ) -> "Choice":
        """Noise the size, and select the labels from any `counts`. A dry run has no `keys`, and so draws no noise."""
        selection = Selection.within(options.epsilon)
        size = selection.noised_size(size, keys) if keys else max(size, selection.least_size)
        if counts is None:
            return cls(size, given, selection)
        selection = selection.with_labels(options.epsilon, delta_for(options, size), size)
        passing = sorted(label for label, count in counts.items() if count > selection.threshold)
        if len(labels := selection.labels(counts, keys) if keys else passing) < 2:
            raise SettingError(
                f"Fewer than two labels are common enough to be published privately: at this epsilon each needs more "
                f"than about {selection.threshold:.0f} {'people' if options.person_column else 'rows'}. If the names "
                "are known without the data, give them with --labels."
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
