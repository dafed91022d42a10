"""Each task, from a file to `evaluate`, `predict` and transformers' own pipeline."""

import csv
import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import chats
from support.command import CHAT, FORMS, MORE_FORMS, QUICK, SAID, fields, save, save_for_images, tiny, write
from support.paths import paths

from hushgrad._cli.files import InputError, read_examples
from hushgrad._cli.finetune.tasks.entities import Entities, spans
from hushgrad._cli.finetune.tasks.metrics import Matches, rouge
from hushgrad._cli.finetune.tasks.seq2seq import Seq2Seq
from hushgrad._training.language_models import TokenLosses

HELD_OUT = SAID[100:112]
TRAIN = "finetune --data train.jsonl --output out --epsilon inf --precision fp32 --seed 0"


def scores(out):
    return dict(re.findall(r"^(\S.*?)  +([-\d.]+)", out, re.MULTILINE))


def trained(hushgrad, form, options):
    """The scores and the predictions for the held-out rows."""
    row_of = (FORMS | MORE_FORMS)[form]
    write("train.jsonl", [row_of(*said) for said in SAID[:60]])
    write("test.jsonl", [row_of(*said) for said in HELD_OUT])
    status, _, err = hushgrad(f"{TRAIN} {options}")
    assert status == 0, err
    status, out, _ = hushgrad("evaluate --model out --data test.jsonl")
    assert status == 0 and "NOT PRIVATE" in out
    assert hushgrad("predict --model out --data test.jsonl --output said.jsonl")[0] == 0
    return scores(out), list(map(json.loads, Path("said.jsonl").read_text().splitlines()))


def test_a_number_is_predicted_in_its_own_units(hushgrad):
    found, rows = trained(hushgrad, "regression", "--model bert --range 2000 2005 --head-only --epochs 20")
    assert float(found["RMSE"]) < 1.5 < 2 * float(found["correlation"])
    piped = transformers.pipeline("text-classification", "out")([row["text"] for row in rows])
    assert [row["prediction"] for row in rows] == pytest.approx([row["score"] for row in piped], abs=0.01)


def test_several_labels_a_row(hushgrad):
    found, rows = trained(hushgrad, "multilabel", "--model bert --head-only")
    assert float(found["micro-F1"]) > 70
    piped = transformers.pipeline("text-classification", "out", top_k=None)([row["text"] for row in rows])
    likely = [sorted(label["label"] for label in row if label["score"] > 0.5) for row in piped]
    assert [row["prediction"] for row in rows] == likely


def test_pairs_of_sentences_get_a_head_and_then_adapters(hushgrad, runs):
    found, rows = trained(hushgrad, "sentence pairs", "--model bert --batch-size 30 --epochs 4")
    assert float(found["accuracy"]) > 90 and paths(runs[0]).looped == 0
    pairs = [{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows]
    piped = transformers.pipeline("text-classification", "out")(pairs)
    assert [row["probability"] for row in rows] == pytest.approx([row["score"] for row in piped], abs=1e-3)
    assert "trained on pairs of texts" in hushgrad("predict --model out --data text.jsonl --output a.csv")[2]


def test_a_prediction_does_not_depend_on_the_other_rows_lengths(hushgrad):
    """ConvBERT's convolutions read the padding."""
    model = tiny("convbert", "AutoModelForSequenceClassification", embedding_size=16, initializer_range=0.5)
    save(model, "convbert")
    assert hushgrad("predict --model convbert --data text.jsonl --output said.jsonl")[0] == 0
    rows = list(map(json.loads, Path("said.jsonl").read_text().splitlines()))[:20]
    alone = [model(torch.tensor([chats.tokenizer().encode(row["text"])])).logits.softmax(1) for row in rows]
    assert [row["probability"] for row in rows] == pytest.approx(
        [one.max().item() for one in alone], abs=1e-3
    )


def test_entities(hushgrad, runs):
    found, rows = trained(hushgrad, "entities", "--model bert --batch-size 30 --epochs 6 --learning-rate 0.1")
    assert float(found["entity F1"]) > 90 and paths(runs[0]).looped == 0
    tag = transformers.pipeline("token-classification", "out", aggregation_strategy="simple")
    assert [[[hit["word"], hit["entity_group"]] for hit in tag(" ".join(row["tokens"]))] for row in rows] == [
        row["entities"] for row in rows
    ]


def test_a_words_later_tokens_go_on_with_its_entity():
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate("$abĠ")}, []))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    task = Entities(transformers.PreTrainedTokenizerFast(tokenizer_object=pieces), 7, ["O", "B-x", "I-x"])
    item, length = task.item({"tokens": ["b", "ab", "a", "b"], "tags": ["O", "B-x", "B-x", "O"]})
    assert (item["labels"].tolist(), length) == ([0, -100, 1, 2, -100, 1, -100], 8)


