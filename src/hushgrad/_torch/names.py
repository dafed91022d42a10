"""The check that this version of torch still has each private name that hushgrad relies on."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from hushgrad._core.errors import HushgradError

# For each module or class, the private members that `private.py` uses.
NAMES = {
    "torch": "_chunk_cat _foreach_add_ _foreach_copy_ _grouped_mm",
    "torch:Tensor": "_backward_hooks _base _make_subclass _post_accumulate_grad_hooks _version",
    "torch._C": (
        "DisableTorchFunction DisableTorchFunctionSubclass TensorBase _DisableTorchDispatch _TorchDispatchModeKey "
        "_autograd._top_saved_tensors_default_hooks _current_graph_task_id _get_dispatch_mode "
        "_get_fp32_precision_getter _has_storage _is_fwd_grad_enabled _is_torch_function_enabled _nn.pad "
        "_set_fp32_precision_setter"
    ),
    "torch.autograd:Variable": "_execution_engine.queue_callback",
    "torch.autograd.graph": "_engine_run_backward",
    "torch.amp:GradScaler": "_check_inf_per_device",
    "torch.nn:Module": "_apply _compiled_call_impl",
    "torch.nn.parallel:DistributedDataParallel": "_get_active_ddp_module",
    "torch:ops.aten.add.Tensor": "_schema",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes is_traceable_wrapper_subclass",
    "torch.utils._pytree": "tree_flatten tree_leaves tree_leaves_with_path tree_map tree_map_only tree_unflatten",
}
DISTRIBUTED_NAMES = {
    "torch.distributed:ProcessGroup": "_device_types _get_backend _get_sequence_number_for_group",
    "torch.distributed.distributed_c10d": "_get_default_timeout",
}
# Those that `compiler.py` uses.
COMPILER_NAMES = {
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo": (
        "maybe_mark_dynamic exc.FailOnRecompileLimitHit config.allow_rnn config.skip_nnmodule_hook_guards "
        "config.specialize_float config.specialize_int config.suppress_errors "
        "config.use_recursive_dict_tags_for_guards config.skip_guards_on_constant_func_defaults"
    ),
    "torch._guards": "detect_fake_mode",
    "torch._higher_order_ops.wrap": "tag_activation_checkpoint",
    "torch._inductor.compile_fx": "compile_fx compile_fx_inner",
    "torch._inductor.config": "cpp_wrapper fallback_random size_asserts triton.cudagraphs",
}
# Those that `vmap.py` uses.
VMAP_NAMES = {
    "torch": "_VF autograd.function._SingleLevelFunction",
    "torch:Tensor": "_make_wrapper_subclass",
    "torch._C": (
        "DispatchKey DispatchKeySet _ExcludeDispatchKeyGuard _FunctionBase _are_functorch_transforms_active "
        "_autograd._get_sequence_nr _dispatch_get_registrations_for_dispatch_key _swap_tensor_impl"
    ),
    "torch._C._functorch": (
        "_add_batch_dim _set_vmap_fallback_warning_enabled _vmap_decrement_nesting _vmap_increment_nesting "
        "get_unwrapped is_batchedtensor maybe_current_level maybe_get_bdim maybe_get_level pop_dynamic_layer_stack "
        "push_dynamic_layer_stack"
    ),
    "torch.utils.checkpoint": "_checkpoint_hook _recomputation_hook",
}
# Those that only an instance has.
INSTANCE_NAMES = {
    "torch.nn:Module": "_buffers _modules _parameters",
    "torch.optim:Optimizer": "_optimizer_step_post_hooks _optimizer_step_pre_hooks",
    "torch.amp:GradScaler": "_per_optimizer_states",
    "torch.nn.parallel:DistributedDataParallel": "_delay_all_reduce_params",
}


def require_names(names: Mapping[str, str] = NAMES) -> None:
    for owner in names:
        try:
            found = pkgutil.resolve_name(owner)
        except (ImportError, AttributeError):
            raise missing(owner) from None
        require_members(found, owner, names)


def require_members(instance: Any, owner: str, names: Mapping[str, str] = INSTANCE_NAMES) -> None:
    """Raise unless `instance` has the members that `names` lists for `owner`."""
    for member in names[owner].split():
        try:
            functools.reduce(getattr, member.split("."), instance)
        except AttributeError:
            raise missing(f"{owner}.{member}") from None


def missing(name: str) -> HushgradError:
    return HushgradError(
        f"hushgrad relies on {name.replace(':', '.')}, which torch {torch.__version__} does not have. Upgrade "
        'hushgrad, or install a torch that it was tested with: pip install "torch>=2.11,<2.14"'
    )
