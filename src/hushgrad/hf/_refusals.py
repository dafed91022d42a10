"""The settings of `transformers.Trainer` that would break the guarantee, or that its step cannot honour."""

import os
from collections.abc import Iterator
from typing import Any

import transformers

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.clipping import Clipping, FixedClipping
from hushgrad._torch.shards import is_dtensor

_POISSON = "ε holds only for the Poisson batches that the trainer draws in secret. Leave it out"
_OTHER_ENGINE = (
    "It would reduce gradients by itself. Use DDP under torchrun, or fully_shard with hushgrad.PrivateTrainer"
)
# Each argument is refused unless it is None, False, empty, or the value beside it.
_ARGUMENTS: dict[str, tuple[str | None, str]] = {
    "train_sampling_strategy": ("random", _POISSON),
    "sortish_sampler": (None, _POISSON),
    "auto_find_batch_size": (
        None,
        "It would start again with another batch size, depending on the data. Lower per_device_train_batch_size "
        "and raise gradient_accumulation_steps",
    ),
    "fp16": (None, "Loss scaling skips steps depending on gradients that have no noise. Use bf16"),
    "neftune_noise_alpha": (
        None,
        "Its noise follows the batch's padded length, so one example changes the others' gradients. Leave it out",
    ),
    "include_num_input_tokens_seen": ("no", "The count has no noise, and would be saved. Leave it out"),
    "debug": (None, "It prints values that have no noise, and stops depending on them. Leave it out"),
    "use_liger_kernel": (None, "Its fused loss is one number for the whole batch. Leave it out"),
    "deepspeed": (None, _OTHER_ENGINE),
    "fsdp": (None, _OTHER_ENGINE),
    "parallelism_config": (None, _OTHER_ENGINE),
    "save_on_each_node": (None, "All processes write one checkpoint together. Give a shared output_dir"),
}
_NEVER_CALLED = (
    "training_step",
    "get_train_dataloader",
    "_get_train_sampler",
    "get_batch_samples",
    "_prepare_inputs",
    "_prepare_input",
)
# These are read once, when training begins.
_PLANNED = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps"),
    *("max_grad_norm", "learning_rate"),
)
_PER_EXAMPLE = "Give loss_fn=, which takes the model and a batch, and returns one loss for each example"


def check_arguments(args: Any) -> None:
    for name, reason in _refused_arguments(args):
        value = getattr(args, name)
        raise SettingError(f"TrainingArguments has {name}={getattr(value, 'value', value)!r}. {reason}.")


def planned(args: Any) -> dict[str, object]:
    return {name: getattr(args, name) for name in _PLANNED}


def check_unchanged(args: Any, before: dict[str, object]) -> None:
    for name, value in planned(args).items():
        if value != before[name]:
            raise SettingError(
                f"TrainingArguments has {name}={value!r}, but this run began with {before[name]!r}. Set it back, "
                "or build a new trainer: give it this one's report() as earlier=."
            )


def _refused_arguments(args: Any) -> Iterator[tuple[str, str]]:
    for name, (allowed, reason) in _ARGUMENTS.items():
        if getattr(args, name, None) and getattr(args, name) != allowed:
            yield name, reason
    if args.data_seed is not None:
        yield "data_seed", _POISSON
    if not args.skip_memory_metrics:
        yield "skip_memory_metrics", "Peak memory follows the batches, and would be saved. Leave it at True"
    if args.optim in ("lomo", "adalomo") or args.optim.endswith("_layerwise"):
        yield "optim", "It updates during the backward pass, before clipping and noise. Choose another"
    if args.accelerator_config.split_batches:
        yield "accelerator_config", "split_batches changes what the batch size means. Leave it out"
    if args.enable_jit_checkpoint and args.world_size > 1:
        yield "enable_jit_checkpoint", "The processes would save at different steps. Use save_steps"
    if args.n_gpu > 1:
        yield "n_gpu", "That means nn.DataParallel. Start one process for each GPU, with torchrun"
    if args.world_size == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        yield "use_cpu", "Each process would train alone, and their ε values add up. On CPUs, set it to True"


def check_trainer(trainer: Any, has_loss_fn: bool) -> None:
    """Refuse the settings and overrides that show only once the trainer is built."""
    check_arguments(trainer.args)
    for cause in _refused_parts(trainer, has_loss_fn):
        raise SettingError(f"{cause}.")


def _refused_parts(trainer: Any, has_loss_fn: bool) -> Iterator[str]:
    base = next(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("hushgrad."))

    def replaces(name: str) -> bool:
        return name in vars(trainer) or getattr(type(trainer), name, None) is not getattr(base, name, None)

    if trainer.model_init is not None:
        yield "model_init starts a new run at each call, and each spends its own ε. Give model="
    for name in filter(replaces, _NEVER_CALLED):
        yield f"{name} is overridden, but the private step never calls it. Remove it. {_PER_EXAMPLE}"
    if not has_loss_fn and trainer.compute_loss_func is not None:
        yield f"compute_loss_func gives one loss for the whole batch. {_PER_EXAMPLE}"
    if not has_loss_fn:
        for name in filter(replaces, ("compute_loss", "_compute_loss")):
            yield f"{name} is overridden, and gives one loss for the whole batch. {_PER_EXAMPLE}"
    if has_loss_fn and trainer.args.label_smoothing_factor:
        yield "label_smoothing_factor does not reach loss_fn. Smooth the labels there, and leave it out"

    # `accelerate launch` sets these through the environment.
    engine, precision = trainer.accelerator.distributed_type.value, trainer.accelerator.mixed_precision
    if engine != "NO" and not engine.startswith("MULTI_"):
        yield f"Accelerate is set up for {engine}. {_OTHER_ENGINE}"
    if precision not in ("no", "bf16"):
        yield f"Accelerate has mixed_precision={precision!r}, which scales by values without noise. Use bf16"
    if trainer.is_model_parallel or any(map(is_dtensor, trainer.model.parameters())):
        yield "The model is spread over devices. Load it whole, or use fully_shard with hushgrad.PrivateTrainer"

    if isinstance(trainer.data_collator, transformers.DataCollatorWithFlattening):
        yield "DataCollatorWithFlattening joins the examples into one sequence. Use a collator that pads"
    if getattr(trainer.data_collator, "seed", None) is not None:
        yield "data_collator has a seed, so one example would shift the others' masks in a known way. Leave it out"


def clipping_for(args: Any, clipping: Clipping | None) -> Clipping:
    """The rule that was given, or else one that clips each example's gradient to `max_grad_norm`."""
    if clipping is None:
        return FixedClipping(check_number("max_grad_norm, each example's clipping norm,", args.max_grad_norm))
    if args.max_grad_norm not in (None, 0, 1):
        raise SettingError(
            f"Both clipping= and max_grad_norm={args.max_grad_norm} set the clipping norm. Leave one of them out."
        )
    return clipping
