"""Extreme stds give the right answer or a clear error, under every method."""

from fractions import Fraction

import numpy as np
import pytest

import fipsdask as fd
from tests.solvers.problems import assert_close
from tests.solvers.test_flat import NIST, certified
from tests.solvers.test_methods import plain

rational = np.vectorize(Fraction, otypes=[object])


def exact_mean(H, y, obs_std):
    """The posterior mean under a standard normal prior, by elimination without rounding."""
    weighted, size = rational(H).T / rational(obs_std) ** 2, H.shape[1]
    rows = np.column_stack([weighted @ rational(H) + np.eye(size, dtype=int), weighted @ rational(y)])
    for k in range(size):
        pivot = rows[k] / rows[k, k]
        rows -= np.outer(rows[:, k], pivot)
        rows[k] = pivot
    return rows[:, -1].astype(float)


def constrained(std):
    """H, y and stds, of which the first observation's is given."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(14, 9)), rng.normal(size=14), np.append(std, np.ones(13))


@pytest.mark.parametrize("std", [1e-4, 1e-5])
@pytest.mark.parametrize("method", ["state", "observation", "iterative"])
def test_one_precise_observation_does_not_drown_the_others(method, std):
    H, y, obs_std = constrained(std)
    assert_close(fd.solve(plain(H, y, 1.0, obs_std), method).mean.values, exact_mean(H, y, obs_std), 1e-7)


def test_the_iterative_method_refuses_what_rounding_has_lost():
    H, y, obs_std = constrained(1e-7)
    posterior = fd.solve(plain(H, 0 * y, 1.0, obs_std), "iterative")
    for member in ("dofs", "log_evidence"):
        with pytest.raises(fd.SolveError, match="ill-conditioned"):
            getattr(posterior, member)
    with pytest.raises(fd.SolveError, match="iterative method"):
        fd.solve(plain(H, y, 1.0, constrained(1e-12)[2]), "iterative", max_iterations=200)


def test_an_error_too_small_to_weigh_by_is_named():
    H, y, obs_std = constrained(1e-160)
    with pytest.raises(fd.InputError, match=r"1e-150 or more.*\('y', 0\)"):
        plain(H, y, 1.0, obs_std)


@pytest.mark.skipif(not NIST.exists(), reason="NIST's reference datasets are not beside this checkout")
@pytest.mark.parametrize("name", ["Norris", "Longley", "Filip"])
def test_a_huge_prior_std_gives_certified_least_squares(name):
    X, y, estimates, stds, residual = certified(name)
    posterior = fd.solve(plain(X, y, 1e15, residual))
    np.testing.assert_allclose(posterior.mean.values, estimates, rtol=1e-6)
    np.testing.assert_allclose(posterior.uncertainty()["posterior_std"], stds, rtol=1e-6)
