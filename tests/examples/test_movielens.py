import re
import subprocess
import sys

import movielens
import pytest
from _shared import InputError
from support.ranks import environment

COLUMNS = ["user", "item", "rating"]
SMALL = [
    "--rows",
    "256",
    "--epochs",
    "3",
    "--table-lr",
    "3",
    "--seed",
    "0",
    "--epsilon",
    "30",
    "--delta",
    "1e-4",
]


@pytest.fixture
def data(tmp_path):
    """A rating is its film's quality, so a model that learns beats the global mean."""
    rows = [f"{user},{film},{1 + film % 5}" for user in range(200) for film in range(10)]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating", *rows]))
    return ["--data", str(tmp_path / "ratings.csv"), *SMALL]


@pytest.mark.parametrize(
    "options",
    [
        "--batch-size 200 --no-privacy --schedule no-stash",
        "--batch-size 200 --lazy-noise",
        "--batch-size 20 --per-person 6 --max-norm 0.5",
    ],
)
def test_it_learns(data, options):
    assert movielens.main([*data, *options.split()]) < 0.8


@pytest.mark.heavy
def test_two_ranks_under_torchrun_equal_one_process(data):
    options = [*data, "--batch-size", "200", "--schedule", "stash"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", movielens.__file__, *options]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    assert float(re.search(r"RMSE (\S+)", done.stdout)[1]) == pytest.approx(movielens.main(options), abs=1e-3)


def test_ids_are_read_as_they_are_written(tmp_path):
    (tmp_path / "file").write_bytes("\ufeffrating,item,user\r\n3.5,a,07\r\n\r\n1,b,NA\r\n".encode())
    assert movielens.read_ratings(tmp_path / "file", COLUMNS) == (("07", "NA"), ("a", "b"), [3.5, 1.0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item,rating\n1,2,good", "line 2 has the rating 'good'"),
        ("user,item,rating\n1,2,nan", "line 2 has the rating 'nan'"),
        ("user,item,rating\n1,,3", "line 2 has no item"),
        ("user,item,rating\n1,2,3\n1,2", "line 3 does not have the header's 3 cells"),
        ("user,item,rating\n1,2,3,5", "line 2 does not have the header's 3 cells"),
        ('user,item,rating\n1,"2,3\n1,2,3', "unexpected end of data"),
        ("user,item,rating,rating\n1,2,3,4", "header has each of"),
        ("user;item;rating\n1;2;3", "but it has .'user;item;rating'."),
        ("user,item,rating\né,2,3", "Check --encoding"),
        ("user,item,rating\n", "no rows"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    if text is not None:
        (tmp_path / "file").write_text(text, "cp1252")
    with pytest.raises(InputError, match=message):
        movielens.read_ratings(tmp_path / "file", COLUMNS)
