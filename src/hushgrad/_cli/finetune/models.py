"""Loading the model, and choosing what of it trains."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import cached_file

from hushgrad._cli.finetune import frozen, output
from hushgrad._cli.finetune.settings import MAX_LENGTH
from hushgrad._cli.jobs import blocks_of, has_bf16
from hushgrad._core.errors import SettingError
from hushgrad._storage.report import add_runs, runs_in_folder
from hushgrad._torch.randomness import seeded

CAUSAL = "AutoModelForCausalLM"
HOST = torch.device("cpu")
_LANGUAGE = (CAUSAL, "AutoModelForSeq2SeqLM")
_NOT_CAUSAL = (
    "--model {} is not a causal language model. Give one, such as GPT-2 or Llama; or, to train a classifier, give a "
    "file with a label column."
)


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


def _base_of(adapter: str) -> str:
    return str(_pretrained(peft.PeftConfig, adapter).base_model_name_or_path)


def load_config(name: str) -> Any:
    return _pretrained(transformers.AutoConfig, _base_of(name) if is_adapter(name) else name)


def hash_of_files(name: str) -> str:
    """A hash of the stored weights, and of an adapter's base. Unlike the loaded ones, they are alike on any machine."""
    digest = hashlib.sha256(hash_of_files(_base_of(name)).encode() if is_adapter(name) else b"")
    folder = Path(name) if os.path.isdir(name) else Path(str(cached_file(name, "config.json"))).parent
    for path in sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin")):
        with path.open("rb") as file:
            while piece := file.read(1 << 24):
                digest.update(piece)
    return digest.hexdigest()[:16]


def has_head(config: Any, auto_model: str) -> bool:
    """Whether the model was saved with a head of the kind that `auto_model` loads."""
    return any(name.endswith(auto_model.removeprefix("AutoModel")) for name in config.architectures or ())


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


def load_preprocessor(name: str, auto_model: str) -> Any:
    """The tokenizer, or the image processor."""
    if auto_model == "AutoModelForImageClassification":
        return _pretrained(transformers.AutoImageProcessor, name)
    return load_tokenizer(name, auto_model == CAUSAL)


