"""The names and arguments of Opacus that are left out on purpose, each with the reason and what to use."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

from hushgrad._core.errors import SettingError

BY_HAND = (
    "Parts that are put together by hand cannot know that each step has one fresh Poisson sample and is charged, so "
    "no ε would hold. Call PrivacyEngine.make_private, whose arguments choose the clipping and the mode."
)
TENSOR_PARALLEL = (
    "With tensor parallelism no process holds an example's whole gradient, and hushgrad cannot bound its norm. Shard "
    "the model with FSDP2Wrapper, and call PrivacyEngine.make_private."
)
NO_GRAD_SAMPLE = (
    "hushgrad neither hands out nor takes in single examples' gradients: it could not prove that each holds one "
    "example alone. Call PrivacyEngine.make_private and loss.backward(). hushgrad.verify checks the gradients, and "
    "hushgrad.register_rule adds an operation to the fast path."
)
_ACCOUNTING = (
    "Only upper bounds on ε are reported, and only from dp-accounting. Use PRVAccountant or RDPAccountant, and assign "
    "to its history."
)
_LOADING = (
    "The loader that make_private returns draws its samples with a secret key, and fills and splits them itself. Use "
    "DPDataLoader or BatchMemoryManager, and noise_generator= for a run that repeats."
)
_LAYERS = "torch's own layers train as they are. Use those, such as nn.LSTMCell."
_VALIDATING = (
    "The built-in checks cannot be called one by one. Use ModuleValidator.validate and ModuleValidator.fix."
)
_SCHEDULING = "Each schedule is checked and charged. For one of your own, use LambdaNoise or LambdaGradClip."
_SHARDING = (
    "The private step does all the reducing itself, after it has clipped. Call PrivacyEngine.make_private."
)

_ADAPTIVE_LOSSES = {BY_HAND: "DPLossFastGradientAdaptiveClipping DPTensorFastGradientAdaptiveClipping"}
# By the module that answers for them.
NAMES = {
    "": {BY_HAND: "GradSampleModuleFastGradientClipping"},
    "accountants": {
        _ACCOUNTING: """GaussianAccountant register_accountant compute_mu_uniform compute_mu_poisson delta_eps_mu
            eps_from_mu compute_eps_uniform compute_eps_poisson compute_rdp get_privacy_spent Domain DiscretePRV
            compute_safe_domain_size PoissonSubsampledGaussianPRV TruncatedPrivacyRandomVariable discretize
            compose_heterogeneous"""
    },
    "data_loader": {
        _LOADING: "CollateFnWithEmpty wrap_collate_with_empty shape_safe dtype_safe switch_generator"
    },
    "distributed": {_SHARDING: "average_gradients"},
    "grad_sample": {
        BY_HAND: """AbstractGradSampleHooks AbstractGradSampleModule GradSampleModuleExpandedWeights
            GradSampleHooksFastGradientClipping GradSampleModuleFastGradientClipping prepare_module wrap_model
            GradSampleHooksFastGradientClippingFSDP GradSampleModuleFastGradientClippingFSDP get_gsm_class
            get_hooks_class""",
        TENSOR_PARALLEL: "GradSampleHooksFastGradientClippingTP GradSampleModuleFastGradientClippingTP",
        NO_GRAD_SAMPLE: """GradSampleHooksNoOp GradSampleModuleNoOp make_functional prepare_layer create_norm_sample
            ft_compute_per_sample_gradient create_or_accumulate_grad_sample promote_current_grad_sample
            compute_conv_grad_sample convolution2d_backward_as_a_convolution compute_embedding_grad_sample
            compute_embeddingbag_gradsampler compute_embedding_norm_sample compute_group_norm_grad_sample
            compute_instance_norm_grad_sample compute_layer_norm_grad_sample compute_linear_grad_sample
            compute_linear_norm_sample compute_rms_norm_grad_sample compute_rnn_linear_grad_sample
            compute_sequence_bias_grad_sample""",
    },
    "layers": {
        _LAYERS: """SequenceBias RenameParamsMixin filter_out_old_keys apply_permutation RNNLinear DPRNNBase
            DPRNNCellBase DPRNNCell DPGRUCell DPLSTMCell"""
    },
    "optimizers": {
        BY_HAND: """AdaClipDPOptimizer DPOptimizerFastGradientClipping DPPerLayerOptimizer DistributedDPOptimizer
            DistributedDPOptimizerFastGradientClipping DistributedPerLayerOptimizer FSDPOptimizerFastGradientClipping
            SimpleDistributedPerLayerOptimizer get_optimizer_class params _check_processed_flag _mark_as_processed
            _generate_noise _clip_and_accumulate_parameter"""
    },
    "schedulers": {_SCHEDULING: "_NoiseScheduler _GradClipScheduler"},
    "utils": {
        BY_HAND: "DPLossFastGradientClipping DPTensorFastGradientClipping",
        _LAYERS: "compute_seq_lengths _gen_packed_data",
        NO_GRAD_SAMPLE: """calc_sample_norms calc_sample_norms_one_layer sum_over_all_but_batch_and_last_n unfold2d
            unfold3d filter_dilated_rows clone_module is_batch_empty ModelWithLoss compute_microbatch_grad_sample
            compute_opacus_grad_sample check_torch_version_for_ew_sample get_grad_sample_modes unpack_packedsequences
            check_per_sample_gradients_are_correct compute_microbatch_grad_sample_tensor_or_seq
            compute_grad_samples_microbatch_and_opacus""",
    },
    "utils.adaptive_clipping": _ADAPTIVE_LOSSES,
    "utils.adaptive_clipping.adaptive_clipping_utils": _ADAPTIVE_LOSSES,
    "utils.batch_memory_manager": {_LOADING: "BatchSplittingSampler"},
    "utils.fsdp_utils": {_SHARDING: "has_params iterate_submodules"},
    "validators": {_VALIDATING: "fix validate"},
}
# Of the module and the optimizer that `make_private` returns.
ATTRIBUTES = {
    **dict.fromkeys(("grad_samples", "del_grad_sample", "set_grad_sample_to_none"), NO_GRAD_SAMPLE),
    **dict.fromkeys(("pre_step", "clip_and_accumulate", "add_noise", "scale_grad", "add_hooks"), BY_HAND),
    **dict.fromkeys(("forbid_grad_accumulation", "allow_grad_accumulation", "generator"), _LOADING),
}
_PRECISION = "hushgrad chooses the precision itself: ε is an upper bound, and a target is met within 1%."
_ARGUMENTS = {
    **dict.fromkeys(("epsilon_tolerance", "eps_error", "delta_error"), _PRECISION),
    "alphas": "The noise is calibrated over a fixed set of orders; get_privacy_spent takes your own.",
    "force_functorch": "Every layer's gradient is derived in one way.",
}


def refuse_arguments(names: Iterable[str]) -> None:
    for name in names:
        reason = _ARGUMENTS.get(name, "Nothing here would read it.")
        raise SettingError(f"The argument {name} is not supported. {reason} Leave it out.")


@cache
def placeholder(name: str, reason: str) -> type:
    """It can be imported and subclassed, since a program may never come to use it. A call is refused."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise SettingError(f"{name} is left out of hushgrad.opacus. {reason}")

    return type(name, (), {"__new__": refuse, "__doc__": f"Left out. {reason}"})
