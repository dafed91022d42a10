"""Stock Hugging Face architectures at tiny sizes, each with examples and a per-example loss."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

import hushgrad

VOCABULARY = 40
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": VOCABULARY, "max_position_embeddings": 32, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}


def pad(items):
    tokens = pad_sequence(items, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def causal_loss(model, batch):
    return hushgrad.losses.causal_lm(model(**batch, use_cache=False).logits, labels_of(batch))


def token_loss(model, batch):
    return hushgrad.losses.token_classification(model(**batch).logits, labels_of(batch))


def sequence_loss(model, batch):
    decoder = {"decoder_input_ids": batch["input_ids"], "decoder_attention_mask": batch["attention_mask"]}
    return hushgrad.losses.causal_lm(model(**batch, **decoder, use_cache=False).logits, labels_of(batch))


def class_loss(model, batch):
    return F.cross_entropy(model(**batch).logits, batch["input_ids"][:, 0] % 2, reduction="none")


def image_loss(model, images):
    return F.cross_entropy(model(images).logits, (images[:, 0, 0, 0] > 0).long(), reduction="none")


TASKS = {
    "causal": ("AutoModelForCausalLM", causal_loss),
    "masked": ("AutoModelForMaskedLM", token_loss),
    "sequence": ("AutoModelForSeq2SeqLM", sequence_loss),
    "class": ("AutoModelForSequenceClassification", class_loss),
    "image": ("AutoModelForImageClassification", image_loss),
}


@dataclass
class Architecture:
    kind: str
    task: str
    settings: dict
    tolerance: float = 1e-9  # 1e-6 where the model computes in fp32 inside
    adapt: object = None
    dtype: torch.dtype = torch.float64

    def build(self, dropout=0.0, dtype=None):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.kind, **self.settings)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, dropout)
        model = getattr(transformers, TASKS[self.task][0]).from_config(config)
        return (self.adapt(model) if self.adapt else model).to(dtype or self.dtype).train()

    @property
    def loss_fn(self):
        return TASKS[self.task][1]

    @property
    def collate_fn(self):
        return None if self.task == "image" else pad

    def items(self, dtype=torch.float64, lengths=(5, 3, 4, 2, 5)):
        """The longest is as long as the batch is large, so that shapes alone cannot tell the two apart."""
        generator = torch.Generator().manual_seed(0)
        if self.task == "image":
            return [torch.randn(3, 16, 16, generator=generator).to(dtype) for _ in lengths]
        return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def with_lora(*targets, **options):
    def adapt(model):
        import peft

        config = peft.LoraConfig(r=2, target_modules=list(targets), **options)
        model = peft.get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        return model

    return adapt


def with_group_norm(model):
    return hushgrad.replace_batch_norm(model)


def with_frozen_experts(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." not in name)
    return model


GPT2 = {
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
MIXTRAL = {**EXPERTS, "num_local_experts": 4}
QWEN2_MOE = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
DEEPSEEK = {
    **QWEN2_MOE,
    **{
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 2,
    },
    **{"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
EXPERT_LORA = with_lora("q_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj"])

FAST = {
    "gpt2": Architecture("gpt2", "causal", GPT2),
    "llama": Architecture("llama", "causal", {**DECODER, "tie_word_embeddings": True}, 1e-6),
    "gemma": Architecture("gemma", "causal", DECODER, 1e-6),
    "bert": Architecture("bert", "class", TEXT),
    "distilbert": Architecture("distilbert", "class", {**TEXT, "hidden_dim": 24}),
    "roberta": Architecture("roberta", "masked", TEXT),
    "t5": Architecture("t5", "sequence", T5, 1e-6),
    "vit": Architecture("vit", "image", {**SIZES, "image_size": 16, "patch_size": 8}),
    "resnet": Architecture("resnet", "image", RESNET, adapt=with_group_norm),
    "lora": Architecture("gpt2", "causal", GPT2, adapt=with_lora("c_attn", "c_fc", fan_in_fan_out=True)),
    "lora on embeddings": Architecture("llama", "causal", DECODER, 1e-6, with_lora("embed_tokens", "q_proj")),
    "dora": Architecture("llama", "causal", DECODER, 1e-6, with_lora("v_proj", "up_proj", use_dora=True)),
    "mixtral, experts frozen": Architecture(
        "mixtral", "causal", MIXTRAL, 1e-4, with_frozen_experts, torch.float32
    ),
}
ROUTED = {
    "mixtral": Architecture("mixtral", "causal", MIXTRAL, 1e-4, dtype=torch.float32),
    "qwen2-moe": Architecture("qwen2_moe", "causal", QWEN2_MOE, 1e-4, dtype=torch.float32),
    "qwen3-moe": Architecture("qwen3_moe", "causal", QWEN2_MOE, 1e-4, dtype=torch.float32),
    "olmoe": Architecture("olmoe", "causal", QWEN2_MOE, 1e-4, dtype=torch.float32),
    "gpt-oss": Architecture("gpt_oss", "causal", MIXTRAL, 1e-4, dtype=torch.float32),
    "granite-moe": Architecture("granitemoe", "causal", MIXTRAL, 1e-4, dtype=torch.float32),
    "deepseek-v3": Architecture("deepseek_v3", "causal", DEEPSEEK, 1e-4, dtype=torch.float32),
    "mixtral with lora": Architecture("mixtral", "causal", MIXTRAL, 1e-4, EXPERT_LORA, torch.float32),
    "gpt-oss with lora": Architecture("gpt_oss", "causal", MIXTRAL, 1e-4, EXPERT_LORA, torch.float32),
}
