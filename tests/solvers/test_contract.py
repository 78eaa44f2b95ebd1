"""What every method must do, held against dense textbook formulas."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fipsdask as fd
from tests.reference import Dense
from tests.solvers.problems import PRIORS, assert_close, assert_solves, shrink, towers

pytestmark = pytest.mark.parametrize("method", ["state", "observation", "sequential", "iterative"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    shrink(monkeypatch)


@pytest.mark.parametrize("prior", PRIORS)
@settings(max_examples=3)
@given(
    source=st.sampled_from(["sparse", "dense", "dask"]),
    correlated=st.booleans(),
    masked=st.booleans(),
    m=st.integers(2, 160),
    seed=st.integers(0, 99),
)
def test_matches_the_textbook(method, prior, source, correlated, masked, m, seed):
    problem, arrays = towers(prior, source, correlated, masked, m, seed)
    posterior = fd.solve(problem, method)
    assert posterior.method == method
    assert_solves(posterior, arrays)


def test_another_gamma_is_not_a_factor_on_the_first(method):
    problem, arrays = towers()
    posterior = fd.solve(problem, method, gamma=0.3)
    assert_solves(posterior.with_gamma(4), arrays)
    assert_solves(posterior, arrays)


def test_no_observations_give_the_prior(method):
    problem, arrays = towers(m=0)
    posterior = fd.solve(problem, method)
    np.testing.assert_array_equal(posterior.mean.values, arrays["x0"])
    assert_close(posterior.cov().dense(), arrays["B"])
    assert posterior.dofs == pytest.approx(0, abs=1e-9)
    assert posterior.draws(3, seed=0).data.compute().std(axis=0).max() > 0


@pytest.mark.parametrize("prior", ["exponential", "sum"])
def test_draws_have_the_posterior_covariance(method, prior):
    problem, arrays = towers(prior, m=40)
    dense, count = Dense(**arrays, gamma=2), 600 if method == "iterative" else 4000
    values, vectors = np.linalg.eigh(dense.cov)
    whitening = vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])
    white = (fd.solve(problem, method, gamma=2).draws(count, 1, chunk=128).data.compute() - dense.mean) @ whitening
    assert np.abs(white.mean(axis=0)).max() < 4.5 / np.sqrt(count)
    # The eigenvalues of a sample covariance of white noise lie within (1 ± √(size / count))².
    spread, singular = np.sqrt(white.shape[1] / count), np.linalg.svd(white / np.sqrt(count), compute_uv=False)
    assert np.abs(singular - 1).max() < 1.15 * spread
    assert (white**2).mean() == pytest.approx(1, abs=4 * np.sqrt(2 / white.size))


def test_a_seed_fixes_the_draws_whatever_the_chunks(method, monkeypatch):
    problem, _ = towers()
    posterior = fd.solve(problem, method)
    first = posterior.draws(70, seed=3).data.compute()
    assert_close(posterior.draws(70, seed=3, chunk=9).data.compute(), first, 1e-8)
    assert np.abs(posterior.draws(70, seed=4).data.compute() - first).max() > 1
    monkeypatch.undo()
    assert_close(fd.solve(towers()[0], method).draws(70, seed=3).data.compute(), first, 1e-8)


@pytest.mark.parametrize("stored", [False, True])
def test_a_saved_posterior_opens_and_draws_again(method, stored, tmp_path):
    problem, arrays = towers()
    if stored:
        problem.to_zarr(tmp_path / "problem.zarr")
        problem = fd.open_problem(tmp_path / "problem.zarr")
    posterior = fd.solve(problem, method, gamma=2)
    posterior.to_zarr(tmp_path / "posterior.zarr")
    opened = fd.open_posterior(tmp_path / "posterior.zarr")
    assert opened.method == method
    assert_solves(opened, arrays)
    assert_close(opened.draws(20, seed=1).data.compute(), posterior.draws(20, seed=1).data.compute())


def test_a_nan_in_the_operator_is_named(method):
    problem, arrays = towers(source="dense")
    arrays["H"][9, -1] = np.nan
    obs = problem.given.obs
    forward = fd.Operator(arrays["H"], obs.space, problem.prior.space)
    with pytest.raises(fd.InputError, match=r"nan at the row \('ch4', .*column \('bias', 2\)"):
        fd.solve(fd.Problem(problem.prior, problem.prior_cov, obs, fd.Independent(), forward), method)
