import csv
import io
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from support.chats import turns

from hushgrad._cli.files import InputError, read_examples, read_table

ROWS = [("Très bon, really", "1"), ('she said "no"; twice', "0"), ("NA", "1")]
CSV = 'text,label\n"Très bon, really",1\n"she said ""no""; twice",0\nNA,1\n'
JSONL = "".join(json.dumps({"label": int(label), "text": text}) + "\n" for text, label in ROWS)
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
ORIENTS = ["columns", "index", "records", "split", "table"]


def feather(frame):
    frame.to_feather(file := io.BytesIO(), compression="zstd")
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = read_examples(tmp_path / name, ("classification",), columns, encoding)
        return [(row["text"], row["label"]) for row in found.rows]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("bom.csv", CSV.encode("utf-8-sig")),
        ("a.parquet", pd.DataFrame(ROWS, columns=["Text", "Label"]).astype({"Label": int}).to_parquet()),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("cr.csv", CSV.replace("\n", "\r")),
        ("blank-rows.csv", "\n" + CSV.replace("\n", "\n\n,\n")),
        ("floats.jsonl", JSONL.replace(": 1,", ": 1.0,")),
        ("spaced.csv", CSV.replace(",label", ", label").replace(",1", ", 1").replace(",0", ', "0"')),
        ("commas.csv", CSV.replace("label", "label" + "," * 16_000)),
        *((f"{orient}.json", FRAME.to_json(orient=orient)) for orient in ORIENTS),
        ("lists.json", json.dumps(FRAME.to_dict("list"))),
        ("wrapped.json", json.dumps({"version": "1.1", "rows": FRAME.to_dict("records")}, indent=1)),
        ("indexed.parquet", FRAME.set_index("text").to_parquet()),
        ("twice.parquet", FRAME.set_index("label", drop=False).to_parquet()),
        ("a.feather", feather(FRAME)),
        ("semi.csv", ' Label ;id;TEXT;\n1;7;Très bon, really;\n0;8;"she said ""no""; twice";\n1;9;NA;\n'),
        ("raw.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("lines.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("lines.txt", JSONL),
        ("array.json", json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=1)),
        ("spaced.train", "".join(f"{label} {text}\n\n" for text, label in ROWS)),
        ("fasttext.txt", "".join(f"__label__{label} {text}\n" for text, label in ROWS)),
    ],
    ids=lambda value: value if len(value) < 16 else "",
)
def test_every_form_gives_the_same_rows(read, name, content, capsys):
    assert read(name, content) == ROWS
    assert capsys.readouterr().err == ""


def test_options_settle_what_cannot_be_guessed(read):
    content = "text,body,stars\nx,café,5\n".encode("cp1252")
    assert read("a.csv", content, text="Body", label="stars", encoding="cp1252") == [("café", "5")]


def test_rows_that_are_not_examples_get_a_notice(read, capsys):
    assert read("joined.csv", f"Reviews, March\n{CSV}\ufeff{CSV}") == 2 * ROWS
    notices = capsys.readouterr().err
    assert "above the header on line 2" in notices and "repeat of the header on line 6" in notices


def test_rows_between_two_stray_quotes_get_a_notice(read, capsys):
    assert len(read("a.csv", CSV + '"two\nlines, here",1\n')) == 4 and capsys.readouterr().err == ""
    assert len(read("a.csv", CSV + '"open,1\nnext, too,0\nclose",1\n')) == 4
    assert "line 5 holds lines that look like rows" in capsys.readouterr().err


def test_no_row_takes_the_place_of_a_header_with_one_known_name(tmp_path):
    (file := tmp_path / "a.csv").write_text("author,text\nAda,one\nComment,Answer\nBo,two\n")
    assert [row["text"] for row in read_examples(file).rows] == ["one", "Answer", "two"]


def test_an_unquoted_tsv_keeps_its_quotes(read):
    assert read("a.tsv", 'text\tlabel\n"Jaws" bites\t1\n"open\t0\n') == [
        ('"Jaws" bites', "1"),
        ('"open', "0"),
    ]


