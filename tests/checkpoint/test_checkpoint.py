import errno
import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.regression import flat_weights, regression_model, regression_trainer
from torch import nn

import hushgrad
from hushgrad import HushgradError
from hushgrad._storage.checkpoint import manifest

STORED = Path(__file__).parents[1] / "stored"


def build(optimizer=hushgrad.FusedAdam, model=None, **options):
    model = model or regression_model()
    options.setdefault("clipping", hushgrad.AdaptiveClipping())
    return model, regression_trainer(model, optimizer=optimizer(model.parameters(), lr=0.05), **options)


def state_of(model, trainer):
    return flat_weights(model).tolist(), trainer.steps_taken, trainer.max_norm, trainer.epsilon()


@pytest.fixture
def saved(tmp_path):
    _, trainer = build()
    trainer.step()
    trainer.step()
    trainer.save(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("optimizer", [hushgrad.FusedAdam, torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_seeded_run_goes_on_as_if_it_had_never_stopped(tmp_path, optimizer, stop, dtype):
    def fresh():
        def loss_fn(model, batch):
            return model(batch[0].to(dtype))[:, 0].square()

        return build(optimizer, regression_model().insert(1, nn.Dropout()).to(dtype), loss_fn=loss_fn)

    model, trainer = fresh()
    for _ in range(stop):
        trainer.step()
    trainer.save(tmp_path)
    trainer.fit(progress=False)
    other, resumed = fresh()
    nn.init.zeros_(other[0].weight)
    torch.manual_seed(5)
    resumed.load(tmp_path)
    assert resumed.steps_taken == stop
    resumed.fit(progress=False)
    assert state_of(other, resumed) == state_of(model, trainer)


def test_without_a_seed_a_repeated_step_gets_new_noise(tmp_path):
    model, trainer = build(seed=None, batch_size=40)
    trainer.save(tmp_path)
    trainer.step()
    first = flat_weights(model)
    trainer.load(tmp_path)
    trainer.step()
    assert not torch.equal(flat_weights(model), first)


def test_it_holds_the_weights_under_their_keys_and_nothing_secret(tmp_path):
    model, trainer = build(seed=987654321012)
    loss = trainer.step().diagnostics.loss
    trainer.save(tmp_path)
    weights = {"model": {key: torch.empty_like(value) for key, value in model.state_dict().items()}}
    with pytest.warns(UserWarning, match="torch.distributed"):
        dcp.load(weights, checkpoint_id=next(tmp_path.glob("tensors-*")))
    torch.testing.assert_close(weights["model"], dict(model.state_dict()), rtol=0, atol=0)
    content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    keys = [value for value in vars(trainer._step.keys).values() if isinstance(value, bytes)]
    for secret in *keys, *(key.hex() for key in keys), "987654321012", repr(loss)[:12], str(tmp_path):
        assert (secret if isinstance(secret, bytes) else secret.encode()) not in content


def test_format_1_still_opens():
    """The stored run is `build()` after two steps. It is never written again."""
    model, trainer = build()
    trainer.load(STORED / "format-1")
    assert trainer.steps_taken == 2
    trainer.fit(progress=False)
    twin, unbroken = build()
    unbroken.fit(progress=False)
    torch.testing.assert_close(flat_weights(model), flat_weights(twin), rtol=0, atol=1e-4)
    assert trainer.max_norm == pytest.approx(unbroken.max_norm, rel=1e-4)  # that run did not round its counts
    assert trainer.epsilon() == pytest.approx(unbroken.epsilon())


def rewrite(path, **changes):
    content = json.loads((path / "checkpoint.json").read_text()) | changes
    content["checksum"] = manifest._checksum(
        {k: v for k, v in content.items() if k not in ("format", "checksum")}
    )
    (path / "checkpoint.json").write_text(json.dumps(content))


def truncate(path, pattern):
    file = next(path.glob(pattern))
    file.write_bytes(file.read_bytes()[:-9])


def edit_the_ledger(path):
    file = path / "checkpoint.json"
    file.write_text(file.read_text().replace("0.2, 2]", "0.2, 1]"))


def edited(key, **changes):
    return lambda path: rewrite(
        path, **{key: json.loads((path / "checkpoint.json").read_text())[key] | changes}
    )


def with_index(change):
    def spoil(path):
        file = next(path.glob("*/.metadata"))
        change(index := pickle.loads(file.read_bytes()))
        file.write_bytes(pickle.dumps(index))
        edited("checksums", **{".metadata": zlib.crc32(file.read_bytes())})(path)

    return spoil


def point_outside(index):
    next(iter(index.storage_data.values())).relative_path = "../checkpoint.json"


def enlarge(index):
    entry = index.state_dict_metadata["optimizer.0.weight.exp_avg"]
    entry.size = entry.chunks[0].sizes = torch.Size([10**6, 10**6])


def as_pipe(pattern):
    def spoil(path):
        (file := next(path.glob(pattern))).unlink()
        os.mkfifo(file)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: truncate(path, "checkpoint.json"), "truncated or damaged"),
        (lambda path: truncate(path, "*/*.distcp"), "truncated or damaged"),
        (lambda path: truncate(path, "*/.metadata"), "truncated or damaged"),
        (lambda path: shutil.rmtree(next(path.glob("tensors-*"))), "truncated or damaged"),
        (edit_the_ledger, "checksum"),
        (lambda path: rewrite(path, format=manifest.FORMAT + 1), "Upgrade hushgrad"),
        (lambda path: rewrite(path, folder="../other"), "not the name of a folder"),
        (shutil.rmtree, "holds no checkpoint.json"),
        (lambda path: os.truncate(path / "checkpoint.json", 2**28), "larger than the 128 MiB"),
        (lambda path: os.truncate(next(path.glob("*/.metadata")), 2**28), "larger than the 128 MiB"),
        (lambda path: os.truncate(next(path.glob("*/*.distcp")), 2**28), "its index gives it"),
        (lambda path: (path / "checkpoint.json").write_text("[" * 10**5 + "]" * 10**5), "damaged"),
        (edited("state", groups=json.loads("[" * 100 + "]" * 100)), "nested more than 32 deep"),
        (edited("state", states=None), "its state cannot be read"),
        (edited("checksums", **{"../checkpoint.json": 0}), "not the name of a file in its folder"),
        (with_index(point_outside), "not one of its files"),
        (with_index(enlarge), "larger than its files"),
        (as_pipe("checkpoint.json"), "not a regular file"),
        (as_pipe("*/*.distcp"), "not a regular file"),
        (edited("ledger", phases=[[90.0, 0.2, 2]]), "steps of noise 90.0"),
        (edited("ledger", phases=[[1.0, 0.01, 2]]), "rate 0.01"),
        (edited("ledger", phases=[[1.0, 0.2, 5]]), "its plan only 4"),
    ],
)
def test_a_spoilt_checkpoint_is_refused_and_nothing_changes(saved, spoil, message):
    spoil(saved)
    model, trainer = build()
    before = state_of(model, trainer)
    with pytest.raises(HushgradError, match=message):
        trainer.load(saved)
    assert state_of(model, trainer) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 9}, "batch_size 8 against 9"),
        ({"noise_multiplier": 0.999}, "noise_multiplier"),
        ({"steps": 5}, "steps 4 against 5"),
        ({"clipping": hushgrad.FixedClipping(1.0)}, "clipping"),
        ({"optimizer": torch.optim.SGD}, "saved with FusedAdam"),
        ({"model": nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))}, "has shape"),
        ({"model": nn.Linear(3, 1)}, "only one of them has"),
    ],
)
def test_another_plan_or_model_is_refused_and_nothing_changes(saved, options, message):
    model, trainer = build(**options)
    before = state_of(model, trainer)
    with pytest.raises(HushgradError, match=message):
        trainer.load(saved)
    assert state_of(model, trainer) == before


