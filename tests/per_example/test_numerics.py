"""Examples whose gradients are not finite, too small, too large, or lost to cancellation."""

import pytest
import torch
from support.modules import Net, floats, wavy_loss
from support.oracle import (
    assert_close,
    assert_step_is_exact,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    norm,
    private_sum,
    released_sum,
    splitting_bound,
)
from support.paths import paths
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from hushgrad import losses, verify
from hushgrad._per_example.factors import kinds


@pytest.mark.parametrize("method", ["ghost", "fast", "loop"])
@pytest.mark.parametrize("position", [0, 16, 31])
@pytest.mark.parametrize("fault", ["nan input", "inf input", "inf loss", "nan gradient"])
def test_one_example_that_is_not_finite_leaves_the_other_31_to_train(method, position, fault):
    def loss_fn(model, batch):
        x, offset, scale = batch
        return (wavy_loss(model, x).square() * scale).sqrt() + offset

    parts = {"a": nn.Linear(3, 4), "norm": nn.LayerNorm(4), "table": nn.Embedding(2, 4)}
    model = Net(lambda m, x: m.norm(m.a(x) + m.table((x[..., 0] > 0).long())), **parts).double()
    items = [[x, 0.0, 1.0] for x in floats(2, 3, count=32)]
    gradients = example_gradients(model, loss_fn, items[:position] + items[position + 1 :])
    if fault.endswith("input"):
        items[position][0][1, 2] = float(fault[:3])
    else:
        items[position][1:] = (torch.inf, 1.0) if fault == "inf loss" else (0.0, 0.0)
    trainer = full_batch_trainer(model, loss_fn, items, splitting_bound(gradients), method=method)
    diagnostics = trainer.step().diagnostics
    assert_close(released_sum(model, 32), clipped_sum(gradients, trainer.max_norm))
    assert diagnostics.dropped == 1 and diagnostics.norms[position].isnan() and diagnostics.loss > 0
    assert (paths(trainer).looped > 0) == (method == "loop")


@pytest.mark.parametrize(
    ("build", "shape", "method"),
    [(lambda: nn.Conv1d(50, 2, 6), (50, 405), "ghost"), (lambda: nn.Linear(300, 400), (2, 300), "fast")],
    ids=["patches", "pieces"],
)
def test_a_record_in_chunks_drops_one_example_and_takes_a_huge_one_alone(build, shape, method):
    model, items = build().double(), floats(*shape, count=7)
    items[4] *= 1e25

    def loss_fn(model, x):
        return model(x).mean((1, 2))

    gradients = example_gradients(model, loss_fn, items[:-1])
    items[-1][1, 7] = torch.nan
    trainer = full_batch_trainer(model, loss_fn, items, splitting_bound(gradients), method=method)
    assert trainer.step().diagnostics.dropped == 1 and paths(trainer).looped == 0
    assert_close(released_sum(model, 7), clipped_sum(gradients, trainer.max_norm))


@pytest.mark.parametrize("method", ["ghost", "fast", "loop"])
@pytest.mark.parametrize(
    ("dtype", "entry"),
    [(torch.float16, 1e-4), (torch.float16, 300), (torch.float32, 1e-30), (torch.float32, 1e30)],
)
def test_the_norm_neither_underflows_nor_overflows(method, dtype, entry):
    model = nn.Linear(40, 30, bias=False).to(dtype)
    nn.init.zeros_(model.weight)
    items = [torch.full((2, 40), entry * factor, dtype=dtype) for factor in (1, 2, 4, 8)]

    def loss_fn(model, x):
        return model(x).sum((1, 2))

    expected = torch.tensor([norm(g) for g in example_gradients(model, loss_fn, items)], dtype=torch.float64)
    trainer = full_batch_trainer(model, loss_fn, items, float(expected.mean()), method=method)
    torch.testing.assert_close(trainer.step().diagnostics.norms, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e4), (torch.bfloat16, 1e2), (torch.float64, 1e9)]
)
def test_tokens_that_cancel_are_still_clipped(dtype, size):
    """Two nearly equal inputs with opposite output gradients: the Gram sum keeps no digit."""
    model = nn.Linear(32, 16, bias=False).to(dtype)
    signs = torch.tensor([1.0, -1.0])[:, None] * torch.randn(16).to(dtype)

    def loss_fn(model, x):
        losses = (model(x) * signs.to(x.dtype)).sum((1, 2))
        return losses - losses.detach()  # their values are mostly rounding, on which the probe falls back

    items = [(size * torch.randn(32, dtype=torch.float64) + torch.randn(2, 32)).to(dtype) for _ in range(20)]
    gradients = example_gradients(model, loss_fn, items)
    trainer = full_batch_trainer(model, loss_fn, items, splitting_bound(gradients), method="ghost")
    norms = trainer.step().diagnostics.norms
    torch.testing.assert_close(norms, torch.tensor([norm(g) for g in gradients]).double(), rtol=1e-5, atol=0)
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    assert_close(released_sum(model, 20), clipped_sum(gradients, trainer.max_norm), tolerance)
    assert paths(trainer).looped == 0


