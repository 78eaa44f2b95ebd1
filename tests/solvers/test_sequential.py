"""The sequential method against dense formulas, and what it chooses, refuses and holds in memory."""

import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import fipsdask as fd
from fipsdask.model.operators import matrices
from fipsdask.solvers.gaussian.sequential import assembly, schedule, solution
from fipsdask.solvers.methods import METHODS
from fipsdask.store.forward import StoredForward
from tests.reference import Dense
from tests.solvers.problems import assert_close
from tests.solvers.records import ERRORS, SECTORS, WHITE, banded, record


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(schedule, "WINDOW_VARIABLES", 3)
    monkeypatch.setattr(schedule, "SPAN_BYTES", 12_000)
    monkeypatch.setattr(assembly, "PANEL_ENTRIES", 300)
    monkeypatch.setattr(solution, "BATCH_ROWS", 3)


def with_flat(dense, flat, H, B, R, x0, y, gamma):
    """Turn the answer for elements that are fixed into that for flat ones, by generalized least squares."""
    S, X = H @ B @ H.T + R / gamma, H[:, flat]
    weighed = np.linalg.solve(S, X)
    information, score = X.T @ weighed, weighed.T @ (y - H @ x0)
    effect, estimate = (np.eye(len(x0)) - dense.kernel)[:, flat], np.linalg.solve(information, score)
    dense.mean = dense.mean + effect @ estimate
    dense.cov = dense.cov + effect @ np.linalg.solve(information, effect.T)
    dense.kernel = dense.kernel + effect @ np.linalg.solve(information, weighed.T @ H)
    dense.dofs = np.trace(dense.kernel)
    dense.reduced_chi2 -= score @ estimate / len(y)
    dense.log_evidence += (score @ estimate - np.linalg.slogdet(information / (2 * np.pi))[1]) / 2


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("noise", ERRORS)
@settings(max_examples=max(settings().max_examples // 10, 3))
@given(
    sectors=st.lists(st.sampled_from(SECTORS), min_size=1, max_size=3),
    masked=st.booleans(),
    flat=st.booleans(),
    lag=st.integers(1, 6),
    m=st.integers(1, 100),
    gamma=st.sampled_from([1, 0.3]),
    seed=st.integers(0, 999),
)
def test_matches_the_textbook(noise, sectors, masked, flat, lag, m, gamma, seed):
    problem, arrays = record(sectors, noise, masked, flat, lag, m=m, seed=seed)
    posterior, dense = fd.solve(problem, "sequential", gamma), Dense(**arrays, gamma=gamma)
    if flat:
        with_flat(dense, problem.prior_cov.flat, **arrays, gamma=gamma)
    n = len(dense.mean)
    assert_close(posterior.mean.values, dense.mean, 1e-7)
    assert_close(posterior.variances.values, np.diag(dense.cov), 1e-7)
    assert_close(posterior.cov().dense(), dense.cov, 1e-7)
    assert_close(posterior.averaging_kernel().dense(), dense.kernel, 1e-7)
    for name in ("dofs", "reduced_chi2", "log_evidence"):
        assert getattr(posterior, name) == pytest.approx(getattr(dense, name), rel=1e-7, abs=1e-9)
    weights = np.vstack([np.eye(n), np.eye(n), np.tri(n)[::9] - np.tri(n, k=-20)[::9], np.zeros(n)])
    W = fd.Operator(weights, fd.Space({"sum": range(len(weights))}), posterior.space)
    assert_close(posterior.uncertainty(W)["posterior_std"] ** 2, ((weights @ dense.cov) * weights).sum(axis=1), 1e-7)


@pytest.mark.usefixtures("small_windows")
def test_draws_have_the_posterior_covariance_under_chained_errors():
    problem, arrays = record(["exponential", "shared"])
    dense, count = Dense(**arrays), 4000
    values, vectors = np.linalg.eigh(dense.cov)
    whitening = vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])
    white = (fd.solve(problem, "sequential").draws(count, 1).data.compute() - dense.mean) @ whitening
    singular = np.linalg.svd(white / np.sqrt(count), compute_uv=False)
    assert np.abs(singular - 1).max() < 1.15 * np.sqrt(white.shape[1] / count)


