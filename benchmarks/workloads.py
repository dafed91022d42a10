"""The benchmark's models and data: fp32, random weights and inputs, no dropout.

Each builder takes `tiny`, which gives the same operations at a size that only warms up the code.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hushgrad import losses


class Task(NamedTuple):
    model: nn.Module
    inputs: torch.Tensor  # [batch, ...]
    labels: torch.Tensor  # [batch] or [batch, tokens]


def class_loss(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def plain_logits(model, inputs, labels):
    return model(inputs)


def hf_logits(model, inputs, labels, **positions):
    return model(inputs, **positions).logits


def seq2seq_logits(model, inputs, labels):
    return model(inputs, decoder_input_ids=F.pad(labels[:, :-1], (1, 0))).logits


class Workload(NamedTuple):
    summary: str
    build: Callable[[bool], Task]
    logits: Callable[..., torch.Tensor] = plain_logits
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = class_loss
    # What Opacus needs: position ids with a batch axis, and for its ghost mode a head of its own.
    needs_positions: bool = False
    tied: bool = False
    # Whether hushgrad takes the loss without logits, as its Hugging Face trainer and its command do.
    fuses_head: bool = False


def mlp(tiny):
    batch, width = (4, 16) if tiny else (256, 2048)
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    return Task(nn.Sequential(*layers), torch.randn(batch, 784), torch.randint(10, (batch,)))


def cnn(tiny):
    batch = 4 if tiny else 512
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )
    return Task(model, torch.randn(batch, 1, 28, 28), torch.randint(10, (batch,)))


def bert(tiny):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    size = {"vocab_size": 64, "dim": 24, "hidden_dim": 32, "n_layers": 1} if tiny else {}
    config = DistilBertConfig(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0, **size)
    ids = torch.randint(1, config.vocab_size, (4, 6) if tiny else (16, 64))
    return Task(DistilBertForSequenceClassification(config), ids, torch.randint(2, (len(ids),)))


def gpt2(tiny):
    from transformers import GPT2Config, GPT2LMHeadModel

    size = {"vocab_size": 64, "n_embd": 24, "n_layer": 1} if tiny else {"n_layer": 6}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **no_dropout, **size)
    ids = torch.randint(config.vocab_size, (4, 6) if tiny else (8, 128))
    return Task(GPT2LMHeadModel(config), ids, ids)


def lora(tiny):
    from peft import LoraConfig, get_peft_model

    model, ids, _ = gpt2(tiny)
    config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return Task(get_peft_model(model, config), ids[:4], ids[:4])


def llama_long(tiny):
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, width, hidden, vocabulary = (1, 16, 32, 64) if tiny else (4, 256, 704, 4096)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        vocab_size=vocabulary,
        num_attention_heads=4,
        use_cache=False,
    )
    ids = torch.randint(vocabulary, (4, 24 if tiny else 1024))
    return Task(LlamaForCausalLM(config), ids, ids)


def experts(tiny):
    from transformers import MixtralConfig, MixtralForCausalLM

    layers, width, hidden, vocabulary = (1, 16, 32, 64) if tiny else (2, 512, 1792, 2048)
    config = MixtralConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        vocab_size=vocabulary,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
    )
    ids = torch.randint(vocabulary, (4, 6) if tiny else (8, 256))
    return Task(MixtralForCausalLM(config), ids, ids)


def experts_lora(tiny):
    from peft import LoraConfig, get_peft_model

    model, ids, _ = experts(tiny)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    return Task(get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=stacks)), ids, ids)


def vocabulary(tiny, tokens=1024):
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, width, hidden, words = (1, 16, 32, 64) if tiny else (2, 256, 704, 100_000)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        vocab_size=words,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    ids = torch.randint(words, (2, 24 if tiny else tokens))
    return Task(LlamaForCausalLM(config), ids, ids)


def vit(tiny):
    from transformers import ViTConfig, ViTForImageClassification

    batch, side, layers, width = (4, 32, 1, 12) if tiny else (8, 224, 8, 384)
    config = ViTConfig(
        image_size=side,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=6,
        num_labels=10,
    )
    images = torch.randn(batch, 3, side, side)
    return Task(ViTForImageClassification(config), images, torch.randint(10, (batch,)))


def t5(tiny):
    from transformers import T5Config, T5ForConditionalGeneration

    size = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1} if tiny else {}
    config = T5Config(dropout_rate=0.0, use_cache=False, **size)
    batch, source, target = (4, 6, 5) if tiny else (8, 64, 32)
    ids, labels = (torch.randint(config.vocab_size, (batch, length)) for length in (source, target))
    return Task(T5ForConditionalGeneration(config), ids, labels)


class Recommender(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 32) for _ in range(8))
        self.head = nn.Sequential(
            nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 2)
        )

    def forward(self, ids):
        """`ids` is [batch, tables, ids per table]."""
        by_table = zip(self.tables, ids.transpose(0, 1).contiguous(), strict=True)
        return self.head(torch.cat([table(rows).sum(1) for table, rows in by_table], 1))


def rec(tiny):
    batch, rows = (6, 50) if tiny else (1024, 250_000)
    return Task(Recommender(rows), torch.randint(rows, (batch, 8, 4)), torch.randint(2, (batch,)))


WORKLOADS = {
    "mlp": Workload("784-2048-2048-10, B=256", mlp),
    "cnn": Workload("tanh network on 28×28, B=512", cnn),
    "bert": Workload("DistilBERT classifier, B=16, T=64", bert, hf_logits, needs_positions=True),
    "gpt2": Workload(
        "6 layers of GPT-2, tied, B=8, T=128",
        gpt2,
        hf_logits,
        losses.causal_lm,
        needs_positions=True,
        tied=True,
    ),
    "llama-long": Workload(
        "Llama, 4 layers of width 256, B=4, T=1024", llama_long, hf_logits, losses.causal_lm
    ),
    "rec": Workload("8 tables of 250,000×32, 4 ids each, MLP 256-512-256-2, B=1024", rec),
    "vit": Workload("ViT, 8 layers of width 384, 224×224, B=8", vit, hf_logits),
    "t5": Workload(
        "T5-small, tied, B=8, 64 tokens to 32", t5, seq2seq_logits, losses.token_classification, tied=True
    ),
    "lora": Workload("rank-8 LoRA on 6 layers of GPT-2, B=4, T=128", lora, hf_logits, losses.causal_lm),
    "experts": Workload(
        "Mixtral, 2 layers of width 512, 2 of 8 experts, B=8, T=256", experts, hf_logits, losses.causal_lm
    ),
    "experts-lora": Workload("rank-8 LoRA on those experts", experts_lora, hf_logits, losses.causal_lm),
    "vocabulary": Workload(
        "Llama, 2 layers of width 256, 100,000 words, tied, B=2, T=1024",
        vocabulary,
        hf_logits,
        losses.causal_lm,
        tied=True,
        fuses_head=True,
    ),
}
