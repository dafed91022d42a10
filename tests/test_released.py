"""What users stored with each release still opens."""

import json
from pathlib import Path

import pytest
import torch
from support import released
from support.oracle import assert_close
from support.regression import regression_trainer

from hushgrad._cli import main

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("release", ["release-1", "release-2"])
def test_the_opacus_fronts_checkpoint_resumes(release):
    engine, model, optimizer, epoch = released.opacus_program()
    engine.load_checkpoint(path=STORED / release / "opacus-checkpoint.pt", module=model, optimizer=optimizer)
    weights, *figures = epoch()
    expected, *wanted = torch.load(STORED / "release-1/seeded-runs.pt")["opacus"]
    assert_close(weights, expected, 1e-4)  # those runs did not round the counts behind their bounds
    assert figures == pytest.approx(wanted, rel=1e-4)


def test_pickles_open_and_work():
    old, new = torch.load(STORED / "release-1/pickles.pt", weights_only=False), released.picklable_things()
    assert list(map(type, old.values())) == list(map(type, new.values()))
    x, ids = torch.randn(2, 3).double(), torch.tensor([[0, 4]])
    torch.testing.assert_close(old["model"](x), new["model"](x), atol=1e-4, rtol=0)
    assert torch.equal(old["table"](ids), new["table"](ids))
    old["optimizer"].load_state_dict(old["optimizer's state"])
    old["model"](x).sum().backward()
    old["optimizer"].step()
    assert {own["step"] for own in old["optimizer"].state.values()} == {5}
    torch.testing.assert_close(old["people"][4], new["people"][4])
    torch.testing.assert_close(old["step"].diagnostics.norms, new["step"].diagnostics.norms)
    assert (old["clipping"], old["phase"]) == (new["clipping"], new["phase"])
    assert old["report"].epsilon == pytest.approx(new["report"].epsilon) and "Poisson" in str(old["report"])
    assert old["verification"].exact and "One example at a time" in str(old["verification"])


def test_the_second_releases_pickles_open_and_work():
    old = torch.load(STORED / "release-2/pickles.pt", weights_only=False)
    assert old["report"].epsilon == regression_trainer(earlier=STORED / "release-2/report.json").epsilon()
    assert "Earlier runs" in str(old["report"]) and old["engine"].get_epsilon(1e-5) > 0
    assert len(old["people"]) == 6 and old["step"].diagnostics.batch_size == len(
        old["step"].diagnostics.norms
    )


@pytest.mark.parametrize(
    "saved", ["release-1/report.json", "release-2/report.json", "release-2/finetune-finished"]
)
def test_a_report_opens_whole_and_names_the_relation_that_holds(saved, capsys):
    file = STORED / saved if saved.endswith(".json") else STORED / saved / "privacy_report.json"
    assert main(["report", str(STORED / saved), "--json", "--purpose", "A test"]) == 0
    old, new = json.loads(file.read_bytes()), json.loads(capsys.readouterr().out)
    kept = old.keys() - {
        "format",
        "independence",
        "tested",
        "neighbouring_relation",
        "versions",
        "description",
    }
    kept -= {"trust_model", "assumptions", "not_covered", "cautions", "attack", "earlier"}
    kept -= {"epsilon", "accountant"} if old.get("earlier") else set()
    assert {key: new[key] for key in kept} == {key: old[key] for key in kept} and new["epsilon"] >= old[
        "epsilon"
    ]
    assert new["description"].items() >= (old.get("description", {}) | {"purpose": "A test"}).items()
    assert (new["neighbouring_relation"], new["cautions"].keys()) == ("zero_out", old["cautions"].keys())
    assert main(["report", str(STORED / saved)]) == 0 and "with a blank" in capsys.readouterr().out
