"""Two processes under torchrun against one. This file is also the program that they run."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hf_front import tiny
from support.ranks import environment

import hushgrad


def build(folder, lora, accumulation, **options):
    model = tiny.with_lora(tiny.bert(), "SEQ_CLS") if lora else tiny.bert()
    settings = {
        "gradient_accumulation_steps": accumulation,
        "per_device_train_batch_size": 2,
        "max_steps": 6,
        "eval_strategy": "epoch",
        # Otherwise transformers multiplies a classifier's eval_loss by the number of processes.
        "average_tokens_across_devices": False,
    }
    data = {"train_dataset": tiny.rows(count=13), "eval_dataset": tiny.rows(seed=1)}
    clipping = hushgrad.AdaptiveClipping()
    return tiny.trainer(folder / str(lora), model.double(), settings, clipping=clipping, **data, **options)


def outcome(trainer):
    return tiny.weights(trainer.model), trainer.epsilon(), trainer.evaluate()["eval_loss"]


def on_each_rank(folder):
    outcomes = {}
    for lora in (False, True):
        build(folder, lora, 1, callbacks=[tiny.StopAt(3)]).train()
        trainer = build(folder, lora, 1)
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model()
        outcomes[lora] = outcome(trainer)
    torch.save(outcomes, folder / f"{trainer.args.process_index}.pt")
    del trainer
    gc.collect()  # gloo's threads end only with the last reference to their group, and must not outlive Python
    torch.distributed.destroy_process_group()


@pytest.mark.heavy
def test_two_processes_equal_one_and_resume_on_either(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", __file__, tmp_path],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "FallbackWarning" not in done.stderr and "Passing over" not in done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for lora in (False, True):
        assert (tmp_path / str(lora) / "privacy_report.md").exists()
        for resume in (False, True):
            alone = build(tmp_path, lora, 2)
            alone.train(resume)
            torch.testing.assert_close(outcome(alone), first[lora], atol=1e-7, rtol=1e-7)


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
