"""The private step, driven by the user's loop: the loader, the module and the optimizer each do a part of it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from hushgrad._core.errors import BudgetExhaustedError, FallbackWarning, HushgradError
from hushgrad._per_example.replay import LoopBatch, Model, as_unknown, holds_data, paused
from hushgrad._privacy.accounting import Phase
from hushgrad._torch.trees import leaves
from hushgrad._training import ClippedSum, Provenance, Step, deferred_signals
from hushgrad.opacus._accountant import Accountant
from hushgrad.opacus._loader import Handover
from hushgrad.opacus._passed_over import PassedOver, Reading
from hushgrad.opacus._replicas import Replicas
from hushgrad.opacus._sampling import BatchPosition, Population
from hushgrad.opacus._stray import StrayGradients
from hushgrad.opacus._surroundings import Surroundings

_ONE_LOADER_EACH = (
    "Each call of make_private draws samples of its own, and ε does not hold for two steps on one sample. To train "
    "several parts on one batch, put them into one module, with one optimizer that has a parameter group for each."
)
_NOT_READ = (
    " That loader has not been read at all, and one that is rebuilt from it, as by Accelerate's skip_first_batches, "
    f"does not count. {_ONE_LOADER_EACH}"
)


_BUILT = (
    "The loader hands over batches that are built from items collated alone, and differ from the ones as written, "
    "because collate_fn mixes examples. Let it only stack and pad, and move whatever else it "
    "does into the dataset, which sees one item at a time."
)


class _CannotReplay(Exception):
    """A call of the model cannot be made for each example alone."""


class Session:
    """What one call of `make_private` shares among the module, the optimizer and the loader that it returns."""

    def __init__(
        self,
        step: Step,
        model: Model,
        optimizer: Optimizer,
        population: Population,
        accountant: Accountant,
        surroundings: Surroundings,
        provenance: Provenance,
        other_data: bool,
    ) -> None:
        self._provenance, self._other_data = provenance, other_data
        self.step, self.model, self.optimizer, self.population = step, model, optimizer, population
        self.accountant, self.ranks = accountant, step.strategy.ranks
        self.surroundings, self._stray = surroundings, StrayGradients(optimizer)
        self._replicas = Replicas(step.strategy)
        self._was_read = False
        self._batch: LoopBatch | None = None
        self._position: BatchPosition | None = None  # of that batch
        self._sum: tuple[ClippedSum, BatchPosition] | None = None  # with the last batch that went into it
        self._left_over = False  # whether an earlier batch's gradients were neither stepped on nor zeroed
        self._reading, self._passed_over = Reading(), PassedOver()  # the first is the one that gave the batch
        self._calls = 0  # of the model, on the batch
        self._may_train = False  # whether the batch was read for training
        self._is_as_written, self._warned = True, False  # whether it is what collate_fn gave
        self._was_charged = False  # for any sample that was passed over
        step.resume(accountant._ledger, step.clipping_norm)

    def draw(self) -> tuple[int, Any]:
        """The number and the indices of a sample that has not been drawn before."""
        number, self.accountant._draws = self.accountant._draws, self.accountant._draws + 1
        return number, self.step.mechanism.sample(self.step.keys, number)

    def seed(self, *position: int | str) -> bytes:
        return self.step.keys.seed(*position)

    def before_reading(self, is_prepared: bool) -> None:
        self.surroundings.before_reading(is_prepared)
        self._was_read = True

    def announce(self, reading: Reading, handover: Handover | None) -> Any:
        """Close the last batch, and return the next with its tensors recorded. No `handover` ends the reading."""
        unused_twice = self._left_over and self._batch is not None and self._batch.has_gradients
        self._left_over = self.has_gradients
        if self._batch:
            self._batch.close()
        if unused_twice:
            self._batch, self._left_over = None, False
            raise HushgradError(
                "Gradients were accumulated over two batches without a step of the optimizer that make_private "
                "returned; no other optimizer gets them. Step it on every batch. For larger ones, raise the "
                "loader's batch_size and use BatchMemoryManager."
            )
        self._charge(self._passed_over.left_behind(reading, handover.position.draw if handover else None))
        self._batch = self._position = None
        self._reading = reading
        if handover is None:
            return None
        position, collated, self._is_as_written = handover
        self._passed_over.handed_over(reading, position.draw, self.step.mechanism.cost(1))
        reading.evaluates |= not (self.step.strategy.module.training and torch.is_grad_enabled())
        self._may_train, self._calls = reading.trains or not reading.evaluates, 0
        self._position, self._stray = position, StrayGradients(self.optimizer)
        self._batch = LoopBatch(self.model, collated, position.size > 0, position.largest_size)
        return self._batch.batch

    def ordinary(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], has_hooks: bool
    ) -> Any:
        """Call the model without privacy. A call that `has_hooks` and would train only lacks a batch."""
        self.surroundings.before_call(is_private=False)
        trains = self.step.strategy.module.training and torch.is_grad_enabled()
        given = list(leaves((args, kwargs)))
        data = [leaf for leaf in given if holds_data(leaf)]
        if torch.is_grad_enabled():
            self._stray.may_be_incidental |= any(getattr(leaf, "requires_grad", False) for leaf in given)
            if has_hooks and trains and not self._was_read and any(leaf.requires_grad for leaf in data):
                raise HushgradError(
                    f"The module was given the outputs of another private module. {_ONE_LOADER_EACH} If it is not "
                    "to train on them, call its disable_hooks()."
                )
        elif data and has_hooks and self._batch and self._may_train and not torch.is_inference_mode_enabled():
            # Its result may serve as a target. If it cannot be had for each example alone, it is only to look at.
            with suppress(_CannotReplay):
                return self._without_gradients(args, kwargs)
        # DDP would otherwise wait for this pass's gradients, and reduce those of the next private one.
        with self.step.strategy.unreduced():
            run = partial(self._replicas.run, averages=trains and not has_hooks)
            if not data:
                return run(partial(forward, *args, **kwargs))
            with paused():
                return as_unknown(run(partial(self.model.ordinary, forward, (args, kwargs))), data[0])

    def _without_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._batch
        with paused():
            state = self.model.runner.python_state()
            try:
                return self._batch.forward(args, kwargs, self._seeds())
            except Exception as error:
                state.restore()
                raise _CannotReplay from error

    def _seeds(self) -> tuple[bytes, bytes]:
        """The seeds for one call of the model: of torch's generators, and of those whose draws all examples share."""
        assert self._position
        # A sharded model that skips layers at random must make the same collectives on each rank.
        rank, draw = 0 if self.step.strategy.is_sharded else self.ranks.rank, self._position.draw
        self._calls += 1
        torch_seed = self.seed("call", draw, self._position.micro_batch, self._calls, rank)
        return torch_seed, self.seed("shared", draw, self._calls)

    def note_evaluation(self) -> None:
        """Note that the model was called in eval mode or without gradients."""
        self._reading.evaluates |= self._position is not None

    def _charge(self, costs: list[Phase]) -> None:
        """Charge for samples that were passed over. Those beyond the budget are free: no step could have used them."""
        ledger, limit = self.accountant._ledger, self.step.limit
        for cost in costs[: None if limit is None else max(0, limit - ledger.steps)]:
            ledger.record(cost, self.step.clipping_norm, False)
            self._was_charged = True

    @property
    def has_batch(self) -> bool:
        return self._batch is not None

    @property
    def has_gradients(self) -> bool:
        return self._left_over or (self._batch is not None and self._batch.has_gradients)

    def zero_grad(self) -> None:
        self._left_over = self._stray.are_found = False
        if self._batch:
            self._batch.zero_grad()

    @deferred_signals(breakable=True)
    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model privately on the current batch."""
        assert self._batch and self._position
        with self.ranks.together():
            self.surroundings.before_call(is_private=True)
            if not (self._is_as_written or self._warned):
                warnings.warn(_BUILT, FallbackWarning, stacklevel=2)
                self._warned = True
            if not self._batch.calls:
                self._stray.look()
                self.step.prepare()
                self._replicas.check()
                name = "the batch (every rank must read the private loader equally often)"
                self.ranks.require_same({name: [self._position.draw, self._position.micro_batch]})
                if self._position.micro_batch == 0:
                    self.model.engine.begin_step()
            return self._batch.forward(args, kwargs, self._seeds())

    @deferred_signals(breakable=True)
    def use_batch(self) -> bool:
        """Add the batch to the step, and return whether it ended a logical one. A refusal drops that one whole."""
        batch, position, left_over, pending = self._batch, self._position, self._left_over, self._sum
        self._batch, self._left_over, self._sum = None, False, None
        try:
            with self.ranks.together(), paused():
                if batch is None or position is None:
                    raise HushgradError(
                        "There is no new batch to step on. Take one step for each batch, as it comes from the loader "
                        "that make_private returned: no other batch is the Poisson sample that ε is computed for."
                        + ("" if self._was_read else _NOT_READ)
                    )
                if left_over:
                    raise HushgradError(
                        "Gradients were accumulated over two batches, which may hold the same example. Step on every "
                        "batch; for larger ones, raise the loader's batch_size and use BatchMemoryManager."
                    )
                batch.check()
                self._stray.check()
                due = self._passed_over.due_before(self._reading, position.draw)
                total = self._sum_for(position, pending, len(due))
                for gradients in batch.gradients(position.last):
                    total.add(total.clip(gradients), gradients)
                if position.last:
                    self.ranks.raise_if_peer_failed()
                    self._charge(due)
                    self._passed_over.stepped(self._reading, position.draw)
                    self._finish(total)
                else:
                    self._sum = total, position
                return position.last
        except HushgradError:
            self.optimizer.zero_grad()  # a gradient that reached a parameter directly is not clipped
            raise
        finally:
            if batch:
                batch.close()

    def _count_runs_in_weights(self) -> None:
        """Count the private runs in any weights that were loaded after `make_private`."""
        self.accountant._found(self._provenance.arrived(self.step.strategy), self._other_data)

    def _finish(self, total: ClippedSum) -> None:
        try:
            self.step.release(total)
        finally:
            self._provenance.note(self.step.strategy, self.accountant._runs_in_weights())
        if self.step.number == self.step.limit:
            self._provenance.publish()

    def _sum_for(
        self, position: BatchPosition, pending: tuple[ClippedSum, BatchPosition] | None, due: int
    ) -> ClippedSum:
        step, ledger = self.step, self.accountant._ledger
        self.ranks.require_same(
            {
                "noise_multiplier": step.mechanism.noise_multiplier,
                "max_grad_norm": step.clipping_norm,
                "the steps taken (every rank must load the checkpoint)": ledger.steps,
                "the batches passed over (every rank must read the private loader alike)": due,
                "having loaded a checkpoint": step.ledger is not ledger,
            }
        )
        if step.ledger is not ledger:  # the steps may have gone back, and must not meet their old noise again
            step.resume(ledger, step.clipping_norm)
        if (
            step.limit is not None
            and (undone := ledger.abandoned_steps)
            and ledger.steps + undone >= step.limit
        ):
            raise BudgetExhaustedError(
                f"All {step.limit} planned steps are spent, with the {undone} that loading an older checkpoint undid. "
                "Stop here, or plan more epochs from the start."
            )
        if step.limit is not None and ledger.steps + due >= step.limit and (due or self._was_charged):
            raise BudgetExhaustedError(
                f"All {step.limit} planned steps are spent, since a batch that training draws and passes over counts "
                "as one. Step on every batch, read the private loader for other ends only in eval mode or under "
                "torch.no_grad(), or plan more epochs from the start."
            )
        if position.micro_batch == 0:
            self._count_runs_in_weights()
            return step.begin()
        if pending is None or (pending[1].draw, pending[1].micro_batch + 1) != (
            position.draw,
            position.micro_batch,
        ):
            raise HushgradError(
                "A micro-batch of this logical batch was left out. Under BatchMemoryManager, call optimizer.step() for "
                "every batch."
            )
        return pending[0]
