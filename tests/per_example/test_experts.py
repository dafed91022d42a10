"""Mixtures of experts, whose grouped product has a ghost rule."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.architectures import ROUTED, pad
from support.modules import Net, floats, wavy_loss
from support.oracle import assert_close, assert_step_is_exact, norm, private_sum
from support.paths import kinds_of_terms
from support.seeds import for_seeds

from hushgrad._per_example.factors.grouped import Grouped

EXPERTS, WIDTH = 4, 16


def check(architecture, model=None, loss_fn=None, **options):
    model, loss_fn = model or architecture.build(), loss_fn or architecture.loss_fn
    return assert_step_is_exact(
        model, loss_fn, architecture.items(), tolerance=1e-4, collate_fn=pad, **options
    )


@pytest.mark.parametrize("name", [name for name in ROUTED if "lora" not in name])
def test_whole_experts_stay_ghosts(name, monkeypatch):
    kinds = kinds_of_terms(monkeypatch)
    check(ROUTED[name], method="ghost")
    found = [
        kind for name, kind in kinds.items() if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]
    assert found and all(kind == {"Grouped"} for kind in found)


@pytest.mark.parametrize("name", [name for name in ROUTED if "lora" in name])
def test_lora_never_makes_an_experts_whole_gradient(name, monkeypatch):
    shapes, dense = [], Grouped.dense
    monkeypatch.setattr(Grouped, "dense", lambda term: shapes.append(term.shape) or dense(term))
    trainer = check(ROUTED[name])
    assert shapes and all(min(shape[1:]) == 2 for shape in shapes)
    assert not trainer._step.engine._runner.watches_writes


@pytest.mark.parametrize(
    "options", [{"method": "fast"}, {"recompute": True}, {"micro_batch_size": 2}], ids=str
)
def test_options(options):
    check(ROUTED["mixtral"], **options)


@pytest.mark.parametrize("name", ["mixtral", "mixtral with lora"])
def test_activation_checkpointing(name):
    model = ROUTED[name].build()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check(ROUTED[name], model)


def test_the_balancing_loss_is_each_examples_own():
    def loss_fn(model, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(**batch, labels=labels, output_router_logits=True, use_cache=False).loss.expand(
            len(labels)
        )

    model = ROUTED["mixtral"].build()
    model.router_aux_loss_coef = 1.0
    check(ROUTED["mixtral"], model, loss_fn, mixes=None)


def product(x, weight, ends):
    if x.dtype is not torch.float64:
        return F.grouped_mm(x, weight, offs=ends)
    expert = (torch.arange(len(x))[:, None] >= ends).sum(1)
    return torch.einsum("ti,tio->to", x, F.pad(weight, (0, 0, 0, 0, 0, 1))[expert])


def routed(uses=1, transposed=False, dropped=0.0):
    """A token's first feature picks its expert, or none if it is above `1 - dropped`."""

    def run(m, x):
        chosen, order = (x[0, :, 0].sigmoid() * EXPERTS / (1 - dropped)).long().sort(stable=True)
        ends = (chosen[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0).int()
        hidden = x[0, order] * m.gain
        for _ in range(uses):
            hidden = product(hidden, m.w.mT if transposed else m.w, ends).div(4).tanh()
        return hidden[None]

    return Net(run, w=(EXPERTS, WIDTH, WIDTH), gain=(WIDTH,))


def one_by_one(model, x):
    return torch.cat([wavy_loss(model, row[None]) for row in x])


@for_seeds(range(8), range(8, 100))
def test_random_routing_equals_the_loop(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model = routed(chance.choice([1, 2]), chance.random() < 0.5, chance.choice([0, 0.3]))
    items = floats(chance.choice([2, 7, 40]), WIDTH, dtype=torch.float32)
    assert_step_is_exact(
        model, one_by_one, items, tolerance=2e-4, method=chance.choice(["auto", "ghost", "loop"])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("added", ["huge", "nan", "cancelling"])
def test_one_added_example_moves_the_sum_by_at_most_the_clipping_norm(dtype, added):
    model, items = routed(dropped=0.2).to(dtype), floats(6, WIDTH, dtype=dtype)
    model.gain.requires_grad_(False)
    extra = {"huge": 50 * items[0], "nan": items[0].clone(), "cancelling": items[0][:1].repeat(6, 1)}[added]
    extra[2, 3] += {"huge": 0, "nan": torch.nan, "cancelling": 1e-2}[added]

    def loss_fn(model, x):
        outputs = torch.cat([model(row[None]) for row in x])
        return 1e4 * (outputs.float() * torch.tensor([1, -1] * 3)[:, None]).sum((1, 2))

    def total(items):
        model.w.grad_dtype = torch.float32
        return private_sum(model, loss_fn, items, 1.0, method="ghost")["w"]

    moved = (total([*items, extra]) - total(items)).norm()
    assert moved < 1e-5 if added == "nan" else 0.9 < moved <= 1.001


@pytest.mark.parametrize("method", ["ghost", "loop"])
def test_a_token_without_an_expert_gives_zeros(method):
    """In torch's deterministic mode, memory that is not written holds NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        assert_step_is_exact(
            routed(dropped=0.3),
            one_by_one,
            floats(9, WIDTH, dtype=torch.float32),
            tolerance=2e-4,
            method=method,
        )
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_kernels_give_the_same_sum(triton_backend):
    model, items = routed().bfloat16(), floats(24, WIDTH, count=3, dtype=torch.bfloat16)
    found = private_sum(model.to(triton_backend.device), one_by_one, items, 1.0, method="ghost")
    assert triton_backend.launches and norm(found) > 1
    assert_close(found, private_sum(model, one_by_one, items, 1.0, method="loop"), 2e-2)
