"""Loading the model, and choosing what of it trains."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D

from hushgrad._cli.finetune.settings import MAX_LENGTH
from hushgrad._core.errors import SettingError
from hushgrad._storage.report import add_runs, runs_in_folder
from hushgrad._torch.randomness import seeded


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or os.path.exists(name)):
        raise SettingError(f"--model {name} is not a folder. Give a model's folder, or its name on the Hub.")
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SettingError(f"--model {name} did not load: {cause}. Check the name or the folder.") from None


def is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").is_file()


def load_tokenizer(name: str, causal: bool) -> Any:
    tokenizer = _pretrained(transformers.AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise SettingError(f"--model {name} has no tokenizer's files. Save the tokenizer in that folder too.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if tokenizer.pad_token is None or (causal and tokenizer.eos_token is None):
        raise SettingError(
            f"--model {name} has no token that ends a text. Give a causal language model, such as GPT-2 or Llama; "
            "or, for a classifier, an encoder such as BERT and a file with a label column."
        )
    return tokenizer


def limit_of(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    return int(
        min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None) or 1 << 30)
    )


def longest(model: Any, tokenizer: Any, wanted: int | None) -> int:
    limit = limit_of(model, tokenizer)
    if wanted and not 4 <= wanted <= limit:
        raise SettingError(f"--max-length is {wanted}. Give from 4 to {limit}, which is the model's limit.")
    return wanted or min(MAX_LENGTH, limit)


def load_language_model(name: str, **options: Any) -> Any:
    """Load a causal language model. An adapter is merged into its base."""
    if is_adapter(name):
        base = load_language_model(_pretrained(peft.PeftConfig, name).base_model_name_or_path, **options)
        merged = peft.PeftModel.from_pretrained(base, name).merge_and_unload().requires_grad_()
        add_runs(merged.config, runs_in_folder(name))
        return merged
    model, found = _pretrained(transformers.AutoModelForCausalLM, name, output_loading_info=True, **options)
    if found["missing_keys"] or _looks_ahead(model):
        raise SettingError(
            f"--model {name} is not a causal language model. Give one, such as GPT-2 or Llama; or, to train a "
            "classifier, give a file with a label column."
        )
    return model


@torch.no_grad()
def _looks_ahead(model: Any) -> bool:
    first, second = (model(input_ids=torch.tensor([[3, last]])).logits[0, 0] for last in (4, 5))
    return bool((first - second).norm() > 1e-3 * first.norm())


def build(name: str, tokenizer: Any, labels: Sequence[str], rank: int | None, eager: bool = False) -> Any:
    """The same model at every call, in fp32 on the CPU: a classifier if there are labels, with LoRA of any `rank`.

    It stays in evaluation mode, since the noise does dropout's job.
    """
    options: dict[str, Any] = {"dtype": torch.float32} | ({"attn_implementation": "eager"} if eager else {})
    with seeded(0, torch.device("cpu")):
        model, new = (
            _classifier(name, tokenizer, labels, options)
            if labels
            else (load_language_model(name, **options), [])
        )
        if rank is None:
            # The noise on all of a table's rows outweighs what the few that a batch holds can learn.
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.requires_grad_(False)
            return model.eval()
        config = peft.LoraConfig(
            task_type="SEQ_CLS" if labels else "CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            modules_to_save=new or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        return peft.get_peft_model(model, config).eval()


def _classifier(
    name: str, tokenizer: Any, labels: Sequence[str], options: dict[str, Any]
) -> tuple[Any, list[str]]:
    """The classifier, and the names of the modules that are new and so must train."""
    if is_adapter(name):
        raise SettingError(
            f"--model {name} is an adapter. For a classifier, give a whole model, such as its base."
        )
    model, found = _pretrained(
        transformers.AutoModelForSequenceClassification,
        name,
        id2label=dict(enumerate(labels)),
        label2id={label: number for number, label in enumerate(labels)},
        problem_type="single_label_classification",
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    # PEFT trains a head by one of these two names anyway.
    new = {key.rpartition(".")[0] for key in found["missing_keys"]}
    return model, sorted(module for module in new if module.partition(".")[0] not in ("classifier", "score"))


def narrow_frozen(model: Any) -> None:
    """Store the frozen matrices in bf16, which autocast would otherwise round again in every pass."""
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            for parameter in module.parameters():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.bfloat16()