def test_summaries_by_an_encoder_decoder(hushgrad, runs):
    save(tiny("t5", "AutoModelForSeq2SeqLM"), "t5")
    options = "--model t5 --max-length 4 --batch-size 30 --epochs 8 --learning-rate 0.05"
    found, rows = trained(hushgrad, "summaries", options)
    before = scores(hushgrad("evaluate --model t5 --data test.jsonl --max-length 4")[1])
    assert float(found["loss"]) < float(before["loss"]) - 0.5 and {"ROUGE-L", "perplexity"} <= found.keys()
    assert paths(runs[0]).looped == 0 and all(isinstance(row["prediction"], str) for row in rows)
    model, ids = transformers.AutoModelForSeq2SeqLM.from_pretrained("out"), chats.tokenizer()
    losses = [
        model(
            torch.tensor([ids.encode(row["document"])[:4]]), labels=torch.tensor([ids.encode(row["summary"])])
        ).loss
        for row in rows
    ]
    assert float(found["loss"]) == pytest.approx(torch.stack(losses).mean().item(), abs=1e-3)
    assert "Use hushgrad predict" in hushgrad("generate --model out --output a.jsonl")[2]
    assert "is an encoder-decoder" in hushgrad(f"{CHAT} --model t5 --output other")[2]


def encoder_decoder(family):
    if family == "t5":
        return tiny(family, "AutoModelForSeq2SeqLM")
    if family == "bert":
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
            tiny("bert").config, tiny("bert").config, decoder_start_token_id=3, pad_token_id=0
        )
        return transformers.EncoderDecoderModel(config).eval()
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return tiny(family, "AutoModelForSeq2SeqLM", **sides, decoder_start_token_id=2, init_std=0.2)


