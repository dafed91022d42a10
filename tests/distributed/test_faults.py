"""What goes wrong on one rank is an error on all of them, and never a hang."""

import functools
import itertools
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.layouts import TinyModel, mesh, spread, tiny_data, tiny_loss, tiny_trainer, weights_of
from support.oracle import assert_close
from support.ranks import BACKENDS, environment, exit_codes, own_device, results_of, run_cases, run_ranks
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import hushgrad
from hushgrad._torch.private import chosen_timeout
from hushgrad._torch.shards import like

DISAGREEMENTS = {
    "dataset_size": {"data": tiny_data(13)},
    "batch_size": {"batch_size": 5},
    "noise_multiplier": {"noise_multiplier": 1.0},
    "clipping": {"clipping": hushgrad.FixedClipping(2.0)},
    "micro_batch_size": {"micro_batch_size": 1},
    "having a seed": {"seed": None},
    "the dataset's order": {"data": torch.utils.data.Subset(tiny_data(), range(11, -1, -1))},
    "steps is -1": {"steps": -1},
}


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def disagreement(name):
    model = spread(TinyModel(), "ddp")
    return error_of(lambda: tiny_trainer(model, **(DISAGREEMENTS[name] if dist.get_rank() else {})))


def one_rank_raises(layout):
    def loss_fn(model, tokens):
        if armed and (dist.get_rank() == 1 or layout == "fsdp"):
            model(tokens)
            raise ValueError("a bad row")
        return tiny_loss(model, tokens)

    armed = False
    trainer = tiny_trainer(model := spread(TinyModel(), layout), loss_fn=loss_fn)
    trainer.step()
    armed = True
    error, steps = error_of(trainer.step), trainer.steps_taken
    armed = False
    trainer.fit(progress=False)
    return error, steps, weights_of(model)


def shuffled_apart():
    data = tiny_data()[:: -1 if dist.get_rank() else 1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny_trainer(spread(TinyModel(), "ddp"), data=data)
    return " ".join(str(warning.message) for warning in caught)


def failed_update(folder):
    trainer = tiny_trainer(model := spread(TinyModel(), "ddp"))
    trainer.save(folder)
    with trainer._optimizer.register_step_pre_hook(lambda *_: [None][dist.get_rank()]):
        error_of(trainer.step)
    errors = error_of(trainer.step), error_of(lambda: trainer.save(folder))
    trainer.load(folder)
    trainer.fit(progress=False)
    return errors, weights_of(model)


def unsupported(kind):
    model = nn.Sequential(nn.Linear(4, 4))
    if kind == "tensor-parallel":
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        parallelize_module(model, mesh((2,)), {"0": ColwiseParallel()})
    else:
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(model, device_id=torch.device(own_device()))
    return error_of(lambda: tiny_trainer(model))


def truncated(folder):
    trainer = tiny_trainer(model := spread(TinyModel(), "fsdp"), optimizer="adam")
    trainer.save(folder)
    trainer.step()
    before = weights_of(model)
    if dist.get_rank() == 0:
        next(Path(folder).glob("*/__1_0.distcp")).write_bytes(b"")
    dist.barrier()
    error = error_of(lambda: trainer.load(folder))
    assert_close(weights_of(model), before, 0)
    return error, trainer.steps_taken


def raises_between_gathers():
    """Rank 0 waits in an all-gather that rank 1, which lives on, will never join. This ends the group."""
    from hushgrad._distributed import ranks

    def fail(*_):
        if dist.get_rank() == 1:
            raise ValueError("a bad row")

    ranks._PATIENCE /= 10
    trainer = tiny_trainer(model := spread(TinyModel(), "fsdp"))
    trainer.step()
    model.blocks[0].register_forward_hook(fail)
    started = time.monotonic()
    error, waited = error_of(trainer.step), time.monotonic() - started
    time.sleep(2 * dist.get_rank())
    return error, waited, trainer.steps_taken


def stopped_by_one_rank(folder):
    trainer = tiny_trainer(model := spread(TinyModel(), "fsdp"), noise_multiplier=1.0)
    previous = signal.signal(signal.SIGTERM, lambda *_: trainer.stop())

    def preempt(*_):
        if (trainer.steps_taken, dist.get_rank()) == (1, 1):
            signal.raise_signal(signal.SIGTERM)

    with model.register_forward_hook(preempt):
        trainer.fit()
    signal.signal(signal.SIGTERM, previous)
    trainer.save(folder)
    resumed = tiny_trainer(model := spread(TinyModel(seed=1), "ddp"), noise_multiplier=1.0)
    resumed.load(folder)
    resumed.fit(progress=False)
    return trainer.steps_taken, weights_of(model)


def saved_by_one_rank(folder):
    trainer = tiny_trainer(model := spread(TinyModel(), "fsdp"))
    error = error_of(trainer.step if dist.get_rank() else lambda: trainer.save(folder))
    trainer.fit(progress=False)
    return error, weights_of(model)


def full_disk(folder):
    """Rank 1 may write no file of any size."""
    trainer = tiny_trainer(spread(TinyModel(), "fsdp"))
    trainer.save(folder)
    trainer.step()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if dist.get_rank() else limits)
    error = error_of(lambda: trainer.save(folder))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    with pytest.warns(UserWarning, match="lacks 1 steps"):
        trainer.load(folder)
    return error, len(os.listdir(folder))


