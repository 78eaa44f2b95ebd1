"""Flat blocks in every method, against the normal equations with a zero prior precision."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from tests.reference import Dense
from tests.solvers.problems import assert_close, shrink, towers

METHODS = ["state", "observation", "iterative"]
NIST = Path(__file__).parents[3] / "shared" / "data" / "nist"


def regression(X, y, std=1.0):
    state, rows = fd.Space({"beta": pd.RangeIndex(X.shape[1], name="term")}), fd.Space({"y": pd.RangeIndex(len(y))})
    return fd.Problem(
        fd.Vector(0, state), fd.Flat(), fd.Vector(y, rows), fd.Independent().with_std(std), fd.Operator(X, rows, state)
    )


@pytest.mark.parametrize("prior", ["independent", "exponential"])
@pytest.mark.parametrize("method", METHODS)
def test_flat_offsets_beside_a_proper_block(method, prior, monkeypatch, tmp_path):
    shrink(monkeypatch)
    proper, arrays = towers(prior)
    given = proper.given
    rows = fd.Operator(arrays["H"], given.obs.space, proper.prior.space)
    covariance = {"flux": given.prior_cov.models["flux"], "bias": fd.Flat()}
    problem = fd.Problem(proper.prior, covariance, given.obs, given.obs_cov, rows, given.offset)
    fd.solve(problem, method, gamma=2).to_zarr(tmp_path / "p.zarr")
    posterior = fd.open_posterior(tmp_path / "p.zarr")

    arrays["B"][-3:, -3:] = 0
    base, used = Dense(**arrays, gamma=2), ~np.isnan(arrays["y"])
    H, d = arrays["H"][used], (arrays["y"] - arrays["offset"] - arrays["H"] @ arrays["x0"])[used]
    S, X = H @ arrays["B"] @ H.T + arrays["R"][np.ix_(used, used)] / 2, H[:, -3:]
    precision, moved = X.T @ np.linalg.solve(S, X), (np.eye(H.shape[1]) - base.kernel)[:, -3:]
    beta = np.linalg.solve(precision, X.T @ np.linalg.solve(S, d))
    cov = base.cov + moved @ np.linalg.solve(precision, moved.T)
    kernel = base.kernel + moved @ np.linalg.solve(precision, X.T @ np.linalg.solve(S, H))
    evidence = base.log_evidence + (beta @ precision @ beta - np.linalg.slogdet(precision / 2 / np.pi)[1]) / 2

    assert_close(posterior.mean.values, base.mean + moved @ beta)
    assert_close(posterior.cov().dense(), cov)
    assert_close(posterior.variances.values, np.diag(cov))
    assert_close(posterior.averaging_kernel().dense(), kernel)
    assert (posterior.dofs, posterior.log_evidence) == pytest.approx((np.trace(kernel), evidence), 1e-8)
    table = posterior.uncertainty(W := fd.aggregate.sum(posterior.space))
    assert_close(table["posterior_std"] ** 2, np.diag(W.dense() @ cov @ W.dense().T))
    assert np.isinf(table["prior_std"]).tolist() == [False, True]
    assert table["reduction"].iloc[1] == 1
    np.testing.assert_allclose(posterior.draws(500, 1, 128).data[:, -3:].std(axis=0), np.diag(cov)[-3:] ** 0.5, 0.12)


@pytest.mark.parametrize("std", [1.0, fd.Unknown("sigma", fd.Flat())])
@pytest.mark.parametrize("method", METHODS)
def test_undetermined_elements_are_named(method, std):
    rng = np.random.default_rng(0)
    X = rng.random((30, 5))
    X[:, 3], X[:, 4] = 2 * X[:, 1], 0
    unsupported = method == "iterative" and std != 1.0
    message = "exact evidence" if unsupported else r"3 of its elements: \('beta', 1\), \('beta', 3\), \('beta', 4\)"
    with pytest.raises(ValueError, match=message):
        fd.solve(regression(X, rng.random(30), std), method)


def certified(name):
    """Return X and y of a NIST data set, its certified estimates and their stds, and its residual std."""
    lines = [line.split() for line in (NIST / f"{name}.dat").read_text().splitlines()]
    estimates, stds = np.array(
        [words[1:] for words in lines if len(words) == 3 and words[0][1:].isdigit() and words[0][0] == "B"], float
    ).T
    residual = next(float(words[2]) for words in lines if words[:2] == ["Standard", "Deviation"] and len(words) == 3)
    y, *x = np.array([words for words in lines[60:] if words], float).T
    X = np.column_stack([np.ones(len(y)), *x]) if len(x) > 1 else np.vander(x[0], len(estimates), increasing=True)
    return X, y, estimates, stds, residual


@pytest.mark.skipif(not NIST.exists(), reason="NIST's reference datasets are not beside this checkout")
@pytest.mark.parametrize("name", ["Norris", "Longley", "Filip"])
def test_certified_least_squares(name):
    X, y, estimates, stds, residual = certified(name)
    posterior = fd.solve(regression(X, y, residual))
    np.testing.assert_allclose(posterior.mean.values, estimates, rtol=1e-6)
    np.testing.assert_allclose(posterior.uncertainty()["posterior_std"], stds, rtol=1e-6)
    assert posterior.reduced_chi2 == pytest.approx(1 - len(estimates) / len(y), 1e-6)
    unknown = fd.solve(regression(X, y, fd.Unknown("sigma", fd.Flat())))
    np.testing.assert_allclose(unknown.mean.values, estimates, rtol=1e-6)
