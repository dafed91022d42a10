"""The step against a float64 loop over each example's built-in loss, and against PrivateTrainer."""

import contextlib
import copy
import json

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_front import tiny
from support import oracle
from support.paths import fused_heads, paths

import hushgrad
from hushgrad import hf
from hushgrad._per_example.lockstep.recompute import Recomputation
from hushgrad._training.language_models import TokenLosses

TOKENIZER = tiny.tokenizer()
PADDING = transformers.DataCollatorWithPadding(TOKENIZER)
CAUSAL = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
TAGS = transformers.DataCollatorForTokenClassification(TOKENIZER)
PAIRS = transformers.DataCollatorForSeq2Seq(TOKENIZER)


def tags(rng, ids):
    return [rng.randrange(2), *rng.choices([0, 1, -100], k=len(ids) - 1)]


def answer(rng, ids):
    return rng.choices(ids, k=rng.randint(2, 5))


def wide_targets(items):
    """torch 2.11 cannot differentiate a float64 model's squared error against float32 targets."""
    return oracle.in_float64(dict(PADDING(items)))


def built_in(model, batch):
    return model(**batch).loss


def assert_exact(folder, model, items, collate, *, loss=built_in, settings=None, tolerance=2e-6, **options):
    """One noiseless step of SGD on the whole dataset. The models' own losses are computed in fp32."""
    model, plain = model.double(), [{k: v for k, v in item.items() if k != "note"} for item in items]
    gradients = oracle.example_gradients(model.train(), loss, plain, lambda one: dict(collate(one)))
    bound = oracle.splitting_bound(gradients)
    before = tiny.weights(model)
    whole = {"per_device_train_batch_size": 4, "max_steps": 1, "optim": "sgd", "learning_rate": len(items)}
    settings = whole | {"max_grad_norm": bound} | (settings or {})
    data = datasets.Dataset.from_list(items)
    trainer = tiny.trainer(
        folder, model, settings, train_dataset=data, data_collator=collate, noise_multiplier=0.0, **options
    )
    trainer.train()
    moved = {name: before[name] - p.detach() for name, p in model.named_parameters() if p.requires_grad}
    oracle.assert_close(moved, oracle.clipped_sum(gradients, bound), tolerance)
    return paths(trainer).looped


def bart(head):
    size = {"d_model": 8, "dropout": 0.0, "init_std": 0.3, "max_position_embeddings": 16}
    for side in ("encoder", "decoder"):
        size |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 12}
    return head(transformers.BartConfig(**size, **tiny.COMMON))


def two_berts():
    """It makes its decoder's mask only when it is given the labels."""
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        tiny.bert().config, tiny.bert().config
    )
    config.pad_token_id, config.decoder_start_token_id = 0, 1
    return transformers.EncoderDecoderModel(config)


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(tiny.llama(), config)


TASKS = {
    "classes": (tiny.bert, tiny.rows(), PADDING),
    "regression": (lambda: tiny.bert(num_labels=1), tiny.rows(lambda rng, _: rng.random()), wide_targets),
    "multi-label": (
        lambda: tiny.bert(num_labels=3),
        tiny.rows(lambda rng, _: rng.choices([0.0, 1.0], k=3)),
        PADDING,
    ),
    "tags": (lambda: tiny.bert(transformers.BertForTokenClassification), tiny.rows(tags), TAGS),
    "masked": (lambda: tiny.bert(transformers.BertForMaskedLM), tiny.rows(tags), TAGS),
    "causal": (tiny.gpt2, tiny.rows(None), CAUSAL),
    "causal, unshifted": (lambda: bart(transformers.BartForCausalLM), tiny.rows(None), CAUSAL),
    "t5": (tiny.t5, tiny.rows(answer), PAIRS),
    "t5, given the decoder's ids": (
        tiny.t5,
        tiny.rows(answer),
        transformers.DataCollatorForSeq2Seq(TOKENIZER, tiny.t5()),
    ),
    "two berts": (two_berts, tiny.rows(lambda rng, ids: [-100, *answer(rng, ids)]), PAIRS),
    "bart": (lambda: bart(transformers.BartForConditionalGeneration), tiny.rows(answer), PAIRS),
    "lora, causal": (lambda: tiny.with_lora(tiny.llama(), "CAUSAL_LM"), tiny.rows(None), CAUSAL),
    "lora, classes": (lambda: tiny.with_lora(tiny.bert(), "SEQ_CLS"), tiny.rows(), PADDING),
    "lora, t5": (lambda: tiny.with_lora(tiny.t5(), "SEQ_2_SEQ_LM"), tiny.rows(answer), PAIRS),
    "prompt tuning": (prompt_tuned, tiny.rows(None), CAUSAL),
}


@pytest.mark.parametrize("task", TASKS)
def test_each_example_has_the_loss_that_it_would_have_alone(task, tmp_path, monkeypatch):
    (build, items, collate), heads = TASKS[task], fused_heads(monkeypatch)
    assert assert_exact(tmp_path, build(), items, collate) == 0
    assert bool(heads) == any(part in task for part in ("masked", "causal", "prompt", "decoder's ids"))


def test_a_first_example_without_labels_is_passed_over(tmp_path):
    items = tiny.rows(tags)
    items[0]["labels"] = [-100] * len(items[0]["input_ids"])
    assert assert_exact(tmp_path, tiny.bert(transformers.BertForMaskedLM), items, TAGS) == 0


