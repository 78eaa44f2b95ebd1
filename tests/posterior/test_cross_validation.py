"""Held-out scores against the textbook: the joint Gaussian of all observations, conditioned on the rest."""

import logging

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fipsdask as fd
from fipsdask.inference import fixed
from fipsdask.linalg.conditioning import Reach
from fipsdask.posterior.holdout import table
from fipsdask.solvers.planning import projections
from tests.cases import labelled, small, stored
from tests.solvers.problems import shrink, towers

METHODS = ["state", "observation", "iterative"]
SCORES = ["log_density", "rmse", "bias", "reduced_chi2"]


def given_rest(held, H, B, R, x0, y, offset=0, gamma=1, flat=None):
    """Return the errors, their chi-squared, their log density, and the log evidence of the rest if none is flat."""
    d, S = y - H @ x0 - offset, H @ B @ H.T + R / gamma
    held, rest = held & ~np.isnan(y), ~held & ~np.isnan(y)
    inner = S[np.ix_(rest, rest)]
    gain = np.linalg.solve(inner, S[np.ix_(rest, held)]).T
    errors, cov = d[held] - gain @ d[rest], S[np.ix_(held, held)] - gain @ S[np.ix_(rest, held)]
    if flat is not None:
        weighted, left = np.linalg.solve(inner, flat[rest]), flat[held] - gain @ flat[rest]
        spread = np.linalg.inv(flat[rest].T @ weighted)
        errors, cov = errors - left @ spread @ weighted.T @ d[rest], cov + left @ spread @ left.T
    (chi2, log_density), (_, evidence) = gaussian(errors, cov), gaussian(d[rest], inner)
    return errors, chi2, log_density, evidence


def gaussian(errors, cov):
    chi2 = errors @ np.linalg.solve(cov, errors)
    return chi2, -0.5 * (chi2 + np.linalg.slogdet(2 * np.pi * cov)[1])


def scores(errors, chi2, log_density, *_):
    return [log_density, np.sqrt(np.mean(errors**2)), -errors.mean(), chi2 / len(errors)]


def assert_scores(found, codes, arrays, tolerance=1e-6):
    groups = pd.unique(codes[~np.isnan(arrays["y"])])
    expected = [scores(*given_rest(codes == g, **arrays)) for g in np.sort(groups)]
    np.testing.assert_allclose(found[SCORES], expected, rtol=tolerance, atol=tolerance)


def no_downdate(inference, groups):
    return [None] * len(groups)


@pytest.fixture(params=["downdate", "refit"])
def route(request, monkeypatch):
    if request.param == "refit":
        monkeypatch.setattr(table, "downdate", no_downdate)
    return request.param


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("correlated", "source"), [(True, "sparse"), (False, "dask")])
def test_it_equals_conditioning_on_the_rest(method, correlated, source, route):
    problem, arrays = towers(correlated=correlated, source=source, m=40)
    post, index = fd.solve(problem, method, gamma=0.7), problem.given.obs.space.index
    by_site = post.cross_validate(by="site")
    assert_scores(by_site, index.get_level_values("site"), arrays | {"gamma": 0.7})
    assert by_site["count"].sum() == 39
    periods = index.get_level_values("hour").to_numpy() // 14  # which cut through each site's correlated errors
    assert_scores(post.cross_validate(by=periods), periods, arrays | {"gamma": 0.7})


def test_leaving_one_out_needs_no_solve(monkeypatch):
    monkeypatch.setattr(table, "refit", lambda *_: pytest.fail("It solved again."))
    problem, arrays = towers()
    found = fd.solve(problem).cross_validate()
    assert found.index.equals(problem.obs.space.index)
    assert_scores(found, np.arange(70), arrays)


def test_large_groups_sum_the_statistics_of_the_others(monkeypatch):
    monkeypatch.setattr(table, "downdate", no_downdate)
    given, solver = [], fixed.StateSolver
    monkeypatch.setattr(fixed, "StateSolver", lambda *arguments: given.append(arguments[2]) or solver(*arguments))
    arrays, codes = small(m=100), np.arange(100) % 10 // 3
    assert_scores(fd.solve(labelled(arrays), "state").cross_validate(by=codes), codes, arrays)
    assert len(given) == 4


