"""The running of a job: its learning rate, checkpoints, resuming, SIGTERM, and the curve of its loss."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._cli.jobs.job import Job
from hushgrad._cli.jobs.processes import Processes
from hushgrad._core import plots
from hushgrad._core.extras import require
from hushgrad._core.rounding import round_up
from hushgrad._privacy.mechanisms import CorrelatedNoise
from hushgrad._storage.report import Report
from hushgrad._training import PrivateTrainer, StepResult
from hushgrad._training.adapters import leaving_out

_WARM_UP = 0.1
_PLOT = "loss.png"


def rate_factor(step: int, steps: int) -> float:
    """The learning rate's factor after `step` steps: a linear rise, then a linear fall, with neither end at zero."""
    rising = max(1, round(_WARM_UP * steps))
    return min((step + 1) / rising, (steps - step) / (steps - rising + 1))


class JobTrainer(PrivateTrainer):
    """A job's trainer. Making one spends nothing and writes nothing. A command adds `export`, and may add `begin`.

    Args:
        model: on its device. Under torchrun, it has been through `Processes.place` and `Processes.wrapped`.
        rows: a dataset with an item for each of the job's rows.
        unsaved: keys of the model's state that checkpoints leave out.
        settings: for `PrivateTrainer`, beside those that the job's options decide.
    """

    def __init__(
        self,
        job: Job,
        processes: Processes,
        model: nn.Module,
        optimizer: Optimizer,
        rows: Any,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        unsaved: Collection[str] = (),
        **settings: Any,
    ) -> None:
        options = job.options
        self.job, self.processes, self.optimizer = job, processes, optimizer
        self._saved_module = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._unsaved = unsaved
        self._has_left = False  # on SIGTERM, with a checkpoint
        self._board: Any = None
        require("matplotlib", extra="finetune", purpose="The plot of the loss")
        if options.tensorboard:
            require("tensorboard", extra="tensorboard", purpose="--tensorboard")
        is_correlated = options.is_private and options.mechanism == "correlated"
        super().__init__(
            model,
            optimizer,
            job.dataset(rows),
            loss_fn,
            delta=job.delta,
            seed=options.seed,
            mechanism=CorrelatedNoise() if is_correlated else None,
            earlier=options.earlier,
            other_data=options.other_data,
            epsilon=options.epsilon if options.is_private else None,
            noise_multiplier=None if options.is_private else 0.0,
            **settings,
        )
        self.peak_rate: float = optimizer.param_groups[0]["lr"]
        if not job.folder.has_checkpoint:
            self.check_budget()

    def carry_out(self, identity: dict[str, Any], plan: str) -> bool:
        """Print the plan, claim the folder, train and export. Return False if SIGTERM has stopped the run early."""
        folder, ranks = self.job.folder, self.processes.ranks
        self.processes.say(plan)
        if self.job.options.dry_run:
            return True
        with contextlib.ExitStack() as stack:
            with ranks.together():
                if ranks.rank == 0:
                    stack.enter_context(folder.claimed(identity))
                    if logs := self.job.options.tensorboard:
                        from torch.utils.tensorboard import SummaryWriter

                        self._board = stack.enter_context(SummaryWriter(str(logs)))
            self.train()
            if self.steps_taken < self.total_steps:
                self.processes.say(
                    f"saved and stopped after step {self.steps_taken} of {self.total_steps}; the same command resumes"
                )
                return False
            self.export()
        return True

    def train(self) -> None:
        """Resume or begin, and take the remaining steps."""
        if self.job.folder.has_checkpoint:
            with leaving_out(self._saved_module, self._unsaved):
                self.load(self.job.folder.checkpoint)
            self.processes.say(f"resumed after step {self.steps_taken} of {self.total_steps}")
            is_finished = self.steps_taken == self.total_steps
            if is_finished and self.final_report().epsilon < self.epsilon():
                self._save()  # a checkpoint of format 2 leaves out the runs behind the base model
        else:
            self.begin()
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(
                    signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: self.stop())
                )
            self.fit()

    def begin(self) -> None:
        """What comes before the first step of a run that does not resume."""

    def export(self) -> None:
        """Fill the output folder, once the last step has been saved. All processes call it."""
        raise NotImplementedError

    def rate(self, step: int) -> float:
        """The learning rate after `step` steps."""
        return self.peak_rate * rate_factor(step, self.total_steps)

    def __iter__(self) -> Iterator[StepResult]:
        options, groups = self.job.options, (self.mechanism and self.mechanism.groups) or 1
        # A checkpoint in the middle of a round of correlated noise would cost the rest of the round.
        every = math.ceil((options.save_every or self.total_steps / 20) / groups) * groups
        unlogged = []
        while self.steps_taken < self.total_steps and not self._has_left:
            self.optimizer.param_groups[0]["lr"] = rate = self.rate(self.steps_taken)
            unlogged.append((result := self.step(), rate))
            self._has_left = self.steps_taken % groups == 0 and self.should_stop()
            if self._has_left or self.steps_taken % every == 0 or self.steps_taken == self.total_steps:
                self._save()
                # Only now: after a kill, steps that no checkpoint holds are taken again, and are paid for once.
                while unlogged:
                    self._log(*unlogged.pop(0))
            yield result

    def _save(self) -> None:
        with leaving_out(self._saved_module, self._unsaved):
            self.save(self.job.folder.checkpoint)

    def _log(self, result: StepResult, rate: float) -> None:
        logged = {self._loss_name: result.loss, "learning rate": rate, "clipping norm": result.max_norm}
        for name, value in logged.items():
            if self._board and value is not None:  # the time between steps would tell the batches' sizes
                self._board.add_scalar(name, value, result.step, walltime=1.0)

    def final_report(self) -> Report:
        """The report on the last checkpoint, with the user's words."""
        return Report.load(self.job.folder.checkpoint).describe(**self.job.description())

    def plot_loss(self, report: Report) -> None:
        """Draw the loss that the run has released, in the output folder."""
        if report.losses:
            curve = {self._loss_name: plots.averaged(report.losses)}
            plots.plot_over_steps(self.job.folder.path / _PLOT, curve, title=spent(report))

    @property
    def _loss_name(self) -> str:
        return "noised loss" if self.job.options.is_private else "loss (not private)"


def spent(report: Report) -> str:
    """What a run has cost, in a few words."""
    if math.isinf(report.epsilon):
        return "NOT PRIVATE"
    return f"epsilon {round_up(report.epsilon)} at delta {report.delta:.3g}"