def time_out_of_votes():
    trainer = tiny_trainer(spread(TinyModel(), "fsdp"))
    return chosen_timeout(trainer._step.strategy.ranks.side), chosen_timeout(dist.group.WORLD)


def offloaded_gradient():
    """A shard on the CPU, on a mesh of another kind of device. Without a GPU, "meta" stands for that."""
    kind = "cuda" if own_device() == "cuda" else "meta"
    spread_out = DTensor.from_local(
        torch.zeros(2, 3), DeviceMesh.from_group(dist.group.WORLD, kind), [Shard(0)]
    )
    parameter = nn.Parameter(torch.zeros_like(spread_out, device="cpu"))
    parameter.grad = like(parameter, torch.ones(2, 3))
    return parameter.grad.to_local()


def gather_left_in_the_queue():
    """Rank 0 only queues a gather, as NCCL does, and comes to the vote. Rank 1 has raised before its own."""

    def collate(items):
        tokens = torch.stack(items).to(own_device())
        if trainer.steps_taken and dist.get_rank():
            raise ValueError("a bad row")
        if trainer.steps_taken:
            dist.all_gather(list(parts := tokens.new_zeros(2, 1)), parts[0].clone(), group, async_op=True)
            trainer._step.strategy.ranks.raise_if_peer_failed()
        return tokens

    group = dist.new_group()
    model = nn.parallel.DistributedDataParallel(TinyModel().to(own_device()), process_group=group)
    trainer = tiny_trainer(model, collate_fn=collate, batch_size=12)
    trainer.step()
    with pytest.raises(Exception, match="a bad row") as caught:
        trainer.step()
    return caught.exconly(), error_of(trainer.step), trainer.steps_taken


def gathered_negatives(case):
    layout, gather = case

    def loss_fn(model, tokens):
        losses = tiny_loss(model, tokens)
        getattr(dist, gather)(total := losses.detach().sum(), **({"src": 0} if gather == "broadcast" else {}))
        return losses / total

    trainer = tiny_trainer(spread(TinyModel(), layout), loss_fn=loss_fn)
    return error_of(trainer.step), trainer.steps_taken


COLLECTIVES = [("ddp", "all_reduce"), ("ddp", "broadcast"), ("fsdp", "all_reduce")]


def run_all(folder):
    calls = [
        *itertools.product([gathered_negatives], COLLECTIVES),
        *itertools.product([disagreement], DISAGREEMENTS),
        *itertools.product([one_rank_raises], ["ddp", "fsdp"]),
        *itertools.product([unsupported], ["tensor-parallel", "FSDP1"]),
    ]
    cases = {(run.__name__, name): functools.partial(run, name) for run, name in calls}
    cases |= {("shuffled",): shuffled_apart, ("failed update",): lambda: failed_update(f"{folder}/update")}
    for run in stopped_by_one_rank, saved_by_one_rank, full_disk:
        cases[(run.__name__,)] = functools.partial(run, f"{folder}/{run.__name__}")
    cases |= {
        (run.__name__,): run for run in (time_out_of_votes, offloaded_gradient, gather_left_in_the_queue)
    }
    cases[("truncated",)] = lambda: truncated(folder)
    # NCCL's watchdog may end the rank that waits, so that case has processes of its own there.
    return run_cases(cases | ({("last",): raises_between_gathers} if own_device() == "cpu" else {}))


@pytest.fixture(scope="module", params=BACKENDS)
def on_ranks(request):
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_ranks(run_all, 2, folder, backend=request.param)
    return lambda *name: results_of(outcomes, name)


def unbroken(**options):
    tiny_trainer(model := TinyModel(), **options).fit(progress=False)
    return weights_of(model)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_are_refused_on_every_rank(on_ranks, name):
    assert all(name in error for error in on_ranks("disagreement", name))


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_an_exception_reaches_every_rank_and_the_run_can_go_on(on_ranks, layout):
    for error, steps, weights in on_ranks("one_rank_raises", layout):
        assert "a bad row" in error and steps == 1
        assert_close(weights, unbroken())