def test_a_group_that_outweighs_the_rest_keeps_its_digits():
    arrays, codes = small(), np.arange(12) // 3
    arrays["R"][:3, :3] *= 1e-12
    arrays["y"][:3] = arrays["H"][:3] @ arrays["x0"]
    assert_scores(fd.solve(labelled(arrays), "state").cross_validate(by=codes), codes, arrays, 1e-5)


SITE, HOUR = np.arange(18) % 3, np.arange(18) // 3
ROWS = fd.Space({"ch4": pd.MultiIndex.from_arrays([SITE, HOUR], names=["site", "hour"])})
STATE = fd.Space({"trend": pd.RangeIndex(2, name="power"), "bias": pd.RangeIndex(3, name="site")})
H = np.column_stack([np.ones(18), HOUR, np.eye(3)[SITE]])
Y = H @ [1, 0.5, -1, 0, 1] + np.random.default_rng(0).normal(size=18)
WHITE, PRIOR = fd.Independent(), stats.lognorm(0.5)


def sites(trend=WHITE, bias=WHITE, obs_cov=WHITE, forward=H):
    prior_cov = {"trend": trend, "bias": bias}
    return fd.Problem(fd.Vector(0.0, STATE), prior_cov, fd.Vector(Y, ROWS), obs_cov, fd.Operator(forward, ROWS, STATE))


def test_it_states_the_replication():
    post = fd.solve(sites())
    assert set(post.cross_validate(by="hour")["replication"]) == {"new data from existing groups"}
    assert set(post.cross_validate(by="site")["replication"]) == {"new groups from the existing population"}
    masked = post.cross_validate(by=(SITE == 0) & (HOUR > 0))
    assert masked[["count", "replication"]].to_numpy().tolist() == [[5, "new data from existing groups"]]


@pytest.mark.parametrize("method", METHODS)
def test_flat_blocks(method, route):
    arrays = {"H": H, "B": np.diag([0, 0, 1, 1, 1]), "R": np.eye(18), "x0": np.zeros(5), "y": Y, "flat": H[:, :2]}
    assert_scores(fd.solve(sites(trend=fd.Flat()), method).cross_validate(by="site"), SITE, arrays)


@pytest.mark.parametrize("method", METHODS)
def test_a_group_that_alone_determines_a_flat_element_has_no_scores(method, caplog):
    forward = np.column_stack([np.ones(18), HOUR == 2, H[:, 2:]])
    with caplog.at_level(logging.WARNING):
        found = fd.solve(sites(trend=fd.Flat(), forward=forward), method).cross_validate(by="hour")
    assert found[SCORES].isna().all(axis=1).tolist() == [False, False, True, False, False, False]
    assert found["replication"].iloc[2] == "none: undetermined without the group"
    assert "('ch4', 2)" in caplog.text
    assert "('trend', 1)" in caplog.text


def integrated(held, matrices, logs):
    """Return the scores with the Unknown integrated out by brute force."""
    each = [given_rest(held, H, *matrices(a), np.zeros(5), Y) for a in np.exp(logs)]
    errors, chi2, densities, evidences = map(np.array, zip(*each, strict=True))
    weights = special.softmax(evidences + PRIOR.logpdf(np.exp(logs)) + logs)
    return scores(weights @ errors, weights @ chi2, np.log(weights @ np.exp(densities)))


A, LAG = fd.Unknown("a", PRIOR), np.abs(np.subtract.outer(HOUR, HOUR))
UNKNOWNS = {
    "prior std": ({"bias": WHITE.with_std(A)}, lambda a: (np.diag([1, 1, *[a**2] * 3]), np.eye(18))),
    "std of one group": (
        {"obs_cov": WHITE.with_std(A * (HOUR < 2)) + WHITE.with_std(1.0 * (HOUR >= 2))},
        lambda a: (np.eye(5), np.diag(np.where(HOUR < 2, a**2, 1))),
    ),
    "error scale": (
        {"obs_cov": fd.Exponential("hour", A, within="site")},
        lambda a: (np.eye(5), np.equal.outer(SITE, SITE) * np.exp(-LAG / a)),
    ),
}