def test_an_index_may_be_as_large_as_its_tensors(tmp_path, monkeypatch):
    """It has an entry for each rank's part of each tensor, so that of a large run passes any fixed limit."""
    model, trainer = build()
    trainer.step()
    trainer.save(tmp_path)
    limit = (tmp_path / "checkpoint.json").stat().st_size + 50
    assert next(tmp_path.glob("*/.metadata")).stat().st_size > limit
    monkeypatch.setattr(manifest, "_LARGEST_FILE", limit)
    trainer.save(tmp_path)
    other, resumed = build()
    resumed.load(tmp_path)
    assert state_of(other, resumed) == state_of(model, trainer)


def test_a_file_that_the_file_system_adds_is_passed_over(tmp_path, monkeypatch):
    """macOS makes one beside each file on a shared disk, and the first release listed them with the others."""

    def mkdir(folder, *args, make=Path.mkdir, **kwargs):
        make(folder, *args, **kwargs)
        (folder / "._.metadata").write_bytes(b"attributes")

    model, trainer = build()
    trainer.step()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", mkdir)
        trainer.save(tmp_path)
    for listed in {}, {"._.metadata": zlib.crc32(b"attributes")}:
        edited("checksums", **listed)(tmp_path)
        other, resumed = build()
        resumed.load(tmp_path)
        assert state_of(other, resumed) == state_of(model, trainer)


def test_weights_from_a_load_that_failed_are_not_used_without_their_ledger(saved):
    model, trainer = build()
    with model.register_load_state_dict_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        trainer.load(saved)
    for action in trainer.step, trainer.epsilon, trainer.report, lambda: trainer.save(saved):
        with pytest.raises(HushgradError, match="A load failed halfway"):
            action()
    trainer.load(saved)
    assert trainer.step().step == 3


def test_a_load_runs_no_code_from_the_file(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    index = next(saved.glob("*/.metadata"))
    index.write_bytes(pickle.dumps(MakesAFolder()))
    rewrite(saved, checksums={".metadata": zlib.crc32(index.read_bytes())})
    with pytest.raises(HushgradError, match=r"would run posix\.mkdir"):
        build()[1].load(saved)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("where", ["json.dump", "os.fsync", "torch.save", "pathlib.Path.replace"])
def test_a_full_disk_is_named_and_the_failed_save_leaves_nothing(saved, where, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, (_, trainer) = sorted(saved.parent.rglob("*")), build()
    (saved / "tensors-0123456789abcdef").mkdir()  # as a kill leaves it
    monkeypatch.setattr(where, full)
    for path in saved, saved.parent / "new":
        with pytest.raises(HushgradError, match="has no room for a checkpoint"):
            trainer.save(path)
    assert sorted(saved.parent.rglob("*")) == before


@pytest.mark.parametrize("surviving_syncs", range(4))
def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(saved, surviving_syncs, monkeypatch):
    class Killed(BaseException):
        pass

    def sync(descriptor, left=[None] * surviving_syncs):
        if not left:
            raise Killed
        left.pop()

    _, trainer = build()
    trainer.load(saved)
    trainer.step()
    with monkeypatch.context() as patch, pytest.raises((Killed, HushgradError)):
        patch.setattr(os, "fsync", sync)
        trainer.save(saved)
    trainer.load(saved)
    assert trainer.steps_taken == 2
    trainer.save(saved)
    assert len(list(saved.iterdir())) == 2
