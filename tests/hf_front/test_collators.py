"""The collators of transformers: their padding is learnt, and the Opacus front finds no fault in their rows."""

import pytest
import torch
import transformers
from hf_front import tiny
from opacus_front.programs import Custom, private
from torch.utils.data import DataLoader

from hushgrad._data import MicroBatchLoader, Reader
from hushgrad._distributed import ParallelStrategy

LABELS = {
    "class": lambda rng, ids: rng.randrange(2),
    "tags": lambda rng, ids: [rng.randrange(3) for _ in ids],
    "text": lambda rng, ids: rng.choices(range(3, 16), k=rng.randint(2, 7)),
    None: None,
}
CASES = [
    ("WithPadding", "class", {}),
    ("WithPadding", "class", {"pad_to_multiple_of": 4}),
    ("WithPadding", "class", {"padding": "max_length", "max_length": 9}),
    ("ForTokenClassification", "tags", {}),
    ("ForSeq2Seq", "text", {"model": tiny.t5}),
    ("ForLanguageModeling", None, {"mlm": False}),
    ("ForLanguageModeling", None, {}),
    ("ForLanguageModeling", None, {"seed": 3, "pad_to_multiple_of": 4}),
]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("kind", "labels", "options"), CASES)
def test_an_opacus_loop_trains_on_its_batches_with_no_warning(kind, labels, options, side):
    torch.manual_seed(0)
    options = {name: value() if callable(value) else value for name, value in options.items()}
    collator = getattr(transformers, f"DataCollator{kind}")(tiny.tokenizer(padding_side=side), **options)
    is_masked = getattr(collator, "mlm", False)
    for seed, count in enumerate([2, 7, 3]):
        items = tiny.rows(LABELS[labels], count, seed)
        items = [{key: value for key, value in item.items() if key != "note"} for item in items]
        model = Custom(lambda layers, ids, mask: layers["a"](ids)[..., 0] * mask, a=torch.nn.Embedding(99, 1))
        model, optimizer, loader = private(model, loader=DataLoader(items, count, collate_fn=collator))
        batch = next(iter(loader))
        (model(batch["input_ids"], mask := batch["attention_mask"]) * mask).sum(1).mean().backward()
        optimizer.step()
        assert type(batch) is type(collator(items))
        if is_masked:
            restored = torch.where(batch["labels"] < 0, batch["input_ids"], batch["labels"])
            rows = [
                row[mask > 0].tolist() for row, mask in zip(restored, batch["attention_mask"], strict=True)
            ]
            assert rows == [item["input_ids"] for item in items]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("kind", "labels", "options"), CASES)
def test_the_padding_is_the_collators_own(kind, labels, options, side):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    collator = getattr(transformers, f"DataCollator{kind}")(tiny.tokenizer(padding_side=side), **options)
    items = [
        {key: value for key, value in item.items() if key != "note"}
        for item in tiny.rows(LABELS[labels], 12, 0)
    ]
    loader = MicroBatchLoader(Reader(items, collator), ParallelStrategy(torch.nn.Linear(1, 1)), 8, None, 0)
    buckets = loader.all_items().buckets
    assert len(buckets) == 1
    for row, index in enumerate((bucket := buckets[0]).padded.indices):
        batch, length = bucket.padded.alone(row, torch.device("cpu")), len(items[index]["input_ids"])
        mask = batch["attention_mask"][0].tolist()
        assert mask == sorted([1] * length + [0] * (len(mask) - length), reverse=side == "right")
        if labels in ("tags", None):
            assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