@pytest.mark.parametrize(("case", "method"), [*((case, "state") for case in UNKNOWNS), ("prior std", "observation")])
def test_unknowns_are_inferred_from_the_rest_alone(case, method, route):
    arguments, matrices = UNKNOWNS[case]
    found = fd.solve(sites(**arguments), method).cross_validate(by=HOUR // 2)
    expected = [integrated(g == HOUR // 2, matrices, np.linspace(-3.5, 3.5, 60)) for g in range(3)]
    np.testing.assert_allclose(found[SCORES], expected, rtol=1e-3, atol=1e-3)


def test_a_group_that_alone_determines_a_flat_unknown_has_no_scores():
    obs_cov = WHITE.with_std(fd.Unknown("a", fd.Flat()) * (SITE == 0)) + WHITE.with_std(1.0 * (SITE != 0))
    found = fd.solve(sites(obs_cov=obs_cov)).cross_validate(by="site")
    assert found["log_density"].isna().tolist() == [True, False, False]


def test_an_indefinite_covariance_is_refused():
    arrays = small()
    with pytest.raises(fd.InputError, match=r"prior_cov\) is not positive semidefinite"):
        fd.solve(labelled(arrays | {"B": arrays["B"] - 1.2 * np.eye(5)})).cross_validate()


@pytest.mark.slow
def test_groups_of_every_size_in_small_tiles_on_a_cluster(client, monkeypatch, tmp_path):
    shrink(monkeypatch)
    monkeypatch.setattr(projections, "PANEL_BYTES", 16_000)
    problem, arrays = towers()
    codes = np.minimum(np.sqrt(np.arange(70)).astype(int), 6)
    post = fd.solve(stored(problem, tmp_path), "state")
    assert post.plan.panel < (codes == 6).sum()
    assert_scores(post.cross_validate(by=codes), codes, arrays)


@pytest.mark.slow
def test_every_kind_of_check_runs_on_a_cluster(client):
    problem = labelled(small())
    np.testing.assert_allclose(fd.calibrate(problem, runs=500, seed=0)["coverage_0.8"], 0.8, atol=0.06)
    post = fd.solve(sites(bias=WHITE.with_std(A)))
    assert 0.3 < post.check("mean", 100, seed=0)["tail_probability"].item() < 0.7
    expected = [integrated(g == HOUR // 2, UNKNOWNS["prior std"][1], np.linspace(-3.5, 3.5, 60)) for g in range(3)]
    np.testing.assert_allclose(post.cross_validate(by=HOUR // 2)[SCORES], expected, atol=1e-3)


@pytest.mark.parametrize("nugget", [0.0, 0.3, 30.0])
def test_only_a_window_of_a_long_series_is_read(nugget):
    """The rows are shuffled, with gaps and uneven stds, and no entry of R⁻¹ outside a window is above rounding."""
    rng = np.random.default_rng(0)
    hours, std = rng.permutation(1000)[:700].astype(float), rng.uniform(0.5, 2, 700)
    state, obs = fd.Space({"x": pd.RangeIndex(4)}), fd.Space({"y": pd.Index(hours, name="hour")})
    errors = fd.Exponential("hour", 3.0).with_std(std) + fd.Independent().with_std(nugget**0.5)
    H, y = rng.random((700, 4)), rng.normal(size=700)
    problem = fd.Problem(fd.Vector(0.0, state), fd.Independent(), fd.Vector(y, obs), errors, fd.Operator(H, obs, state))
    R = np.outer(std, std) * np.exp(-abs(hours - hours[:, None]) / 3) + nugget * np.eye(700)
    held = np.flatnonzero(hours // 20 % 25 == 10)
    around = Reach.of([problem.obs_cov.matrix], np.zeros(700, int)).around(held)
    assert set(held) < set(around)
    assert len(around) < 450
    assert abs(np.delete(np.linalg.inv(R)[:, held], around, axis=0)).max() < 1e-14
    periods, arrays = hours // 250, {"H": H, "B": np.eye(4), "R": R, "x0": np.zeros(4), "y": y}
    assert_scores(fd.solve(problem).cross_validate(by=periods), periods, arrays, 1e-10)
