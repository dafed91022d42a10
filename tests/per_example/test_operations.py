"""Each operation, on the fast path, against the loop."""

import pytest
from support.modules import wavy_loss
from support.operations import CASES
from support.oracle import assert_step_is_exact
from support.paths import without_rule

# In these, each example gets its own view of a parameter. In all others, every use must have a rule.
WITHOUT_RULE = {
    *(
        "addmm scaled",
        "arithmetic",
        "class token",
        "cross-attention",
        "in place",
        "one plus weight",
        "prelu",
        "where",
    ),
    *("penalty on the weights", "position table indexed", "position table sliced", "table gathered"),
    *(case for case in CASES if case.startswith(("assigned ", "checkpointed, ", "sequence first "))),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("method", ["auto", "ghost", "fast"])
@pytest.mark.parametrize("case", CASES)
def test_equals_the_loop(case, method, monkeypatch):
    (model, items), names = CASES[case](), without_rule(monkeypatch)
    assert_step_is_exact(model.double(), wavy_loss, items, method=method)
    assert bool(names) == (case in WITHOUT_RULE), f"no rule ran for {names}"


@pytest.mark.parametrize(
    "case", ["embedding sparse", "embedding tied", "checkpointed, reentrant=True", "lstm"]
)
def test_one_at_a_time_equals_the_loop(case):
    model, items = CASES[case]()
    assert_step_is_exact(model.double(), wavy_loss, items, method="loop")
