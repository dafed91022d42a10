"""What the noised histograms find of a column."""

import json
import random
import statistics
from collections import Counter

import numpy as np
import pytest

from hushgrad._cli.synthesize.columns import OTHER, UNKNOWN, Column, Span, binned
from hushgrad._cli.synthesize.given import Given
from hushgrad._cli.synthesize.notation import Date, Number, best_notation, notations_of
from hushgrad._cli.synthesize.survey import LeftOut, is_identifier, survey
from hushgrad._privacy.mechanisms import Histograms, Keys, new_secret


def budget(noise=8.0, seed=0, number=0):
    return Histograms(noise, 1e-7, Keys(new_secret(seed)), number)


def surveyed(cell, given=None, seed=0, size=5000):
    rng = random.Random(seed)
    cells = [str(cell(rng)) for _ in range(size)]
    column = survey("x", cells, given, budget(seed=seed), 16)
    assert Column.restored(json.loads(json.dumps(column.stored()))) == column
    return column, cells, column.decode(rng.choices(range(len(column.counts)), column.counts, k=size), rng)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "0",
            "-12",
            "0.25",
            "-0.001",
            "1,234,567",
            "$1,200.55",
            "-$3",
            "3,5",
            "1.234,56 €",
            "12.5%",
            "9" * 25,
        ),
        *(
            "2021-03-04",
            "31/12/1969",
            "12/31/2021",
            "04.03.2021 17:30",
            "2021-03-04T05:06:07Z",
            "04-Mar-2021",
            "17:30",
        ),
    ],
)
def test_a_cell_is_written_as_it_was_read(text):
    notation = best_notation({notations_of(text): 1})
    assert notation.write(notation.read(text)) == text


@pytest.mark.parametrize(
    "text", ["", "-", ".", "$", "02139", "1e999", "inf", "1_000", "１２", "2021-02-30", "9" * 5000]
)
def test_other_cells_are_text(text):
    assert not notations_of(text)


NUMBERS = {
    "ages": lambda rng: int(rng.triangular(18, 90, 30)),
    "years": lambda rng: rng.randint(1995, 2020),
    "latitudes": lambda rng: f"{rng.gauss(40.7, 0.1):.4f}",
    "both signs": lambda rng: rng.gauss(0, 1),
    "mostly zero": lambda rng: 0 if rng.random() < 0.8 else int(rng.lognormvariate(8, 0.5)),
    "decimal commas": lambda rng: f"{rng.uniform(1, 9):.1f}".replace(".", ",").removesuffix(",0"),
    "thousands": lambda rng: f"{int(rng.lognormvariate(6.8, 0.5)):,}",
    "days first": lambda rng: f"{rng.randint(1, 28):02}/{rng.randint(1, 12):02}/{rng.randint(2019, 2023)}",
    "times of day": lambda rng: f"{rng.randint(9, 16):02}:{rng.randrange(60):02}",
    "days in digits": lambda rng: f"{rng.randint(2019, 2023)}{rng.randint(1, 12):02}{rng.randint(1, 28):02}",
    "births": lambda rng: f"{rng.randint(1940, 2005)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", NUMBERS)
def test_drawn_numbers_have_the_distribution_of_the_real_ones(kind, seed):
    column, real, drawn = surveyed(NUMBERS[kind], seed=seed, size=3000)
    real, drawn = (np.sort([column.notation.read(text) for text in cells]) for cells in (real, drawn))
    gaps = np.searchsorted(real, real, "right") - np.searchsorted(drawn, real, "right")
    assert not column.categories and np.abs(gaps).max() < 0.1 * len(real)
    reach = (real[-1] - real[0]) / 2
    assert np.mean((real[0] - reach <= drawn) & (drawn <= real[-1] + reach)) > 0.98


@pytest.mark.parametrize(
    ("cell", "notation"),
    [
        (lambda rng: f"{rng.randint(400, 2500):,}".replace(",", "."), Number(0, ",", ".")),
        (lambda rng: f"{rng.uniform(0.5, 5):.3f}".replace(".", ","), Number(3, ",")),
        (lambda rng: f"{rng.uniform(1, 5):.3f}", Number(3)),
        (lambda rng: f"{rng.randint(1000, 9000):,}", Number(0, ".", ",")),
        (lambda rng: rng.choice([0, 0, f"${rng.uniform(1, 2000):,.2f}"]), Number(2, ".", ",", "$")),
        (lambda rng: f"{rng.choice([1, 2, 3, 4, 25]):02}/{rng.randint(1, 12):02}/2021", Date("%d/%m/%Y")),
        (lambda rng: f"2021-03-{rng.randint(1, 28):02} 00:00:00", Date("%Y-%m-%d 00:00:00")),
        (lambda rng: f"2021-03-04 {rng.choice([0, 0, 9]):02}:00:00", Date("%Y-%m-%d %H:%M:%S")),
        (lambda rng: f"2021{rng.randint(1, 12):02}{rng.randint(1, 28):02}", Date("%Y%m%d")),
    ],
)
def test_cells_that_can_be_read_in_one_way_decide_for_the_others(cell, notation):
    assert surveyed(cell, size=2000)[0].notation == notation


