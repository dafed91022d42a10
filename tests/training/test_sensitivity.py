"""Adding one example, however extreme, moves a whole step's sum by at most C.

The allowance for rounding has two parts. The example's own norm may be off by `OWN` of C. And the model's
kernels may round each other example's gradient differently in a batch of another size, by `OTHERS` units in
the last place of the model's dtype.
"""

import math
import random

import pytest
import torch
from support.modules import Net
from support.oracle import full_batch_trainer, norm, released_sum
from support.paths import paths
from support.triton_backend import ARITHMETICS
from torch import nn

import hushgrad
from hushgrad._privacy.mechanisms import poisson
from hushgrad._torch.precision import allows_tf32

OWN, OTHERS = 1e-3, 4
TOKENS, WIDTH, VOCABULARY, ORDINARY = 4, 6, 9, 5

BLOCKS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "no bias": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "pooled": lambda: Net(
        lambda m, x: m.f(x[:, 0])[:, None].expand_as(x), f=nn.Linear(WIDTH, WIDTH, bias=False)
    ),
    "twice": lambda: Net(lambda m, x: m.f(x) - m.f(x.flip(1)) / 2, f=nn.Linear(WIDTH, WIDTH)),
    "mlp": lambda: nn.Sequential(nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH)),
    "conv": lambda: Net(lambda m, x: m.f(x.mT).mT, f=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "grouped": lambda: Net(lambda m, x: m.f(x.mT).mT, f=nn.Conv1d(WIDTH, WIDTH, 1, groups=2)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "rms norm": lambda: nn.RMSNorm(WIDTH),
    "group norm": lambda: Net(lambda m, x: m.f(x.mT).mT, f=nn.GroupNorm(2, WIDTH)),
    "gain": lambda: Net(lambda m, x: x * (1 + m.gain) + m.shift, gain=(WIDTH,), shift=(TOKENS, WIDTH)),
    "product": lambda: Net(lambda m, x: x @ m.w.T, w=(WIDTH, WIDTH)),
}


class RandomModel(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.names = rng.choices(list(BLOCKS), k=rng.randint(1, 3))
        self.blocks = nn.Sequential(*(BLOCKS[name]() for name in self.names))
        self.table_use = rng.choice([None, None, "lookup", "tied", "bag"])
        if self.table_use:
            self.table = (nn.EmbeddingBag if self.table_use == "bag" else nn.Embedding)(VOCABULARY, WIDTH)

    def forward(self, ids, x):
        if self.table_use:
            x = x + self.table(ids).view(len(x), -1, WIDTH)
        x = self.blocks(x)
        return (x @ self.table.weight.T)[..., :WIDTH] if self.table_use == "tied" else x


def ordinary_item():
    """Token ids, inputs, and the gradient of the loss by the outputs."""
    return torch.randint(VOCABULARY, (TOKENS,)), *torch.randn(2, TOKENS, WIDTH, dtype=torch.float64)


def extreme_items(rng, dtype):
    # The last sizes are the largest whose squares are finite, and the largest of all.
    largest = torch.finfo(dtype).max
    sizes = [0.0, 1e-30, 1e-20, 1e-4, 1.0, 300.0, 1e10, 1e30, largest**0.5 / 8, largest / 8]
    for _ in range(8):
        ids, x, y = ordinary_item()
        yield ids, x * rng.choice(sizes), y * rng.choice(sizes)
    ids, x, y = ordinary_item()
    yield ids, x * sizes[-2], y * sizes[-2]
    for poison in (math.nan, math.inf):
        item = ordinary_item()
        item[rng.choice([1, 2])][rng.randrange(TOKENS), 0] = poison
        yield item
    signs = torch.tensor([1.0, -1.0] * (TOKENS // 2))[:, None]
    for size in (1e1, 1e2, 1e4, 1e8):
        ids, x, y = ordinary_item()
        yield ids[:1].repeat(TOKENS), x[0] * size + x, y[0] * signs * rng.choice([1.0, size])
    ids, x, y = ordinary_item()
    yield ids[:1].repeat(TOKENS), x[0].repeat(TOKENS, 1), y[0].repeat(TOKENS, 1) * 100


def random_rule(rng, model):
    bound = 10 ** rng.uniform(-8, 3)
    return rng.choice(
        [
            hushgrad.FixedClipping(bound),
            hushgrad.AdaptiveClipping(bound, floor=1e-12),
            hushgrad.AutomaticClipping(bound),
            hushgrad.PerLayerClipping([bound * rng.uniform(0.1, 1) for _ in model.parameters()]),
        ]
    )


def check_sensitivity(seed, monkeypatch, device="cpu", dtype=None, recompute=False):
    """Returns the largest shift, over C."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = dtype or rng.choice([torch.float64, torch.float32, torch.float32, torch.bfloat16, torch.float16])
    autocast = dtype == torch.float32 and rng.random() < 0.3
    model = RandomModel(rng).to(device, dtype)
    items = [*extreme_items(rng, dtype), *(ordinary_item() for _ in range(ORDINARY))]
    rng.shuffle(order := list(range(len(items))))
    items = [(items[i][0], items[i][1].to(dtype), items[i][2].to(dtype)) for i in order]
    ordinary = [place for place, i in enumerate(order) if i >= len(items) - ORDINARY]

    def loss_fn(model, batch):
        ids, x, y = batch
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            # The loss is 0 while the outputs are finite, so that no huge gradient is dropped for its loss.
            outputs = model(ids, x)
            return ((outputs - outputs.detach()) * y).sum((1, 2))

    # Without momentum the first moment is the released gradient, in fp32 or wider.
    optimizer = hushgrad.FusedAdam(model.parameters(), lr=0.0, betas=(0.0, 0.0))
    rule = random_rule(rng, model)
    options = {
        "method": rng.choice(["auto", "ghost", "ghost", "fast", "loop"]),
        "micro_batch_size": rng.choice([None, None, 2]),
        "recompute": recompute,
    }
    trainer = hushgrad.PrivateTrainer(
        model, optimizer, items, loss_fn, batch_size=4, steps=99, noise_multiplier=0, clipping=rule, **options
    )
    bound = trainer.max_norm

    def released(sample):
        """The sum, and the count that adaptive clipping releases."""
        monkeypatch.setattr(poisson, "poisson_sample", lambda *_: torch.tensor(sorted(sample)).numpy())
        trainer._step.clipping_norm = bound
        trainer.step()
        total = torch.cat([optimizer.state[p]["exp_avg"].double().flatten() for p in model.parameters()])
        return 4 * total, -4 * math.log(trainer.max_norm / bound) / 0.2

    without, count = released(ordinary)
    rounded = torch.float16 if dtype == torch.float32 and allows_tf32("matmul") else dtype
    others = ORDINARY * OTHERS * torch.finfo(torch.bfloat16 if autocast else rounded).eps
    largest = 0.0
    for index in sorted(set(range(len(items))) - set(ordinary)):
        case = (
            f"seed {seed}, item {order[index]}: {model.names}, {model.table_use}, {dtype}, {rule}, {options}"
        )
        alone, _ = released([index])
        assert alone.norm() / bound <= 1 + OWN, case
        total, moved_count = released([*ordinary, index])
        shift = float((total - without).norm()) / bound
        assert shift <= 1 + OWN + others, case
        assert abs(moved_count - count) <= 0.5 + 1e-9, case
        largest = max(largest, shift)
    # A micro-batch goes one at a time if the probe, which draws on the extreme items too, learns nothing.
    assert options["method"] == "loop" or paths(trainer).looped < trainer.steps_taken / 4
    return largest


@pytest.mark.parametrize("seed", range(12))
def test_one_example_moves_the_sum_by_at_most_the_bound(seed, monkeypatch):
    assert check_sensitivity(seed, monkeypatch) > 0.3


@pytest.mark.parametrize("seed", range(4))
def test_so_it_does_with_recompute(seed, monkeypatch):
    assert check_sensitivity(seed, monkeypatch, recompute=True) > 0.3


@pytest.mark.heavy
@pytest.mark.parametrize(("seed", "arithmetic"), list(enumerate(ARITHMETICS)))
def test_so_it_does_with_recompute_through_the_triton_kernels(seed, arithmetic, triton_backend, monkeypatch):
    dtype = triton_backend.use(arithmetic)
    assert check_sensitivity(seed, monkeypatch, triton_backend.device, dtype, recompute=True) > 0.3
    assert triton_backend.launches


@pytest.mark.parametrize(("seed", "arithmetic"), list(enumerate(2 * list(ARITHMETICS))))
@pytest.mark.quick_every(3)
def test_so_it_does_through_the_triton_kernels(seed, arithmetic, triton_backend, monkeypatch):
    dtype = triton_backend.use(arithmetic)
    assert check_sensitivity(seed, monkeypatch, triton_backend.device, dtype) > 0.3
    assert triton_backend.launches


@pytest.mark.parametrize("bound", [1e-7, 1.5e-7, 1e-6, 1e-4])
def test_a_clipping_weight_below_fp32s_range_does_not_round_up(bound):
    model = nn.Linear(4, 4, bias=False)
    items = [torch.randn(2, 4) for _ in range(4)]

    def loss_fn(model, batch):
        outputs = model(batch[:, 0])
        return ((outputs - outputs.detach()) * batch[:, 1]).sum(1)

    trainer = full_batch_trainer(model, loss_fn, items, bound, method="ghost")
    trainer.step()
    items[:] = [torch.full((2, 4), 6.5e18), *torch.zeros(3, 2, 4)]  # a norm of 1.7e38
    trainer.step()
    assert paths(trainer).looped == 0
    assert norm(released_sum(model, 4)) == pytest.approx(bound, rel=1e-6, abs=0)


@pytest.mark.heavy
@pytest.mark.timeout(0)
@pytest.mark.parametrize("recompute", [False, True])
def test_on_many_more_models(monkeypatch, recompute):
    largest = max(check_sensitivity(seed, monkeypatch, recompute=recompute) for seed in range(200))
    print(f"The largest shift was {largest:.6f} C")
