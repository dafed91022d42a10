"""The front on two processes: against Opacus there, and against itself on one."""

import importlib.util
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from opacus_front.programs import OURS, THEIRS, class_loss, epoch, part, private, task, train, weights
from opacus_front.test_padding import collate, items_of, of_ids, tags
from support.paths import paths
from support.ranks import results_of, run_cases, run_ranks
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from hushgrad import FallbackWarning, HushgradError
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.fsdp_utils import FSDP2Wrapper

WRAPS = {
    "dpddp": lambda library, model: part(library, "distributed.DifferentiallyPrivateDistributedDataParallel")(
        model
    ),
    "ddp": lambda library, model: DistributedDataParallel(model),
    "fsdp": lambda library, model: part(library, "utils.fsdp_utils.FSDP2Wrapper")(model),
}
PEER = {
    "hooks": ("dpddp", {}),
    "ghost": ("dpddp", {"grad_sample_mode": "ghost"}),
    "per layer": ("dpddp", {"clipping": "per_layer", "max_grad_norm": [1.0, 0.4, 0.9, 0.8]}),
    "ghost_fsdp": ("fsdp", {"grad_sample_mode": "ghost_fsdp"}),
}
NOISY = {
    "in parts, adaptive": {"batch_size": 10, "physical": 3, "clipping": "adaptive", "min_clipbound": 0.1},
    "with empty ranks": {"batch_size": 2},
    "padded tokens, unwrapped": {"name": "tagger", "batch_size": 5, "wrap_model": False},
}


LAYOUTS = ("ddp", "fsdp")


def noisy(wrap, settings):
    generator = torch.Generator().manual_seed(3)
    return train(
        OURS, wrap=wrap, count=30, epochs=1, noise_multiplier=0.7, noise_generator=generator, **settings
    )[0]


def against_peer(wrap, settings):
    return [train(library, wrap=WRAPS[wrap], **settings)[0] for library in (OURS, THEIRS)]


class Centre(nn.Module):
    def forward(self, x):
        return x + x.mean(0)


def mixing(wrap):
    model, dataset = task("mlp", 7)
    model.insert(1, Centre())
    with pytest.warns(FallbackWarning):
        epoch(*private(wrap(OURS, model) if wrap else model, dataset))
    return weights(model)


def two_calls_and_an_evaluation(wrap):
    def loss(model, batch):
        first = class_loss(model, batch)
        with torch.no_grad():
            model(batch[0])
        return first + model(batch[0].flip(1)).square().mean()

    model, dataset = task("mlp", 7)
    front = private(wrap(OURS, model) if wrap else model, dataset)
    for _ in range(2):
        epoch(*front, loss)
        front[0](torch.ones(2, 4))
    return weights(model)


def uneven_padding(wrap):
    """On two ranks, only the second has any."""
    torch.manual_seed(0)
    model, items = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 3)), items_of([4, 4, 4, 2, 6, 3])
    loader = data.DataLoader(items, 6, collate_fn=collate)
    front = private(wrap(OURS, model) if wrap else model, loader=loader)
    epoch(*front, of_ids(tags))
    assert paths(front[1]).looped == 0
    return weights(model)


class OwnMean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def own_mean(wrap):
    model, dataset = task("mlp", 7)
    model = OwnMean(*model)
    front = private(wrap(OURS, model) if wrap else model, dataset)
    epoch(*front, lambda model, batch: model(batch[0]))
    assert paths(front[1]).looped == 0
    return weights(model)


def public_steps(wrap):
    """Before the loop and within it. Each rank has its own half of the public data."""
    model, dataset = task("mlp", 7)
    public = torch.randn(2, 3, 4)
    wrapped, optimizer, loader = private(wrap(OURS, model) if wrap else model, dataset)

    def public_step():
        wrapped.disable_hooks()
        optimizer.zero_grad()
        for scale in (1, 2):
            wrapped(scale * public[dist.get_rank() if wrap else ...]).square().mean().backward()
        optimizer.original_optimizer.step()
        optimizer.zero_grad()
        wrapped(public[0])  # with no backward pass
        wrapped.enable_hooks()

    public_step()
    epoch(wrapped, optimizer, loader, lambda model, batch: public_step() or class_loss(model, batch))
    return weights(model)


OTHERS = (mixing, two_calls_and_an_evaluation, uneven_padding, own_mean, public_steps)


def refusal(program):
    model, dataset = task("mlp")
    front = private(DistributedDataParallel(model), dataset)
    with pytest.raises(HushgradError) as caught:
        program(*front)
    assert torch.equal(weights(model), weights(task("mlp")[0]))
    return str(caught.value)


def one_rank_reads_ahead(model, optimizer, loader):
    if dist.get_rank():
        next(iter(loader))
    epoch(model, optimizer, loader)


def one_rank_has_other_noise(model, optimizer, loader):
    optimizer.noise_multiplier = dist.get_rank()
    epoch(model, optimizer, loader)


def one_rank_has_a_bad_loss(model, optimizer, loader):
    epoch(model, optimizer, loader, lambda model, batch: class_loss(model, batch) ** (1 + dist.get_rank()))


REFUSED = {
    one_rank_reads_ahead: "equally often",
    one_rank_has_other_noise: "noise_mul",
    one_rank_has_a_bad_loss: "couples",
}


def drifting_replicas():
    model, dataset = task("mlp")
    front = private(DistributedDataParallel(model), dataset)
    if dist.get_rank():  # harmless, as long as no optimizer uses it
        front[0](torch.ones(2, 4)).mean().backward()
    epoch(*front)
    front[0](torch.full((2, 4), float(dist.get_rank()))).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(HushgradError, match=r"weights differ.*disable_hooks"):
        epoch(*front)


