"""Small models, datasets and trainers for the tests of hushgrad.hf."""

import random

import peft
import torch
import transformers
from tokenizers import Tokenizer, models

from hushgrad import hf

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghijklm"]
SIZE = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON = {"vocab_size": len(WORDS), "pad_token_id": 0}


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]", **options
    )


def bert(head=transformers.BertForSequenceClassification, dropout=0.0, **options):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    torch.manual_seed(0)
    return head(transformers.BertConfig(**SIZE, **COMMON, **rates, initializer_range=0.3, **options))


def gpt2():
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, **COMMON, **rates)
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZE, **COMMON, initializer_range=0.3))


def t5():
    size = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**size, **COMMON, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model, task):
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False))


def rows(label=lambda rng, ids: rng.randrange(2), count=8, seed=0):
    """Texts of unequal length, with a column that the model does not take."""
    rng = random.Random(seed)
    texts = [rng.choices(range(3, len(WORDS)), k=3 + index % 4) for index in range(count)]
    labels = [{"labels": label(rng, ids)} if label else {} for ids in texts]
    return [
        {"input_ids": ids, "note": "text", **labelled} for ids, labelled in zip(texts, labels, strict=True)
    ]


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 0.05,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(str(folder), **usual | settings)


def trainer(folder, model=None, settings=None, kind=hf.Trainer, **options):
    usual = {
        "train_dataset": rows(),
        "processing_class": tokenizer(),
        "noise_multiplier": 2.0,
        "noise_seed": 7,
    }
    return kind(model or bert(), arguments(folder, **settings or {}), **usual | options)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_training_stop = control.should_save = True
