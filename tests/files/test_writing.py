import csv
import errno
import math

import pytest

from hushgrad._cli.files import check_output, read_table, write_rows
from hushgrad._core.errors import SettingError


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "new/a.jsonl"])
def test_what_is_written_comes_back(name, tmp_path):
    rows = [{"text": ' é "b"\nc', "n": "-1.50"}, {"text": "-", "n": "007"}]
    assert write_rows(tmp_path / name, ["text", "n"], iter(rows)) == 2
    assert read_table(tmp_path / name).rows == rows


def test_a_formula_stays_text(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"]
    write_rows(file := tmp_path / "a.csv", cells, [dict(zip(cells, cells, strict=True))])
    assert list(csv.reader(file.read_text().splitlines())) == 2 * [[f"'{cell}" for cell in cells]]


def test_json_lines_hold_only_json(tmp_path):
    write_rows(file := tmp_path / "a.jsonl", ["a"], [{"a": [math.nan, math.inf]}])
    assert file.read_text() == '{"a": [null, "inf"]}\n'


def test_a_full_disk_leaves_nothing_in_the_way(tmp_path):
    def rows():
        yield {"a": 1}
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SettingError, match=r"No space left.*Make room"):
        write_rows(tmp_path / "a.csv", ["a"], rows())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "cause"),
    [("old.csv", "exists"), ("old.csv/a.csv", "cannot be written"), ("a.xlsx", "not a format")],
)
def test_an_output_is_refused_before_the_work(name, cause, tmp_path):
    (old := tmp_path / "old.csv").write_text("kept")
    with pytest.raises(SettingError, match=cause):
        check_output(tmp_path / name)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "kept"
