"""Stock models on padded batches, with the loss that they compute themselves where they have one."""

from dataclasses import replace

import pytest
from opacus_front.programs import Custom, assert_exact
from support.architectures import FAST, ROUTED, labels_of
from torch import nn


def built_in(case):
    def loss(model, batch):
        if case.task == "image":
            return model(batch, labels=(batch[:, 0, 0, 0] > 0).long()).loss
        extra = {"decoder_input_ids": batch["input_ids"]} if case.task == "sequence" else {}
        labels = batch["input_ids"][:, 0] % 2 if case.task == "class" else labels_of(batch)
        return model(**batch, **extra, labels=labels).loss

    return loss


def check(case, **options):
    # transformers computes some of these losses in fp32.
    return assert_exact(
        case.build(), case.items(), built_in(case), collate_fn=case.collate_fn, tolerance=1e-5, **options
    )


@pytest.mark.parametrize("name", ["distilbert", "roberta", "vit", "lora"])
def test_the_built_in_loss_is_taken_for_each_example(name):
    assert check(FAST[name])._session.step.engine.independence == "proved"


def test_a_frozen_encoder_outside_the_private_model():
    case = FAST["distilbert"]
    encoder = case.build().base_model.double().eval().requires_grad_(False)

    def pooled(layers, features, mask):
        return layers["head"]((features * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def loss(model, batch):
        return 0.5 * model(encoder(**batch).last_hidden_state, batch["attention_mask"]).square().mean()

    model = Custom(pooled, head=nn.Linear(encoder.config.dim, 2))
    assert_exact(model, case.items(), loss, collate_fn=case.collate_fn, tolerance=1e-5)
    assert not (encoder._forward_hooks or encoder._forward_pre_hooks)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_tied_weights_under_activation_checkpointing():
    check(replace(FAST["gpt2"], adapt=lambda model: model.gradient_checkpointing_enable() or model))


def test_trained_experts():
    check(ROUTED["mixtral"])