@pytest.mark.parametrize("family", ["t5", "bart", "mbart", "marian", "m2m_100", "bert"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_padded_rows_loss_is_the_encoder_decoders_own(family):
    """The task makes the decoder's inputs, which a model makes for itself only when it is given labels."""
    model = encoder_decoder(family)
    task = Seq2Seq(chats.tokenizer(), 16, config=model.config, token_losses=TokenLosses.of(model))
    items = [task.item({"prompt": a, "completion": b})[0] for a, b, _ in SAID[:6]]
    own = [model(**task.collate([item])).loss for item in items]
    assert len(set(map(task.shape, items))) > 2
    torch.testing.assert_close(task.loss(model, task.collate(items)), torch.stack(own))


@pytest.mark.parametrize("options", ["--head-only", pytest.param("--epochs 2", marks=pytest.mark.heavy)])
def test_a_folder_of_images(hushgrad, options):
    save_for_images("vit", "train", SAID[:20])
    save_for_images("vit", "test", HELD_OUT)
    assert hushgrad(f"{TRAIN} --model vit --data train {options}")[0] == 0
    assert scores(hushgrad("evaluate --model out --data test")[1])["accuracy"] == "100.0"
    assert hushgrad("predict --model out --data test/good --output said.csv")[0] == 0
    rows = list(csv.DictReader(Path("said.csv").read_text().splitlines()))
    piped = transformers.pipeline("image-classification", "out")(
        [f"test/good/{row['image']}" for row in rows]
    )
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        [row[0]["score"] for row in piped], abs=1e-3
    )
    Path("train/good/notes.png").write_text("no image")
    assert "notes.png is not an image" in hushgrad(f"{TRAIN} --model vit --data train --output other")[2]


def test_evaluate_and_predict_know_the_run(hushgrad, tmp_path):
    write("train.jsonl", [{"said": f"{word} {a}", "mood": word} for a, _, word in SAID[:40]])
    line = f"{TRAIN} --model bert --text-column said --label-column mood --head-only --epochs 10"
    assert "NOT PRIVATE" in fields(hushgrad(f"{line} --tensorboard logs")[1])["epsilon"]
    for name in ("README.md", "privacy_report.md"):
        assert re.search("NOT PRIVATE|no guarantee", Path("out", name).read_text("utf-8"), re.IGNORECASE)
    assert json.loads(Path("out/finetune.json").read_bytes())["run"]["epsilon"] == "Infinity"
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")
    assert next(Path("logs").iterdir()).read_bytes().count(b"loss (not private)") == 10

    Path("copy.jsonl").write_text("\n".join(Path("train.jsonl").read_text().splitlines()[::-2]))
    assert "20 of the 20 rows" in hushgrad("evaluate --model out --data copy.jsonl")[2]
    Path("other.csv").write_text("said,mood\ngood a h h h h,yes\n")
    assert "none of the model's labels" in hushgrad("evaluate --model out --data other.csv")[2]
    assert "no trained head" in hushgrad("evaluate --model bert --data labels.jsonl")[2]
    assert "Use hushgrad generate" in hushgrad("predict --model llama --data text.jsonl --output a.csv")[2]

    Path("new.csv").write_text("id,said,prediction\n007,good good,=1+1\n008,bad bad,\n")
    assert hushgrad("predict --model out --data new.csv --output said.csv")[0] == 0
    assert [row[:4] for row in csv.reader(Path("said.csv").read_text().splitlines())] == [
        ["id", "said", "prediction", "new_prediction"],
        ["007", "good good", "'=1+1", "good"],
        ["008", "bad bad", "", "bad"],
    ]


def test_evaluate_gives_a_language_models_perplexity(hushgrad):
    write("test.jsonl", [{"text": a} for a, _, _ in HELD_OUT])
    rows = [torch.tensor([[3, *chats.tokenizer().encode(a), 2]]) for a, _, _ in HELD_OUT]
    total = sum(chats.llama()(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    expected = torch.tensor(total / sum(ids.shape[1] - 1 for ids in rows)).exp().item()
    found = scores(hushgrad("evaluate --model llama --data test.jsonl")[1])
    assert float(found["perplexity"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "task", "row"),
    [
        (
            "a.csv",
            "instruction,input,output,text\nAdd,1 2,3,all\n",
            "completion",
            {"prompt": "Add\n\n1 2\n\n"},
        ),
        (
            "a.csv",
            "instruction,context,response,category\nWhy?,,So,qa\n",
            "completion",
            {"prompt": "Why?\n\n"},
        ),
        ("a.csv", "question,context,answer\nWhy?,Here,So\n", "completion", {"prompt": "Why?"}),
        ("a.csv", "input,output\nWhy?,So\n", "completion", {"prompt": "Why?", "completion": "So"}),
        ("a.csv", "text,document,label\na,7,x\n", "classification", {"text": "a"}),
        ("a.csv", "text,labels\na,\"['y', 'x']\"\nb,[]\nc,\n", "multilabel", {"label": ["x", "y"]}),
        ("a.conll", "-DOCSTART- O\n\nEU NNP S-ORG\nno RB O\n\nb O\n", "entities", {"tags": ["B-ORG", "O"]}),
        ("a.jsonl", '{"words": "a b", "labels": ["O", "B-X"]}', "entities", {"tokens": ["a", "b"]}),
    ],
)
def test_the_columns_give_the_task(tmp_path, name, content, task, row):
    (tmp_path / name).write_text(content)
    examples = read_examples(tmp_path / name)
    assert examples.task == task and examples.rows[0].items() >= row.items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,target\n" + "".join(f"a,{n / 10}\n" for n in range(30)), "--task regression"),
        ("text,label\na,x\nb,y\nc,x|y\n", "--task multilabel"),
        ("tokens,ner_tags\na b,O\n", "2 words and 1 tags"),
        ("tokens,ner_tags\na b,[0 3]\n", "numbers as its tags"),
    ],
    ids=lambda value: value[:16],
)
def test_labels_that_could_mean_two_things_are_refused(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_examples(tmp_path / "a.csv")


def test_the_metrics_equal_counts_by_hand():
    tags = ["I-a", "I-a", "B-a", "I-b", "O", "B-b", "I-b"]
    assert spans(tags) == [("a", 0, 2), ("a", 2, 3), ("b", 3, 4), ("b", 5, 7)]
    matches = Matches({("x", 0), ("x", 1), ("y", 2)}, {("x", 0), ("z", 1), ("y", 2), ("y", 3)})
    assert list(matches.scores("micro-F1"))[:2] == [("micro-F1", "57.1%"), ("macro-F1", "44.4%")]
    found = rouge("The cat sat down.", "Down, the cat lay and sat")
    assert found == pytest.approx({"ROUGE-1": 0.8, "ROUGE-2": 0.25, "ROUGE-L": 0.6})


@pytest.mark.parametrize("form", ["labels", pytest.param("entities", marks=pytest.mark.heavy)])
def test_a_decoder_with_a_head_recomputes(hushgrad, runs, form):
    write("train.jsonl", [(FORMS | MORE_FORMS)[form](*said) for said in SAID[:50]])
    assert hushgrad(f"{TRAIN} {QUICK} --model llama --recompute")[0] == 0 and paths(runs[0]).looped == 0
