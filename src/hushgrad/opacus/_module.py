"""The two ways in which a model's calls reach the session: through a wrapper, or on the model itself."""

import warnings
from collections.abc import Callable
from functools import partial, wraps
from inspect import unwrap
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from hushgrad._core.errors import SettingError
from hushgrad._per_example import current_pass
from hushgrad.opacus._left_out import ATTRIBUTES, NO_GRAD_SAMPLE
from hushgrad.opacus._lightning import is_lightning_module
from hushgrad.opacus._session import Session

_HOOKS = "_hushgrad_hooks"


class _Switch:
    """Sends each call of the model to the private or the ordinary path.

    A call is private in training mode, with gradients enabled, on a batch that awaits its step.
    """

    _module: nn.Module
    _class: type[nn.Module] | None = None  # the model's own, if a subclass diverts its calls
    _session: Session | None = None
    _private: Callable[..., Any] | None = None
    hooks_enabled = True

    def _attach(self, session: Session | None) -> None:
        for attached in filter(None, (self._session, session)):
            attached.surroundings.release()
        self._session = session
        self._private = torch.compiler.disable(session.forward) if session else None
        if self._class:
            self._module.__class__ = self._diverting(self._class, session) if session else self._class

    def _divert(self) -> None:
        """From the next `_attach` on, calls of the model itself come here."""
        earlier = _hooks_of(self._module)
        self._class = earlier._class if earlier else type(self._module)

    @property
    def _entry(self) -> str:
        """The method to divert. Under Lightning it is `forward`, since `__call__` holds all of `training_step`."""
        is_sharded = isinstance(self._module, FSDPModule)  # whose hooks must run within the private call
        return "forward" if is_lightning_module(self._module) and not is_sharded else "__call__"

    def _inner(self) -> Callable[..., Any]:
        return partial(getattr(self._class, self._entry), self._module) if self._class else self._module

    def _diverting(self, base: type[nn.Module], session: Session) -> type[nn.Module]:
        diverted, entry = self._module, getattr(base, self._entry)

        @wraps(entry)
        def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(args, kwargs) if model is diverted else entry(model, *args, **kwargs)

        def zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
            if model is diverted:
                session.zero_grad()
            base.zero_grad(model, set_to_none)

        def as_plain_model(model: nn.Module, protocol: int) -> Any:
            return object.__new__, (base,), model.__getstate__()

        # Under DDP, Lightning leaves an earlier class's method on the model, which would hide the new one.
        method = getattr(diverted.forward, "__func__", diverted.forward)
        if self._entry == "forward" and unwrap(method) is unwrap(entry):
            vars(diverted).pop("forward", None)
        members = {self._entry: call, "zero_grad": zero_grad, "__reduce_ex__": as_plain_model, _HOOKS: self}
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        return type(base.__name__, (base,), members | names)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, model = self._session, self._module
        if not (session and self._private) or current_pass():
            return self._inner()(*args, **kwargs)
        trains = model.training and torch.is_grad_enabled()
        if self.hooks_enabled and trains and session.has_batch:
            return self._private(args, kwargs)
        if not trains:
            session.note_evaluation()
        return session.ordinary(self._inner(), args, kwargs, self.hooks_enabled)

    def disable_hooks(self) -> None:
        """Make calls ordinary ones. The optimizer never uses their gradients."""
        self.hooks_enabled = False

    def enable_hooks(self) -> None:
        self.hooks_enabled = True

    def remove_hooks(self) -> None:
        """Make calls ordinary ones for good."""
        self._attach(None)

    def cleanup(self) -> None:
        self.remove_hooks()

    @property
    def fallback_reason(self) -> str | None:
        """Why examples run one at a time; None on the fast path."""
        return self._session.step.engine.fallback_reason if self._session else None


class GradSampleModule(_Switch, nn.Module):
    """What `make_private` returns for the model. As in Opacus, its state's keys start with `_module.`.

    One that you build is an ordinary model until `make_private` is given it. `strict` and `force_functorch` have no
    effect, since every layer's gradient is derived in one way.
    """

    def __init__(
        self,
        m: nn.Module,
        *,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        strict: bool = True,
        force_functorch: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(m, nn.Module):
            raise SettingError(f"module is a {type(m).__name__}. Give an nn.Module.")
        self._module = m
        self.batch_first, self.loss_reduction = batch_first, loss_reduction
        self.training, self._is_by_hand = m.training, True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_by_hand and self.training and torch.is_grad_enabled():
            warnings.warn(f"This GradSampleModule sets no grad_sample. {NO_GRAD_SAMPLE}", stacklevel=4)
        return self._module(*args, **kwargs) if self._class else self._call(args, kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._session:
            self._session.zero_grad()
        super().zero_grad(set_to_none)

    def to_standard_module(self) -> nn.Module:
        self.remove_hooks()
        return self._module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "_module" and (child := dict(self._module.named_children()).get(name)) is not None:
                return child
            if name in ATTRIBUTES:
                raise AttributeError(
                    f"hushgrad's GradSampleModule has no {name}. {ATTRIBUTES[name]}"
                ) from None
            raise

    def __getstate__(self) -> dict[str, Any]:
        """A copy is an ordinary model: the session holds the key to the noise."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_session": None, "_private": None}


class GradSampleHooks(_Switch):
    """What `wrap_model=False` returns. Until `cleanup()`, the model has a subclass that diverts its calls."""

    def __init__(self, model: nn.Module) -> None:
        self._module = model
        self._divert()


def _hooks_of(model: object) -> _Switch | None:
    hooks: _Switch | None = vars(type(model)).get(_HOOKS)
    return hooks


def session_of(model: nn.Module) -> Session | None:
    private = model if isinstance(model, GradSampleModule) else _hooks_of(model)
    return private._session if private else None


def private_module(
    module: nn.Module, wrap: bool, batch_first: bool, reduction: str
) -> GradSampleModule | GradSampleHooks:
    """The wrapper, or with `wrap` false the hooks, that `make_private` returns for `module`."""
    if isinstance(module, DistributedDataParallel) and is_lightning_module(module.module):
        module = module.module  # the Trainer's wrapper, which is found again when training starts
    if isinstance(module, GradSampleModule):
        if not wrap or (module.batch_first, module.loss_reduction) != (batch_first, reduction):
            raise SettingError(
                "module is a GradSampleModule with another wrap_model, batch_first or loss_reduction. Give "
                "module.to_standard_module()."
            )
    elif not wrap:
        return GradSampleHooks(module)
    elif _hooks_of(module) and not is_lightning_module(module):
        raise SettingError(
            "module is already private with wrap_model=False. Call cleanup() on its hooks first."
        )
    else:
        module = GradSampleModule(module, batch_first=batch_first, loss_reduction=reduction)
    module._is_by_hand = False
    if is_lightning_module(module._module):  # its training_step calls it, and not the wrapper
        module._divert()
    return module
