"""The person as the unit of privacy in the Hugging Face trainers."""

import json

import datasets
import pytest
import transformers
from hf_front import tiny
from support import oracle
from support.paths import paths

import hushgrad

PEOPLE = list("abacadbb")


@pytest.mark.parametrize("way", ["PerPerson", "column", "list, with all columns kept", "seq2seq"])
def test_a_person_is_clipped_once(tmp_path, way):
    model, rows, collate = tiny.bert(), tiny.rows(), transformers.DataCollatorWithPadding(tiny.tokenizer())
    options, settings = {"person_column": "who"}, {}
    if way == "seq2seq":
        model, rows = tiny.t5(), tiny.rows(lambda rng, ids: ids[1:])
        collate = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
        options["kind"], settings = (
            hushgrad.hf.Seq2SeqTrainer,
            {"kind": transformers.Seq2SeqTrainingArguments},
        )
    rows = [{name: row[name] for name in ("input_ids", "labels")} for row in rows]
    people = hushgrad.PerPerson(rows, PEOPLE, max_rows=3)
    gradients = oracle.example_gradients(
        model.double(),
        lambda model, rows_of_one: (
            sum(model(**collate([row])).loss for row in rows_of_one) / len(rows_of_one)
        ),
        people,
        lambda one: one[0],
    )
    bound, before = oracle.splitting_bound(gradients), tiny.weights(model)
    data = [row | {"who": who} for row, who in zip(rows, PEOPLE, strict=True)]
    if way == "PerPerson":
        data, options = (
            people,
            {
                "eval_dataset": hushgrad.PerPerson(
                    tiny.rows(seed=1)[: len(PEOPLE)], [(who,) for who in PEOPLE], max_rows=1
                )
            },
        )
    elif way == "column":
        data = datasets.Dataset.from_list(data)
    settings |= {"max_steps": 1, "optim": "sgd", "learning_rate": 4, "max_grad_norm": bound}
    settings["remove_unused_columns"] = "kept" not in way
    trainer = tiny.trainer(
        tmp_path, model, settings, train_dataset=data, data_collator=collate, noise_multiplier=0.0, **options
    )
    trainer.train()
    moved = {name: before[name] - parameter.detach() for name, parameter in model.named_parameters()}
    oracle.assert_close(moved, oracle.clipped_sum(gradients, bound), 2e-6)
    assert paths(trainer).looped == 0
    trainer.save_model()
    trainer.create_model_card()
    report = json.loads((tmp_path / "privacy_report.json").read_text("utf-8"))
    assert (report["unit"], report["dataset_size"]) == ("person", 4)
    assert way != "PerPerson" or trainer.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"person_column": "user"}, "'user', but row 0 of train_dataset has"),
        ({"max_rows": 2}, "Give person_column too"),
        ({"person_column": "note", "max_rows": 0}, "max_rows is 0"),
        (
            {"person_column": "note", "train_dataset": hushgrad.PerPerson(tiny.rows(), PEOPLE, max_rows=1)},
            "already",
        ),
        (
            {"person_column": "note", "train_dataset": (rows := tiny.rows()), "eval_dataset": rows},
            "is train_dataset",
        ),
    ],
)
def test_a_person_that_cannot_be_found_is_refused(tmp_path, options, cause):
    with pytest.raises(hushgrad.HushgradError, match=cause):
        tiny.trainer(tmp_path, **options)