def limit_of(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    limits = (
        getattr(tokenizer, "model_max_length", None),
        getattr(model.config, "max_position_embeddings", None),
    )
    return int(min(limit if limit and limit > 0 else 1 << 30 for limit in limits))


def longest(model: Any, tokenizer: Any, wanted: int | None) -> int:
    limit = limit_of(model, tokenizer)
    if wanted and not 4 <= wanted <= limit:
        raise SettingError(f"--max-length is {wanted}. Give from 4 to {limit}, which is the model's limit.")
    return wanted or min(MAX_LENGTH, limit)


def load(
    name: str, auto_model: str, bits: int | None = None, device: torch.device = HOST, **options: Any
) -> Any:
    """The same model at every call, in the precision in which it was stored. An adapter is merged into its base.

    A quantised model is on `device`, and any other on the host. It stays in evaluation mode, since the noise does
    dropout's job.
    """
    if is_adapter(name):
        if auto_model not in _LANGUAGE or bits:
            raise SettingError(
                f"--model {name} is an adapter. For a classifier, or with --bits, give a whole model, such as its base."
            )
        base = frozen.widened(load(_base_of(name), auto_model, _bits_under(name), **options))
        merged = peft.PeftModel.from_pretrained(base, name).merge_and_unload().requires_grad_()
        add_runs(merged.config, runs_in_folder(name))
        return merged
    options |= frozen.loading_options(config := load_config(name), bits, device)
    if getattr(config, "last_layer_pools", False) and not has_head(config, auto_model):
        # That layer gives every token the same state, and is a part of a classifier's head.
        options |= {"num_hidden_layers": config.num_hidden_layers - 1, "last_layer_pools": False}
    with seeded(0, HOST):
        model, found = _pretrained(
            getattr(transformers, auto_model), name, output_loading_info=True, **options
        )
    frozen.unpack_on_use(model)
    if auto_model == CAUSAL and (found["missing_keys"] or _looks_ahead(model)):
        raise SettingError(_NOT_CAUSAL.format(name))
    in_blocks = set(nn.ModuleList(blocks_of(model)).parameters())
    parameters = dict(model.named_parameters())
    if absent := sorted(key for key in found["missing_keys"] if parameters.get(key) in in_blocks):
        raise SettingError(
            f"--model {name} lacks weights, such as {absent[0]}. Give a whole pretrained model."
        )
    model.new_modules = sorted({key.rpartition(".")[0] for key in found["missing_keys"]})
    return model


def for_inference(name: str, auto_model: str, device: torch.device) -> Any:
    """A saved model on `device`, as it was trained: an adapter on a quantised base is not merged."""
    bits = _bits_under(name)
    if is_adapter(name) and frozen.loading_options(load_config(name), bits, device):
        model = peft.PeftModel.from_pretrained(load(_base_of(name), auto_model, bits, device), name)
    else:
        model = load(name, auto_model, device=device)
    if (
        device.type == "cuda"
        and has_bf16(device)
        and auto_model in _LANGUAGE
        and bears_bf16(model, auto_model)
    ):
        return nn.Module.to(model, device, torch.bfloat16)
    frozen.set_precision(model.requires_grad_(False), bf16=False)
    return nn.Module.to(model, device)


@torch.no_grad()
def bears_bf16(model: Any, auto_model: str) -> bool:
    """Whether rounding its logits to bf16 leaves its predictions much as they are. Pythia's lie near 1,000."""
    if auto_model != CAUSAL:
        return True
    logits = model(input_ids=torch.tensor([[3, 4, 5] * 2], device=model.device)).logits.float()
    # Those of a model that is stored in bf16 are rounded already, so errors of that size are added instead.
    spacing = torch.finfo(torch.bfloat16).eps * 2.0 ** (logits.frexp().exponent - 1)
    errors = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits) - 0.5
    moved = (logits.softmax(-1) - (logits + spacing * errors).softmax(-1)).abs().sum(-1) / 2
    return bool(moved.mean() < 0.1)


def _bits_under(name: str) -> int | None:
    """The bits to which the base was quantised when the adapter in this folder was trained."""
    return (output.folder_at(Path(name)).stored() or {}).get("bits")


@torch.no_grad()
def _looks_ahead(model: Any) -> bool:
    first, second = (
        model(input_ids=torch.tensor([[3, last]], device=model.device)).logits[0, 0].float()
        for last in (4, 5)
    )
    # Experts take their tokens in groups, and so in 16 bits the second token can change how the first is rounded.
    return bool((first - second).norm() > max(1e-3, 4 * torch.finfo(model.dtype).eps) * first.norm())


def lora_targets(model: Any, fixed: Collection[str]) -> list[str]:
    """The names of the linear layers, apart from the head's and those in `fixed`."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not model.get_output_embeddings()
        and name not in fixed
        and not _is_in_head(name)
    ]


def _is_in_head(name: str) -> bool:
    """Whether PEFT takes the module for a part of a classifier's head, and so trains it whole."""
    return name.partition(".")[0] in ("classifier", "score")


def with_lora(model: Any, rank: int, peft_type: str | None, fixed: Collection[str]) -> Any:
    """The model with adapters on its linear layers and its experts, but not their routers.

    A new head trains too, unless it is among the modules that are named as `fixed`.
    """
    new = [name for name in getattr(model, "new_modules", ()) if not _is_in_head(name)]
    experts = [name for name, weight in model.named_parameters() if weight.dim() == 3 and ".experts." in name]
    config = peft.LoraConfig(
        task_type=None if fixed else peft_type,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=lora_targets(model, fixed),
        target_parameters=experts or None,
        modules_to_save=None if fixed else new or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    with seeded(0, HOST):
        return peft.get_peft_model(model, config).eval()


def freeze_for_whole_model(model: Any, fixed: Collection[str]) -> None:
    for name, module in model.named_modules():
        # The noise on all of a table's rows outweighs what the few that a batch holds can learn.
        if isinstance(module, nn.Embedding) or name in fixed:
            module.requires_grad_(False)
