"""Each operation, on the fast path, against the loop."""

import pytest
from support.modules import wavy_loss
from support.operations import CASES
from support.oracle import assert_step_is_exact


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("method", ["auto", "ghost", "fast"])
@pytest.mark.parametrize("case", CASES)
def test_equals_the_loop(case, method):
    model, items = CASES[case]()
    assert_step_is_exact(model.double(), wavy_loss, items, method=method)


@pytest.mark.parametrize(
    "case", ["embedding sparse", "embedding tied", "checkpointed, reentrant=True", "lstm"]
)
def test_one_at_a_time_equals_the_loop(case):
    model, items = CASES[case]()
    assert_step_is_exact(model.double(), wavy_loss, items, method="loop")
