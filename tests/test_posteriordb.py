"""Eight schools and kidiq against Stan's reference draws, and the three replications against direct simulation."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate, stats

import fipsdask as fd

FOLDER = Path(__file__).parent.parent.parent / "shared/data/posteriordb"
LEVELS = [0.025, 0.1, 0.5, 0.9, 0.975]
COUNT = 4000
NEW_STD = np.array([5.0, 12.0, 20.0])

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="The posteriordb files are not in ../shared/data.")


def read(name):
    with zipfile.ZipFile(FOLDER / f"{name}.json.zip") as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def reference(name):
    return pd.concat(map(pd.DataFrame, read(name)), ignore_index=True)


def assert_same_quantiles(found, expected):
    """Check that two sets of draws agree within four Monte Carlo errors of their difference."""
    ours, theirs = (
        fd.summarize(found, LEVELS),
        fd.summarize(xr.DataArray(np.asarray(expected), dims=found.dims), LEVELS),
    )
    error = np.hypot(ours["quantiles_mcse"].values, theirs["quantiles_mcse"].values)
    np.testing.assert_array_less(np.abs(ours["quantiles"].values - np.quantile(expected, LEVELS, axis=0)), 4 * error)


def schools(labels):
    return pd.Index(labels, name="school")


def effects(labels, state):
    """Return the operator theta = mu + eta, for the last schools of `state`."""
    matrix = np.eye(state.size)[-len(labels) :]
    matrix[:, 0] = 1
    return fd.Operator(matrix, fd.Space({"y": schools(labels)}), state)


def eight_schools(mu, tau):
    data, state = read("eight_schools"), fd.Space({"mu": ["mu"], "eta": schools(range(8))})
    forward, prior_cov = effects(range(8), state), {"mu": mu, "eta": fd.Independent().with_std(fd.Unknown("tau", tau))}
    obs, obs_cov = fd.Vector(data["y"], forward.rows), fd.Independent().with_std(data["sigma"])
    return fd.Problem(fd.Vector(0, state), prior_cov, obs, obs_cov, forward)


def at_new_schools(draws):
    wider = draws.extend(fd.Vector(0, fd.Space({"eta": schools([8, 9, 10])})))
    return wider.predict(effects([8, 9, 10], wider.space), fd.Independent().with_std(NEW_STD))["y"]


@pytest.fixture(scope="module")
def problem():
    return eight_schools(fd.Independent().with_std(5), stats.halfcauchy(scale=5))


@pytest.fixture(scope="module")
def draws(problem):
    return fd.solve(problem).draws(COUNT, seed=1).persist()


@pytest.fixture(scope="module")
def stan():
    return reference("eight_schools-eight_schools_noncentered")


def test_eight_schools(draws, stan):
    assert_same_quantiles(draws["mu"], stan["mu"])
    assert_same_quantiles(draws["tau"], stan["tau"])
    assert_same_quantiles(draws["mu"] + draws["eta"], stan.filter(like="theta"))
    assert_same_quantiles(
        draws["eta"].std("school") / draws["tau"], stan.filter(like="theta").std(axis=1, ddof=0) / stan["tau"]
    )


def test_new_data_from_the_existing_schools(draws, stan):
    direct = np.random.default_rng(0).normal(stan.filter(like="theta"), read("eight_schools")["sigma"])
    assert_same_quantiles(draws.predict()["y"], direct)


@pytest.mark.parametrize("population", ["existing", "new"])
def test_new_schools(population, problem, draws, stan):
    rng, mu, tau = np.random.default_rng(0), stan[["mu"]].values, stan[["tau"]].values
    if population == "new":
        draws, mu, tau = (
            problem.draws(COUNT, seed=1),
            rng.normal(0, 5, mu.shape),
            5 * abs(rng.standard_cauchy(mu.shape)),
        )
    direct, found = rng.normal(rng.normal(mu, tau, (len(mu), 3)), NEW_STD), at_new_schools(draws)
    assert_same_quantiles(found, direct)
    assert_same_quantiles(found.mean("school"), direct.mean(axis=1))


def test_flat_mu_and_tau_give_a_posterior_but_no_new_population():
    problem, data = eight_schools(fd.Flat(), fd.Flat()), read("eight_schools")
    taus, y = np.linspace(0, 300, 30_001), np.array(data["y"])
    weights = 1 / (np.square(data["sigma"]) + taus[:, None] ** 2)
    precision = weights.sum(axis=1)
    centre = weights @ y / precision
    misfit = (weights * (y - centre[:, None]) ** 2).sum(axis=1)
    mass = integrate.cumulative_trapezoid(np.sqrt(weights.prod(axis=1) / precision) * np.exp(-misfit / 2), initial=0)
    rng = np.random.default_rng(0)
    picked = np.searchsorted(mass, mass[-1] * rng.random(20_000))

    draws = fd.solve(problem).draws(COUNT, seed=1)
    assert_same_quantiles(draws["tau"], taus[picked])
    assert_same_quantiles(draws["mu"], rng.normal(centre[picked], precision[picked] ** -0.5))
    with pytest.raises(fd.InputError, match=r"block 'mu' and of the Unknown 'tau'.*improper"):
        problem.draws(10)


def test_kidiq():
    data, stan = read("kidiq"), reference("kidiq-kidscore_momiq")
    state, rows = fd.Space({"beta": [1, 2]}), fd.Space({"score": range(data["N"])})
    forward = fd.Operator(np.column_stack([np.ones(data["N"]), data["mom_iq"]]), rows, state)
    error = fd.Independent().with_std(fd.Unknown("sigma", stats.halfcauchy(scale=2.5)))
    problem = fd.Problem(fd.Vector(0, state), fd.Flat(), fd.Vector(data["kid_score"], rows), error, forward)
    draws = fd.solve(problem).draws(COUNT, seed=1)
    assert_same_quantiles(draws["beta"], stan[["beta[1]", "beta[2]"]])
    assert_same_quantiles(draws["sigma"], stan["sigma"])
