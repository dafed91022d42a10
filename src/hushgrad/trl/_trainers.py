"""The private trainers. TRL prepares the model and the data, and evaluates; `hushgrad.hf` runs the loop."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import trl
from torch import Tensor

from hushgrad import hf
from hushgrad._data import Collate, PerPerson, check_held_out, dataset_size, grouping_of, rows_of
from hushgrad.trl import _losses, _refusals

_PERSON = "__hushgrad_person__"


class _BaseTrainer(hf.Trainer):
    """What the two trainers share. `stock` is TRL's own class."""

    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, stock: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        named = inspect.signature(stock).bind_partial(*positional).arguments
        options = dict(**named, **keywords)
        _refusals.check_config(options.get("args"))
        given = options.get("train_dataset")
        size = dataset_size(rows_of(given)) if given is not None else 0
        self._given, column = given, options.get("person_column")
        self._column = column
        self._given_size = (
            0
            if given is None
            else len(
                set(rows_of(given)[column][:]) if column in getattr(given, "column_names", ()) else given
            )
        )
        check_held_out(given, options.get("eval_dataset"), column)  # TRL is about to copy and change both
        options["eval_dataset"] = _as_rows(options.get("eval_dataset"))
        grouping = None
        if isinstance(given, PerPerson) and options.get("person_column") is None:
            # As a column, the people stay with their rows while TRL shuffles or drops some.
            owners, grouping = grouping_of(given)
            options["train_dataset"] = _as_rows(given).add_column(_PERSON, owners)
        super().__init__(**options)
        if grouping:
            rows = self.train_dataset
            self.train_dataset = PerPerson(rows.remove_columns(_PERSON), rows[_PERSON][:], **grouping)
        _refusals.check_trainer(self)
        if dropped := size - len(rows_of(self.train_dataset)):
            warnings.warn(
                f"TRL dropped {dropped:,} of {size:,} rows, which have nothing to learn within max_length. They "
                "count as empty examples, so the report does not reveal them. To learn from them, raise max_length.",
                stacklevel=3,
            )
        self._prepared = self.train_dataset

    def _public_size(self) -> int:
        return self._given_size if self.train_dataset is self._prepared else super()._public_size()

    def evaluate(self, eval_dataset: Any = None, *others: Any, **options: Any) -> dict[str, float]:
        check_held_out(self._given, eval_dataset, self._column)
        check_held_out(self.train_dataset, eval_dataset)
        return super().evaluate(_as_rows(eval_dataset), *others, **options)

    def predict(self, *given: Any, **options: Any) -> Any:
        """Predict, and drop the scores that TRL would keep for the next log: they may be of the training data."""
        try:
            return super().predict(*given, **options)
        finally:
            self._metrics["eval"].clear()

    def _send_telemetry(self) -> None:
        """Tell nobody of a run on private data."""


class SFTTrainer(_BaseTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """A private `trl.SFTTrainer`. It takes that one's arguments, and the keywords of `hushgrad.hf.Trainer`."""

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(trl.SFTTrainer, given, options)

    def _default_loss(self, collate: Collate) -> Callable[[Any, Any], Tensor]:
        return partial(_losses.supervised, self.args, _losses.token_losses_for(self.args, self.model))

    def _task(self) -> str:
        return "supervised fine-tuning of a language model"


class DPOTrainer(_BaseTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """A private `trl.DPOTrainer`. It takes that one's arguments, and the keywords of `hushgrad.hf.Trainer`.

    One example is a prompt with both its answers.
    """

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(trl.DPOTrainer, given, options)

    def _build(self) -> Any:
        private: Any = super()._build()
        if getattr(self.args, "sync_ref_model", False):  # a resumed run needs the reference as it has moved
            extra = {"ref_model": self.ref_model}
            private.save, private.load = (
                partial(private.save, extra=extra),
                partial(private.load, extra=extra),
            )
        return private

    def _training_collator(self) -> Collate:
        return partial(_losses.paired, super()._training_collator())

    def _default_loss(self, collate: Collate) -> Callable[[Any, Any], Tensor]:
        token_losses = _losses.token_losses_for(self.args, self.model, self.ref_model)
        return partial(_losses.preference, self.args, token_losses, self.ref_model)

    def _task(self) -> str:
        return "preference, by DPO"


def _as_rows(dataset: Any) -> Any:
    if not isinstance(dataset, PerPerson):
        return dataset
    rows = rows_of(dataset)
    return (
        rows
        if isinstance(rows, datasets.Dataset)
        else datasets.Dataset.from_list([rows[n] for n in range(len(rows))])
    )
