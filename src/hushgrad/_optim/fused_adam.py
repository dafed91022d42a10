"""Adam and AdamW in one pass over memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import ParamsT

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._kernels import AdamBatch, Coefficients
from hushgrad._optim.gradients import check_sum, loss_scale, ordinary_gradient, releases, scaler_among
from hushgrad._optim.settings import MOMENT_DTYPES, read_settings
from hushgrad._optim.state import FORMAT, MASTER, VARIANCE, SavedGroup, adopt, check_parameter, conformed
from hushgrad._optim.updates import PendingNoise
from hushgrad._torch.shards import is_dtensor, local

_PLAIN = (Tensor, torch.nn.Parameter)


class FusedAdam(torch.optim.Optimizer):
    """Adam or AdamW in one fused pass, with the arguments of DeepSpeed's and Apex's FusedAdam.

    Arithmetic is in fp32, or in fp64 for fp64 parameters. In a private step that pass adds the noise.
    Every argument but `set_grad_none` and `capturable` can also be set for one parameter group.

    Args:
        params: fp64, fp32, bf16 or fp16 tensors or DTensors, or dicts that define groups of them.
        lr: the learning rate.
        bias_correction: divide each moment by 1 − βᵗ, with t counted for each parameter.
        betas: the decay rates of the two moments.
        eps: added to the root of the second moment.
        adam_w_mode: add the weight decay to the update (AdamW), and not to the gradient (Adam).
        weight_decay: its strength.
        amsgrad: must be False.
        set_grad_none: what `zero_grad()` does by default: drop the gradients, or fill them with zeros.
        capturable: must be False.
        master_weights: keep an fp32 copy of each 16-bit parameter, so that small updates add up.
        state_dtype: the type of the moments. Those of fp64 parameters are always fp64.
        exp_avg_dtype: the type of the first moment, in place of `state_dtype`.
        exp_avg_sq_dtype: the same for the second moment.
        noise_correction: in private training, take the noise's known variance out of the second moment.
        noise_floor: the least that this leaves of the second moment, as a share of that variance.
    """

    # GradScaler then hands over its scale, and so accepts fp16 gradients, which it will not unscale itself.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        state_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype | None = None,
        noise_correction: bool = False,
        noise_floor: float = 0.01,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
            "weight_decay": weight_decay,
            "state_dtype": state_dtype,
            "master_weights": master_weights,
            "noise_correction": noise_correction,
            "noise_floor": noise_floor,
            "format": FORMAT,
        }
        if capturable:
            raise SettingError(
                "FusedAdam counts its steps on the host, so a CUDA graph cannot capture it. Leave capturable=False, "
                "or use torch.optim.AdamW."
            )
        moments = zip(MOMENT_DTYPES, (exp_avg_dtype, exp_avg_sq_dtype), strict=True)
        defaults |= {name: dtype for name, dtype in moments if dtype is not None}
        read_settings({**defaults, "amsgrad": amsgrad})
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        read_settings(group)
        for param in group["params"]:
            check_parameter(param)
        if len(set(group["params"])) < len(group["params"]):
            raise SettingError("A parameter is in its group twice. List each one once.")
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients, or fill them with zeros. The default is `set_grad_none`."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    @overload
    def step(self, closure: None = None, *others: Any, **named: Any) -> None: ...
    @overload
    def step(self, closure: Callable[[], float], *others: Any, **named: Any) -> float: ...
    def step(self, closure: Callable[[], float] | None = None, *others: Any, **named: Any) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` does.

        The other arguments are DeepSpeed's and Apex's. `grad_scaler=scaler` does what `scaler.step(optimizer)` does,
        and `grads`, `output_params`, `scale` and `grad_norms` must be None, as they must there.
        """
        # GradScaler warns of a deprecation if it finds `grad_scaler` in this method's own signature.
        scaler = scaler_among(*others, **named)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self in releases.pending:
                sums, releases.pending[self] = releases.pending[self], None
                if sums is None:
                    raise HushgradError("This private gradient has been applied. Call step() once for each.")
                self._update(sums, 1.0)
            elif (scale := loss_scale(self, scaler)) is not None:
                self._update(None, 1 / scale)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state. torch's Adam and AdamW load it too."""
        saved = super().state_dict()
        return {**saved, "param_groups": [SavedGroup(group) for group in saved["param_groups"]]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state saved by this class, by torch's Adam or AdamW, or by DeepSpeed's FusedAdam."""
        states: dict[Tensor, dict[str, Any]] = {}

        # torch would cast the moments to each parameter's type, so they go round it: out after the user's
        # hooks have seen them, and back in before the user's hooks look again.
        def take_out(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups, adopted = adopt(saved, self.param_groups)
            states.update(adopted)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    @contextlib.contextmanager
    def _releasing(self, sums: PendingNoise) -> Iterator[None]:
        """Make this thread's `step()` update just these parameters, from (sum + std·z)/divisor.

        A sum is a plain fp32 tensor (fp64 for an fp64 parameter) with the shape of the parameter's local
        shard, dense or a sparse COO tensor of rows. It may be overwritten. `.grad` is neither read nor set.
        """
        releases.pending[self] = sums
        try:
            yield
        finally:
            del releases.pending[self]

    def _update(self, sums: PendingNoise | None, scale: float) -> None:
        """Check and queue everything, and only then change anything."""
        batch = AdamBatch()
        new: list[tuple[Tensor, dict[str, Any]]] = []
        counts: list[tuple[dict[str, Any], int, float]] = []
        sharded: list[Tensor] = []
        for group in self.param_groups:
            settings = read_settings(group, scheduled=True)
            known: dict[tuple[int, float], Coefficients] = {}
            for param in group["params"]:
                noise = None
                if sums is None:
                    if (grad := param.grad) is None:
                        continue
                    grad = ordinary_gradient(param, grad)
                elif (release := sums.get(param)) is None:
                    continue
                else:
                    grad, noise = release
                    scale = 1 / noise.divisor
                    check_sum(param, grad)

                saved = self.state.get(param, {})
                if (state := conformed(saved, param, settings)) is not saved:
                    new.append((param, state))
                step, variance = int(state["step"]) + 1, 0.0
                if settings.noise_correction:
                    # The same running mean as v's, so it follows a clipping norm that adapts.
                    added = 0.0 if noise is None else noise.variance
                    variance = settings.beta2 * state[VARIANCE] + (1 - settings.beta2) * added
                counts.append((state, step, variance))
                if (coefficients := known.get((step, variance))) is None:
                    coefficients = known[step, variance] = settings.coefficients(step, variance)

                held = [param, state["exp_avg"], state["exp_avg_sq"]]
                if MASTER in state:
                    held.append(state[MASTER])
                if type(param) not in _PLAIN and is_dtensor(param):
                    sharded.append(param)
                    held = [local(tensor) for tensor in held]
                batch.add(held, grad, scale, noise, coefficients)
        if sums is not None and len(counts) != len(sums):
            raise SettingError("A private gradient's parameter is not in this optimizer. Add it to a group.")

        batch.run()
        increment_version(sharded)
        self.state.update(new)
        for state, step, variance in counts:
            state["step"] = step
            if VARIANCE in state:
                state[VARIANCE] = variance