@pytest.mark.usefixtures("small_windows")
def test_cross_validation_is_that_of_the_state_method():
    problem, _ = record()
    ours, theirs = (fd.solve(problem, method).cross_validate(by="site") for method in ("sequential", "state"))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("where", ["prior", "errors"])
def test_an_unknown_timescale_has_the_posterior_of_the_state_method(where):
    inputs, scale = inputs_of(banded(16, cells=2)), fd.Unknown("days", stats.lognorm(0.5, scale=2))
    if where == "prior":
        inputs[1] = fd.Kronecker(fd.Exponential("time", scale), WHITE)
    else:
        inputs[3] = fd.Exponential("time", scale, within="site").with_std(3.0) + WHITE
    ours, theirs = (fd.solve(fd.Problem(*inputs), method) for method in ("sequential", "state"))
    assert_close(ours.mean.values, theirs.mean.values, 1e-3)
    assert_close(ours.variances.values, theirs.variances.values, 1e-3)
    assert ours.log_evidence == pytest.approx(theirs.log_evidence, abs=1e-2)


@pytest.mark.usefixtures("small_windows")
def test_a_stored_operator_whose_rows_are_in_no_order_is_read_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(matrices, "BLOCK_ROWS", 10)
    problem, arrays = record(noise="independent", steps=30, m=150)
    problem.to_zarr(tmp_path / "p.zarr")
    loads, load = [], StoredForward.load_band
    monkeypatch.setattr(StoredForward, "load_band", lambda own, band: loads.append(band) or load(own, band))
    assert_close(fd.solve(fd.open_problem(tmp_path / "p.zarr"), "sequential").mean.values, Dense(**arrays).mean)
    assert len(loads) == 2 * len(set(loads)) > 10


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(("rows", "lag"), [(1, 1), (2, 2), (2, 4), (5, 3)])
def test_steps_with_fewer_rows_than_cells(rows, lag):
    problem = banded(15, cells=6, rows=rows, lag=lag)
    problem = problem.with_obs(np.where(np.arange(15 * rows) // rows == 7, np.nan, problem.obs.values))
    B, H = problem.prior_cov.dense(), problem.forward.dense()
    dense = Dense(H, B, np.eye(len(H)), problem.prior.values, problem.obs.values)
    posterior = fd.solve(problem, "sequential")
    assert_close(posterior.mean.values, dense.mean)
    assert_close(posterior.cov().dense(), dense.cov)


def test_the_effect_of_an_early_total_fades_without_changing_its_std():
    problem = banded(1500, cells=2, rows=1)
    W = fd.aggregate.sum(problem.prior.space, pd.Grouper(level="time", freq="MS"))
    posterior = fd.solve(problem, "sequential")
    assert_close(posterior.uncertainty(W)["posterior_std"] ** 2, np.diag(posterior.cov(W).dense()), 1e-12)


def test_a_misfit_that_cancels_is_summed_from_residuals():
    problem, _ = record(flat=True)
    far = problem.prior.values.copy()
    far[problem.prior_cov.flat] += 1e7
    moved = fd.Problem(fd.Vector(far, problem.prior.space), *inputs_of(problem)[1:])
    expected = fd.solve(problem, "state").reduced_chi2
    assert fd.solve(moved, "sequential").reduced_chi2 == pytest.approx(expected, rel=1e-7)


def inputs_of(problem):
    return [problem.prior, problem.given.prior_cov, problem.obs, problem.given.obs_cov, problem.forward]


def test_auto_takes_it_for_a_long_record_only():
    assert fd.plan(banded(3650, cells=10), workers=2, memory="4GB").method == "sequential"
    assert fd.plan(banded(30, cells=10), workers=2, memory="4GB").method == "state"


def with_a_row_that_sees_everything(problem):
    forward = sparse.vstack([problem.forward.matrix.whole().csr()[1:], np.ones((1, len(problem.prior)))], "csr")
    return fd.Problem(*inputs_of(problem)[:-1], fd.Operator(forward, problem.obs.space, problem.prior.space))


def test_a_front_that_does_not_fit_is_refused_with_the_reason():
    problem = with_a_row_that_sees_everything(banded(2000, cells=200, rows=1))
    with pytest.raises(fd.PlanError, match=r"would hold 400,000 elements at once, since some observations see many"):
        fd.solve(problem, "sequential")


def test_auto_moves_on_from_a_wide_front(caplog, monkeypatch):
    monkeypatch.setitem(METHODS, "sequential", replace(METHODS["sequential"], handicap=(0, 0)))
    problem = with_a_row_that_sees_everything(banded(200, cells=2))
    assert fd.plan(problem).method == "sequential"
    with caplog.at_level(logging.INFO, "fipsdask"):
        assert fd.solve(problem).method == "state"
    assert "would hold too many steps at once" in caplog.text


def test_a_prior_that_is_no_chain_is_named_in_the_refusal():
    inputs = inputs_of(banded(2000, cells=50, rows=1))
    inputs[1] = fd.Kronecker(fd.Gaussian("time", "5D"), WHITE)
    with pytest.raises(fd.PlanError, match="block 'flux' is neither Exponential nor independent in time"):
        fd.plan(fd.Problem(*inputs), "sequential", workers=2, memory="4GB")


def test_lost_digits_are_an_error():
    inputs = inputs_of(banded(40, cells=4, rows=1))
    inputs[3] = WHITE.with_std(1e-8)
    with pytest.raises(fd.SolveError, match="too ill-conditioned for the sequential method"):
        fd.solve(fd.Problem(*inputs), "sequential")


def test_flat_elements_that_nothing_determines_are_named():
    inputs = inputs_of(banded(40, cells=4, rows=1))
    inputs[1] = fd.Flat()
    with pytest.raises(fd.InputError, match="the observations do not determine"):
        fd.solve(fd.Problem(*inputs), "sequential")


def test_a_prior_without_any_spread_stays():
    inputs = inputs_of(banded(20, cells=2))
    inputs[1] = WHITE.with_std(0.0)
    ours, theirs = (fd.solve(fd.Problem(*inputs), method) for method in ("sequential", "state"))
    assert (ours.dofs, ours.variances.values.max()) == (0, 0)
    assert ours.log_evidence == pytest.approx(theirs.log_evidence, rel=1e-10)


@pytest.mark.slow
def test_memory_grows_only_by_the_vectors(monkeypatch):
    monkeypatch.setattr(schedule, "SPAN_BYTES", 2**21)
    peaks = []
    for steps in (30, 130):
        problem = banded(steps, cells=100, rows=1, lag=8)
        tracemalloc.start()
        assert fd.solve(problem, "sequential").dofs > 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 800 * 100 * 100  # the factor takes 6,400 bytes for each element


@pytest.mark.usefixtures("small_windows")
def test_stored_zeros_may_lie_in_any_step():
    plain = banded(30, 4)
    numbers = plain.forward.dense()
    padded = sparse.csr_array(numbers + 1)
    padded.data[:] = numbers.ravel()
    forward = fd.Operator(padded, plain.obs.space, plain.prior.space)
    problem = fd.Problem(plain.prior, plain.prior_cov, plain.obs, plain.obs_cov, forward)
    assert_close(fd.solve(problem, "sequential").mean.values, fd.solve(plain, "state").mean.values, 1e-9)


@pytest.mark.usefixtures("small_windows")
def test_totals_join_the_sweep_and_fade_from_it_at_their_own_times(monkeypatch):
    monkeypatch.setattr(solution, "BATCH_ROWS", 256)
    problem = banded(200, 3)
    W = fd.aggregate.sum(problem.prior.space, pd.Grouper(level="time", freq="MS"))
    found, expected = (fd.solve(problem, name).uncertainty(W)["posterior_std"] for name in ("sequential", "state"))
    np.testing.assert_allclose(found, expected, rtol=1e-10)
