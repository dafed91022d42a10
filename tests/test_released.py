"""What users made with the first release still opens, and a seeded run still gives its results."""

from pathlib import Path

import pytest
import torch
from support import released
from support.oracle import assert_close

STORED = Path(__file__).parent / "stored"


def assert_same_run(found, name):
    weights, *figures = torch.load(STORED / "release-1/seeded-runs.pt")[name]
    assert_close(found[0], weights)
    assert list(found[1:]) == pytest.approx(figures, rel=1e-9)


@pytest.mark.parametrize("name", released.SEEDED_RUNS)
def test_a_seeded_run_gives_the_same_weights_bound_and_epsilon(name):
    assert_same_run(released.SEEDED_RUNS[name](), name)


def test_the_opacus_fronts_checkpoint_resumes():
    engine, model, optimizer, epoch = released.opacus_program()
    engine.load_checkpoint(path=STORED / "release-1/opacus-checkpoint.pt", module=model, optimizer=optimizer)
    assert_same_run(epoch(), "opacus")


def test_pickles_open_and_work():
    old, new = torch.load(STORED / "release-1/pickles.pt", weights_only=False), released.picklable_things()
    assert list(map(type, old.values())) == list(map(type, new.values()))
    x, ids = torch.randn(2, 3).double(), torch.tensor([[0, 4]])
    torch.testing.assert_close(old["model"](x), new["model"](x))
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
