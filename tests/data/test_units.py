"""One row is one unit, and no protected unit is scored without noise."""

import datasets
import pytest
import torch
from support.regression import regression_data, regression_model, regression_trainer
from torch.utils.data import ConcatDataset, DataLoader, Subset

import hushgrad
from hushgrad import HushgradError, PerPerson
from hushgrad._data import check_held_out

DATA = regression_data()
TABLE = datasets.Dataset.from_dict({"x": list(range(100)), "user": [n // 4 for n in range(100)]})
ROWS = [{"x": torch.tensor([n, n]), "user": n // 4} for n in range(100)]


@pytest.mark.parametrize(
    "dataset",
    [
        Subset(DATA, [*range(20), 3]),
        Subset(DATA, torch.tensor([*range(20, 40), -1])),
        Subset(Subset(DATA, [*range(20)] * 2), range(21)),
        ConcatDataset([DATA, Subset(DATA, [7])]),
        TABLE.select([*range(20), 0]),
    ],
)
def test_a_row_that_is_listed_twice_is_refused(dataset):
    model = regression_model()
    private = {
        "optimizer": torch.optim.SGD(model.parameters()),
        "noise_multiplier": 1.0,
        "max_grad_norm": 1.0,
    }
    for build in (
        lambda: regression_trainer(dataset=dataset),
        lambda: PerPerson(dataset, range(len(dataset)), max_rows=2),
        lambda: hushgrad.private_mean(model, dataset, print, epsilon=1.0),
        lambda: hushgrad.opacus.PrivacyEngine().make_private(
            module=model, data_loader=DataLoader(dataset), **private
        ),
    ):
        with pytest.raises(HushgradError, match="would count twice"):
            build()


def test_distinct_rows_and_repeats_within_a_person_are_taken():
    halves = ConcatDataset([Subset(DATA, range(20)), Subset(DATA, range(20, 40)), regression_data()])
    people = PerPerson(Subset(DATA, [*range(10)] * 2), [*range(10)] * 2, max_rows=2)
    assert [regression_trainer(dataset=dataset).step().step for dataset in (halves, people)] == [1, 1]


def people(rows):
    return PerPerson(rows, [row["user"] for row in rows], max_rows=4)


@pytest.mark.parametrize(
    ("train", "held_out", "column", "cause"),
    [
        (ROWS, {"dev": ROWS}, None, "is train_dataset"),
        (ROWS[1::2], ROWS[::2], "user", "25 of the people"),
        (people(ROWS[:50]), people(ROWS[50:]), None, "1 of the people"),
        (TABLE.select(range(50)), TABLE.select(range(50, 100)), "user", "1 of the people"),
        (ROWS[:50], [{"x": row["x"].clone()} for row in ROWS[40:]], None, "10 of the rows .* row 0"),
        (TABLE, TABLE.select(range(9)).remove_columns("user"), None, "9 of the rows"),
        (Subset(ROWS, range(50)), Subset(ROWS, range(99, 48, -1)), None, "1 of the rows .* row 50"),
    ],
)
def test_evaluating_on_the_protected_is_refused(train, held_out, column, cause):
    with pytest.raises(HushgradError, match=cause):
        check_held_out(train, held_out, column)


def test_other_people_and_rows_that_agree_by_chance_may_be_evaluated():
    public = [{"x": row["x"]} for row in ROWS[47:]]
    for held_out in (ROWS[48:], people(ROWS[48:]), public, None):
        assert check_held_out(people(ROWS[:48]), held_out, "user") is None
    assert check_held_out(ROWS[:1] * 20, [dict(ROWS[0])]) is None
