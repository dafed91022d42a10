"""`PrivacyEngine`, which makes a module, an optimizer and a loader private."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hushgrad._core.errors import HushgradError, SettingError, check_number
from hushgrad._data import Reader
from hushgrad._distributed import ParallelStrategy
from hushgrad._per_example.replay import Model
from hushgrad._privacy.accounting import steps_for
from hushgrad._privacy.mechanisms import Plan, PoissonDPSGD
from hushgrad._storage.report import Report
from hushgrad._training import PlainUpdate, Provenance, Step, check_optimizer, check_start, hash_of_model
from hushgrad.opacus import _checkpoints
from hushgrad.opacus._accountant import Accountant, calibrate, create_accountant, follow
from hushgrad.opacus._carried import carry_ledger, take_over
from hushgrad.opacus._criterion import Criterion
from hushgrad.opacus._guard import GuardedUpdate, guard_optimizer
from hushgrad.opacus._loader import holds_values, private_loader
from hushgrad.opacus._module import private_module
from hushgrad.opacus._optimizer import DPOptimizer, innermost
from hushgrad.opacus._rules import GHOST_MODES, check_modes, check_noise, clipping_rule
from hushgrad.opacus._sampling import population_of
from hushgrad.opacus._session import Session
from hushgrad.opacus._surroundings import Surroundings
from hushgrad.opacus.validators import ModuleValidator

_COMPONENTS = "optimizer", "noise_scheduler", "grad_clip_scheduler"  # as a checkpoint names them


class PrivacyEngine:
    """Opacus's entry point, on hushgrad's step. docs/opacus.md lists what it assumes and where it differs.

    Args:
        accountant: "prv" for the tightest bound on ε, or "rdp".
        secure_mode: forbids `noise_generator`. Noise and sampling come from ChaCha20 either way.
        other_data: the private runs that the module's weights hold had no one in common with this data, and so
            do not count.
    """

    # The plan and the clipping rule of the latest `make_private`. They hold no key, so an engine can be pickled.
    _settings: tuple[Plan, dict[str, Any]] | None = None
    _has_values = False  # whether a loader's batches have held anything but tensors

    def __init__(
        self, *, accountant: str = "prv", secure_mode: bool = False, other_data: bool = False
    ) -> None:
        self._other_data = other_data
        self.accountant = create_accountant(accountant)
        self.secure_mode = secure_mode
        self.dataset: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "accountant" and not isinstance(value, Accountant):
            raise SettingError(
                f"The accountant is a {type(value).__module__}.{type(value).__name__}, which the steps cannot be "
                "charged to. Give a PRVAccountant or an RDPAccountant from hushgrad.opacus.accountants."
            )
        if name == "accountant" and vars(self).get("dataset") is not None and value is not self.accountant:
            raise SettingError(
                "The steps are charged to the accountant that make_private found, so another would report too low "
                "an ε. Call accountant.load_state_dict(), or replace it before make_private."
            )
        super().__setattr__(name, value)

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: "DataLoader[Any]",
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        criterion: Callable[..., Tensor] | None = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        **adaptive: Any,
    ) -> tuple[Any, ...]:
        """Return (module, optimizer, data_loader), with the criterion before the loader in the ghost modes.

        `adaptive` takes `target_unclipped_quantile`, `clipbound_learning_rate`, `min_clipbound`,
        `max_clipbound` and `unclipped_num_std`. An empty batch comes as one padding example, which has no
        weight, whatever `rand_on_empty`.
        """
        check_modes(grad_sample_mode, loss_reduction, poisson_sampling)
        private = private_module(module, wrap_model, batch_first, loss_reduction)
        optimizer = innermost(optimizer)
        strategy = ParallelStrategy(private._module)
        with strategy.ranks.together():
            ModuleValidator.validate(strategy.module, strict=True)
            if adaptive.pop("recompute", False):
                raise SettingError(
                    "recompute needs one backward pass over all of a batch's loss, and here each call of the module "
                    "has its own. Use PrivateTrainer(recompute=True), or lower the batch with BatchMemoryManager."
                )
            if strategy.sharded_tables:
                raise SettingError("module holds a ShardedEmbeddingBag. Train it with PrivateTrainer.")
            parameters = strategy.parameters()
            update = GuardedUpdate(PlainUpdate(optimizer, parameters), optimizer, loss_reduction)
            population, has_values = population_of(data_loader), holds_values(data_loader)
            rule, clipping_norm = clipping_rule(
                self._clipping(clipping), max_grad_norm, adaptive, optimizer, parameters
            )
            sigma = check_noise(rule, noise_multiplier)
            criterion = nn.CrossEntropyLoss(reduction=loss_reduction) if criterion is None else criterion
            criteria = [Criterion(criterion, loss_reduction)] if grad_sample_mode in GHOST_MODES else []
            mechanism, seed = (
                PoissonDPSGD(population.size, population.batch_size, sigma),
                self._seed(noise_generator),
            )
            model = Model(strategy, private._inner(), batch_first, loss_reduction)
            step = Step(strategy, model, update, mechanism, rule, seed)
            step.clipping_norm = clipping_norm or step.clipping_norm
        settings = {
            "population": replace(population, rows=None),
            "clipping": rule,
            "max_grad_norm": step.clipping_norm,
        }
        settings |= {"batch_first": batch_first, "reduction": loss_reduction, "noise_multiplier": sigma}
        settings["the sampler's rows"] = population.rows is not None and zlib.crc32(population.rows.tobytes())
        settings["having a noise_generator"] = seed is not None

        def check() -> None:
            population.require_replicas(strategy.ranks.size)
            check_start(strategy, private._module, criterion, Reader(data_loader.dataset, None), settings)

        surroundings = Surroundings(step, check)
        with strategy.ranks.together():
            take_over(optimizer, self.accountant)
            provenance = Provenance(strategy)
            runs = provenance.inherited
            self.accountant._inherit(*(((), runs) if self._other_data else (runs, ())))
            follow(self.accountant, provenance)
            session = Session(
                step,
                model,
                optimizer,
                population,
                self.accountant,
                surroundings,
                provenance,
                self._other_data,
            )
        private._attach(session)
        carry_ledger(optimizer, self.accountant, step)
        guard_optimizer(
            optimizer,
            lambda: session.has_gradients or (private._session is session and private.hooks_enabled),
        )
        if self.dataset is not None and self.dataset is not data_loader.dataset:
            warnings.warn(
                "This engine has seen another dataset, and its ε adds up the steps on both.", stacklevel=2
            )
        self.dataset, self._has_values = data_loader.dataset, self._has_values or has_values
        self._settings = (
            Plan(population.size, population.batch_size, 0, sigma, 1e-5, None),
            step.rule_settings,
        )
        return private, DPOptimizer(session), *criteria, private_loader(data_loader, session, population)

    def make_private_with_epsilon(
        self,
        *,
        data_loader: "DataLoader[Any]",
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        **rest: Any,
    ) -> tuple[Any, ...]:
        """As `make_private`, with the noise that spends `target_epsilon` in `epochs`. A further step is refused."""
        if "noise_multiplier" in rest:
            raise SettingError("noise_multiplier follows from target_epsilon. Drop it, or call make_private.")
        population = population_of(data_loader)
        steps = steps_for(check_number("epochs", epochs), population.steps, 1)
        sigma = calibrate(
            self.accountant.mechanism(), target_epsilon, target_delta, population.sample_rate, steps
        )
        result = self.make_private(data_loader=data_loader, noise_multiplier=sigma, **rest)
        if taken := self.accountant._ledger.steps:
            warnings.warn(
                f"This engine has taken {taken} steps, and target_epsilon comes on top of them. To resume a run, "
                "call load_checkpoint after make_private_with_epsilon.",
                stacklevel=2,
            )
        if inherited := self.accountant._with_runs().earlier:
            warnings.warn(
                "The module's weights come from private training. Unless that run's optimizer state is loaded next, as "
                "when Lightning resumes, target_epsilon comes on top of its ε. If it was on other data, say so with "
                "PrivacyEngine(other_data=True).",
                stacklevel=2,
            )
        result[1]._step.limit = taken + steps
        assert self._settings is not None
        plan, rule = self._settings
        target = None if taken or inherited else float(target_epsilon)
        self._settings = (
            replace(plan, steps=taken + steps, delta=float(target_delta), target_epsilon=target),
            rule,
        )
        return result

    def _clipping(self, asked: str) -> str:
        return asked

    def _seed(self, generator: torch.Generator | None) -> int | None:
        if generator is None:
            return None
        if self.secure_mode:
            raise SettingError(
                "Whoever knows noise_generator's seed can remove the noise. Drop it in secure_mode."
            )
        if not isinstance(generator, torch.Generator):
            raise SettingError(f"noise_generator is {generator!r}. Give a torch.Generator.")
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))

    def get_epsilon(self, delta: float) -> float:
        """The ε that the steps so far have spent."""
        return self.accountant.get_epsilon(delta)

    def report(self, delta: float | None = None, *, module: nn.Module | None = None) -> Report:
        """The privacy report on the steps so far, at `delta`, or else at `target_delta` or 1e-5.

        Given the `module`, it holds the hash of its weights, unless they are sharded.
        """
        if self._settings is None:
            raise HushgradError("There is no run to report on yet. Call make_private first.")
        if not isinstance(module, nn.Module | None):
            raise SettingError(
                f"module is a {type(module).__name__}. Give the one that make_private returned."
            )
        (plan, rule), ledger = self._settings, self.accountant._ledger
        if delta is not None and delta != plan.delta:
            plan = replace(plan, delta=check_number("delta", delta, high=1.0), target_epsilon=None)
        if ledger.phases:  # a scheduler may have moved it
            plan = replace(plan, noise_multiplier=ledger.phases[-1].noise_multiplier)
        digest = None if module is None else hash_of_model(getattr(module, "_module", module))
        self.accountant._publish()
        return Report.of(
            self.accountant._with_runs(plan),
            ledger,
            rule,
            weights_sha256=digest,
            by_renyi=self.accountant.mechanism() == "rdp",
            others=self.accountant._others_in_weights() if digest else (),
            independence="assumed" if self._has_values else None,
        )

    def is_compatible(
        self, *, module: nn.Module, optimizer: object = None, data_loader: object = None
    ) -> bool:
        try:
            self.validate(module=module, optimizer=optimizer, data_loader=data_loader)
        except SettingError:
            return False
        return True

    def validate(self, *, module: nn.Module, optimizer: Any = None, data_loader: Any = None) -> None:
        """Raise if `make_private` would refuse any of these."""
        ModuleValidator.validate(module, strict=True)
        if optimizer is not None:
            check_optimizer(innermost(optimizer), dict(module.named_parameters()))
        if data_loader is not None:
            population_of(data_loader)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        return ModuleValidator.fix_and_validate(module)

    def save_checkpoint(
        self,
        *,
        path: _checkpoints.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: Mapping[str, Any] | None = None,
        module_state_dict_kwargs: Mapping[str, Any] | None = None,
        torch_save_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Write one file, in place of any that is there. Under FSDP2, each process writes one of its own."""
        components = dict(zip(_COMPONENTS, (optimizer, noise_scheduler, grad_clip_scheduler), strict=True))
        options = checkpoint_dict or {}, module_state_dict_kwargs or {}, torch_save_kwargs or {}
        _checkpoints.save(path, module, self.accountant, components, *options)

    def load_checkpoint(
        self,
        *,
        path: _checkpoints.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: Mapping[str, Any] | None = None,
        torch_load_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Go on from a file that either library wrote, and return the rest of its content. All processes call it."""
        components = dict(zip(_COMPONENTS, (optimizer, noise_scheduler, grad_clip_scheduler), strict=True))
        options = module_load_dict_kwargs or {}, torch_load_kwargs or {}
        return _checkpoints.load(path, module, self.accountant, components, *options)
