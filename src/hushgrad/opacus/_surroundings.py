"""The processes that a framework spreads a model over, which may become known only after `make_private`."""

from collections.abc import Callable
from typing import Any

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._torch.private import active_ddp
from hushgrad._training import Step
from hushgrad.opacus import _accelerate, _lightning

_TOO_LATE = (
    "The private module runs within a DistributedDataParallel that make_private does not know of, so each process "
    "would train a model of its own. Wrap the module before make_private. With Accelerate, give the loader too "
    "to accelerator.prepare, before the first step. With Lightning, give make_private the LightningModule itself."
)


class Surroundings:
    """Finds the DDP that Lightning or Accelerate puts around the private module, so that the step reduces instead."""

    def __init__(self, step: Step, check_start: Callable[[], None]) -> None:
        self._step, self._strategy, self._check_start = step, step.strategy, check_start
        self._outer: Any = None
        self._has_trained = False
        self._is_checked = self._strategy.ranks.group is not None or not (
            _lightning.is_lightning_module(self._strategy.module) or _accelerate.is_distributed()
        )
        if self._is_checked:
            check_start()

    def before_reading(self, is_prepared: bool) -> None:
        """Join the framework's process group, if there is one. All processes call it as they begin to read a loader."""
        ranks = self._strategy.ranks
        is_spread = ranks.group is not None
        group = _lightning.replica_group(self._strategy.module, is_spread)
        group = group or (_accelerate.replica_group(is_spread) if is_prepared else None)
        if group is not None and not is_spread:
            if self._has_trained:
                raise HushgradError(_TOO_LATE)
            ranks.join(group)
            self._step.resume(self._step.ledger, self._step.clipping_norm)  # all get one key
            self._is_checked = False
        if not self._is_checked:
            self._check_start()
            self._is_checked = True

    def before_call(self, is_private: bool) -> None:
        """Keep a DDP around the module from reducing gradients that have not been clipped."""
        if is_private and not self._has_trained:
            _lightning.refuse_if_spawned()
        if (outer := active_ddp()) is not None and outer is not self._outer:
            ours = set(map(id, self._strategy.module.parameters()))
            theirs = {id(parameter) for parameter in outer.parameters() if parameter.requires_grad}
            if theirs <= ours and outer.process_group.size() == self._strategy.ranks.size:
                self._outer = outer
            elif is_private and theirs & ours and outer.process_group.size() > 1:
                raise HushgradError(_TOO_LATE)
        if self._outer is not None:
            if is_private and self._outer.static_graph:
                raise SettingError(
                    "With static_graph=True, DDP cannot be kept from reducing the gradients itself. Leave it out."
                )
            self._outer.require_backward_grad_sync = False
        self._has_trained |= is_private

    def release(self) -> None:
        """Let the DDP around the module reduce gradients again."""
        if self._outer is not None:
            self._outer.require_backward_grad_sync, self._outer = True, None