@pytest.mark.parametrize("delimiter", ",;|")
def test_what_the_csv_module_writes_comes_back(read, delimiter):
    rng = random.Random(0)
    rows = [(f"a{''.join(rng.choices(',;|é x' + chr(34) + chr(10), k=8))}z", str(n % 3)) for n in range(200)]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("text", "label"), *rows])
    assert read("a.csv", content.getvalue()) == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", " \n", "is empty"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.csv", "good film,1\nbad film,0\n", "no header"),
        ("a.csv", "text,review,label\na,b,1\n", "2 columns that could be the text"),
        ("a.csv", CSV + "good, or not,1\n", "line 5 has 3 cells"),
        ("a.csv", CSV + "good\n", "line 5 has 1 cells"),
        ("a.csv", CSV + '"open,1\nnext,0\n', "line 5 has a stray quote"),
        ("a.csv", CSV + "good,\n", "line 5 has no label"),
        ("a.csv", CSV + "good,#N/A\n", "line 5 has no label"),
        ("a.csv", CSV + "good,\\N\n", "line 5 has no label"),
        ("a.csv", CSV + "good,<NA>\n", "line 5 has no label"),
        ("a.csv", CSV + "\\N,1\n", "line 5 has no text"),
        ("a.json", json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}), "several lists of rows"),
        ("a.json", json.dumps({"text": ["a", "b"], "label": [1]}), "different lengths"),
        ("a.feather", "text,label", "not a Feather file"),
        ("a.csv", CSV + ",1\n", "line 5 has no text"),
        ("a.csv", CSV + "good,1.0\n", "line 2 has the label '1' and line 5 has '1.0'"),
        ("a.csv", "text,label\na,pos\nb,Pos\n", "Spell each label one way"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not utf-8.*--encoding"),
        ("a.csv", "text,label\na,1".encode("utf-16-le"), "NUL"),
        ("a.csv", CSV.encode("utf-16"), "line 1 is not utf-8.*utf-16"),
        ("a.csv", 'text,label\n"two\nlines",1\n\na,b,c\n', "line 5 has 3 cells"),
        ("a.csv", CSV + '"Jaws" bites,1\n', "line 5 has a stray quote"),
        ("a.csv", CSV + "a" * 10**6 + ",1", "line 5 has more than 1,000,000 characters"),
        ("a.json", json.dumps([{"text": "a" * 10**6, "label": 1}]), "entry 1 has more than 1,000,000"),
        ("a.jsonl", JSONL + '{"a": ' + "[" * 10**5, "line 4 is nested more than 32"),
        ("a.jsonl", JSONL + '{"a": ' + "[" * 40 + "]" * 40 + "}", "line 4 is nested more than 32"),
        ("a.jsonl", JSONL + '{"text": "a"}', "line 4 has no label"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1 holds half of a UTF-16 pair"),
        ("a.parquet", "text,label", "not a Parquet file"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.tsv", 'text\tlabel\n"one\t1\ntwo"\t0\n', "1 rows if quotes enclose cells, and 2"),
        ("a.csv", 'text,label\n"one,1\ntwo,0\n5",0\n', "1 rows if quotes enclose cells, and 3"),
        ("a.tsv", "1\tgood\t0\n2\tbad\t1\n", "no header"),
        ("a.txt", "1 good\nand more\n", "line 2 is not a label"),
        ("a.jsonl", JSONL + '{"text": "a"', "line 4 is not JSON"),
        ("a.jsonl", JSONL + "[1]", "line 4 is not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": null}', "no label"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "single label"),
        ("a.jsonl", '{"text": "a", "label": 0, "label": 1}', "2 columns that could be the label"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_ambiguous_file_names_the_cause(read, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(name, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_examples(tmp_path / "absent.csv")


def test_a_label_in_two_unicode_forms_is_one(read):
    assert read("a.csv", "text,label\na,caf\u00e9\nb,cafe\u0301\n") == [("a", "café"), ("b", "café")]


def saved(folder, records, suffix=".jsonl"):
    path, table = folder / f"data{suffix}", pd.DataFrame(records)
    if suffix == ".parquet":
        table.to_parquet(path)
    elif suffix == ".csv":
        table.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(path)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(
    ("record", "task", "unused"),
    [
        ({"text": "a", "label": 1, "id": 2}, "classification", ["id"]),
        ({"Text": "a", "stars": 1}, "text", ["stars"]),
        ({"messages": turns("a", "b"), "prompt": "a"}, "chat", ["prompt"]),
        ({"prompt": "a", "completion": "b"}, "completion", []),
        ({"prompt": "a", "completion": "b", "tools": "a saw"}, "completion", ["tools"]),
        ({"messages": turns("a", "b"), "tools": [{"name": "saw"}]}, "chat", []),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference", []),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "c")}, "preference", []),
    ],
)
def test_the_task_is_read_off_the_columns(tmp_path, record, task, unused):
    found = read_examples(saved(tmp_path, [record]))
    assert (found.task, found.unused) == (task, unused)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_chats_and_people_are_the_same_in_every_format(tmp_path, suffix):
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    records = [{"messages": turns("a", "b"), "User": 2**60 + 1}, {"messages": shared, "User": 2**60}]
    found = read_examples(saved(tmp_path, records, suffix), columns={"person": "user"})
    assert found.rows == [{"messages": turns("a", "b"), "person": str(row["User"])} for row in records]


def test_a_person_spelt_in_two_ways_is_one(tmp_path):
    names = ["Zo\u00eb", " zoe\u0308", 7, "7", 7.0]
    found = read_examples(
        saved(tmp_path, [{"text": "a", "who": name} for name in names]), columns={"person": "who"}
    )
    assert [row["person"] for row in found.rows] == ["zoë", "zoë", "7", "7", "7"]


def test_lines_of_plain_text_stay_whole(tmp_path):
    lines = ["1984 was a year", 'he said, "no', "[1] a note"]
    (tmp_path / "a.txt").write_text("\n\n".join(lines))
    assert read_examples(tmp_path / "a.txt").rows == [{"text": line} for line in lines]


def test_ids_that_differ_in_spacing_are_one_person(tmp_path):
    ids = ["900 000 0001", "9000000001", "900\u00a0000\u200b0001", "900\t000 0001"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": "a", "who": who}) for who in ids))
    assert (
        len({row["person"] for row in read_examples(tmp_path / "a.jsonl", columns={"person": "who"}).rows})
        == 1
    )


def test_a_table_that_is_saved_as_text_gives_its_text_column_or_is_refused(tmp_path):
    file = tmp_path / "notes.txt"
    for delimiter in "\t,;|":
        rows = "".join(f"Name {n}{delimiter}555 01{n:02}{delimiter}a b\n" for n in range(9))
        for header in ("", f"name{delimiter}phone{delimiter}note\n"):
            file.write_text(header + rows)
            with pytest.raises(InputError, match="as a table has"):
                read_examples(file)
    file.write_text("name\tphone\ttext\nAl\t555\ta b\n")
    assert (read_examples(file).rows, read_examples(file).unused) == ([{"text": "a b"}], ["name", "phone"])
    file.write_text("Well, it cost 1,000; that is a lot.\n\tIndented, too.\n" * 9)
    assert len(read_examples(file).rows) == 18


@pytest.mark.parametrize("stray", ['"a" b\tx', '"a\tx', 'a "b\tx', 'a"\tx'])
@pytest.mark.parametrize("first", [True, False])
def test_one_stray_quote_changes_no_other_row_of_a_tsv_file(stray, first, tmp_path):
    file, lines = tmp_path / "a.tsv", ['"a ""b"" c"\tx', "d e\ty", '"f"\tx']
    file.write_text("\n".join(["text\tlabel", *lines]))
    clean = read_examples(file).rows
    file.write_text("\n".join(["text\tlabel", *([stray, *lines] if first else [*lines, stray])]))
    rows = read_examples(file).rows
    assert rows.pop(0 if first else -1)["text"] == stray[:-2] and rows == clean


def test_rows_of_two_forms_are_refused(tmp_path):
    rows = [
        {"prompt": "a", "completion": "b"},
        {"prompt": [{"role": "user", "content": "a"}], "completion": "b"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="line 2 has a list of turns, and line 1 only text"):
        read_examples(tmp_path / "a.jsonl")


def test_cells_stay_as_they_were_typed(read, tmp_path):
    codes = ["038.0", "038.9", "250.0", "250.00", "1E+02"]
    assert [label for _, label in read("a.csv", "text,label\n" + "".join(f"a,{c}\n" for c in codes))] == codes
    (file := tmp_path / "b.csv").write_text("prompt,completion\nif a:,    pass\n")
    assert read_examples(file).rows == [{"prompt": "if a:", "completion": "    pass"}]


def test_prose_on_two_lines_raises_no_alarm(read, capsys):
    assert read("a.csv", CSV + '"Here, then.\n.",0\n"Well, no.\nYes, yes",1\n')[3:] == [
        ("Here, then.\n.", "0"),
        ("Well, no.\nYes, yes", "1"),
    ]
    assert capsys.readouterr().err == ""


def test_shards_are_read_in_order_and_a_test_set_is_not_one(tmp_path):
    for number in range(3):
        FRAME[number : number + 1].to_parquet(tmp_path / f"train-0000{number}-of-00003.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read_table(tmp_path).rows == FRAME.to_dict("records")
    FRAME.to_parquet(tmp_path / "test-00000-of-00001.parquet")
    with pytest.raises(InputError, match=r"not of numbered shards.*train-\*'"):
        read_table(tmp_path)
    table = read_table(tmp_path / "train-*")
    assert table.rows == FRAME.to_dict("records") and table.places[1].endswith(
        "00001-of-00003.parquet, row 1"
    )
    with pytest.raises(InputError, match="no file matches"):
        read_table(tmp_path / "dev-*")
    FRAME.to_csv(tmp_path / "train-copy.csv")
    with pytest.raises(InputError, match="may hold the same rows"):
        read_table(tmp_path / "train-*")


def test_a_table_has_every_column_in_every_row(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"b": 1}\n{"a": " x"}')
    assert read_table(file).rows == [{"b": 1, "a": None}, {"b": None, "a": " x"}]
    (file := tmp_path / "a.csv").write_text("a,a\n1,2")
    with pytest.raises(InputError, match="two columns named 'a'"):
        read_table(file)


@pytest.mark.parametrize("write", [pa.parquet.write_table, pa.feather.write_feather])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(write, tmp_path):
    texts = pa.DictionaryArray.from_arrays(pa.repeat(0, 50_000), ["a b " * 25_000])
    write(pa.table({"text": texts}), file := tmp_path / f"a.{write.__module__.split('.')[1]}")
    assert file.stat().st_size < 100_000
    with pytest.raises(InputError, match="unpacks to more than 256 MiB"):
        read_table(file)


def test_chats_as_openai_and_sharegpt_write_them(tmp_path):
    call = {"type": "function", "function": {"name": "find", "arguments": {"city": "Oslo"}}}
    asked = {"role": "user", "content": [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]}
    as_text = call["function"] | {"arguments": '{"city": "Oslo"}'}
    answers = [
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": as_text}]},
        {"role": "assistant", "function_call": as_text},
        {"from": "function_call", "value": json.dumps(call["function"])},
    ]
    found = read_examples(saved(tmp_path, [{"messages": [asked, answer]} for answer in answers]))
    chat = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    assert [row["messages"] for row in found.rows] == 3 * [chat]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"content": [{"type": "image_url", "image_url": "a.png"}]}, "part of type 'image_url'"),
        ({"content": "a", "weight": 0}, "nothing to learn"),
        ({"content": "a", "weight": 0.5}, "Give the number 0 or 1"),
        ({"tool_calls": [{"name": "find", "arguments": "{"}]}, "arguments are not JSON"),
        ({"tool_calls": [{"arguments": {}}]}, 'without a "name"'),
    ],
)
def test_a_turn_that_cannot_be_learnt_names_the_cause(answer, cause, tmp_path):
    with pytest.raises(InputError, match=f"line 1 .*{cause}"):
        read_examples(saved(tmp_path, [{"messages": [*turns("a"), {"role": "assistant"} | answer]}]))