def wrapped_too_late():
    for wrap in ("ddp", "dpddp"):
        with pytest.warns(UserWarning, match="trains alone"):
            model, *rest = private()
        with pytest.raises(HushgradError, match="before make_private"):
            epoch(WRAPS[wrap](OURS, model), *rest)


def in_another_order():
    model, dataset = task("mlp")
    model, rows = DistributedDataParallel(model), torch.arange(12).roll(dist.get_rank())
    with pytest.warns(UserWarning, match="different items at the same index"):
        private(model, data.TensorDataset(*dataset[rows]))
    with pytest.raises(HushgradError) as caught:
        private(model, data.Subset(dataset, rows.tolist()))
    return str(caught.value)


def with_a_distributed_sampler():
    model, dataset = task("mlp")
    loader = data.DataLoader(dataset, batch_size=3, sampler=data.DistributedSampler(dataset))
    _, optimizer, loader = private(DistributedDataParallel(model), loader=loader)
    return loader.sample_rate, len(loader), optimizer.expected_batch_size


def sharded_checkpoint():
    def run():
        engine, (model, dataset) = PrivacyEngine(), task("mlp")
        model = FSDP2Wrapper(model)
        front = private(model, dataset, engine=engine, optimizer=torch.optim.Adam(model.parameters(), 0.1))
        return engine, front, {"module": front[0], "optimizer": front[1]}

    (engine, first, parts), (other, second, other_parts), file, files = run(), run(), io.BytesIO(), [None] * 2
    epoch(*first)
    engine.save_checkpoint(path=file, **parts)
    dist.all_gather_object(files, file.getvalue())
    with pytest.raises(HushgradError, match="one file for each rank"):
        other.load_checkpoint(path=io.BytesIO(files[1 - dist.get_rank()]), **other_parts)
    other.load_checkpoint(path=io.BytesIO(files[dist.get_rank()]), **other_parts)
    epoch(*first)
    epoch(*second)
    return weights(first[0]), weights(second[0])


def mixed_precision():
    model, dataset = task("cnn")
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = FSDP2Wrapper(model, mp_policy=policy, opacus_high_precision_layers=(nn.GroupNorm,))
    seen = set()
    for index in (0, 1):
        model[index].register_forward_hook(lambda layer, args, out, i=index: seen.add((i, args[0].dtype)))
    epoch(*private(model, dataset))
    assert seen == {(0, torch.bfloat16), (1, torch.float32)}
    return weights(model)


def tied_weights():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return [isinstance(layer, FSDPModule) for layer in FSDP2Wrapper(model)]


def on_a_rank():
    cases = {f"{w} {name}": partial(noisy, WRAPS[w], NOISY[name]) for w in LAYOUTS for name in NOISY}
    cases |= {f"{w} {f.__name__}": partial(f, WRAPS[w]) for w in LAYOUTS for f in OTHERS}
    cases |= {f.__name__: partial(refusal, f) for f in REFUSED}
    cases |= {
        f.__name__: f for f in (with_a_distributed_sampler, sharded_checkpoint, mixed_precision, tied_weights)
    }
    cases |= {f.__name__: f for f in (in_another_order, drifting_replicas, wrapped_too_late)}
    if importlib.util.find_spec("opacus"):
        cases |= {name: partial(against_peer, *PEER[name]) for name in PEER}
    return run_cases(cases)


@pytest.fixture(scope="module")
def results():
    return partial(results_of, run_ranks(on_a_rank, 2))


def assert_all_close(found, expected, tolerance=1e-5):
    assert torch.equal(*found)
    torch.testing.assert_close(found[0], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", PEER)
def test_weights_agree_with_opacus(results, name):
    pytest.importorskip("opacus")
    ours, theirs = zip(*results(name), strict=True)
    assert_all_close(ours, theirs[0])


@pytest.mark.parametrize("wrap", LAYOUTS)
@pytest.mark.parametrize("name", NOISY)
def test_a_noisy_run_equals_that_on_one_process(results, wrap, name):
    assert_all_close(results(f"{wrap} {name}"), noisy(None, NOISY[name]))


@pytest.mark.parametrize("wrap", LAYOUTS)
@pytest.mark.parametrize("program", OTHERS)
def test_other_programs_equal_those_on_one_process(results, wrap, program):
    assert_all_close(results(f"{wrap} {program.__name__}"), program(None))


@pytest.mark.parametrize("program", REFUSED)
def test_one_rank_s_fault_stops_all(results, program):
    assert all(REFUSED[program] in message for message in results(program.__name__))


@pytest.mark.parametrize("program", [drifting_replicas, wrapped_too_late])
def test_ranks_that_would_train_models_of_their_own_are_refused(results, program):
    results(program.__name__)


def test_ranks_must_hold_the_dataset_in_one_order(results):
    assert all("the dataset's order" in message for message in results("in_another_order"))


def test_a_distributed_sampler_s_batch_size_is_for_each_rank(results):
    assert results("with_a_distributed_sampler") == [(0.5, 2, 3.0)] * 2


def test_a_sharded_run_resumes(results):
    assert all(torch.equal(*pair) for pair in results("sharded_checkpoint"))


def test_the_wrapper_keeps_precisions_and_ties(results):
    model, dataset = task("cnn")
    epoch(*private(model, dataset))
    assert_all_close(results("mixed_precision"), weights(model), 5e-4)
    assert results("tied_weights") == [[False, True, False]] * 2
