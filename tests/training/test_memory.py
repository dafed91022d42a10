"""Without a `micro_batch_size`, a step fits the memory, and gives the same result for the same charge."""

import functools

import pytest
import torch
import torch.distributed as dist
from support import layouts
from support.modules import floats, wavy_loss
from support.oracle import assert_close, assert_step_is_exact
from support.ranks import results_of, run_cases, run_ranks
from torch import nn

from hushgrad._training import ClippedSum, memory


@pytest.fixture
def sizes(monkeypatch):
    return limit_memory(monkeypatch, 10**9)


def limit_memory(monkeypatch, most, error=torch.OutOfMemoryError):
    """Gives the sizes of the micro-batches that ran. One of more than `most` examples raises `error`."""
    sizes, clip = [], ClippedSum.clip

    def fitting(total, batch):
        if len(batch.indices) > most:
            raise error("DefaultCPUAllocator: can't allocate memory")
        sizes.append(len(batch.indices))
        return clip(total, batch)

    monkeypatch.setattr(ClippedSum, "clip", fitting)
    return sizes


@pytest.mark.parametrize(("free", "largest"), [(10**9, 24), (9 * 10**5, 8), (3 * 10**5, 2), (0, 1)])
def test_the_first_step_estimates_what_fits(free, largest, sizes, monkeypatch):
    """An example's forward pass allocates three tensors of 16 KB."""
    monkeypatch.setattr(memory, "free_bytes", lambda device: free)
    model, items = nn.Linear(3, 20).double(), floats(100, 3, count=24)
    assert_step_is_exact(model, lambda model, x: model(x).sin().square().sum((1, 2)), items)
    assert max(sizes) == largest and sum(sizes) == 24


def run(layout=None, **options):
    model = layouts.spread(layouts.TinyModel(), layout) if layout else layouts.TinyModel()
    trainer = layouts.tiny_trainer(model, "adaptive", "adam", noise_multiplier=1.0, batch_size=9, **options)
    trainer.fit(progress=False)
    return layouts.weights_of(model), trainer.max_norm, trainer.epsilon(), trainer.steps_taken


def assert_same(found, expected):
    assert_close(found[0], expected[0])
    assert found[1:] == pytest.approx(expected[1:], rel=1e-9)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_step_that_runs_out_of_memory_is_halved(error, workers, monkeypatch):
    expected = run()
    sizes = limit_memory(monkeypatch, 2, error)
    assert_same(run(num_workers=workers), expected)
    assert max(sizes) == 2


@pytest.mark.parametrize(("most", "given"), [(0, None), (2, 3)])
def test_a_size_that_was_given_or_cannot_be_halved_raises(most, given, monkeypatch):
    limit_memory(monkeypatch, most)
    model = nn.Linear(3, 3).double()
    with pytest.raises(torch.OutOfMemoryError):
        assert_step_is_exact(model, wavy_loss, floats(3), micro_batch_size=given)


def on_two_ranks():
    def short_on_one_rank(layout):
        expected = run(layout)
        with pytest.MonkeyPatch.context() as patch:
            sizes = limit_memory(patch, 1 if dist.get_rank() else 99)
            return run(layout), expected, sizes[-1]

    def with_another_error():
        with pytest.MonkeyPatch.context() as patch:
            limit_memory(patch, 0, ValueError if dist.get_rank() else torch.OutOfMemoryError)
            with pytest.raises(Exception, match="allocate") as raised:
                run("ddp")
        return raised.typename

    def within_a_sharded_pass(in_backward):
        """FSDP2 is left in the middle of a pass."""

        def fail_once(*_):
            if trainer.steps_taken == 1 and not failed:
                failed.append(True)
                raise torch.OutOfMemoryError

        def hook(module, args, output):
            output.register_hook(fail_once) if in_backward else fail_once()

        model, failed = layouts.spread(layouts.TinyModel(), "fsdp"), []
        next(layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)).register_forward_hook(
            hook
        )
        trainer = layouts.tiny_trainer(model, "adaptive", "adam", noise_multiplier=1.0, batch_size=9)
        trainer.fit(progress=False)
        return (
            (layouts.weights_of(model), trainer.max_norm, trainer.epsilon(), trainer.steps_taken),
            run(),
            failed,
        )

    cases = {"ddp": functools.partial(short_on_one_rank, "ddp"), "error": with_another_error}
    return run_cases(cases | {late: functools.partial(within_a_sharded_pass, late) for late in (False, True)})


def test_all_ranks_halve_together():
    outcomes = run_ranks(on_two_ranks, 2)
    for found, expected, last_size in results_of(outcomes, "ddp"):
        assert_same(found, expected)
        assert last_size <= 1
    for found, expected, failed in (*results_of(outcomes, False), *results_of(outcomes, True)):
        assert_same(found, expected)
        assert failed
    assert list(results_of(outcomes, "error")) == ["PeerError", "ValueError"]