@pytest.mark.parametrize("kind", ["tensor-parallel", "FSDP1"])
def test_other_kinds_of_parallelism_are_refused_by_name(on_ranks, kind):
    assert all(error.startswith("SettingError") and kind in error for error in on_ranks("unsupported", kind))


def test_one_truncated_shard_is_refused_on_every_rank(on_ranks):
    assert all("truncated" in error and steps == 1 for error, steps in on_ranks("truncated"))


def goes_on_after_a_failed_step():
    def fail(*_):
        if dist.get_rank() == 1:
            raise ValueError("a bad row")

    trainer = tiny_trainer(model := spread(TinyModel(), "fsdp"))
    trainer.step()
    with model.blocks[0].register_forward_hook(fail):
        error_of(trainer.step)
    trainer.fit(progress=False)


@pytest.mark.cuda
def test_under_nccl_a_rank_that_raises_between_gathers_ends_the_job(tmp_path):
    assert all(exit_codes(goes_on_after_a_failed_step, 2, tmp_path, backend="nccl"))


@pytest.mark.parametrize("on_ranks", ["gloo"], indirect=True)
def test_a_rank_that_raises_between_gathers_does_not_leave_the_other_waiting(on_ranks):
    (first, _, first_steps), (second, _, second_steps) = on_ranks("last")
    assert "a bad row" in second and first != "no error" and first_steps == second_steps == 1


def test_ranks_that_read_other_items_are_told(on_ranks):
    assert all("different items at the same index" in notices for notices in on_ranks("shuffled"))


def test_after_an_update_fails_on_one_rank_only_a_load_goes_on(on_ranks):
    for errors, weights in on_ranks("failed update"):
        assert all("Load a checkpoint" in error for error in errors)
        assert_close(weights, unbroken())


def test_a_signal_to_one_rank_stops_all_after_the_step_and_the_run_resumes(on_ranks):
    for steps, weights in on_ranks("stopped_by_one_rank"):
        assert steps == 2
        assert_close(weights, unbroken(noise_multiplier=1.0))


def test_a_save_on_one_rank_alone_is_an_error_on_all_and_the_run_can_go_on(on_ranks):
    for error, weights in on_ranks("saved_by_one_rank"):
        assert "Only some ranks have called save" in error
        assert_close(weights, unbroken())


def test_a_full_disk_on_one_rank_is_told_on_all_and_leaves_the_last_checkpoint_alone(on_ranks):
    assert all("has no room" in error and entries == 2 for error, entries in on_ranks("full_disk"))


def test_votes_have_the_users_time_out(on_ranks):
    assert on_ranks("time_out_of_votes") == [(timedelta(seconds=120),) * 2] * 2


def test_an_offloaded_shard_gets_its_gradient_on_the_cpu(on_ranks):
    assert all(
        gradient.is_cpu and gradient.tolist() == [[1] * 3] * 2 for gradient in on_ranks("offloaded_gradient")
    )


@pytest.mark.parametrize("case", COLLECTIVES, ids=str)
def test_a_loss_that_exchanges_values_among_ranks_is_refused(on_ranks, case):
    for error, steps in on_ranks("gathered_negatives", case):
        assert "exchanges values with other processes" in error and steps == 0


def test_no_step_is_tried_again_over_an_unpaired_gather(on_ranks):
    for first, second, steps in on_ranks("gather_left_in_the_queue"):
        assert "Restart the job" in first and "Restart the job" in second and steps == 1


def killed_at_step_2():
    for step in tiny_trainer(spread(TinyModel(), "fsdp")):
        if (step.step, dist.get_rank()) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_dies_ends_the_other_with_an_error(tmp_path):
    assert exit_codes(killed_at_step_2, 2, tmp_path, timeout=100) == [1, -signal.SIGKILL]


@pytest.mark.heavy
def test_torchrun_restarts_from_the_last_checkpoint(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "--max-restarts=1", __file__, str(tmp_path)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    resumed_at, weights = torch.load(tmp_path / "result.pt")
    assert resumed_at == 2
    assert_close(weights, unbroken(rule="adaptive", noise_multiplier=1.0))


if __name__ == "__main__":
    folder, restarts = Path(sys.argv[1]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun keeps its store across restarts, where the dead ranks' addresses would be found.
    store, rank, ranks = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(restarts, store), rank=rank, world_size=ranks)
    model = spread(TinyModel(), "ddp")
    trainer = tiny_trainer(model, "adaptive", noise_multiplier=1.0)
    if (folder / "checkpoint.json").exists():
        trainer.load(folder)
    resumed_at = trainer.steps_taken
    for step in trainer:
        if step.step == 2:
            trainer.save(folder)
        if (step.step, dist.get_rank(), restarts) == (3, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 0:
        torch.save((resumed_at, weights_of(model)), folder / "result.pt")
    dist.destroy_process_group()
