"""The Triton backend's norms and sums against float64, on seeded random shapes and strides."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.triton_backend import ARITHMETICS

from hushgrad._kernels import Geometry, Windows
from hushgrad._torch.precision import round_to_tf32

each_arithmetic = pytest.mark.parametrize("arithmetic", ARITHMETICS)


@pytest.fixture(params=[0, 1, pytest.param(2, marks=pytest.mark.heavy)])
def rng(request, monkeypatch):
    """Every other seed runs with the tiles of a GPU that has less shared memory, and so few processors that
    the examples are not split."""
    from hushgrad._kernels.cuda import tiles

    if request.param % 2:
        monkeypatch.setattr(tiles.Hardware, "of", lambda device: tiles.Hardware(99 * 1024, 1))
    torch.manual_seed(request.param)
    return random.Random(request.param)


def strided(rng, shape, dtype, device):
    """Random values whose dimensions lie in a random order, perhaps with gaps, at an odd address."""
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
    sizes = [shape[dim] for dim in order]
    memory = torch.randn(*sizes[:-1], sizes[-1] * step + 1).to(device, dtype)
    return memory[..., 1::step].permute([order.index(dim) for dim in range(len(shape))])


def assert_near(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


def check_ghost(backend, left, right, whole_right):
    """The norm and the sum are those of the same numbers, and a dropped example adds nothing."""
    products = backend.products()
    seen = [
        round_to_tf32(factor) if products.uses_tf32(left, right) else factor for factor in (left, whole_right)
    ]
    lefts, rights = (factor.double() for factor in seen)
    gradients = (lefts.mT @ rights).flatten(1)
    squared, drift, reach = products.gram_sums([(left, right)])[0].T
    assert_near(squared, gradients.square().sum(1))
    assert_near(reach, (lefts.norm(dim=2) * rights.norm(dim=2)).sum(1))
    assert ((drift >= 0) & (drift <= 4.1e-5 * reach**2)).all()

    weights = torch.tensor([0.3, 0.0, -1e-12, 1.0, 0.01], dtype=torch.float64, device=left.device)
    left[1] = torch.nan
    out = torch.full_like(gradients[0], torch.nan, dtype=torch.float32)
    for times in (1, 2):
        products.add_product(left, right, weights, out, times == 1)
        assert_near(out, times * weights @ gradients)


@each_arithmetic
@pytest.mark.quick_every(3)
def test_outer_products(rng, arithmetic, triton_backend):
    dtype, tokens = triton_backend.use(arithmetic), rng.choice([2, 17, 64, 135])
    widths = rng.sample([1, 7, 48, 130, 1100], 2)
    left, right = (strided(rng, (5, tokens, width), dtype, triton_backend.device) for width in widths)
    dense = triton_backend.products().example_products(left, right, narrow=True)
    assert dense.dtype == (torch.bfloat16 if arithmetic == "bf16" else torch.float32)
    assert_near(dense, left.double().mT @ right.double(), {"bf16": 4e-3, "tf32": 2e-3}.get(arithmetic, 1e-5))
    if arithmetic == "bf16":
        assert_near(
            triton_backend.products().example_products(left, right), left.double().mT @ right.double()
        )
    check_ghost(triton_backend, left, right, right)
    assert triton_backend.launches["gram"] == 1
    assert triton_backend.launches["weighted_product"] == (0 if arithmetic == "fp32" else 2)


@pytest.mark.heavy
def test_a_gram_sum_of_many_tiles_and_restarts_beside_a_short_one(triton_backend):
    shapes = [((2, 300, 2100), (2, 300, 5)), ((2, 3, 4), (2, 3, 5))]
    pairs = [
        [torch.randn(shape).to(triton_backend.device, torch.bfloat16) for shape in pair] for pair in shapes
    ]
    expected = torch.stack(
        [(left.double().mT @ right.double()).square().sum((1, 2)) for left, right in pairs]
    )
    assert_near(triton_backend.products().gram_sums(pairs)[..., 0], expected)


@each_arithmetic
@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.quick_every(3)
def test_convolutions(rng, channels, arithmetic, triton_backend, monkeypatch):
    dtype, dims, groups = triton_backend.use(arithmetic), rng.randint(1, 3), rng.choice([1, 1, 2])
    kernel, strides, dilations = (tuple(rng.randint(1, most) for _ in range(dims)) for most in (3, 2, 2))
    pads = tuple(rng.randint(0, 1) for _ in range(dims))
    images = strided(rng, (5, 2, channels * groups, *[5] * dims), dtype, triton_backend.device)
    weight = images.new_zeros(6, channels, *kernel, dtype=torch.float64, requires_grad=True)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[dims - 1]
    outputs = [
        convolve(example.double(), weight, None, strides, pads, dilations, groups) for example in images
    ]
    gradient = torch.randn(5, *outputs[0].shape).to(images)
    expected = torch.stack(
        [torch.autograd.grad(y, weight, g.double())[0] for y, g in zip(outputs, gradient, strict=True)]
    )

    geometry = Geometry(
        kernel, strides, dilations, tuple((pad, pad) for pad in pads), tuple(gradient.shape[3:])
    )
    left, right = gradient.transpose(1, 2).flatten(2).mT, Windows(images, geometry)
    patches, cut = right.cut(), Windows.cut
    monkeypatch.setattr(
        Windows, "cut", lambda self: cut(self) if triton_backend.is_checking else pytest.fail()
    )
    found = triton_backend.products().convolution_gradients(left, right, groups, True)
    assert_near(found, expected.flatten(3), {"bf16": 6e-3, "tf32": 2e-3}.get(arithmetic, 1e-5))
    if groups == 1:
        check_ghost(triton_backend, left, right, patches)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.quick_every(3)
def test_dense_records(rng, dtype, triton_backend):
    batch, products = rng.choice([3, 70]), triton_backend.products()
    blocks = [
        strided(rng, (batch, size), dtype, triton_backend.device)
        for size in (1, 1500, 17000 * (batch < 9) + 5)
    ]
    assert_near(products.squared_norms(blocks), torch.cat(blocks, 1).double().square().sum(1))
    weights = torch.rand(batch, dtype=torch.float64, device=triton_backend.device)
    weights[1] = 0
    expected, out = weights @ blocks[1].double(), weights.new_full((1500,), torch.nan, dtype=torch.float32)
    blocks[1][1] = torch.nan
    for times in (1, 2):
        products.add_dense(blocks[1], weights, out, times == 1)
        assert_near(out, times * expected)
    assert triton_backend.launches == {"squares": 3, "weighted_sum": 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["layer", "rms", "group"])
def test_norm_layers(rng, kind, dtype, triton_backend):
    groups, shape = 3, (2, rng.choice([3, 33, 45]), rng.choice([2, 100, 2500]))
    x, gradient = (strided(rng, shape, kind, triton_backend.device) for kind in (dtype, torch.bfloat16))
    x += 30  # a variance from plain sums would lose digits
    products = triton_backend.products()
    if kind == "group":
        found, dim = products.group_norm_gradients(x, gradient, groups, 1e-5), 2
        normalised = F.group_norm(x.double(), groups)
    else:
        found, dim = products.layer_norm_gradients(x, gradient, 1e-5, kind == "layer"), 1
        normalised = (F.layer_norm if kind == "layer" else F.rms_norm)(x.double(), shape[2:], eps=1e-5)
    expected = [(normalised * gradient).sum(dim), gradient.double().sum(dim)][: 1 if kind == "rms" else 2]
    for result, wanted in zip(found, expected, strict=True):
        assert_near(result, wanted, 2e-5)
    assert triton_backend.launches.total() == 1


def test_tf32_is_used_only_where_the_flags_allow_it(triton_backend):
    pair = [torch.randn(2, 9, 4, device=triton_backend.device)] * 2
    windows = Windows(pair[0].mT[:, None], Geometry((1,), (1,), (1,), ((0, 0),), (9,)))

    def uses():
        return [triton_backend.products().uses_tf32(pair[0], right) for right in (pair[1], windows)]

    assert uses() == [False, True]  # torch's defaults
    triton_backend.use("tf32")
    assert uses() == [True, True]
    triton_backend.use("fp32")
    assert uses() == [False, False]
