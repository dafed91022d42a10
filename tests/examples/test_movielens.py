import json
import re
import subprocess
import sys

import movielens
import pytest
from _ratings import read_ratings
from support.ranks import environment

from hushgrad._cli.files import InputError

COLUMNS = dict.fromkeys(["user", "item", "rating"])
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


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffUser;Movie;Rating\r\n07;a;3,5\r\n\r\n;;\r\nNA;b;1\r\n",
        "\nrating\tuser_id\titem\n3.5\t07\ta\n1\tNA\tb",
        "\n".join(
            json.dumps({"user": u, "item": i, "score": r}) for u, i, r in [("07", "a", 3.5), ("NA", "b", 1)]
        ),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    assert read_ratings(tmp_path / "file", COLUMNS) == (["07", "NA"], ["a", "b"], [3.5, 1.0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item,rating\n1,2,good", "line 2 has user"),
        ("user,item,rating\n1,2,3\n1,2", "line 3 has 2 cells"),
        ("user,item,rating\n1,2,3,5", "line 2 has 4 cells"),
        ("user,item,rating,score\n1,2,3,4", "2 columns could be the rating"),
        ("user,item,rating\n", "no examples"),
    ],
)
def test_a_file_that_would_need_a_guess_is_refused(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=message):
        read_ratings(tmp_path / "file", COLUMNS)
