"""The noised size, and the labels that may be published."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from hushgrad._privacy.accounting import least_noise
from hushgrad._privacy.mechanisms import Keys, Selection, make_plan, new_secret, one_row_each


def keys(count):
    return [Keys(new_secret(seed)) for seed in range(count)]


def test_the_size_has_discrete_laplace_noise_for_a_hundredth_of_epsilon():
    selection = Selection.within(50.0)
    noise = np.array([selection.noised_size(1000, key) - 1000 for key in keys(3000)])
    found = np.bincount(noise.clip(-5, 5) + 5)
    expected = np.diff([0, *stats.dlaplace(0.5).cdf(np.arange(-5, 5)), 1]) * len(noise)
    assert stats.chisquare(found, expected).pvalue > 0.01
    assert min(Selection.within(1.0).noised_size(3, key) for key in keys(20)) == 100


@pytest.mark.parametrize(("epsilon", "threshold"), [(8.0, 32), (3.0, 54), (1.0, 126)])
def test_the_threshold_and_its_price(epsilon, threshold):
    sized, whole = Selection.within(epsilon), least_noise(epsilon, 1e-5, 1.0, 1)
    selection = sized.with_labels(whole, 1e-5, 7000)
    assert selection.threshold == pytest.approx(threshold, rel=0.03)
    assert (
        stats.norm.sf(selection.threshold - 1, scale=selection.label_noise)
        <= selection.label_delta
        <= 1.0001e-6
    )
    plan = {"dataset_size": 7000, "batch_size": 350, "epochs": 3, "steps": None, "noise_multiplier": None}
    without, within = (
        make_plan(**plan, epsilon=epsilon, delta=1e-5, selection=one) for one in (sized, selection)
    )
    assert 1 < within.noise_multiplier / without.noise_multiplier < 1.02
    assert sized.with_labels(whole, 1e-5, 40).threshold < threshold / 3


def test_a_label_passes_as_often_as_its_noised_count_would():
    selection = replace(Selection.within(1.0), label_noise=10.0, label_delta=0.05)
    counts = Counter({"alone": 1, "at the threshold": round(selection.threshold), "common": 100})
    passed = Counter(label for key in keys(600) for label in selection.labels(counts, key))
    assert passed["common"] == 600 and abs(passed["at the threshold"] - 300) < 45
    assert abs(passed["alone"] - 30) < 3 * math.sqrt(30)


def test_a_person_counts_for_one_label():
    labels, owners = "aaab" * 400, [f"p{row // 4}" for row in range(1600)]
    counts, without_one = (Counter(one_row_each(labels[n:], owners[n:])) for n in (0, 4))
    assert counts.total() == 400 and 70 < counts["b"] < 130
    assert (counts - without_one).total() == 1 and not without_one - counts
