import json

import pytest
import torch
from support.oracle import (
    assert_close,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    released_sum,
    splitting_bound,
)
from support.paths import paths
from support.recommender import Recommender, lookups_of, plain_weights, private_trainer, rating_loss, ratings
from torch.utils.data import TensorDataset, default_collate

import hushgrad
from hushgrad import HushgradError

OWNERS = list("abacbadbbeca")


@pytest.mark.parametrize("way", ["list", "tensors", "loop", "micro-batches", "pipeline"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_persons_joint_gradient_is_clipped_once(reduction, way):
    model, rows = Recommender(), ratings()
    groups = [[row for row, owner in zip(rows, OWNERS, strict=True) if owner == name] for name in "abcde"]

    def joint_loss(model, batch):
        return getattr(rating_loss(model, batch), reduction)()

    gradients = example_gradients(model, joint_loss, groups, lambda people: default_collate(people[0]))
    dataset = TensorDataset(*default_collate(rows)) if way == "tensors" else rows
    options = {
        "loop": {"method": "loop"},
        "micro-batches": {"micro_batch_size": 2},
        "pipeline": {"pipeline": hushgrad.SemiSync(lookups_of(model), start_batch=1)},
    }.get(way, {})
    people = hushgrad.PerPerson(dataset, OWNERS, max_rows=4, reduction=reduction)
    trainer = full_batch_trainer(model, rating_loss, people, bound := splitting_bound(gradients), **options)
    assert trainer.step().diagnostics.batch_size == len(people) == 5
    assert_close(released_sum(model, 5), clipped_sum(gradients, bound))
    assert (paths(trainer).looped > 0) == (way == "loop")
    report = json.loads(trainer.report().json())
    assert (report["unit"], report["rows_per_person"], report["dataset_size"]) == ("person", 4, 5)


def test_at_most_k_rows_are_taken_and_all_get_their_turn():
    rows, batches = ratings(), []

    def loss_fn(model, batch):
        batches.append(batch[2])
        return rating_loss(model, batch)

    trainer = full_batch_trainer(Recommender(), loss_fn, hushgrad.PerPerson(rows, OWNERS, max_rows=2), seed=0)
    for _ in range(12):
        trainer.step()
    owner_of = {float(row[2]): owner for row, owner in zip(rows, OWNERS, strict=True)}
    taken = [person for batch in batches if batch.dim() == 2 for person in batch.tolist()]
    assert len(taken) == 36 and all(owner_of[first] == owner_of[second] for first, second in taken)
    assert {rating for batch in batches for rating in batch.flatten().tolist()} == owner_of.keys()


def test_a_seeded_run_is_the_same_in_micro_batches_and_one_at_a_time():
    def run(**options):
        people = hushgrad.PerPerson(ratings(), OWNERS, max_rows=2)
        private_trainer(model := Recommender(), data=people, batch_size=3, **options).fit(progress=False)
        return plain_weights(model)

    assert_close(run(micro_batch_size=2), run(method="loop"))


def test_owners_are_compared_by_value():
    numbers = torch.arange(12) % 3
    for owners in (numbers, list(numbers), numbers.numpy(), [(n, "x") for n in numbers]):
        assert len(hushgrad.PerPerson(ratings(), owners, max_rows=1)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"owners": OWNERS[1:]}, "11 owners for 12 rows"),
        ({"owners": [float("nan")] * 12}, "owner of row 0"),
        ({"owners": [None] * 12}, "owner of row 0"),
        ({"owners": list(torch.full((12,), torch.nan).double().numpy())}, "owner of row 0"),
        ({"owners": [object() for _ in OWNERS]}, "owner of row 0"),
        ({"owners": dict(enumerate(OWNERS))}, "owners is a dict"),
        ({"max_rows": 0}, "max_rows"),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(HushgradError, match=message):
        hushgrad.PerPerson(ratings(), **{"owners": OWNERS, "max_rows": 2} | options)


def test_people_inside_another_dataset_are_refused():
    some = torch.utils.data.Subset(hushgrad.PerPerson(ratings(), OWNERS, max_rows=2), range(4))
    with pytest.raises(HushgradError, match="wrap them last"):
        private_trainer(Recommender(), data=some)
