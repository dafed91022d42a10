"""Gives a model its output layer, and the features beneath it. All of it is saved as a stock model of transformers."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from hushgrad._cli.files import folded
from hushgrad._cli.jobs import blocks_of

# Their classifiers read the first token, and each of their layers normalises what attention has added to its input.
_POST_NORM = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
_DROWNING = 256.0  # beside this many times the mean, the first token's own state hardly counts
_SLOPE, _SHIFT = 0.125, 0.25  # tanh, ReLU and GELU are nearly straight about these values


class OutputLayer(nn.Linear):
    """It computes in fp32: bf16 would round a predicted year to a multiple of 8."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features.to(self.weight.dtype), self.weight, self.bias)


def output_layer(model: nn.Module) -> OutputLayer:
    """The layer that `set_outputs` has given the model."""
    return next(layer for layer in model.modules() if isinstance(layer, OutputLayer))


def rows_by_label(config: Any, labels: Sequence[str]) -> dict[str, int]:
    """The row of a trained head that each of `labels` has, if any. Rows without names fit just the labels 0, 1, ..."""
    rows = {folded(name): row for row, name in config.id2label.items()}
    if {f"label_{label}" for label in labels} == rows.keys():
        return {label: int(label) for label in labels}
    return {label: rows[folded(label)] for label in labels if folded(label) in rows}


@torch.no_grad()
def set_outputs(model: Any, names: Sequence[str], problem_type: str | None, kept: dict[str, int]) -> None:
    """Replace the output layer by one with a row for each of `names`: the `kept` row of that name, or zeros."""
    old = model.get_submodule(name := _top_layers(model)[-1])
    new = OutputLayer(old.in_features, len(names), old.bias is not None, old.weight.device)
    for parameter, before in zip(new.parameters(), old.parameters(), strict=True):
        parameter.zero_()
        for label, row in kept.items():
            parameter[names.index(label)] = before[row]
    model.set_submodule(name, new)
    config = model.config
    config.id2label, config.label2id = dict(enumerate(names)), {label: row for row, label in enumerate(names)}
    config.problem_type, model.num_labels = problem_type, len(names)


@torch.no_grad()
def pool(model: Any) -> None:
    """Make a new text classifier's features the mean over the tokens, unless it was trained to pool at the first.

    The dense layers before the output layer, which are random or were trained for another job, pass them through.
    """
    config, device = model.config, output_layer(model).weight.device
    for name in _top_layers(model)[:-1]:
        old = model.get_submodule(name)
        if old.in_features == old.out_features:
            model.set_submodule(
                name, new := nn.Linear(old.in_features, old.in_features, old.bias is not None, device)
            )
            new.weight.copy_(_SLOPE * torch.eye(old.in_features))
            if new.bias is not None:
                new.bias.fill_(_SHIFT)
    if _pools_at_first_token(config.name_or_path):
        return
    if hasattr(config, "classifier_pooling"):
        config.classifier_pooling = model.classifier_pooling = "mean"  # EuroBERT keeps a copy
    elif config.model_type in _POST_NORM and not getattr(config, "is_decoder", False):
        # With no queries or keys, attention is uniform, and so every token is given the mean.
        blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
        blocks.append(block := type(blocks[-1])(config).to(device))
        _, _, value, mixing, *_ = layers = [
            layer for layer in block.modules() if isinstance(layer, nn.Linear)
        ]
        for parameter in nn.ModuleList(layers).parameters():
            parameter.zero_()
        value.weight.copy_(torch.eye(config.hidden_size))
        mixing.weight.copy_(_DROWNING * torch.eye(config.hidden_size))
        config.num_hidden_layers, config.last_layer_pools = len(blocks), True


def pooling_modules(model: Any) -> list[str]:
    """The names of the modules that turn the tokens' states into outputs. Only the fitted head changes them."""
    last = blocks_of(model)[-1] if getattr(model.config, "last_layer_pools", False) else None
    in_last = [name for name, _ in last.named_modules(prefix=_name_of(last, model))] if last else []
    return [*in_last, *_top_layers(model)]


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return next(str(name) for name, other in model.named_modules() if other is module)


def _top_layers(model: Any) -> list[str]:
    """The names of the linear layers that follow the last block: the base model's, and then the head's."""
    in_blocks, names = set(nn.ModuleList(blocks_of(model)).modules()), list[str]()
    in_base = set(model.base_model.modules())
    for name, module in sorted(model.named_modules(), key=lambda named: named[1] not in in_base):
        if module in in_blocks:
            names.clear()
        elif isinstance(module, nn.Linear):
            names.append(name)
    return names


def _pools_at_first_token(name: str) -> bool:
    """Whether sentence-transformers' settings for the model say so."""
    try:
        with open(str(cached_file(name, "1_Pooling/config.json")), "rb") as file:
            settings = dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return False
    return bool(settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls")
