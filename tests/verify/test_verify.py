import copy

import pytest
import torch
from opacus_front.programs import assert_exact
from support.layouts import TinyModel, tiny_data, tiny_loss
from support.modules import Net, floats, ids, wavy_loss
from torch import nn

import hushgrad
from hushgrad._kernels import TorchProducts
from hushgrad._training import clipped_sum


def test_it_names_each_method_and_changes_nothing():
    model = Net(
        lambda m, x: m.head(m.drop(m.norm(m.table(x) + m.other(x)))),
        table=nn.Embedding(30, 20),
        other=nn.Embedding(30, 20),
        norm=nn.LayerNorm(20),
        drop=nn.Dropout(),
        head=nn.Linear(20, 30, bias=False),
        spare=(2,),
    ).double()
    model.head.weight = model.table.weight
    model.norm.bias.requires_grad_(False)
    model.spare.grad = gradient = torch.ones(2).double()
    items, before = ids(3), copy.deepcopy(model.state_dict())
    stream = torch.get_rng_state()
    result = hushgrad.verify(model, wavy_loss, items)

    assert result and result.fast and result.remedy is None and result.shift == pytest.approx(1, abs=1e-12)
    assert {name: check.method for name, check in result.parameters.items()} == {
        "table.weight": "ghost + rows",
        "other.weight": "rows",
        "norm.weight": "dense",
        "spare": "unused",
    }
    assert max(check.error for check in result.parameters.values()) < 1e-12
    assert result.parameters["norm.weight"].kept_bytes == 5 * 20 * 8
    assert "norm.weight   dense" in str(result) and "On the fast path" in str(result)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.spare.grad is gradient and model.table.weight.grad is None
    assert torch.equal(stream, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_failure(dtype):
    result = hushgrad.verify(TinyModel().to(dtype), tiny_loss, tiny_data())
    assert result and result.fast, result


@pytest.mark.parametrize(
    ("run", "cause", "remedy"),
    [
        (lambda m, x: m.a(x + 0 * x.sum().item()) + m.w, "leaves for Python", "step.diagnostics"),
        (lambda m, x: m.a(x + 0 * len(x.unique())) + m.w, "cannot run together", "register_rule"),
    ],
)
def test_a_fallback_is_exact_and_explained(run, cause, remedy):
    result = hushgrad.verify(Net(run, a=nn.Linear(3, 3), w=(3,)).double(), wavy_loss, floats(3))
    assert result.exact and not result.fast
    assert cause in result.fallback_reason and remedy in result.remedy and result.remedy in str(result)
    assert result.parameters["w"].method == "loop"


def test_it_says_when_the_loss_is_not_as_written():
    result = hushgrad.verify(
        nn.Linear(3, 3).double(), lambda m, x: wavy_loss(m, x - x.mean(0) / 2), floats(3)
    )
    assert result.exact and result.fast and not result.as_written and "NOT AS WRITTEN" in str(result)


def test_it_catches_a_wrong_norm(monkeypatch):
    honest = TorchProducts.gram_sums
    monkeypatch.setattr(TorchProducts, "gram_sums", lambda *given: honest(*given) / 9)
    result = hushgrad.verify(nn.Linear(20, 20).double(), wavy_loss, floats(20), method="ghost")
    assert not result and result.shift > 1.5 and "NOT EXACT" in str(result)


def test_refusals():
    with pytest.raises(hushgrad.HushgradError, match="at least 3"):
        hushgrad.verify(nn.Linear(3, 3), wavy_loss, floats(3, count=2))
    with pytest.raises(hushgrad.HushgradError, match="BatchNorm"):
        hushgrad.verify(nn.BatchNorm1d(3).double(), wavy_loss, floats(3, 2))


def test_a_ghost_convolution_keeps_its_input_and_not_its_patches():
    result = hushgrad.verify(nn.Conv2d(8, 32, 3, padding=1).double(), wavy_loss, floats(8, 4, 4))
    weight = result.parameters["weight"]
    assert result.exact and weight.method == "ghost" and weight.kept_bytes == 5 * (8 + 32) * 16 * 8


@pytest.mark.parametrize("fault", ["the rule", "the step"])
def test_broken_clipping_shows_in_verify_and_in_the_opacus_front(fault, monkeypatch):
    model, items = nn.Linear(3, 3).double(), floats(3)

    def through_the_front():
        assert_exact(copy.deepcopy(model), items, lambda model, batch: wavy_loss(model, batch).mean())

    assert hushgrad.verify(model, wavy_loss, items)
    through_the_front()
    if fault == "the rule":
        monkeypatch.setattr(
            hushgrad.FixedClipping, "_clip_factors", lambda _, norms, bound: torch.ones_like(norms)
        )
    else:
        honest = clipped_sum.ClippedGradients
        monkeypatch.setattr(
            clipped_sum,
            "ClippedGradients",
            lambda gradients, _, *rest: honest(gradients, torch.ones_like, *rest),
        )
    result = hushgrad.verify(model, wavy_loss, items)
    assert not result and result.shift > 1.01 and "NOT EXACT" in str(result)
    with pytest.raises(AssertionError, match="off by"):
        through_the_front()
