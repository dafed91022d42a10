"""The argument for correlated noise's ε, checked by numbers. It reads the noise and the charge off the mechanism."""

import itertools
import math

import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from scipy.special import logsumexp

from hushgrad._privacy.mechanisms import CorrelatedDPSGD, Keys, correlated


def column_norm(groups, decay):
    """The tempting constant, which is right only for an item that takes part once."""
    return 1 / (1 - decay**2)


def filter_of(mechanism, steps):
    """The matrix from standard normals to the noise of each step, at a bound of 1."""
    keys, matrix = Keys(bytes(32)), np.zeros((steps, steps))
    for step in range(steps):
        noise = mechanism.noise(keys, step, mechanism.noise_multiplier)(0, 0)
        matrix[step, step] = noise.std
        matrix[step, step - 1] -= noise.std * noise.decay
    return matrix


def least_eigenvalue(groups, decay, steps):
    """Of Σ − σ²EEᵀ, in units of σ², for the worst group."""
    matrix = filter_of(CorrelatedDPSGD(1000, 1, 1.7, groups, decay), steps) / 1.7
    of_groups = (np.diag(np.arange(steps) % groups == group) for group in range(groups))
    return min(np.linalg.eigvalsh(matrix @ matrix.T - each)[0] for each in of_groups)


def test_the_noise_holds_an_independent_draw_at_each_step_of_any_group():
    rng = np.random.default_rng(0)
    for _ in range(150):
        settings = int(rng.integers(1, 13)), 1 - 10 ** rng.uniform(-2.5, 0), int(rng.integers(1, 70))
        assert least_eigenvalue(*settings) > -1e-9, settings


def test_no_smaller_constant_would_do_for_a_long_run(monkeypatch):
    right = correlated.variance_factor
    for wrong in (column_norm, lambda groups, decay: 0.98 * right(groups, decay)):
        monkeypatch.setattr(correlated, "variance_factor", wrong)
        assert least_eigenvalue(3, 0.7, 300) < -1e-3


def constant(outputs):
    return np.ones_like(outputs)


def adaptive(outputs):
    """The item's gradient follows the sign of all that was released before it."""
    return np.where(outputs.cumsum(1) - outputs >= 0, 1.0, -1.0)


def simulated_delta(mechanism, steps, epsilon, gradients, count=30_000):
    """The true δ in one dimension, from the exact likelihood ratio over all groups and samples."""
    groups, rate, rng = mechanism.groups, mechanism.sample_rate, np.random.default_rng(1)
    patterns, chances = [], []
    for group, taken in itertools.product(range(groups), itertools.product((0, 1), repeat=steps // groups)):
        patterns.append(np.zeros(steps))
        patterns[-1][group::groups] = taken
        chances.append(math.prod(rate if is_taken else 1 - rate for is_taken in taken) / groups)
    matrix = filter_of(mechanism, steps)
    precision = np.linalg.inv(matrix @ matrix.T)

    def log_ratio(outputs):
        shifts = (gradients(outputs) * pattern for pattern in patterns)
        terms = [((shift @ precision) * (outputs - shift / 2)).sum(1) for shift in shifts]
        return logsumexp(terms, axis=0, b=np.array(chances)[:, None])

    absent = rng.standard_normal((count, steps)) @ matrix.T
    present, taken = absent.copy(), rng.choice(patterns, count, p=chances)
    for step in range(steps):
        present[:, step] += taken[:, step] * gradients(present)[:, step]
    return max(
        np.maximum(0, -np.expm1(epsilon - loss)).mean() for loss in (log_ratio(present), -log_ratio(absent))
    )


@pytest.mark.parametrize("gradients", [constant, adaptive])
def test_the_claimed_delta_holds_in_a_simulation_and_fails_with_the_wrong_constant(gradients, monkeypatch):
    mechanism, steps, epsilon = CorrelatedDPSGD(100, 25, 1.5, 2, 0.7), 8, 1.0
    sigma, rate, rounds = mechanism.cost(steps)
    one = from_gaussian_mechanism(sigma, sampling_prob=rate, value_discretization_interval=1e-3)
    claimed = one.self_compose(rounds).get_delta_for_epsilon(epsilon)
    true = simulated_delta(mechanism, steps, epsilon, gradients)
    monkeypatch.setattr(correlated, "variance_factor", column_norm)
    wrong = simulated_delta(mechanism, steps, epsilon, gradients)
    print(
        f"\n{gradients.__name__}: claimed δ {claimed:.4f}, true {true:.4f}, with the wrong constant {wrong:.4f}"
    )
    assert 0 < true < 0.9 * claimed and wrong > 1.5 * claimed


def test_the_simulation_finds_the_accountants_delta_for_independent_noise():
    one = from_gaussian_mechanism(1.5, sampling_prob=0.5, value_discretization_interval=1e-3)
    found = simulated_delta(CorrelatedDPSGD(100, 50, 1.5, 1, 0.0), 4, 1.0, constant)
    assert found == pytest.approx(one.self_compose(4).get_delta_for_epsilon(1.0), rel=0.06)
