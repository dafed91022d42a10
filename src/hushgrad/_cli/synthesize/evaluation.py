"""`hushgrad evaluate` on the output of `synthesize`: it is compared with held-out rows, and so is the training file."""

import itertools
import random
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from hushgrad._cli.files import InputError
from hushgrad._cli.synthesize import output, page
from hushgrad._cli.synthesize.measures import Frame, Scale, copied_share, distance, table_score, text_score
from hushgrad._cli.synthesize.notation import Notation, Number
from hushgrad._cli.synthesize.options import SYNTHETIC
from hushgrad._cli.synthesize.reading import read_columns
from hushgrad._core.errors import SettingError
from hushgrad._core.extras import require

_SYNTHETIC, _TRAINING, _SHUFFLED = "synthetic", "training rows", "unrelated columns"


def evaluate_copy(
    folder: Path,
    data: Path,
    encoding: str | None,
    target: str | None,
    train: Path | None,
    page_path: Path | None,
) -> None:
    """Print the scores, and write the page with the plots."""
    require("matplotlib", extra="finetune", purpose="Evaluating synthetic data")
    run, page_path = output.finished_run(folder), page.checked_path(page_path, folder)
    text = None if run["task"] == "table" else run["columns"]["text"]
    notations: dict[str, Notation | None] = (
        dict.fromkeys(run["columns"].values())
        if text
        else {column.name: column.notation for column in output.columns_of(run)}
    )
    names = list(notations)
    if (target := run["columns"]["label"] if text else target or names[-1]) not in names:
        raise SettingError(f"--label-column {target!r} is not among {names[:20]}. Name one of them.")
    real = read_columns(data, names, encoding)
    frames = {_SYNTHETIC: read_columns(folder / SYNTHETIC, names, None)}
    if source := (train, encoding) if train else output.training_file(folder):
        frames[_TRAINING] = read_columns(source[0], names, source[1])
    _require_held_out(data, real, frames, target, notations[target])
    # What a generator would give that had learnt each column, and nothing of how they go together.
    rng = random.Random(0)
    frames[_SHUFFLED] = {name: rng.sample(cells, len(cells)) for name, cells in frames[_SYNTHETIC].items()}

    def compared(frame: Frame) -> Frame:
        """A text is compared by its number of words."""
        return {
            name: [str(len(cell.split())) for cell in frame[name]] if name == text else frame[name]
            for name in names
        }

    scales = {
        name: Scale.of(cells, Number() if name == text else notations[name])
        for name, cells in compared(real).items()
    }
    codes = {
        kind: {name: scales[name].codes(cells) for name, cells in compared(frame).items()}
        for kind, frame in {"real": real, **frames}.items()
    }
    pairs = list(itertools.combinations(names, 2))

    def each(measure: Callable[[str], float]) -> dict[str, str]:
        return {kind: f"{measure(kind):.3f}" for kind in frames}

    def mean_distance(kind: str, groups: list[tuple[str, ...]]) -> float:
        return statistics.fmean(distance(codes[kind], codes["real"], *group) for group in groups)

    scores = {"error of single columns": each(lambda kind: mean_distance(kind, [(name,) for name in names]))}
    notes = [
        "An error is the share of rows that would have to move to another group, to match the held-out rows."
    ]
    if pairs:
        scores["error of pairs of columns"] = each(lambda kind: mean_distance(kind, list(pairs)))
    if text:
        labels = list(run["label_counts"])
        alone = text_score({text: labels, target: labels}, real, text, target)
        scores[f"accuracy for {target!r}"] = found = each(
            lambda kind: text_score(frames[kind], real, text, target)
        )
        verdict = "better" if float(found[_SYNTHETIC]) > alone else "NO BETTER"
        notes.append(
            f"The labels' names alone give an accuracy of {alone:.3f}, so the synthetic text is {verdict}."
        )
    elif pairs:
        learnt = {kind: table_score(frame, real, scales, target) for kind, frame in frames.items()}
        scores[f"{learnt[_SYNTHETIC][0]} for {target!r}"] = each(lambda kind: learnt[kind][1])
    notes.append(_copies(frames, real, {text: None} if text else notations))
    print(page.as_text(scores, notes))
    page.write(page_path, folder, scores, notes, scales, codes["real"], codes[_SYNTHETIC], text)
    print(f"wrote {page_path}, for the curator only: none of this is private")


def _require_held_out(
    data: Path, real: Frame, frames: Mapping[str, Frame], target: str, notation: Notation | None
) -> None:
    if real == frames.get(_TRAINING) or real == frames[_SYNTHETIC]:
        raise InputError(
            f"{data} holds the training rows, or the synthetic ones. Give real rows that were held out."
        )
    if not notation and set(real[target]).isdisjoint(frames[_SYNTHETIC][target]):
        raise InputError(
            f"{data} has none of the synthetic values of {target!r}: {real[target][0]!r:.40} there, and "
            f"{frames[_SYNTHETIC][target][0]!r:.40} here. Spell them as the training file does."
        )


def _copies(frames: Mapping[str, Frame], real: Frame, notations: Mapping[str, Notation | None]) -> str:
    if _TRAINING not in frames:
        return (
            "To count copies of training rows, and to compare with them, give their file with --train-data."
        )
    synthetic, by_chance = (
        copied_share(frame, frames[_TRAINING], notations) for frame in (frames[_SYNTHETIC], real)
    )
    return f"{synthetic:.2%} of the synthetic rows equal a training row, as do {by_chance:.2%} of the held-out rows."