def test_another_currency_is_not_read_as_the_columns():
    _, _, drawn = surveyed(lambda rng: rng.choice([f"${rng.randint(5, 50)}"] * 2 + [f"¥{rng.random()}"]))
    assert OTHER in drawn and all(4 <= int(text[1:]) < 64 for text in drawn if text != OTHER)


def test_a_columns_name_can_say_that_it_holds_names_or_ids():
    ids = "phone_number,account no.,ID Number,customerid,PATIENTID,email_addr,fname,name_first,address_line1,userId"
    others = "paid,grid,PhoneService,number,room_number,patients,name_length,line"
    assert all(map(is_identifier, ids.split(","))) and not any(map(is_identifier, others.split(",")))


@pytest.mark.parametrize("seed", range(5))
def test_codes_and_spikes_stay_exact_and_missing_marks_keep_their_spelling(seed):
    column, _, drawn = surveyed(lambda rng: rng.choice(["1.0", "2", "9", "99", "?", "<5"]), seed=seed)
    assert set(drawn) == {"1", "2", "9", "99", "?", "<5"}
    assert len(set(column.encode(["1", "1.00", "-7"]))) == 1 and column.encode(["never seen"]) == [UNKNOWN]


def test_noise_invents_no_numbers_far_from_the_real_ones():
    flags, days = ["1"] * 120 + ["0"] * 7880, [str(n % 5000) for n in range(0, 8000, 7)] * 7
    for seed in range(40):
        flag, day = (
            survey("x", cells, Given(notation=Number()), budget(18.0, seed), 16) for cells in (flags, days)
        )
        assert flag.bins[0][0].low == 0 <= day.bins[0][0].low and flag.bins[-1][-1].high <= 4


def test_rare_categories_are_pooled_only_where_there_are_many():
    column, _, _ = surveyed(lambda rng: rng.choice(["a", "b", "c", f"rare {rng.random()}"]))
    assert column.categories.keys() == {"a", "b", "c", OTHER}
    assert surveyed(lambda rng: "a" if rng.random() < 0.998 else "rare")[0].categories.keys() == {"a"}


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (lambda rng: f"Dear {rng.random()}", "free text"),
        (lambda rng: rng.choice(["", "", "none given", f"a{rng.random()}", f"b{rng.random()}"]), "free text"),
        (lambda rng, serial=iter(range(10**6)): next(serial), "ids"),  # noqa: B008
        (lambda rng: rng.randrange(2 * 10**9, 10**10), "ids"),
        (lambda rng: "", "filled"),
    ],
)
def test_names_ids_and_free_text_are_left_out(cell, reason):
    with pytest.raises(LeftOut, match=reason):
        surveyed(cell)


def test_amounts_that_hardly_repeat_are_no_ids():
    assert surveyed(lambda rng: int(rng.lognormvariate(13, 1)))[0].notation == Number()


def test_a_given_schema_decides_the_type_and_bounds_the_values():
    column, _, _ = surveyed(lambda rng: rng.choice(["10", "20"]), Given(("10", "20", "unseen")))
    assert list(column.categories) == ["10", "20", "unseen"] and not column.notation
    assert surveyed(lambda rng: rng.choice(["10", "20"]), Given())[0].categories.keys() == {"10", "20"}
    for size in (5, 5000):
        limits = Given(notation=Number(), limits=(17, 90))
        assert set(map(int, surveyed(lambda rng: rng.randint(17, 90), limits, size=size)[2])) <= set(
            range(17, 91)
        )
    assert Date().write(10**9) == "9999-12-31"


def test_a_spike_has_a_bin_to_itself():
    spans = [Span(low, low + 1, 5000 if low == 40 else 50) for low in range(100)]
    bins = binned(spans, 16)
    assert [spans[40]] in bins and 15 <= len(bins) <= 18 and [span for run in bins for span in run] == spans


def test_each_release_has_fresh_noise_of_its_share_and_none_is_unpaid():
    first, second = budget(), budget(number=1)
    draws = np.array([histograms.counts([0] * 4000, 0.25) for histograms in (first, first, second)])
    assert statistics.pstdev(draws.flatten().tolist()) == pytest.approx(16, rel=0.03)
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.06
    with pytest.raises(AssertionError, match="more than is charged"):
        first.counts([0], 0.51)


def test_a_value_of_one_unit_passes_no_more_often_than_delta():
    passed = Histograms(50.0, 0.02, Keys(new_secret(0))).common(Counter(range(50_000)), 0.5)
    assert 0.007 < len(passed) / 50_000 <= 0.011