@pytest.mark.parametrize("tokens", [3072, 8192])
def test_a_long_sequence_is_not_redone_in_float64_and_its_norm_is_never_too_low(tokens, monkeypatch):
    model, items = nn.Linear(24, 24, bias=False), floats(2, tokens, 24, count=3, dtype=torch.float32)

    def loss_fn(model, x):
        outputs = model(x[:, 0])
        return ((outputs - outputs.detach()) * x[:, 1]).sum((1, 2))

    gradients = example_gradients(model, loss_fn, items)
    monkeypatch.delattr(kinds.GhostFactors, "example")
    trainer = full_batch_trainer(model, loss_fn, items, splitting_bound(gradients), method="ghost")
    ratios = trainer.step().diagnostics.norms / torch.tensor([norm(gradient) for gradient in gradients])
    assert ((ratios > 1) & (ratios < 1 + tokens * 3e-7)).all() and paths(trainer).looped == 0
    assert_close(released_sum(model, 3), clipped_sum(gradients, trainer.max_norm), tokens * 3e-7)


def test_a_dense_record_stays_in_bf16():
    result = verify(nn.Linear(4, 4, bias=False).bfloat16(), wavy_loss, floats(9, 4, dtype=torch.bfloat16))
    assert result.exact and result.parameters["weight"].kept_bytes == 5 * 16 * 2


def test_padding_changes_nothing_and_a_sequence_without_labels_adds_nothing():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
    items = [torch.randint(9, (length,)) for length in (3, 6, 4, 5)]

    def loss_fn(model, labels):
        return losses.causal_lm(model(labels.clamp(min=0)), labels)

    def padded(extra):
        return lambda rows: nn.functional.pad(pad_sequence(rows, True, -100), (0, extra), value=-100)

    bound = assert_step_is_exact(model, loss_fn, items, collate_fn=padded(0)).max_norm
    expected = released_sum(model, 4)
    found = private_sum(model, loss_fn, [*items, torch.full((4,), -100)], bound, collate_fn=padded(7))
    assert_close(found, expected)


def product_under_autocast(model, batch):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        outputs = model(batch[0])
    return ((outputs - outputs.detach()).float() * batch[1]).sum((1, 2))


@pytest.mark.parametrize(
    ("width", "count", "tokens", "added_tokens"), [(32, 127, 1, 1), (64, 256, 4, 32)], ids=["size", "length"]
)
def test_one_more_example_does_not_change_how_the_others_are_rounded(width, count, tokens, added_tokens):
    """It changes the batch's size or padded length, and with them the form of record that is cheapest."""

    def padded(items):
        return [pad_sequence(list(column), batch_first=True) for column in zip(*items, strict=True)]

    def released(items):
        options = {"collate_fn": padded} if added_tokens > tokens else {}
        return private_sum(model, product_under_autocast, items, 1.0, **options)["weight"]

    model, (x, g) = nn.Linear(width, width, bias=False), torch.randn(2, tokens, width).bfloat16().float()
    items = [(x * 2 ** (index % 5), g) for index in range(count)]
    added = tuple(torch.randn(2, added_tokens, width))
    assert float((released([*items, added]) - released(items)).norm()) == pytest.approx(1, abs=1e-3)


def test_equal_terms_whose_roundings_all_lean_one_way_give_no_norm_too_low():
    model, (x, g) = nn.Linear(384, 384, bias=False), 1 + torch.rand(2, 12, 1, 1)
    signs = torch.tensor([1, 0.0445 - 1]).repeat_interleave(1280)[:, None]
    items = list(zip(x.expand(12, 2560, 384), (g * signs).expand(12, 2560, 384), strict=True))

    def loss_fn(model, batch):
        outputs = model(batch[0])
        return ((outputs - outputs.detach()) * batch[1]).sum((1, 2))

    trainer = full_batch_trainer(model, loss_fn, items, method="ghost", micro_batch_size=4)
    expected = torch.tensor([norm(gradient) for gradient in example_gradients(model, loss_fn, items)])
    assert (trainer.step().diagnostics.norms > (1 - 5e-4) * expected).all() and paths(trainer).looped == 0


def test_an_fp16_buffer_under_the_caller_s_bf16_autocast():
    model, items = nn.Linear(4, 3), floats(4, dtype=torch.float32)
    for name in ("one", "two"):
        model.register_buffer(name, torch.ones(3).half())
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_step_is_exact(model, lambda model, x: model(x).float().square().sum(1), items, tolerance=0.03)
