"""What the tasks with one prediction for a whole row share. Their head can be fitted first, on frozen features."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hushgrad._cli.finetune.tasks.task import Item, Row, Task, without_cache
from hushgrad._torch.precision import widen


class HeadSettings(NamedTuple):
    """How a head is fitted to centred features of about unit length."""

    gain: float  # the outputs are this many times the weights' product with the features
    offset: float  # a new head's outputs
    max_norm: float  # the clipping norm
    longest_step: float  # the learning rate times the clipping norm is at most this


class Pooled(Task):
    """Items have the model's inputs, for a text or a pair of texts, and a `label`."""

    auto_model: ClassVar[str] = "AutoModelForSequenceClassification"
    peft_type: ClassVar[str | None] = "SEQ_CLS"
    pipeline: ClassVar[str | None] = "text-classification"

    def target(self, label: Any) -> Tensor:
        """A row's label, or None for a row without one, as a tensor."""
        raise NotImplementedError

    def loss_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each example's loss, [batch], from the head's outputs."""
        raise NotImplementedError

    @property
    def head_settings(self) -> HeadSettings:
        raise NotImplementedError

    def item(self, row: Row) -> tuple[Item, int]:
        texts = [row[role] for role in ("text", "text_pair") if role in row]
        found, length = self.tokenized(*texts)
        ids = torch.tensor(found["input_ids"] or [self.tokenizer.pad_token_id])
        item = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "label": self.target(row.get("label")),
        }
        if len(texts) > 1 and "token_type_ids" in found:
            item["token_type_ids"] = torch.tensor(found["token_type_ids"] or [0])
        return item, length

    def made_up(self, length: int) -> Item:
        ids = super().made_up(length)["input_ids"]
        if self.config.is_encoder_decoder:  # which pools at the closing token
            ids[-1] = self.config.eos_token_id
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "label": self.target(None)}

    def logits(self, model: Any, batch: Item) -> Tensor:
        """The head's outputs, [batch, outputs]."""
        inputs = {name: tensor for name, tensor in batch.items() if name != "label"}
        return widen(model(**inputs, **without_cache(model)).logits)

    def loss(self, model: Any, batch: Item) -> Tensor:
        return self.loss_of(self.logits(model, batch), batch["label"])
