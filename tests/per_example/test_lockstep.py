"""What runs in lockstep, what is regrouped, and what runs one example at a time. All of it equals the loop."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.mixers import HONEST, MIXERS
from support.modules import Net, floats, wavy_loss
from support.oracle import assert_step_is_exact, full_batch_trainer, released_sum
from support.paths import pass_sizes, paths
from torch import nn
from torch.utils.checkpoint import checkpoint

import hushgrad


def around(operation):
    return Net(lambda m, x: m.b(operation(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2)).double()


@pytest.mark.parametrize("name", HONEST)
def test_code_that_stays_within_each_example_is_fast(name):
    assert_step_is_exact(around(HONEST[name]), wavy_loss, floats(2, 3, count=8))


@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
@pytest.mark.parametrize("name", MIXERS)
def test_code_that_would_mix_trains_on_each_batch_of_one(name):
    assert_step_is_exact(around(MIXERS[name]), wavy_loss, floats(2, 3), any_path=True)


def by_length(m, x):
    order = x[:, 0, 0].argsort()
    return m.a(x[order])[order.argsort()]


def written_into_zeros(m, x):
    outputs = torch.zeros(len(x), 2, 3, dtype=x.dtype)
    for step in range(2):
        outputs[:, step] = m.a(x[:, step] + outputs[:, 0].clone())
    return outputs


def zeroed_by_mask(m, x):
    hidden = m.a(x)
    hidden[hidden < 0] = 0.5
    return hidden


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class Rounded(torch.autograd.Function):
    """In the newer style, with a mask among its outputs."""

    @staticmethod
    def forward(x):
        return x.round(), x.abs() < 1

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.mark_non_differentiable(outputs[1])
        ctx.save_for_backward(outputs[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0]


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]


reverse = Reverse.apply
FAST = {
    "cdist": lambda m, x: torch.cdist(m.a(x), m.w[None]),
    "cosine_similarity": lambda m, x: F.cosine_similarity(m.a(x), m.w, dim=-1),
    "a parameter times an FFT": lambda m, x: torch.fft.irfft(torch.fft.rfft(m.a(x)) * m.w[:, :2]),
    "less the maximum": lambda m, x: ((h := m.a(x)) - h.max()).softmax(-1),
    "sorted by length": by_length,
    "written into zeros": written_into_zeros,
    "zeroed by a mask": zeroed_by_mask,
    "one picked token": lambda m, x: m.a(x)[x[..., 0] == x[..., 0].amax(1, keepdim=True)],
    "a function that was bound before": lambda m, x: reverse(m.a(x), 0.5),
    "a function with setup_context": lambda m, x: Rounded.apply(m.a(x))[0],
    "a function of a parameter": lambda m, x: x * Rounded.apply(m.w)[0],
    "a checkpointed function": lambda m, x: checkpoint(
        lambda h: Rounded.apply(h)[0], m.a(x), use_reentrant=False
    ),
    "detached through data": lambda m, x: m.a(x) * m.a(x).data,
    "a frozen LSTM": lambda m, x: m.lstm(m.a(x))[0],
    "learnt queries through a layer": lambda m, x: m.a(m.w[:1]) * x,
    "a check of the input": lambda m, x: m.a(x) if torch.allclose(x, x) and torch.equal(x, x) else 1 / 0,
    "a weighted mean of losses": lambda m, x: torch.stack(
        [
            F.cross_entropy(m.a(one), torch.tensor([2, -100]), x.new_tensor([1, 2, 3]), label_smoothing=0.1)
            + F.cross_entropy(m.a(one), one.softmax(1))
            + F.nll_loss(m.a(one), one.argmax(1), reduction="sum")
            for one in x
        ]
    ),
    "a function that leaves broadcasting to autograd": lambda m, x: Gain.apply(
        m.a(x).repeat(1, 3, 1)[:, :5], m.w[0]
    ),
    "a table for each example, with a padding row": lambda m, x: F.embedding(
        (x > 0).long(), m.w * (1 + 0 * x.sum()), padding_idx=1
    ),
    "rows scaled by their frequency": lambda m, x: F.embedding(
        (x > 0).long(), m.w, 0, scale_grad_by_freq=True
    ),
    "a distribution": lambda m, x: torch.distributions.Normal(m.a(x), m.w.exp()).log_prob(x),
}


@pytest.mark.parametrize("name", FAST)
def test_everyday_code_is_fast(name):
    lstm = nn.LSTM(3, 3, batch_first=True).requires_grad_(False)
    assert_step_is_exact(
        Net(FAST[name], a=nn.Linear(3, 3), w=(2, 3), lstm=lstm).double(), wavy_loss, floats(2, 3), mixes=None
    )


def test_a_bare_squeeze_keeps_the_batch_axis():
    def loss_fn(model, batch, squeeze=torch.Tensor.squeeze):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1], reduction="none")

    model, items = nn.Linear(3, 1).double(), list(zip(floats(3), torch.rand(5).double(), strict=True))
    reference = lambda m, b: F.binary_cross_entropy_with_logits(m(b[0])[:, 0], b[1])  # noqa: E731
    assert_step_is_exact(model, loss_fn, items, reference_loss=reference)


@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_examples_that_branch_apart_are_regrouped(dropout, monkeypatch):
    """After a random draw each keeps its row, so a pass has as many as before."""
    model = around(lambda x: F.dropout(x, dropout))
    loss_fn = lambda m, x: wavy_loss(m, x) * (2 if m(x).isfinite().all() and x[0, 0, 0] > 0 else 3)  # noqa: E731
    items = [x.abs() * sign for x, sign in zip(floats(2, 3, count=7), (1, -1, 1, 1, -1, 1, 1), strict=True)]
    sizes = pass_sizes(monkeypatch)
    assert_step_is_exact(model, loss_fn, items, mixes=None)
    assert sizes == ([7, 7] if dropout else [5, 2])


def test_regrouping_favours_no_side_of_a_random_branch():
    """Drawing again until a group agrees would leave almost none on the rare side."""
    model = nn.Linear(1, 1, bias=False).double()
    trainer = full_batch_trainer(
        model,
        lambda m, x: m(x)[:, 0] * float(torch.rand(1) < 0.2),
        [torch.ones(1).double()] * 50,
        9.0,
        seed=0,
    )
    counts = [float(trainer.step() and released_sum(model, 50)["weight"]) for _ in range(20)]
    assert 8.5 < np.mean(counts) < 11.5 and paths(trainer).looped == 0


def test_each_example_has_its_own_dropout_also_on_a_weight():
    for run in (lambda m, x: F.dropout(m.w * x, 0.5), lambda m, x: F.dropout(m.w, 0.5) * x):
        model = Net(run, w=(64,)).double()
        trainer = full_batch_trainer(model, lambda m, x: m(x).sum(1), [torch.ones(64).double()] * 9, 99.0)
        assert len(set(trainer.step().diagnostics.norms.tolist())) > 3 and paths(trainer).looped == 0


def test_checkpointing_repeats_each_examples_dropout():
    def norms(wrap):
        torch.manual_seed(0)
        model = around(lambda x: wrap(lambda h: F.dropout(h.sin(), 0.5).square(), x))
        return full_batch_trainer(model, wavy_loss, floats(2, 3), seed=0).step().diagnostics.norms

    for is_reentrant in (False, True):
        found = norms(lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant))  # noqa: B023
        torch.testing.assert_close(found, norms(lambda block, x: block(x)))


def logged(x):
    x.mean().item()
    return x


def written_through_numpy(x):
    mask = torch.ones_like(x)
    mask.numpy()[..., 0] = 0
    return x * mask


def with_seed(x):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return x * torch.randn(4)


def with_backward_hook(x):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda *_: None)
    return layer(x)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (logged, r"leaves for Python at test_lockstep.py, line \d+\. .*step.diagnostics"),
        (lambda x: x + 0 * len(x.unique()), r"cannot run together at test_lockstep.py, line \d+"),
        (with_backward_hook, "backward hook"),
        (written_through_numpy, "handed to NumPy"),
        (lambda x: x * torch.randn(4, generator=torch.Generator().manual_seed(0)), "Generator of its own"),
        (with_seed, "seeds torch's generator"),
    ],
)
def test_one_warning_names_the_line_and_the_remedy(operation, cause):
    trainer = assert_step_is_exact(around(operation), wavy_loss, floats(2, 3), falls_back=cause)
    for _ in range(4):
        trainer.step()  # a second warning would be an error
    assert paths(trainer).looped == 25


def test_lockstep_is_tried_again():
    model = around(lambda x: x if trainer.steps_taken else logged(x))
    trainer = full_batch_trainer(model, wavy_loss, floats(2, 3))
    with pytest.warns(hushgrad.FallbackWarning):
        trainer.step()
    assert trainer.step().diagnostics.independence == "proved" and trainer.fallback_reason is None


def test_the_users_own_error_is_raised_as_it_is():
    trainer = full_batch_trainer(around(lambda x: x @ x), wavy_loss, floats(2, 3), micro_batch_size=5)
    with pytest.raises(RuntimeError, match=r"\[1, 4\] but got: \[1, 2\]"):
        trainer.step()
    assert trainer.fallback_reason is None and trainer.steps_taken == 0


@pytest.mark.parametrize("is_outside", [False, True])
def test_autocast_gives_the_dtypes_of_an_ordinary_pass(is_outside):
    def loss_fn(model, x):
        with torch.autocast("cpu", enabled=True):
            frozen, weight = model.frozen(x), model.frozen.weight
            results = [
                frozen,
                model.a(x),
                x @ weight,
                torch.addmm(weight[0], x[:, 0], weight),
                F.mse_loss(frozen, x),
            ]
            results += [
                F.scaled_dot_product_attention(x, x, x),
                F.cross_entropy(frozen[:, 0], (x[:, 0, 0] > 0).long()),
            ]
        seen.add(tuple(result.dtype for result in results))
        return results[1].float().sum((1, 2))

    seen, model = set(), Net(None, a=nn.Linear(3, 3), frozen=nn.Linear(3, 3).requires_grad_(False))
    trainer = full_batch_trainer(model, loss_fn, floats(2, 3, dtype=torch.float32))
    with torch.autocast("cpu", enabled=is_outside):
        trainer.step()
    assert len(seen) == 1 and paths(trainer).looped == 0


def test_torch_is_as_it_was_after_a_step_and_beside_one():
    def members():
        return [dict(vars(owner)) for owner in (torch.Tensor, F, torch.autograd, torch._VF)]

    def elsewhere():
        x = torch.ones(2, 3, requires_grad=True)
        found.append((torch.autograd.grad(F.dropout(x, 0.0).sum(), x)[0].tolist(), x.data.requires_grad))

    def beside(x):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return x

    assert_step_is_exact(around(torch.tanh), wavy_loss, floats(2, 3))
    before, found = members(), []
    full_batch_trainer(around(beside), wavy_loss, floats(2, 3)).step()
    assert members() == before and found[-1] == ([[1.0] * 3] * 2, False)
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(lambda x: x.item())(torch.ones(2))
    x = torch.randn(2, 1, 1, 3, 4)
    torch.testing.assert_close(
        torch.vmap(F.scaled_dot_product_attention)(x, x, x), F.scaled_dot_product_attention(x, x, x)
    )


def test_a_logged_tensor_holds_all_its_examples_afterwards():
    def loss_fn(model, x):
        log.append((losses := wavy_loss(model, x)).detach())
        return losses

    log, model, items = [], nn.Linear(3, 3).double(), floats(3)
    trainer = full_batch_trainer(model, loss_fn, items)
    for _ in range(3):
        trainer.step()
    assert len(log) == 3 and paths(trainer).looped == 0
    torch.testing.assert_close(copy.deepcopy(log)[-1], wavy_loss(model, torch.stack(items)).detach())


def test_a_running_total_for_a_log_runs_one_example_at_a_time():
    def loss_fn(model, x):
        losses = wavy_loss(model, x)
        log["total"] = log["total"] + losses.detach().sum()
        return losses

    log = {"total": 0.0}
    assert_step_is_exact(
        nn.Linear(3, 3).double(), loss_fn, floats(3), micro_batch_size=2, falls_back="earlier pass"
    )


def test_a_generator_of_the_users_own_is_no_state():
    for make in (lambda generator=np.random.default_rng(): generator, np.random.default_rng):  # noqa: B008
        model = around(lambda x: x * make().uniform(1, 2) * random.uniform(1, 2))  # noqa: B023
        trainer = full_batch_trainer(model, wavy_loss, floats(2, 3))
        assert [trainer.step().step for _ in range(2)] == [1, 2]


def test_a_draw_for_each_example_is_no_mixing():
    def loss_fn(model, x):
        return wavy_loss(model, x * torch.from_numpy(np.random.rand(len(x), 1, 1)) * random.random())

    for method, verdict in (("auto", "proved"), ("loop", "one at a time")):
        result = hushgrad.verify(around(torch.tanh), loss_fn, floats(2, 3), method=method)
        assert result.exact and result.as_written and result.independence == verdict
        assert result.shift == pytest.approx(1)
