"""Write the measurements in results/steps.json into the manual's table and the README's.

python benchmarks/table.py
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODES = {
    "hushgrad": "`PrivateTrainer`",
    "hushgrad-opacus": "`hushgrad.opacus`",
    "opacus-ghost": "Opacus, ghost",
    "opacus-hooks": "Opacus, hooks",
}
HEADLINES = ["gpt2", "bert", "vit", "cnn", "rec", "experts", "vocabulary"]


def cell(result):
    if result is None:
        return "not run"
    if "failure" in result:
        return "too large" if result["failure"].startswith("skipped") else "fails"
    return f"{result['time_ratio']:.2f}×, {result['peak_ratio']:.2f}×"


def table(header, rows, labels):
    """The first `labels` columns are text, and the others figures."""
    rule = "|" + "---|" * labels + "--:|" * (len(header) - labels)
    first, *others = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([first, rule, *others])


def tables():
    """Each page's table."""
    results = json.loads((ROOT / "benchmarks/results/steps.json").read_text("utf-8"))["results"]
    whole, headlines = [], []
    for name, modes in results.items():
        ordinary, cells = modes["ordinary"], [cell(modes.get(mode)) for mode in MODES]
        cost = f"{ordinary['median_seconds']:.2f} s, {ordinary['peak_bytes'] / 2**20:,.0f} MiB"
        whole.append([name, ordinary["summary"], cost, *cells])
        if name in HEADLINES:
            headlines.append([ordinary["summary"], cells[0], *cells[2:]])
    return {
        ROOT / "docs/benchmarks.md": table(["Workload", "Model", "Ordinary step", *MODES.values()], whole, 2),
        ROOT / "README.md": table(["Model", "hushgrad", *list(MODES.values())[2:]], headlines, 1),
    }


if __name__ == "__main__":
    for page, text in tables().items():
        marked = r"(?<=<!-- written by benchmarks/table.py -->\n\n)(\|.*\n)*"
        page.write_text(re.sub(marked, text + "\n", page.read_text("utf-8")), "utf-8")
