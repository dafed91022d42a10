"""The multi-process gradient check: every method, rule, layout and optimizer against one serial run."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support import layouts
from support.layouts import RULES, TinyModel, samples_of, serial_run, spread, weights_of
from support.oracle import assert_close
from support.paths import paths
from support.ranks import BACKENDS, results_of, run_cases, run_ranks

tiny_trainer = functools.partial(layouts.tiny_trainer, steps=4)
METHODS, OPTIMIZERS = ("ghost", "fast", "loop"), ("sgd", "adam")
# (ranks, layout, method, rule, optimizer)
TABLE = [
    *itertools.product([1], ["one"], METHODS, RULES, OPTIMIZERS),
    *itertools.product([2], ["ddp", "fsdp"], METHODS, RULES, OPTIMIZERS),
    (2, "fsdp root", "auto", "adaptive", "adam"),
    (2, "fsdp blocks", "auto", "adaptive", "adam"),
    (3, "ddp", "auto", "adaptive", "sgd"),
    (3, "fsdp", "ghost", "per-layer", "adam"),
    (3, "fsdp", "loop", "adaptive", "sgd"),
    (4, "hsdp", "auto", "adaptive", "adam"),
    (4, "hsdp", "loop", "fixed", "sgd"),
]
NOISY = [case for case in TABLE if case[2] != "fast" and (case[3] == "adaptive" or case[0] > 2)]


def train(layout, method, rule, optimizer, noise):
    # Replicas start from different weights and torch seeds. Plain FSDP2 has no replicas to align.
    rank = dist.get_rank() if layout != "one" else 0
    model = spread(TinyModel(seed={"ddp": rank, "hsdp": rank // 2}.get(layout, 0)), layout)
    torch.manual_seed(rank)
    trainer = tiny_trainer(model, rule, optimizer, method=method, noise_multiplier=noise, micro_batch_size=2)
    bounds = [step.max_norm for step in trainer]
    assert (paths(trainer).looped > 0) == (method == "loop")
    return weights_of(model), bounds, trainer.epsilon()


def train_all(ranks):
    cases = [(case, 0.0) for case in TABLE] + [(case, 1.0) for case in NOISY]
    return run_cases(
        {(c, noise): functools.partial(train, *c[1:], noise) for c, noise in cases if c[0] == ranks}
    )


@functools.cache
def outcomes(ranks, backend):
    if backend == "nccl" and ranks == 1:
        pytest.skip("one process has no backend")
    return [train_all(1)] if ranks == 1 else run_ranks(train_all, ranks, ranks, backend=backend)


@functools.cache
def samples():
    return samples_of(tiny_trainer(TinyModel()))


@functools.cache
def expected(rule, optimizer):
    return serial_run(TinyModel(), rule, optimizer, samples())


@functools.cache
def on_one_process(rule, optimizer):
    model = TinyModel()
    trainer = tiny_trainer(model, rule, optimizer, noise_multiplier=1.0)
    bounds = [step.max_norm for step in trainer]
    return weights_of(model), bounds, trainer.epsilon()


def assert_all_ranks_give(results, weights, bounds):
    for found, found_bounds, _ in results:
        assert_close(found, weights)
        assert found_bounds == pytest.approx(bounds, rel=1e-12)
        assert found_bounds == results[0][1]
        assert all(torch.equal(found[name], results[0][0][name]) for name in found)


def test_the_samples_hold_unequal_ranks_an_empty_rank_and_an_empty_batch():
    assert [len(sample) for sample in samples()] == [5, 1, 4, 0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", TABLE, ids=str)
def test_without_noise_equals_the_loop(case, backend):
    assert_all_ranks_give(results_of(outcomes(case[0], backend), (case, 0.0)), *expected(*case[3:]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", NOISY, ids=str)
def test_with_noise_and_a_seed_equals_one_process(case, backend):
    results = results_of(outcomes(case[0], backend), (case, 1.0))
    weights, bounds, epsilon = on_one_process(*case[3:])
    assert_all_ranks_give(results, weights, bounds)
    assert {result[2] for result in results} == {epsilon}
    assert not torch.allclose(weights["embed.weight"], expected(*case[3:])[0]["embed.weight"], atol=1e-3)
