"""Bases in 4, 8 and 16 bits, mixtures of experts, and models that cannot be trained."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import chats, oracle
from support.command import CHAT, FORMS, QUICK, SAID, save, tiny, write
from support.paths import paths

from hushgrad._cli.finetune import frozen, models, run

pytest.importorskip("bitsandbytes")
CAUSAL = "AutoModelForCausalLM"
WIDE = {"hidden_size": 64, "intermediate_size": 64}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}


def stored_in(bits, name, folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, device_map="cpu"
    )
    save(model, folder)


def dequantised(model, plain):
    """`plain`, with the weights that transformers' own method finds in the quantised `model`."""
    plain.load_state_dict(model.dequantize().state_dict())
    return plain


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("4 bits", ""),
        ("8 bits", ""),
        ("bf16", ""),
        ("mixtral", ""),
        pytest.param("fp32", "--bits 4 --recompute", marks=pytest.mark.heavy),
        pytest.param("qwen3_moe", "", marks=pytest.mark.heavy),
    ],
)
def test_the_adapters_clipped_sum_equals_the_loop(hushgrad, runs, monkeypatch, base, options):
    has_experts = base in ("mixtral", "qwen3_moe")
    plain = (
        tiny(base, CAUSAL, **EXPERTS, moe_intermediate_size=8)
        if has_experts
        else tiny("llama", CAUSAL, **WIDE)
    )
    save(copy.deepcopy(plain).bfloat16() if base == "bf16" else plain, "base")
    if "bits" in base:
        stored_in(int(base[0]), "base", "base")
        plain = dequantised(
            transformers.AutoModelForCausalLM.from_pretrained("base", device_map="cpu"), plain
        )
    elif options:
        loading = frozen.loading_options(plain.config, 4, models.HOST)
        plain = dequantised(transformers.AutoModelForCausalLM.from_pretrained("base", **loading), plain)
    config = peft.LoraConfig
    monkeypatch.setattr(peft, "LoraConfig", lambda **given: config(**given, init_lora_weights=False))
    monkeypatch.setattr(run, "FusedAdam", lambda parameters, lr, betas: torch.optim.SGD(parameters, lr))
    start = models.with_lora(plain, 8, "CAUSAL_LM", ())
    if base == "bf16":  # PEFT makes the adapters in the base's precision, and then widens them
        start.load_state_dict({key: weight.bfloat16() for key, weight in start.state_dict().items()})
    write("six.jsonl", [{"text": a} for a, _, _ in SAID[:6]])
    rows = [torch.tensor([[3, *chats.tokenizer().encode(a), 2]]) for a, _, _ in SAID[:6]]

    def loss(model, ids):
        return torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:])

    gradients = oracle.example_gradients(start, loss, rows, lambda one: one[0])
    bound = oracle.splitting_bound(gradients)
    line = f"{CHAT} {QUICK} --model base --data six.jsonl --epsilon inf --batch-size 6 --learning-rate 6"
    assert hushgrad(f"{line} --max-norm {bound} {options}")[0] == 0
    saved = load_file("out/adapter_model.safetensors")
    moved = {
        name: (start.state_dict()[name] - saved[name.replace(".default", "")]).double()
        for name in gradients[0]
    }
    oracle.assert_close(moved, oracle.clipped_sum(gradients, bound), 1e-4)
    assert paths(runs[0]).looped == 0 and paths(runs[0]).independence == "proved"
    held = (
        runs[0]
        .setup.model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj.base_layer")
        .weight
    )
    assert held.element_size() == (4 if has_experts else 2 if base == "bf16" else 1)


def test_a_quantised_layer_keeps_no_weights_for_the_backward_pass(tmp_path):
    save(tiny("llama", CAUSAL, **WIDE), tmp_path)
    layer, kept = models.load(str(tmp_path), CAUSAL, 4).model.layers[0].mlp.up_proj, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), print):
        layer(torch.ones(1, 64, requires_grad=True))
    assert not kept


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_an_adapter_on_a_quantised_base_resumes_is_used_and_is_trained_further(hushgrad, precision):
    save(tiny("llama", CAUSAL, **WIDE).half(), "base")
    line = f"{CHAT} {QUICK} --model base --data text.jsonl --precision {precision}"
    write("test.jsonl", [{"text": f"{a} {b} h h"} for a, b, _ in SAID[:9]])
    out = hushgrad(f"{line} --bits 4 --epsilon 3 --eval-data test.jsonl")[1]
    assert "resumed after step" in hushgrad(f"{line} --bits 4 --epsilon 3")[1]
    assert sum(file.stat().st_size for file in Path("out/checkpoint").rglob("*.distcp")) < 2e5
    scored = hushgrad("evaluate --model out --data test.jsonl")[1]
    assert float(scored.split("loss")[1].split()[0]) == pytest.approx(
        float(out.split("loss")[-1].split()[0]), abs=0.03
    )
    assert hushgrad("generate --model out --output a.jsonl --samples 1 --max-new-tokens 2")[0] == 0
    assert hushgrad(f"{line} --model out --output next")[0] == 0
    assert "quantization_config" not in json.loads(Path("next/config.json").read_bytes())
    assert hushgrad(f"{line} --output unquantised")[0] == 0


@pytest.mark.parametrize("family", ["gpt2", pytest.param("bert", marks=pytest.mark.heavy)])
def test_a_classifier_on_a_quantised_base_is_saved_as_it_was_trained(hushgrad, runs, family):
    save(tiny(family, **WIDE), "base")
    write("labels.jsonl", [FORMS["labels"](*said) for said in SAID[:50]])
    assert hushgrad(f"{CHAT} {QUICK} --model base --data labels.jsonl --bits 4 --epsilon inf")[0] == 0
    ids, saved = (
        torch.tensor([[7, 9, 10]]),
        transformers.AutoModelForSequenceClassification.from_pretrained("out"),
    )
    torch.testing.assert_close(
        saved(ids).logits, runs[0].setup.model(input_ids=ids).logits, atol=1e-2, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--bits 4 --whole-model", "own weights cannot be trained"),
        ("--model gptq", "quantised by gptq"),
        ("--model writing", "cannot be trained privately with these options, and no epsilon was spent"),
        ("--model vit", "of the family vit"),
        ("--model cut --data labels.jsonl", "lacks weights"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_at_once(hushgrad, runs, monkeypatch, options, cause):
    save(tiny("llama", CAUSAL, quantization_config={"quant_method": "gptq", "bits": 4}), "gptq")
    save(tiny("vit"), "vit")
    save(tiny("mistral", CAUSAL, num_key_value_heads=2), "writing")
    save(tiny("bert"), "cut")
    tiny("bert", num_hidden_layers=2).config.save_pretrained("cut")

    def writing(self, x):
        self.weight.data.add_(x.detach().mean())
        return x

    monkeypatch.setattr(transformers.models.mistral.modeling_mistral.MistralRMSNorm, "forward", writing)
    status, out, err = hushgrad(f"{CHAT} --data text.jsonl {options}")
    assert (
        (status, out) == (2, "") and cause in err.splitlines()[-1] and not runs and not Path("out").exists()
    )
