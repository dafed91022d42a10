"""What users stored with each release still opens."""

import json
from pathlib import Path

import pytest
import torch
from support import released
from support.oracle import assert_close

import hushgrad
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


def test_fused_adams_state_goes_on():
    stored, (_, model, _, _) = torch.load(STORED / "release-1/fused-adam.pt"), released.opacus_program()
    model = model.to_standard_module()
    (adam := hushgrad.FusedAdam(model.parameters())).load_state_dict(stored["optimizer"])
    assert torch.equal(adam.state[model[0].weight]["exp_avg"], stored["optimizer"]["state"][0]["exp_avg"])
    model(torch.randn(2, 3).double()).sum().backward()
    adam.step()
    assert {state["step"] for state in adam.state.values()} == {5}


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
    for key in kept:  # ε is computed anew, and another CPU gives other last digits
        assert new[key] == (pytest.approx(old[key], rel=1e-9) if key.startswith("epsilon") else old[key]), key
    assert new["epsilon"] >= old["epsilon"] * (1 - 1e-9)
    assert new["description"].items() >= (old.get("description", {}) | {"purpose": "A test"}).items()
    assert (new["neighbouring_relation"], new["cautions"].keys()) == ("zero_out", old["cautions"].keys())
    assert main(["report", str(STORED / saved)]) == 0 and "with a blank" in capsys.readouterr().out