def test_label_smoothing(tmp_path):
    def smoothed(model, batch):
        return F.cross_entropy(model(**batch).logits[0, :-1], batch["labels"][0, 1:], label_smoothing=0.2)

    settings = {"label_smoothing_factor": 0.2}
    assert assert_exact(tmp_path, tiny.gpt2(), tiny.rows(None), CAUSAL, loss=smoothed, settings=settings) == 0


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "activation_checkpointing"),
    reason="needs a newer transformers",
)
@pytest.mark.parametrize("recompute", [False, True])
def test_activation_checkpointing_of_a_frozen_base(tmp_path, monkeypatch, recompute):
    passes, run = [], Recomputation.run
    monkeypatch.setattr(Recomputation, "run", lambda *given: passes.append(run(*given)))
    model, settings = tiny.with_lora(tiny.llama(), "CAUSAL_LM"), {"activation_checkpointing": True}
    assert assert_exact(tmp_path, model, tiny.rows(None), CAUSAL, settings=settings, recompute=recompute) == 0
    assert bool(passes) == recompute


def test_a_loss_of_the_users_own(tmp_path):
    def weighted(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return F.cross_entropy(logits, batch["labels"], logits.new_tensor([1, 3]), reduction="none")

    assert assert_exact(tmp_path, tiny.bert(), tiny.rows(), PADDING, loss=weighted, loss_fn=weighted) == 0


def experts():
    routing = {"output_router_logits": True, "router_aux_loss_coef": 1e-5, "experts_implementation": "eager"}
    config = transformers.MixtralConfig(**tiny.SIZE, **tiny.COMMON, **routing, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config)


class WeightedTags(transformers.BertForTokenClassification):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), logits.new_tensor([1, 5]))
        return transformers.modeling_outputs.TokenClassifierOutput(loss=loss, logits=logits)


def spans():
    return [row | {"start_positions": 1, "end_positions": n % 3} for n, row in enumerate(tiny.rows(None))]


@pytest.mark.parametrize(
    ("build", "items", "collate"),
    [
        (experts, tiny.rows(None), CAUSAL),
        # On the first example, whose tags are all alike, the weights cancel.
        (lambda: tiny.bert(WeightedTags), tiny.rows(lambda _, ids: [n // 3 for n in range(len(ids))]), TAGS),
        (lambda: tiny.bert(transformers.BertForQuestionAnswering), spans(), PADDING),
    ],
    ids=["a faint auxiliary loss", "class weights", "spans"],
)
@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
def test_any_other_built_in_loss_runs_in_lockstep(build, items, collate, tmp_path):
    assert (assert_exact(tmp_path, build(), items, collate) > 0) == (build is experts)  # in their eager form


def test_padding_on_the_left_is_not_used(tmp_path):
    collate = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(padding_side="left"), mlm=False)
    with pytest.warns(hushgrad.FallbackWarning, match="mixes examples"):
        assert_exact(tmp_path, tiny.gpt2(), tiny.rows(None), collate)


@pytest.mark.parametrize("case", ["fixed", "adaptive", "bf16", "masks"])
def test_the_run_equals_private_trainers(case, tmp_path):
    """Bit for bit, with noise, dropout, Poisson batches, a schedule, and micro-batches."""
    model, items, collate = tiny.bert(dropout=0.1), tiny.rows(count=11), PADDING
    if case == "masks":
        model, items = tiny.bert(transformers.BertForMaskedLM, 0.1), tiny.rows(None, count=11)
        collate = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.4)
    twin, start = copy.deepcopy(model), tiny.weights(model)
    clipping = hushgrad.AdaptiveClipping() if case == "adaptive" else hushgrad.FixedClipping(0.7)
    front = hf.Trainer(
        model,
        tiny.arguments(tmp_path, max_steps=-1, num_train_epochs=2, bf16=case == "bf16"),
        collate,
        items,
        optimizer_cls_and_kwargs=(hushgrad.FusedAdam, {"lr": 0.05}),
        epsilon=2.0,
        clipping=clipping,
        noise_seed=7,
    )
    front.train()

    def loss_fn(model, batch):
        if case == "masks":
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            return TokenLosses(fuses_head=True).mean(model, inputs, batch["labels"], shift=False)
        with torch.autocast("cpu") if case == "bf16" else contextlib.nullcontext():
            logits = model(batch["input_ids"], batch["attention_mask"]).logits.float()
        return F.cross_entropy(logits, batch["labels"], reduction="none")

    optimizer = hushgrad.FusedAdam(twin.parameters(), lr=0.05)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    plain = [{key: value for key, value in item.items() if key != "note"} for item in items]
    plan = {"batch_size": 4, "epochs": 2, "epsilon": 2.0, "micro_batch_size": 2, "seed": 7}
    core = hushgrad.PrivateTrainer(
        twin, optimizer, plain, loss_fn, clipping=clipping, collate_fn=collate, **plan
    )
    for _ in core:
        schedule.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert not any(torch.equal(start[name], value) for name, value in model.named_parameters())
    ours, theirs = (json.loads(trainer.report().json()) for trainer in (front, core))
    assert ours.pop("lineage") != theirs.pop("lineage")  # each run has a random name
    assert ours.pop("description")["task"] == f"that of a {type(model).__name__}"
    assert ours | {"description": theirs["description"]} == theirs
