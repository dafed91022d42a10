"""`PrivateTrainer`."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._core.errors import HushgradError, NotPicklableError, SettingError
from hushgrad._data import (
    BatchSource,
    Collate,
    MicroBatchLoader,
    OrderWatch,
    PerPerson,
    PublicSize,
    dataset_size,
    reader_for,
)
from hushgrad._distributed import ParallelStrategy
from hushgrad._optim import Update
from hushgrad._per_example import Engine, Method, Runner
from hushgrad._privacy.accounting import Phase, total_bound
from hushgrad._privacy.clipping import Clipping, FixedClipping
from hushgrad._privacy.mechanisms import (
    NOT_PICKLED,
    CorrelatedNoise,
    EarlierRun,
    PrivateLoss,
    distinct,
    make_plan,
)
from hushgrad._storage.report import Earlier, Report, read_earlier
from hushgrad._training.hashing import hash_of_model
from hushgrad._training.memory import MemoryFit
from hushgrad._training.progress import run_with_bar
from hushgrad._training.provenance import Provenance, plan_after
from hushgrad._training.restart import fit_budget
from hushgrad._training.results import StepResult
from hushgrad._training.signals import deferred_signals
from hushgrad._training.startup import check_start
from hushgrad._training.step import Step
from hushgrad._training.update import PlainUpdate, ReplicaGuard

if TYPE_CHECKING:
    from hushgrad._embeddings.pipeline import SemiSync

_DEFAULT_CLIPPING = FixedClipping(1.0)


class PrivateTrainer:
    """Trains a model with (ε, δ)-differential privacy for each dataset item. The dataset's size is public.

    With B = `batch_size`, C the clipping norm and σ the noise multiplier, each step gives the optimizer
    (Σᵢ min(1, C/‖gᵢ‖)·gᵢ + N(0, σ²C²·I)) / B over a Poisson sample of rate B / len(dataset).

    Args:
        model: any module. To use several processes, wrap it in DDP or call `fully_shard` on it first.
        optimizer: any torch optimizer that holds all the model's trainable parameters, and none from outside it.
        dataset: a map-style dataset or a `PerPerson`, whole and the same on every process.
        loss_fn: `loss_fn(model, batch)` gives one loss for each example, shape [batch]. It is run on batches of one.
        batch_size: the expected size, over all processes together.
        epochs: the length of the run, as ceil(epochs · len(dataset) / batch_size) steps.
        steps: the length of the run, in place of `epochs`.
        epsilon: the ε that the whole run may spend, together with the `earlier` ones.
        delta: the δ that goes with every ε. One of at least 1 / len(dataset) gets a warning.
        noise_multiplier: σ, in place of `epsilon`. At 0, ε is inf.
        clipping: the clipping rule; by default `FixedClipping(1.0)`.
        micro_batch_size: the most examples in one pass on one process. It changes memory, not the result.
            By default it is as many as fit: the first step estimates that, and halves it if memory still runs out.
        collate_fn: from a list of items to a batch, as for a DataLoader. Each item is collated alone.
        num_workers: processes that load batches ahead.
        pipeline: a `SemiSync` schedule for the embedding tables.
        seed: makes sampling, noise and torch's random draws within a step repeatable.
            Whoever knows it can remove the noise.
        method: "ghost" or "fast" forces one way to compute the norms of every matrix product, and "loop" runs
            one example at a time. It changes time and memory, not the result.
        lazy_noise: put off each table row's noise until the row is read. It needs plain SGD on the tables,
            and protects their weights only once `flush`, `state_dict`, `save` or the last step has added all of it.
        compile: run each pass as one graph from `torch.compile`. What cannot be compiled runs eagerly, with a notice.
            On a GPU, "cuda-graph" also has Inductor replay the graph as CUDA graphs.
        mechanism: `CorrelatedNoise`, in place of Poisson sampling with independent noise.
        private_loss: a `PrivateLoss`, to release a noised loss with each step, within the same ε.
        earlier: runs on the same data whose spending counts too: reports, files that hold a report's `json()`,
            or checkpoint folders. Each brings its own earlier runs. Those in the model's weights always count.
        recompute: free each layer's gradient factors (its inputs and output gradients) at once, at the price of a
            second backward pass. It changes time and memory, not the result. Without it, those factors undo what
            activation checkpointing saves.
        other_data: the runs that the model's weights hold had no one in common with `dataset`, and so do not count.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Any,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        batch_size: int,
        epochs: float | None = None,
        steps: int | None = None,
        epsilon: float | None = None,
        delta: float = 1e-5,
        noise_multiplier: float | None = None,
        clipping: Clipping = _DEFAULT_CLIPPING,
        micro_batch_size: int | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        pipeline: "SemiSync | None" = None,
        seed: int | None = None,
        method: Method = "auto",
        lazy_noise: bool = False,
        compile: bool | Literal["cuda-graph"] = False,
        mechanism: CorrelatedNoise | None = None,
        private_loss: PrivateLoss | None = None,
        earlier: Earlier = (),
        recompute: bool = False,
        other_data: bool = False,
    ) -> None:
        self._optimizer = optimizer
        strategy = ParallelStrategy(model)
        self._busy = threading.RLock()  # another thread's save waits for the end of a step
        # During a step, the saves that its own thread has asked for.
        self._saves: list[Callable[[], None]] | None = None
        self._is_asked_to_stop = self._has_stopped = False
        with strategy.ranks.together():
            update: Update = PlainUpdate(optimizer, strategy.parameters())
            if not callable(loss_fn):
                raise SettingError(f"loss_fn is {loss_fn!r}. Give a function of the model and a batch.")
            if not isinstance(lazy_noise, bool):
                raise SettingError(f"lazy_noise is {lazy_noise!r}. Give True or False.")
            if lazy_noise and mechanism is not None:
                raise SettingError(
                    "lazy_noise joins many steps' noise into one draw, which holds only for independent noise. "
                    "Leave out either lazy_noise or mechanism."
                )
            if not isinstance(compile, bool) and compile != "cuda-graph":
                raise SettingError(f'compile is {compile!r}. Give True, False or "cuda-graph".')
            if compile and recompute:
                raise SettingError(
                    "A compiled pass keeps every layer's inputs and output gradients at once, which recompute=True "
                    "is there to avoid. Leave out compile or recompute."
                )
            public = (
                dataset if isinstance(dataset, PublicSize) else PublicSize(dataset, dataset_size(dataset))
            )
            dataset = public.dataset
            reader = reader_for(dataset, collate_fn)
            loader = MicroBatchLoader(reader, strategy, batch_size, micro_batch_size, num_workers)
            self._loader = loader
            self._batches: BatchSource = loader
            if strategy.sharded_tables or lazy_noise or pipeline is not None:
                from hushgrad._embeddings.tables import TableUpdate

                update = with_tables = TableUpdate(
                    update, strategy, optimizer if lazy_noise else None, pipeline is None
                )
            update = self._replicas = ReplicaGuard(update, strategy.ranks.size)
            piped = None
            if pipeline is not None:
                from hushgrad._embeddings.pipeline import PrivatePipeline

                self._batches = update = piped = PrivatePipeline(
                    loader, update, with_tables.tables, optimizer, pipeline
                )

            def losses_of(batch: Any) -> object:
                return reader.losses(batch, loss_fn(model, reader.content(batch)))

            runner = Runner(strategy, losses_of, loss_fn, recompute)
            engine = self._engine = Engine(runner, method)
            planned = partial(
                make_plan,
                dataset_size=public.size,
                batch_size=batch_size,
                epochs=epochs,
                steps=steps,
                epsilon=epsilon,
                delta=delta,
                noise_multiplier=noise_multiplier,
                rows_per_person=dataset.max_rows if isinstance(dataset, PerPerson) else None,
                mechanism=mechanism,
                private_loss=private_loss,
                selection=public.selection,
            )
            self._given_runs = read_earlier(earlier)
            self._provenance = Provenance(strategy)
            self._planned = partial(plan_after, planned, self._given_runs)
            self._other_data = other_data
            plan, self._refusal = self._planned(self._provenance.inherited, other_data)
            self._plan = plan = replace(plan, true_size=None if public.size == len(dataset) else len(dataset))
            self._step = Step(
                strategy, engine, update, plan.mechanism, clipping, seed, private_loss, plan.earlier_steps
            )
            self._step.limit = plan.steps

            is_free = micro_batch_size is None and method != "loop"
            self._fit = MemoryFit(loader, self._step, runner.forward_aside) if is_free else None
            self._order = (
                OrderWatch(reader, piped.schedule.wait if piped else None) if plan.groups > 1 else None
            )
            if compile:
                engine.compile(plan.batch_size < plan.dataset_size, seed is not None, compile == "cuda-graph")
        settings = {
            **vars(plan),
            "earlier": [run.spending for run in plan.earlier],
            "on_other_data": len(plan.on_other_data),
            "clipping": clipping,
            "micro_batch_size": micro_batch_size,
            "method": method,
            "compile": compile,
            "recompute": recompute,
        }
        settings |= {"lazy_noise": lazy_noise, "pipeline": piped and piped.schedule.description}
        check_start(strategy, model, loss_fn, reader, settings | {"having a seed": seed is not None})

    def step(self) -> StepResult:
        """Take the next step of the plan. If it raises before the update, nothing has changed.

        Signal handlers, and so Ctrl-C, wait until it has ended.
        """
        with deferred_signals(breakable=True), self._busy:
            self.check_budget()
            self._saves = saves = list[Callable[[], None]]()
            try:
                result = self._take_step_that_fits()
            finally:
                self._saves = None
                self._note_runs()
            if self.steps_taken == self.total_steps:
                self._provenance.publish()
            for save in saves:
                save()
            return result

    def check_budget(self) -> None:
        """Raise now what the first step would, if the runs that the model's weights hold leave this one no room."""
        with self._step.update.recovering():
            self._count(self._provenance.arrived(self._step.strategy))
        if self._refusal:
            raise self._refusal

    def _count(self, found: Iterable[EarlierRun]) -> None:
        """Count the runs `found` in the weights, which may have come after the trainer was built."""
        plan, step = self._plan, self._step
        if not (new := plan.unknown(found, step.ledger)):
            return
        if self._other_data:
            self._plan = replace(plan, on_other_data=distinct([*plan.on_other_data, *new]))
        elif step.number:
            self._plan = fit_budget(replace(plan, earlier=distinct([*plan.earlier, *new])), step)
        else:
            planned, self._refusal = self._planned([*plan.earlier, *new], False)
            self._plan = replace(planned, true_size=plan.true_size)
            step.mechanism = self._plan.mechanism
        if not step.number:
            self.flush()  # a pipeline has read ahead with the old keys
            step.earlier_steps = self._plan.earlier_steps
            step.resume(step.ledger, step.clipping_norm)

    def _note_runs(self) -> None:
        plan = self._plan
        self._provenance.note(
            self._step.strategy, [*plan.on_other_data, *plan.earlier, plan.run_of(self._step.ledger)]
        )

    def _notice_fork(self) -> None:
        if self._step.is_forked:  # its new keys begin a new round of correlated noise
            with deferred_signals():
                self._plan = fit_budget(self._plan, self._step)
                self.flush()  # a pipeline has read ahead with the old ones

    def _take_step_that_fits(self) -> StepResult:
        """Take a step, and try again in smaller micro-batches if memory runs out.

        A step that is tried again has charged nothing yet, and has the same sample and the same noise.
        """
        taken = self.steps_taken
        while True:
            try:
                return self._take_step()
            except Exception as error:
                if not (self._fit and self.steps_taken == taken and self._fit.halve_after(error)):
                    raise

    def _take_step(self) -> StepResult:
        step = self._step
        self._notice_fork()
        with step.update.recovering(), step.strategy.ranks.together():
            step.require_room()
            if self._fit:
                self._fit.estimate()
            if self._order:
                is_due = step.cost_until(step.number + 1).steps > 0 or step.number + 1 == self.total_steps
                self._order.check(step.keys, is_due)
            return step.take(self._plan, self._batches, self._engine)

    def flush(self) -> None:
        """Apply the updates that a pipeline holds, and add all pending lazy noise. All processes call it.

        `save` and the plan's last step do so by themselves.
        """
        with deferred_signals(), self._busy, self._provenance.own_changes():
            self._step.update.flush()

    def stop(self) -> None:
        """End `fit`, or a loop over the trainer, after the current step and on all processes.

        One process may call it alone, from a signal handler or any thread.
        """
        self._is_asked_to_stop = True

    def should_stop(self) -> bool:
        """Whether `stop` has been called on any process. All call it, between steps."""
        with self._step.update.recovering():
            self._has_stopped = self._has_stopped or self._step.strategy.ranks.any(self._is_asked_to_stop)
        return self._has_stopped

    def __iter__(self) -> Iterator[StepResult]:
        """Take the rest of the plan, one step at a time. Call a scheduler's `step()` after each."""
        self._notice_fork()  # which may shorten the plan
        while self.steps_taken < self.total_steps and not self.should_stop():
            yield self.step()

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(NOT_PICKLED)

    def fit(self, *, progress: bool = True) -> None:
        """Take the rest of the plan, with a progress bar on the first process that shows a bound on the ε spent."""

        def epsilon_after(steps: int) -> float:
            return self._epsilon([self._step.cost_until(steps)], self._plan.delta)

        if progress and self._step.strategy.ranks.rank == 0:
            run_with_bar(self, self.steps_taken, self.total_steps, epsilon_after)
        for _ in self:
            pass

    def epsilon(self, delta: float | None = None) -> float:
        """The ε that the steps so far have spent, with the earlier runs, at the plan's δ or at another."""
        return self._epsilon([], self._plan.delta if delta is None else delta)

    def _epsilon(self, ahead: list[Phase], delta: float) -> float:
        self._step.require_whole()
        ledger = self._step.ledger
        return total_bound(self._plan.spendings(ledger, [*ledger.phases, *ahead]), delta).epsilon

    def report(self) -> Report:
        """What has been spent and what that covers, from released values only. One process may call it alone."""
        step = self._step
        step.require_whole()
        step.strategy.parameters()  # leaves them sharded
        # Rows whose noise is still pending must not be read.
        is_flushed = not step.update.defers_noise or self.steps_taken == self.total_steps
        digest = hash_of_model(step.strategy.module) if is_flushed else None
        if is_flushed:
            self._provenance.publish()
        others = self._provenance.others()
        return Report.of(self._plan, step.ledger, step.rule_settings, weights_sha256=digest, others=others)

    @property
    def noise_multiplier(self) -> float:
        """The σ that is accounted for."""
        return self._plan.noise_multiplier

    @property
    def mechanism(self) -> CorrelatedNoise | None:
        """The correlated noise in use, with its groups and decay; None where the noise is independent."""
        plan = self._plan
        return CorrelatedNoise(plan.groups, plan.decay) if plan.is_correlated else None

    @property
    def max_norm(self) -> float:
        """The clipping norm for the next step: the most by which one example can move the sum."""
        return self._step.clipping_norm

    @property
    def steps_taken(self) -> int:
        """How many of the plan's steps have been charged."""
        return self._step.number

    @property
    def total_steps(self) -> int:
        """The length of the plan."""
        return self._plan.steps if self._step.limit is None else self._step.limit

    @property
    def fallback_reason(self) -> str | None:
        """Why examples run one at a time; None on the fast path."""
        return self._engine.fallback_reason

    def save(self, path: str | os.PathLike[str], *, extra: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint into the folder `path`, in place of any that is there. All processes call it.

        `extra` names a scheduler, or any other object with a `state_dict`, to be saved too.
        Within a step, as from a hook, the save is made once the step has ended.
        """
        from hushgrad._training import checkpoint, stored_state

        ranks = self._step.strategy.ranks
        with deferred_signals(breakable=True), self._busy:
            if self._saves is not None:
                self._saves.append(partial(self.save, path, extra=extra))
                return
            with self._step.update.recovering():
                ranks.require_all_to("save")
            with ranks.together():
                objects = stored_state.checked_extra(extra)
                self._replicas.require_aligned()
                self._step.require_whole()
            self.flush()
            self._count(self._provenance.arrived(self._step.strategy))
            checkpoint.save(Path(path), self._plan, self._step, self._optimizer, objects)
            self._provenance.publish()

    def load(self, path: str | os.PathLike[str], *, extra: Mapping[str, Any] | None = None) -> None:
        """Go on from a checkpoint of the same plan, saved under any parallel strategy. All processes call it.

        The objects in `extra` get the state that was saved under their names.
        Given the checkpoint of one of the `earlier` runs, it starts from that run's weights and clipping norm.
        """
        from hushgrad._training import checkpoint, stored_state

        ranks = self._step.strategy.ranks
        with deferred_signals(), self._busy:
            if self._saves is not None:
                raise HushgradError("load was called within a step. Call it between steps.")
            with self._step.update.recovering():
                ranks.require_all_to("load")
            with ranks.together():
                objects = stored_state.checked_extra(extra)
            self.flush()
            before = self._step.ledger
            self._plan = checkpoint.load(
                Path(path), self._plan, self._step, self._optimizer, objects, self._given_runs
            )
            if self._step.ledger is not before:  # the weights that it was about are gone
                self._refusal = None
            else:
                self._count(Report.load(path)._runs_in_weights())
            self._note_runs()
            self._replicas.diverged = False
            self._plan = fit_budget(self._plan, self._step)
        if before.steps and before.lineage.keys().isdisjoint(self._step.ledger.lineage):
            warnings.warn(
                f"The checkpoint lacks {before.steps} steps that this trainer took, and is of another run, so ε no "
                "longer counts them. If anything from them was published, the true ε is higher than the one reported.",
                stacklevel=2,
            )
