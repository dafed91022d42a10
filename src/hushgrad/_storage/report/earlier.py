"""From what a user gives as `earlier=` to the runs that it stands for."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._privacy.mechanisms import EarlierRun, Ledger, distinct
from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.report.reading import WANTED, saved_report
from hushgrad._storage.report.report import FILE, Report

_Source: TypeAlias = Report | EarlierRun | str | os.PathLike[str]
Earlier: TypeAlias = _Source | Iterable[_Source]

_MOST_RUNS = 1000


def read_earlier(earlier: Earlier) -> tuple[EarlierRun, ...]:
    """Each run that is given, and those that it counted in its turn, once."""
    several = isinstance(earlier, Iterable) and not isinstance(earlier, str | bytes | dict)
    sources: Iterable[object] = earlier if several else [earlier]  # type: ignore[assignment]
    runs: list[EarlierRun] = []
    for source in sources:
        runs += _runs_of(source)
        if len(runs) > _MOST_RUNS:
            raise SettingError(
                f"earlier holds more than {_MOST_RUNS:,} runs. A report counts the runs before it, so give only the "
                "last of a series. For more, compose their phases with hushgrad.accounting.epsilon."
            )
    return distinct(runs)


def runs_in_folder(folder: str) -> list[EarlierRun]:
    """All that a saved model's weights hold, on any data; none if `folder` is no folder, or has no report."""
    report = saved_report(Path(folder)) if os.path.isdir(folder) else None
    return report._runs_in_weights() if report else []


def ledgers_beside(checkpoint: Path) -> Iterator[Ledger]:
    """Yield the ledgers of the checkpoints in the same folder, and of that folder's own report."""
    folder = checkpoint.absolute().parent
    for path in [folder / FILE, *folder.glob(f"*/{manifest.FILE}"), *folder.glob(f"*/{FILE}")]:
        with suppress(HushgradError):  # a save that was cut short
            if path.is_file() and (report := saved_report(path)):
                yield report._ledger


def is_counted(checkpoint: Path, earlier: Iterable[EarlierRun]) -> bool:
    """Whether the checkpoint's steps are those of one of the `earlier` runs."""
    saved = Report.load(checkpoint)._own_run()
    return saved.steps > 0 and any(run.covers(saved) for run in earlier)


def _runs_of(source: object) -> list[EarlierRun]:
    if isinstance(source, EarlierRun):
        return [source]
    if isinstance(source, Report):
        return source._runs()
    if not isinstance(source, str | os.PathLike) or (isinstance(source, str) and "\n" in source):
        raise SettingError(f"earlier holds {source!r:.80}. {WANTED}")
    if (report := saved_report(Path(source))) is None:
        raise SettingError(
            f"earlier names {str(source)!r:.200}, where there is no report or checkpoint. {WANTED}"
        )
    return report._runs()
