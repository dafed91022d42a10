"""How close synthetic rows are to real ones. Nothing here has noise."""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hushgrad._cli.files import is_missing
from hushgrad._cli.synthesize.columns import OTHER
from hushgrad._cli.synthesize.notation import Notation
from hushgrad._core.extras import require

Frame: TypeAlias = Mapping[str, Sequence[str]]  # each column's cells
Codes: TypeAlias = Mapping[str, NDArray[np.int64]]

_BINS, _MOST_SHOWN, _MOST_FEATURED = 10, 20, 200


@dataclass(frozen=True)
class Scale:
    """The groups in which a column is compared: the real numbers' deciles, and the commonest real texts."""

    notation: Notation | None
    starts: list[int]  # of the bins
    texts: list[str]

    @classmethod
    def of(cls, real: Sequence[str], notation: Notation | None) -> "Scale":
        numbers, texts = [], Counter[str]()
        for value in values_of(real, notation):
            if isinstance(value, int):
                numbers.append(value)
            else:
                texts[value] += 1
        numbers.sort()
        deciles = [numbers[len(numbers) * part // _BINS] for part in range(_BINS if numbers else 0)]
        after_spikes = {
            value + 1 for value, next_ in itertools.pairwise(deciles) if value == next_ < numbers[-1]
        }
        return cls(
            notation,
            sorted({*deciles, *after_spikes}),
            [text for text, _ in texts.most_common(_MOST_FEATURED)],
        )

    @property
    def names(self) -> list[str]:
        bins = [f"from {self.notation.write(start)}" for start in self.starts] if self.notation else []
        return [*bins, *(text or "(missing)" for text in self.texts[:_MOST_SHOWN]), OTHER]

    def codes(self, cells: Sequence[str]) -> NDArray[np.int64]:
        """Each cell's place among the `names`."""
        numbers, texts = self.features(cells)
        bins = np.searchsorted(np.array(self.starts[1:], dtype=float), numbers, side="right")
        return np.where(
            np.isnan(numbers), len(self.starts) + np.minimum(texts, len(self.texts[:_MOST_SHOWN])), bins
        )

    def features(self, cells: Sequence[str]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Each cell's number, or NaN; and its place among the `texts`, or the one after them."""
        values, places = values_of(cells, self.notation), {text: at for at, text in enumerate(self.texts)}
        numbers = np.array([value if isinstance(value, int) else np.nan for value in values], dtype=float)
        return numbers, np.array([places.get(str(value), len(places)) for value in values])


def values_of(cells: Sequence[str], notation: Notation | None) -> list[int | str]:
    """Each cell apart from its spelling: its ticks, or its text, or "" if it is missing."""

    def value_of(text: str) -> int | str:
        ticks = notation.read(text) if notation else None
        return ticks if ticks is not None else "" if is_missing(text) else text

    found = {text: value_of(text) for text in set(cells)}
    return [found[text] for text in cells]


def distance(one: Codes, other: Codes, *names: str) -> float:
    """The total variation distance in the named columns: the share of rows that would have to change their groups."""
    sizes = [max(one[name].max(), other[name].max()) + 1 for name in names]
    cells = [np.ravel_multi_index([codes[name] for name in names], sizes) for codes in (one, other)]
    first, second = (np.bincount(found, minlength=int(np.prod(sizes))) / len(found) for found in cells)
    return float(np.abs(first - second).sum() / 2)


def table_score(train: Frame, test: Frame, scales: Mapping[str, Scale], target: str) -> tuple[str, float]:
    """The name and the value of the score on `test` of gradient boosting that learns the `target` from `train`."""
    ensemble, metrics = _sklearn("ensemble"), _sklearn("metrics")

    def inputs(frame: Frame) -> Any:
        parts = [
            scales[name].features(frame[name])[not scales[name].notation] for name in scales if name != target
        ]
        # A column with nothing but missing numbers cannot be binned.
        return np.nan_to_num(np.stack(parts, 1).astype(float), nan=-1e300)

    scale, is_category = scales[target], [not scales[name].notation for name in scales if name != target]
    settings: dict[str, Any] = {
        "categorical_features": is_category,
        "early_stopping": False,
        "random_state": 0,
    }
    if scale.notation and len(set(test[target])) > _MOST_SHOWN:
        known, wanted = (scale.features(frame[target])[0] for frame in (train, test))
        taught, asked = ~np.isnan(known), ~np.isnan(wanted)
        model = ensemble.HistGradientBoostingRegressor(**settings).fit(inputs(train)[taught], known[taught])
        return "R²", float(metrics.r2_score(wanted[asked], model.predict(inputs(test)[asked])))
    labels, truth = scale.codes(train[target]), scale.codes(test[target])
    model = ensemble.HistGradientBoostingClassifier(**settings).fit(inputs(train), labels)
    if len(classes := np.unique(truth)) != 2:
        return "accuracy", float(model.score(inputs(test), truth))
    chances = model.predict_proba(inputs(test))[:, np.flatnonzero(model.classes_ == classes[1])].sum(1)
    return "AUC", float(metrics.roc_auc_score(truth, chances))


def text_score(train: Frame, test: Frame, text: str, label: str) -> float:
    """The accuracy on `test` of logistic regression on the TF-IDF weights of words and pairs of words."""
    if len(set(train[label])) < 2 or not any(
        train[text]
    ):  # there is nothing to learn but the commonest label
        return test[label].count(statistics.mode(train[label])) / len(test[label])
    features, linear = _sklearn("feature_extraction.text"), _sklearn("linear_model")
    words = features.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"[^\W_]+|\S")
    model = linear.LogisticRegression(C=10, max_iter=300).fit(words.fit_transform(train[text]), train[label])
    return float(model.score(words.transform(test[text]), test[label]))


def _sklearn(module: str) -> Any:
    return require(f"sklearn.{module}", extra="finetune", purpose="Evaluating synthetic data")


def copied_share(frame: Frame, train: Frame, notations: Mapping[str, Notation | None]) -> float:
    """The share of the rows of `frame` that equal a row of `train`."""
    rows, known = (
        list(zip(*(values_of(table[name], notation) for name, notation in notations.items()), strict=True))
        for table in (frame, train)
    )
    return sum(map(set(known).__contains__, rows)) / len(rows)
