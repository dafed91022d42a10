"""The page that `hushgrad evaluate` writes: one HTML file, with its plots inside."""

import base64
import html
import io
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from hushgrad._cli.synthesize.measures import Codes, Scale, distance
from hushgrad._core.errors import SettingError

Scores: TypeAlias = Mapping[str, Mapping[str, str]]  # for each measure, and each kind of rows

_HEAD = """<!doctype html>
<meta charset="utf-8">
<title>hushgrad evaluate: for the curator only</title>
"""
_BODY = """<style>
body {{ font: 16px/1.5 sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }}
.warning {{ background: #fde8e8; border-left: 4px solid #c00; padding: 0.6em 1em }}
pre {{ white-space: pre-wrap }}
img {{ max-width: 100% }}
</style>
<h1>{name}, against held-out rows</h1>
<p class="warning"><b>For the curator only.</b> This page is computed from real rows without noise, and shows their
values. It is not private: do not publish it with the synthetic data.</p>
<pre>{scores}</pre>
<h2>Each column</h2>
<img alt="The shares of real and synthetic rows in each group of each column" src="{columns}">
<h2>The error of each pair of columns</h2>
<img alt="A grid of the errors" src="{pairs}">
"""
_ACROSS, _LONGEST_NAME = 3, 22


def checked_path(path: Path | None, folder: Path) -> Path:
    """Where the page goes. It replaces an earlier page, and no other file."""
    folder = folder.resolve()
    path = path or folder.with_name(f"{folder.name}-evaluation.html")
    if path.resolve().is_relative_to(folder):
        raise SettingError(
            f"The page is not private, and {folder} is for publishing. Give a --page outside it."
        )
    if path.exists():
        with path.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(_HEAD)) != _HEAD:
                raise SettingError(
                    f"{path} exists, and is not a page of hushgrad evaluate. Give another --page."
                )
    return path


def as_text(scores: Scores, notes: Sequence[str]) -> str:
    kinds, width = list(next(iter(scores.values()))), max(map(len, scores))
    table = {"": kinds} | {name: [values[kind] for kind in kinds] for name, values in scores.items()}
    lines = [f"{name:<{width}}" + "".join(f"{cell:>19}" for cell in cells) for name, cells in table.items()]
    return "\n".join([*lines, *notes])


def write(
    path: Path,
    folder: Path,
    scores: Scores,
    notes: Sequence[str],
    scales: Mapping[str, Scale],
    real: Codes,
    synthetic: Codes,
    text: str | None,
) -> None:
    """Write the page. The column named `text` holds the lengths of texts."""
    import matplotlib

    titles = [f"words in {name}" if name == text else name for name in scales]
    # Users' text is no formula, and a letter that the font lacks is no reason for a warning.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        plots = {
            "columns": _columns(titles, scales, real, synthetic),
            "pairs": _pairs(titles, real, synthetic),
        }
    body = _BODY.format(
        name=html.escape(folder.resolve().name), scores=html.escape(as_text(scores, notes)), **plots
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_HEAD + body, encoding="utf-8", errors="backslashreplace")


def _columns(titles: list[str], scales: Mapping[str, Scale], real: Codes, synthetic: Codes) -> str:
    rows = math.ceil(len(scales) / _ACROSS)
    figure = _figure(12, 3.2 * rows)
    for place, (title, (name, scale)) in enumerate(zip(titles, scales.items(), strict=True), 1):
        shares = [
            np.bincount(codes[name], minlength=len(scale.names)) / len(codes[name])
            for codes in (real, synthetic)
        ]
        shown = np.flatnonzero(shares[0] + shares[1])
        panel, ticks = figure.add_subplot(rows, _ACROSS, place), np.arange(len(shown))
        panel.barh(ticks - 0.2, shares[0][shown], 0.4, label="real", color="#999999")
        panel.barh(ticks + 0.2, shares[1][shown], 0.4, label="synthetic", color="#1f77b4")
        panel.set_yticks(ticks, [scale.names[group][:_LONGEST_NAME] for group in shown], fontsize=7)
        panel.set_title(f"{title[:_LONGEST_NAME]}: error {distance(real, synthetic, name):.3f}", fontsize=10)
        panel.invert_yaxis()
    figure.axes[0].legend(fontsize=8)
    return _inline(figure)


def _pairs(titles: list[str], real: Codes, synthetic: Codes) -> str:
    errors, short = np.full((len(titles), len(titles)), np.nan), [title[:_LONGEST_NAME] for title in titles]
    for (row, one), (column, other) in itertools.combinations(enumerate(real), 2):
        errors[row, column] = errors[column, row] = distance(real, synthetic, one, other)
    figure = _figure(4.5 + len(titles) / 6, 3.5 + len(titles) / 6)
    panel = figure.add_subplot()
    figure.colorbar(panel.imshow(errors, cmap="Reds", vmin=0, vmax=0.3), extend="max")
    panel.set_xticks(range(len(titles)), short, rotation=90, fontsize=8)
    panel.set_yticks(range(len(titles)), short, fontsize=8)
    return _inline(figure)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _inline(figure: Any) -> str:
    figure.savefig(image := io.BytesIO(), format="png")
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
