"""Keeps frozen weights as small as they were stored: in 16 bits, or in bitsandbytes' 8 or 4."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hushgrad._core.errors import SettingError
from hushgrad._core.extras import require
from hushgrad._torch.precision import autocast_input


def loading_options(config: Any, bits: int | None, device: torch.device) -> dict[str, Any]:
    """Keywords for `from_pretrained`, for a model that is stored quantised or is to be quantised to `bits`."""
    stored, model = getattr(config, "quantization_config", None), f"--model {config.name_or_path}"
    if not (stored or bits):
        return {}
    if stored and (method := stored.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise SettingError(
            f"{model} is quantised by {method}, and only bitsandbytes' 4 and 8 bits can be used. Give the model "
            "that it was made from, perhaps with --bits 4."
        )
    if stored and bits not in (None, 4 if stored.get("load_in_4bit") else 8):
        raise SettingError(f"{model} is quantised already, and not to {bits} bits. Leave out --bits.")
    require("bitsandbytes", extra="qlora", purpose="A quantised model")
    if stored:
        return {"device_map": {"": device}}
    wanted = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    )
    return {"device_map": {"": device}, "quantization_config": wanted}


def quantised_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and not layer.weight.is_floating_point()
    }


def unpack_on_use(model: nn.Module) -> None:
    """Make each quantised layer an ordinary product with its dequantised weights.

    bitsandbytes' own product rewrites the weights on a CPU, and in 8 bits it rounds each example by the others' values.
    """
    for layer in quantised_layers(model).values():
        layer.forward = partial(_product, layer, _dequantised)


def set_precision(model: Any, bf16: bool) -> None:
    """Ready the model for passes in fp32, or under bf16 autocast. Whatever trains is held in fp32."""
    head = model.get_output_embeddings()
    for layer in model.modules():
        is_product = type(layer) in (nn.Linear, Conv1D)
        for parameter in filter(Tensor.is_floating_point, layer.parameters(recurse=False)):
            if parameter.requires_grad or (parameter.dim() == 1 and not bf16):
                parameter.data = parameter.data.float()
            elif bf16:
                # Autocast would otherwise round a product's weights again in every pass.
                if is_product or parameter.dtype == torch.float16:
                    parameter.data = parameter.data.bfloat16()
            elif is_product and layer is not head and parameter.dtype != torch.float32:
                layer.forward = partial(_product, layer, _matrix)
            else:
                parameter.data = parameter.data.float()


def widened(model: Any) -> Any:
    """The model with all its weights in fp32, so that adapters can be merged into them without loss."""
    if not (layers := quantised_layers(model)):
        return model.float()
    config = copy.deepcopy(model.config)
    del config.quantization_config
    config.dtype = torch.float32
    plain, state = type(model)(config), model.state_dict()
    for name, layer in layers.items():
        matrix = _dequantised(layer)
        state[f"{name}.weight"] = matrix.T if isinstance(plain.get_submodule(name), Conv1D) else matrix
    plain.load_state_dict({key: state[key] for key in plain.state_dict()})
    if model.can_generate():
        plain.generation_config = model.generation_config
    return plain.eval()


class _UnpackedProduct(torch.autograd.Function):
    """x·Wᵀ for a frozen W. The backward pass unpacks W again, so only one layer's is ever held."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
        return F.linear(x, matrix().to(x.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.matrix = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix().to(gradient.dtype), None


def _product(layer: Any, unpack: Callable[[Any], Tensor], x: Tensor) -> Tensor:
    output: Tensor = _UnpackedProduct.apply(autocast_input(x), partial(unpack, layer))  # type: ignore[no-untyped-call]
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _matrix(layer: Any) -> Tensor:
    matrix: Tensor = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return matrix


def _dequantised(layer: Any) -> Tensor:
    functional = require("bitsandbytes.functional", extra="qlora", purpose="A quantised model")
    weight = layer.weight
    with torch.autocast(weight.device.type, enabled=False):
        matrix: Tensor = (
            functional.dequantize_4bit(weight.data, weight.quant_state)
            if hasattr(weight, "quant_state")
            else functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        )
    return matrix
