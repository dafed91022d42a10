"""Whole private steps through the Triton backend, against the loop."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import layouts
from support.architectures import FAST
from support.modules import Net, floats
from support.operations import CASES
from support.oracle import (
    assert_close,
    assert_step_is_exact,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    norm,
    released_sum,
    splitting_bound,
)
from support.paths import paths
from support.ranks import results_of, run_cases, run_ranks
from support.triton_backend import ARITHMETICS, triton_backend
from torch import nn

import hushgrad

TOLERANCES = {"bf16": 0.05, "fp16": 0.01, "tf32": 0.01, "fp32": 1e-4}
OPERATIONS = [
    *(
        "linear",
        "linear on tokens",
        "linear called twice",
        "sequence first, flattened",
        "einsum",
        "embedding tied",
    ),
    *("conv2d", "conv3d", "conv same", "conv grouped and dilated", "conv on frames", "conv transposed 2d"),
    *("weight norm", "layer norm", "rms norm", "group norm", "instance norm"),
]


def linear_loss(model, x):
    """Its gradient does not depend on the outputs, whose rounding the tolerances then need not cover."""
    outputs = model(x).reshape(len(x), -1)
    return (outputs * torch.arange(outputs.shape[1], device=x.device).sin().bfloat16().to(outputs)).sum(1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("method", ["ghost", "fast"])
@pytest.mark.parametrize(("index", "case"), list(enumerate(OPERATIONS)), ids=OPERATIONS)
@pytest.mark.quick_every(3)
def test_operations(index, case, method, triton_backend):
    arithmetic = list(ARITHMETICS)[(index + 2 * (method == "fast")) % 4]
    (model, items), dtype = CASES[case](), triton_backend.use(arithmetic)
    items = [item.to(dtype) if item.is_floating_point() else item for item in items]
    model.to(triton_backend.device, dtype)
    assert_step_is_exact(model, linear_loss, items, method=method, tolerance=TOLERANCES[arithmetic])
    assert triton_backend.launches


def convolutions():
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Tanh(), nn.Conv2d(16, 8, 3, 2)
    return nn.Sequential(*layers, nn.Flatten(2), nn.LayerNorm(4), nn.Linear(4, 5))


@pytest.mark.parametrize("method", ["ghost", "fast"])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.quick_every(7)
def test_micro_batches_groups_and_a_dropped_example(arithmetic, method, triton_backend):
    dtype = triton_backend.use(arithmetic)
    model, items = convolutions().to(triton_backend.device, dtype), floats(16, 5, 5, count=7, dtype=dtype)
    gradients = example_gradients(model, linear_loss, items[:4] + items[5:])
    items[4][0, 0, 0] = torch.nan
    first = [
        {name: part for name, part in gradient.items() if name.startswith("0.")} for gradient in gradients
    ]
    rest = [
        {name: part for name, part in gradient.items() if not name.startswith("0.")} for gradient in gradients
    ]
    bounds = {"0": splitting_bound(first), "": splitting_bound(rest)}
    options = {"clipping": hushgrad.PerLayerClipping(bounds), "micro_batch_size": 4, "method": method}
    trainer = full_batch_trainer(model, linear_loss, items, **options)
    assert trainer.step().diagnostics.dropped == 1 and paths(trainer).looped == 0
    expected = clipped_sum(first, bounds["0"]) | clipped_sum(rest, bounds[""])
    assert_close(released_sum(model, 7), expected, TOLERANCES[arithmetic])
    kernels = {"gram", "weighted_product"} if method == "ghost" else {"example_products"}
    assert triton_backend.launches.keys() >= kernels | {"squares", "weighted_sum", "layer_norm", "group_norm"}


@pytest.mark.parametrize(
    ("name", "arithmetic", "method"),
    [
        ("llama", "bf16", "ghost"),
        ("gpt2", "tf32", "ghost"),
        ("gpt2", "bf16", "fast"),
        ("vit", "bf16", "auto"),
    ],
)
@pytest.mark.quick_every(3)
def test_architectures(name, arithmetic, method, triton_backend):
    case, dtype = FAST[name], triton_backend.use(arithmetic)
    model = case.build(dtype=dtype).to(triton_backend.device)
    options = {"collate_fn": case.collate_fn, "method": method, "tolerance": 2 * TOLERANCES[arithmetic]}
    assert_step_is_exact(model, case.loss_fn, case.items(dtype), **options)
    assert triton_backend.launches["weighted_product" if method == "ghost" else "weighted_sum"]


@pytest.mark.parametrize("entry", [1e-4, 300])
@pytest.mark.parametrize("method", ["ghost", "fast"])
def test_fp16_neither_underflows_nor_overflows(method, entry, triton_backend):
    model = nn.Linear(40, 30, bias=False).to(triton_backend.device, torch.float16)
    nn.init.zeros_(model.weight)
    items = [torch.full((3, 40), entry * factor).half() for factor in (1, 2, 4, 8)]

    def loss_fn(model, x):
        return model(x).sum((1, 2))

    expected = [norm(gradient) for gradient in example_gradients(model, loss_fn, items)]
    trainer = full_batch_trainer(model, loss_fn, items, method=method)
    assert trainer.step().diagnostics.norms.tolist() == pytest.approx(expected, rel=1e-5)
    assert paths(trainer).looped == 0


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("method", ["ghost", "fast"])
@pytest.mark.parametrize("arithmetic", ["bf16", "tf32"])
@pytest.mark.quick_every(3)
def test_tokens_that_cancel_are_clipped_to_the_bound_exactly(arithmetic, method, tied, triton_backend):
    """Rounding a factor after it was measured would show here, tenfold."""
    dtype = triton_backend.use(arithmetic)
    model = Net(lambda m, x: F.linear(x, m.w) + tied * F.embedding((x[..., 0] > 0).long(), m.w), w=(16, 16))
    model.to(triton_backend.device, dtype)
    signs = torch.tensor([1.0, -1.0] * 2)[:, None]
    items = [
        torch.stack([torch.randn(16) + torch.randn(4, 16) / 10, signs * torch.randn(16)]).to(dtype)
        for _ in range(4)
    ]

    def loss_fn(model, batch):
        outputs = model(batch[:, 0])
        return ((outputs - outputs.detach()) * batch[:, 1]).sum((1, 2))

    # Without momentum the first moment is the released gradient, in fp32.
    optimizer = hushgrad.FusedAdam(model.parameters(), lr=0.0, betas=(0.0, 0.0))
    options = {"batch_size": 4, "steps": 9, "noise_multiplier": 0, "clipping": hushgrad.FixedClipping(0.37)}
    trainer = hushgrad.PrivateTrainer(model, optimizer, items, loss_fn, method=method, **options)
    trainer.step()
    for item in list(items):
        items[:] = [item, *torch.zeros(3, 2, 4, 16, dtype=dtype)]
        trainer.step()
        assert 4 * float(optimizer.state[model.w]["exp_avg"].norm()) == pytest.approx(0.37, rel=3e-5)
    assert paths(trainer).looped == 0


def test_an_example_that_is_redone_in_float64_joins_the_sums_that_were_queued(triton_backend):
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4)).to(triton_backend.device)
    items = floats(3, 6, dtype=torch.float32)
    items[2] *= 1e20
    triton_backend.use("fp32")
    assert_step_is_exact(model, linear_loss, items, method="ghost", tolerance=1e-4)


def on_two_ranks():
    def train(layout, method, rule):
        with triton_backend() as backend:
            backend.use("tf32")
            model = layouts.spread(layouts.TinyModel().float(), layout)
            trainer = layouts.tiny_trainer(model, rule, method=method, micro_batch_size=2, steps=4)
            trainer.fit(progress=False)
        assert paths(trainer).looped == 0 and backend.launches["weighted_sum"]
        assert backend.launches["weighted_product"] or method == "fast"
        return layouts.weights_of(model)

    assert dist.get_world_size() == 2
    return run_cases({case: functools.partial(train, *case) for case in SPREAD})


SPREAD = [("ddp", "ghost", "fixed"), ("fsdp", "ghost", "per-layer"), ("fsdp", "fast", "fixed")]


@functools.cache
def outcomes(backend):
    return run_ranks(on_two_ranks, 2, backend=backend)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", SPREAD, ids=str)
@pytest.mark.heavy
def test_buckets_on_two_ranks(case, backend):
    if torch.cuda.is_available() and (backend == "gloo" or torch.cuda.device_count() < 2):
        pytest.skip("needs the interpreter, or two GPUs")
    samples = layouts.samples_of(layouts.tiny_trainer(layouts.TinyModel(), steps=4))
    start = layouts.weights_of(layouts.TinyModel())
    expected, _ = layouts.serial_run(layouts.TinyModel(), case[2], "sgd", samples)
    for found in results_of(outcomes(backend), case):
        assert_close(
            *(
                {name: weights_after[name] - start[name] for name in start}
                for weights_after in (found, expected)
            ),
            5e-3,
        )
