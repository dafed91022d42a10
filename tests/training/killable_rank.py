"""One of two ranks that resume a run, save after every step, and say where they are."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from support.layouts import TinyModel, spread, tiny_trainer, weights_of
from support.ranks import environment

from hushgrad._storage.checkpoint import manifest

STEPS = 120
PHASES = ("starting", "loading", "stepping", "saving", "done")
PHASE, RESUMED, SAVED, SECONDS = range(4)


def train(rank, store, folder, status, saving):
    os.environ.update(environment())
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), 2, rank)
    model = spread(TinyModel(), "fsdp")
    trainer = tiny_trainer(model, "adaptive", "adam", steps=STEPS, noise_multiplier=1.0, micro_batch_size=2)

    status[PHASE] = PHASES.index("loading")
    if (folder / "checkpoint" / manifest.FILE).exists():
        trainer.load(folder / "checkpoint")
    status[RESUMED] = trainer.steps_taken
    while trainer.steps_taken < STEPS:
        start = time.monotonic()
        status[PHASE] = PHASES.index("stepping")
        trainer.step()
        if saving:
            status[PHASE] = PHASES.index("saving")
            trainer.save(folder / "checkpoint")
            status[SECONDS], status[SAVED] = time.monotonic() - start, trainer.steps_taken
    status[PHASE] = PHASES.index("done")
    torch.save((weights_of(model), trainer.epsilon(), trainer.max_norm), folder / f"{rank}.pt")
    dist.destroy_process_group()
