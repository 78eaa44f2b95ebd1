"""What is particular to each method: passes over H, lost digits, convergence and estimates."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fipsdask as fd
from fipsdask.solvers.gaussian.iterative import estimates
from fipsdask.solvers.gaussian.observation import modeled_covariance
from fipsdask.solvers.gaussian.state import projection as state
from fipsdask.solvers.methods import METHODS
from tests.reference import Dense
from tests.solvers.problems import assert_close, assert_solves, shrink, towers


def plain(H, y, prior_std=1.0, obs_std=1.0):
    state, rows = fd.Space({"x": pd.RangeIndex(H.shape[1])}), fd.Space({"y": pd.RangeIndex(H.shape[0])})
    white = fd.Independent()
    forward = fd.Operator(H, rows, state)
    return fd.Problem(
        fd.Vector(0, state), white.with_std(prior_std), fd.Vector(y, rows), white.with_std(obs_std), forward
    )


LOADS = Counter()


def counting(chunk, block_id=None):
    LOADS[block_id] += 1
    return chunk


@pytest.mark.parametrize("correlated", [False, True])
def test_the_state_method_reads_each_chunk_once(correlated, monkeypatch):
    shrink(monkeypatch)
    problem, arrays = towers(correlated=correlated, m=150)
    data, given = da.from_array(arrays["H"], (13, 40)), problem.given
    forward = fd.Operator(data.map_blocks(counting, meta=data._meta), given.obs.space, problem.prior.space)
    LOADS.clear()
    posterior = fd.solve(fd.Problem(problem.prior, problem.prior_cov, given.obs, given.obs_cov, forward), "state")
    posterior.with_gamma(3).uncertainty()
    posterior.draws(5).quantile(0.5)
    assert np.isfinite(posterior.log_evidence)
    assert list(LOADS.values()) == [1] * data.npartitions


def test_several_passes_give_the_same_triangle(monkeypatch):
    shrink(monkeypatch)
    in_three = replace(METHODS["state"], project=lambda *given: replace(state.project(*given), patch_count=3))
    monkeypatch.setitem(METHODS, "state", in_three)
    problem, arrays = towers()
    posterior = fd.solve(problem, "state")
    assert len(posterior.plan.patches) == 3
    assert_solves(posterior, arrays)


def test_ill_conditioned_normal_equations_switch_to_the_square_root_form():
    step, y = 2.0**-24, np.array([1.0, 2.0, 4.0])
    H = np.array([[1, 1], [1, 1 + step], [1, 1 - step]])
    exact, prior = np.vectorize(Fraction)(H), Fraction(1, 10**18)
    (a, b), (_, d) = exact.T @ exact + prior * np.eye(2, dtype=int)
    cov = np.array([[d, -b], [-b, a]]) / (a * d - b * b)
    posterior = fd.solve(plain(H, y, 1e9))
    np.testing.assert_allclose(posterior.mean.values, (cov @ exact.T @ y.astype(int)).astype(float), rtol=1e-7)
    np.testing.assert_allclose(posterior.cov().dense(), cov.astype(float), rtol=1e-7)
    assert_close(posterior.averaging_kernel().dense(), (cov @ exact.T @ exact).astype(float), 1e-7)


def test_a_close_fit_keeps_the_digits_of_its_misfit():
    rng = np.random.default_rng(0)
    H, noise = rng.random((50, 3)), rng.normal(size=50)
    posterior = fd.solve(plain(H, H @ np.full(3, 1e8) + noise, 1e13))
    assert posterior.reduced_chi2 == pytest.approx(np.linalg.lstsq(H, noise)[1][0] / 50, 1e-6)


def test_a_vague_prior_moves_a_wide_problem_to_the_state_method(monkeypatch):
    monkeypatch.setitem(METHODS, "state", replace(METHODS["state"], handicap=(100, 1)))
    rng = np.random.default_rng(0)
    H, y, std = rng.random((20, 60)), rng.random(20), np.append(1e8, np.ones(59))
    assert fd.plan(plain(H, y, std)).method == fd.solve(plain(H, y)).method == "observation"
    posterior = fd.solve(plain(H, y, std))
    assert posterior.method == "state"
    assert_close(posterior.cov().dense(), np.linalg.inv(H.T @ H + np.diag(std**-2)))
    with pytest.raises(fd.SolveError, match="method='state'"):
        fd.solve(plain(H, y, std), "observation")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_squares_that_overflow_give_the_answer_or_an_error():
    problem = plain(1e200 * np.eye(3, 2), np.ones(3))
    np.testing.assert_allclose(fd.solve(problem, "state").mean.values, 1e-200)
    for method in ("observation", "iterative"):
        with pytest.raises(fd.SolveError):
            fd.solve(problem, method)


def test_not_converging_is_an_error():
    with pytest.raises(fd.SolveError, match=r"did not converge.*after 2 iterations"):
        fd.solve(towers()[0], "iterative", max_iterations=2)


def test_estimates_lie_within_their_monte_carlo_errors():
    rng, size = np.random.default_rng(0), estimates.EXACT_SIZE + 200
    H = sparse.random_array((300, size), density=0.01, rng=rng, format="csr")
    y, std = rng.normal(size=300), rng.uniform(0.3, 4, size)
    posterior = fd.solve(plain(H, y, std), "iterative")
    dense = Dense(H.toarray(), np.diag(std**2), np.eye(300), np.zeros(size), y)
    for name in ("dofs", "log_evidence"):
        error = getattr(posterior, f"{name}_error")
        assert abs(getattr(posterior, name) - getattr(dense, name)) < 3.5 * error < 15
    off, error = posterior.variances.values - np.diag(dense.cov), posterior.variances_error.values
    np.testing.assert_allclose(off[error == 0], 0, atol=1e-7)
    assert 0.6 < np.sqrt(np.mean((off[error > 0] / error[error > 0]) ** 2)) < 1.3
    assert "posterior_std_error" in posterior.uncertainty()
    exact = fd.solve(plain(H, y, std), "state")
    assert (exact.dofs_error, exact.log_evidence_error, exact.variances_error.values.max()) == (0, 0, 0)


def test_variances_that_the_observation_method_would_cancel_are_refused():
    H = np.random.default_rng(0).random((3, 6))
    H[1:, 0] = 0
    posterior = fd.solve(plain(H, np.ones(3), np.append(1e8, np.ones(5))), "observation")
    first = fd.Operator(np.eye(1, 6), fd.Space({"first": [0]}), posterior.space)
    for ask in (posterior.uncertainty, posterior.cov, lambda: posterior.uncertainty(first)):
        with pytest.raises(fd.SolveError, match="cannot resolve"):
            ask()


def test_a_wide_dense_operator_is_multiplied_in_pieces(monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(modeled_covariance, "PIECE_COLUMNS", 37)
    rng = np.random.default_rng(0)
    H, std, y = rng.random((50, 200), np.float32), rng.random(200), rng.random(50)
    H[:, 30:80:3], H[:20, 150:], std[::9] = 0, 0, 0
    H[38:] *= rng.random((12, 200)) < 0.1
    state, rows = (fd.Space({"a": pd.RangeIndex(size, name="k")}) for size in (200, 50))
    white, forward = fd.Independent(), fd.Operator(H, rows, state)
    problem = fd.Problem(fd.Vector(0.0, state), white.with_std(std), fd.Vector(y, rows), white, forward)
    with monkeypatch.context() as patch:
        patch.delattr(modeled_covariance, "_pack")
        found = fd.solve(problem, "observation").mean.values
    spread = H * std**2
    assert_close(found, spread.T @ np.linalg.solve(spread @ H.T + np.eye(50), y), 1e-10)
