"""Measure `hushgrad synthesize`: on Adult, by itself and beside AIM and MST; on any table; and on labelled text.

    python benchmarks/synthesis.py adult --data FOLDER
    python benchmarks/synthesis.py peers --data FOLDER --python PEERS/bin/python [--all-columns] [--methods mst]
    python benchmarks/synthesis.py table --data FILE.csv --target COLUMN
    python benchmarks/synthesis.py banking --data FOLDER --model distilbert/distilgpt2
    python benchmarks/synthesis.py notes --data FOLDER --model distilbert/distilgpt2

Adult's folder has adult.data.gz and adult.test.gz, each with a header, and Banking77's has train.csv and test.csv.
That for `notes` has the four CSV files of MTS-Dialog.
PEERS is an environment with `pip install dpmm`. There every method gets the same binned rows and their public bins.
Times are CPU seconds of the whole process, on one thread. Other options are passed on to `hushgrad synthesize`.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

DELTA = 3e-6
FEW = ["age", "education", "marital_status", "capital_gain", "target"]
EDGES = {
    "age": range(20, 80, 5),
    "fnlgwt": range(50_000, 500_000, 50_000),
    "capital_gain": [1, 2500, 5000, 7500, 10_000, 20_000],
    "capital_loss": [1, 1500, 1750, 2000, 2250],
    "hours_per_week": [20, 30, 35, 40, 41, 50, 60],
}


def timed(command: list, limit: float | None = None) -> float:
    """Run a command, and return its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    subprocess.run(
        list(map(str, command)), env=os.environ | threads, check=True, timeout=limit, capture_output=True
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def hushgrad(*words: object) -> list:
    return [sys.executable, "-m", "hushgrad", *words]


def read_adult(folder: Path) -> list[pd.DataFrame]:
    tables = [pd.read_csv(folder / f"adult.{part}.gz", skipinitialspace=True) for part in ("data", "test")]
    return [table.assign(target=table.target.str.rstrip(".")) for table in tables]


def read_table(file: Path) -> list[pd.DataFrame]:
    """A random fifth is held out."""
    table = pd.read_csv(file, dtype=str, keep_default_na=False).sample(frac=1, random_state=0)
    return [table[len(table) // 5 :], table[: len(table) // 5]]


def read_banking(folder: Path) -> list[pd.DataFrame]:
    """The first ten intents."""
    tables = [pd.read_csv(folder / f"{part}.csv") for part in ("train", "test")]
    return [table[table.category.isin(tables[0].category.unique()[:10])] for table in tables]


def read_notes(folder: Path) -> list[pd.DataFrame]:
    """The sections of clinical notes under the seven commonest headers. All but the training set is held out."""
    names = {"section_text": "text", "section_header": "label"}
    tables = [
        pd.concat(map(pd.read_csv, sorted(folder.glob(pattern))))[list(names)].rename(columns=names)
        for pattern in ("*-Training*.csv", "*-[TV][ea]*.csv")
    ]
    return [table[table.label.isin(tables[0].label.value_counts().index[:7])] for table in tables]


READERS = {"adult": read_adult, "table": read_table, "banking": read_banking, "notes": read_notes}


def end_to_end(args: argparse.Namespace, work: Path, options: list[str]) -> None:
    """The two commands, as a user gives them."""
    train, test = READERS[args.case](args.data)
    defaults = (
        ["--epsilon", "8", "--model", args.model] if args.case in ("banking", "notes") else ["--epsilon", "1"]
    )
    options, target = defaults + options, ["--label-column", args.target] if args.target else []
    train.to_csv(work / "train.csv", index=False)
    test.to_csv(work / "test.csv", index=False)
    for run in range(args.runs):
        folder = work / f"copy-{run}"
        seconds = timed(hushgrad("synthesize", "--data", work / "train.csv", "--output", folder, *options))
        print(f"synthesize took {seconds:.0f} s", flush=True)
        subprocess.run(
            hushgrad("evaluate", "--model", folder, "--data", work / "test.csv", *target), check=True
        )


def judged(rows: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame) -> str:
    """Gradient boosting's AUC and accuracy on `test`, and the mean total variation from `train` over pairs."""
    features = [name for name in train if name != "target"]
    unordered = [name not in EDGES and name != "education_num" for name in features]
    model = HistGradientBoostingClassifier(categorical_features=unordered, random_state=0)
    chances = model.fit(rows[features], rows.target).predict_proba(test[features])[:, 1]
    auc, accuracy = roc_auc_score(test.target, chances), np.mean((chances > 0.5) == test.target)
    error = statistics.fmean(
        rows.value_counts(pair, True).sub(train.value_counts(pair, True), fill_value=0).abs().sum() / 2
        for pair in map(list, itertools.combinations(train, 2))
    )
    return f"AUC {auc:.3f}  accuracy {accuracy:.3f}  two-way error {error:.3f}"


def beside_peers(args: argparse.Namespace, work: Path) -> None:
    train, test = read_adult(args.data)
    both = pd.concat([train, test])[list(train) if args.all_columns else FEW]
    for name in both:
        both[name] = (
            np.digitize(both[name], EDGES[name]) if name in EDGES else pd.factorize(both[name], sort=True)[0]
        )
    train, test = both[: len(train)], both[len(train) :]
    data, schema = work / "binned.csv", work / "schema.json"
    train.to_csv(data, index=False)
    schema.write_text(
        json.dumps({name: {"type": "category", "values": list(range(both[name].max() + 1))} for name in both})
    )
    print(f"{'real rows':<10}{judged(train, train, test)}", flush=True)
    for run, method in itertools.product(range(args.runs), args.methods):
        output = work / f"{method}-{run}" / "synthetic.csv"
        output.parent.mkdir()
        if method == "hushgrad":
            budget = "--epsilon", 1, "--delta", DELTA
            command = hushgrad(
                "synthesize", "--data", data, "--schema", schema, *budget, "--output", output.parent
            )
        else:
            script = Path(__file__).with_name("synthesis_peers.py")
            command = [args.python, script, method, data, schema, 1, DELTA, output]
        try:
            seconds = timed(command, args.limit)
        except subprocess.TimeoutExpired:
            print(f"{method:<10}not finished within {args.limit:.0f} s", flush=True)
        else:
            print(f"{method:<10}{judged(pd.read_csv(output), train, test)}  {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=(*READERS, "peers"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--target", help="the table's column to predict")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--python", help="of the environment with dpmm")
    parser.add_argument("--methods", nargs="+", default=["hushgrad", "mst", "aim"])
    parser.add_argument("--all-columns", action="store_true", help=f"not only {', '.join(FEW)}")
    parser.add_argument("--limit", type=float, default=1500, help="seconds on the clock for one run")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as work:
        if args.case == "peers":
            beside_peers(args, Path(work))
        else:
            end_to_end(args, Path(work), options)


if __name__ == "__main__":
    main()
