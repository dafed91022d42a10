"""How far one added row or person moves each release, and that nothing else moves at all."""

import json
import re
import shutil
from pathlib import Path
from statistics import NormalDist

import pytest
import torch
from support.command import FORMS, SAID
from support.people import COPIED, patients, write_csv

from hushgrad._cli.synthesize.columns import UNKNOWN, Column, Span
from hushgrad._cli.synthesize.model import TableModel
from hushgrad._cli.synthesize.notation import Number
from hushgrad._privacy.mechanisms import Histograms, Selection

ROWS = patients(600)
ODD = {
    "id": 7,
    "note": "Zed",
    "Ward": "Rare",
    "age": -3.14159,
    "fee": "9e20",
    "seen on": "1901-01-01",
    "ill": "",
}
TABLE = "synthesize --data data.csv --epsilon 8 --output out --seed 0 --batch-size 300 --epochs 1"
TEXT = "synthesize --data data.jsonl --model llama --epsilon 8 --output out --seed 0 --batch-size 99 --epochs 0.5"


class Releases:
    """The first run draws each histogram. Later runs get the same results, and their inputs are compared."""

    def __init__(self, monkeypatch):
        self.first, self.inside = [], False
        self.begin()
        for name in ("counts", "common", "sums"):
            monkeypatch.setattr(Histograms, name, self.pinned(getattr(Histograms, name)))
        monkeypatch.setattr(Selection, "noised_size", lambda *_: 600)
        monkeypatch.setattr("hushgrad._training.step.noised", lambda *_: 1.0)

    def begin(self):
        self.number, self.cost, self.most_cost, self.most_delta = 0, 0.0, 0.0, 0.0

    def pinned(self, release):
        def replayed(histograms, counts, *arguments):
            if self.inside:
                return release(histograms, counts, *arguments)
            self.inside, share = True, arguments[-1]
            counts = list(counts) if release.__name__ == "sums" else counts
            result, std = release(histograms, counts, *arguments), histograms.std(share)
            if release.__name__ == "sums":  # without keys, and on a fine grid
                counts = release(Histograms(1e-12, 0, None), counts, *arguments).tolist()
            self.inside = False
            cells = counts if isinstance(counts, dict) else dict(enumerate(counts))
            if self.number == len(self.first):
                self.first.append((cells, result))
            before, result = self.first[self.number]
            self.number += 1
            moved = sum((cells.get(key, 0) - before.get(key, 0)) ** 2 for key in {*cells, *before})
            assert moved <= 1 + 1e-9
            self.cost += moved / std**2
            self.most_cost += 1 / std**2
            if release.__name__ == "common":
                self.most_delta += NormalDist(1, std).cdf(2.5 - histograms.threshold(share))
            return result.copy()

        return replayed


def published():
    """The folder, less the checkpoint's tensors, the random names and the hashes. It is then removed."""
    files = [file for file in Path("out").rglob("*") if file.is_file() and "tensors-" not in str(file)]
    random_parts = rb'[0-9a-f]{16,64}|"checksum": \d+|"checksums": \{.*?\}'
    found = {file.as_posix(): re.sub(random_parts, b"", file.read_bytes()) for file in files}
    shutil.rmtree("out")
    return found


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("", [[ODD], [ROWS[0] | {"id": 7}]]),
        ("--person-column id", [[ODD] * 40 + [row | {"id": 7} for row in patients(60, seed=1)]]),
    ],
)
def test_a_table_publishes_only_what_is_paid_for(hushgrad, monkeypatch, options, added):
    releases, found, forward = Releases(monkeypatch), [], TableModel.forward
    # With no gradient the weights are noise alone, so even they and the synthetic rows must be the same.
    monkeypatch.setattr(TableModel, "forward", lambda *arguments: 0 * forward(*arguments))
    for rows in ([], *added):
        releases.begin()
        write_csv("data.csv", rows + ROWS)
        assert hushgrad(f"{TABLE} {options}")[0] == 0
        charged = json.loads(Path("out/privacy_report.json").read_bytes())["selection"]
        assert 0.7 < releases.most_cost * charged["label_noise"] ** 2 <= 1 + 1e-9
        assert 0 < releases.most_delta <= charged["label_delta"] and (releases.cost > 0) == bool(rows)
        found.append(published())
    assert all(files == found[0] for files in found)
    assert (
        found[0]["out/synthetic.csv"].startswith(",".join(COPIED).encode())
        and "out/model.safetensors" in found[0]
    )


@pytest.mark.parametrize("options", ["", pytest.param("--person-column who", marks=pytest.mark.heavy)])
def test_labelled_text_publishes_only_what_is_paid_for(hushgrad, monkeypatch, options):
    releases, found = Releases(monkeypatch), []
    rows = [FORMS["labels"](*said) | {"who": number} for number, said in enumerate(SAID)]
    odd = [
        {"phone": "555", "text": "zebra good bad a b c d " * 60, "label": label, "who": "x"}
        for label in ("good", "rare-diagnosis")
    ]
    for added in [[], odd[:1] * 30 + odd] if options else [[], odd[:1], odd[1:]]:
        releases.begin()
        Path("data.jsonl").write_text("\n".join(map(json.dumps, added + rows)))
        assert hushgrad(f"{TEXT} --rows 2 --max-length 16 --micro-batch-size 50 {options}")[0] == 0
        charged = json.loads(Path("out/privacy_report.json").read_bytes())["selection"]
        assert releases.most_cost == pytest.approx(charged["head_noise"] ** -2) and charged["label_delta"]
        if (
            not options
        ):  # a row of a selected label moves both releases as far as is charged, and any other neither
            assert releases.cost == pytest.approx(releases.most_cost * (added == odd[:1]))
        files = published()
        del files["out/adapter_model.safetensors"], files["out/synthetic.csv"]
        found.append(files)
    assert all(files == found[0] for files in found) and b"rare" not in found[0]["out/synthesize.json"]


@pytest.mark.parametrize("hidden", [0, 4])
def test_the_models_gradients_are_each_rows_own(hidden):
    import hushgrad

    bins = [[Span(low, low + 1, 10 + low)] for low in range(5)]
    columns = [Column("a", {"x": 5, "y": 9}), Column("b", {"": 4}, Number(), bins), Column("c", {"z": 3})]
    model = TableModel(columns, hidden)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    codes = torch.stack([torch.randint(UNKNOWN, len(column.counts), (24,)) for column in columns], 1)
    assert hushgrad.verify(model, lambda model, batch: model(batch[0]), torch.utils.data.TensorDataset(codes))
    every = torch.cartesian_prod(*(torch.arange(len(column.counts)) for column in columns))
    assert float(model(every).detach().neg().exp().sum()) == pytest.approx(1, abs=1e-5)


def test_the_lasso_shrinks_the_weights_of_each_pair_of_columns_together():
    columns = [Column(str(size), dict.fromkeys("abcd"[:size], 1)) for size in (4, 3, 2)]
    model = TableModel(columns, hidden=1)
    weight = model.predictors[-1].weight.data
    weight[:] = torch.tensor([9, 4, 0, 0, 0, 0.5, -0.5, 0.5, 9])
    model.shrink(1.0)
    assert weight.tolist() == [[9, 2, 0, 0, 0, 0, 0, 0, 9]] * 2
