"""Sampling through products, against weighted draws of the prior, the Gaussian limit and the dense coordinates."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import fipsdask as fd
from fipsdask.inference.sampled.products.model import ProductModel
from fipsdask.linalg.arrays import fetch
from fipsdask.linalg.truncated import QuantileMap
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.planning import chains
from fipsdask.solvers.planning.choice import choose
from fipsdask.solvers.statistics.passes import Pass

TAU, SIGMA = fd.Unknown("tau", stats.lognorm(0.3, scale=0.5)), fd.Unknown("sigma", stats.lognorm(0.4), by="site")
SMOOTH = fd.Kronecker(fd.Exponential("day", 2.0), fd.Exponential("km", 3.0))
PRIORS = {
    "lognormal": fd.Lognormal(SMOOTH.with_std(0.5)),
    "bounded": fd.Bounded(fd.Independent().with_std(1.0), lower=0),
    "correlated bounded": fd.Bounded(SMOOTH.with_std(0.7), 0, 2.5),
    "partly bounded": fd.Bounded(SMOOTH.with_std(0.7), pd.Series({0.0: 0, 1.0: -np.inf, 2.0: 0}).rename_axis("day")),
    "unknown lognormal": fd.Lognormal(SMOOTH.with_std(TAU)),
    "unknown bounded": fd.Bounded(fd.Independent().with_std(TAU), 0.2, 1.5),
}


def problem(flux, days=3, cells=8, count=12, noise=0.3, bias=fd.Flat(), errors=None, level=0.7):  # noqa: B008
    """Each observation sees the cells near it over two days, and its site's bias."""
    rng, sites = np.random.default_rng(0), pd.Index(["a", "b"], name="site")
    labels = pd.MultiIndex.from_product([np.arange(1.0 * days), np.arange(1.0 * cells)], names=["day", "km"])
    hours = pd.MultiIndex.from_product([np.arange(count / 2), sites], names=["hour", "site"])
    state, rows = fd.Space({"bias": sites, "flux": labels}), fd.Space({"y": hours})
    lag, way = (labels.codes[k] - rng.uniform(0, end, (count, 1)) for k, end in enumerate([days, cells]))
    h = np.hstack([np.tile(np.eye(2), (count // 2, 1)), (abs(lag) < 1) * np.exp(-abs(way) / (cells / 4))])
    x0 = np.append([0, 0], np.ones(len(labels)))
    y = level * h @ x0 + noise * rng.normal(size=count)
    errors = errors or fd.Independent().with_std(noise)
    return fd.Problem(
        fd.Vector(x0, state), {"bias": bias, "flux": flux}, fd.Vector(y, rows), errors, fd.Operator(h, rows, state)
    )


@pytest.fixture
def model_of():
    with Scratch() as scratch:
        yield lambda given: ProductModel(Pass(given, fd.plan(given, "iterative"), scratch), {})


def test_the_quantile_map_is_that_of_scipy():
    low, high = np.array([[-np.inf, -np.inf, -1, 30, -12, -41, 0.1], [np.inf, 0.5, 2, np.inf, np.inf, -40, 0.1001]])
    normals = np.linspace(-5, 5, 11)[:, None]
    cut = QuantileMap.between(low, high).at(normals)
    np.testing.assert_allclose(cut.values, stats.truncnorm.ppf(stats.norm.cdf(normals), low, high), atol=1e-8)
    np.testing.assert_allclose(cut.slopes, stats.norm.pdf(normals) / stats.truncnorm.pdf(cut.values, low, high), 1e-7)


@pytest.mark.parametrize("held", [0, 100])
@pytest.mark.parametrize("name", ["correlated bounded", "partly bounded", "unknown lognormal", "unknown bounded"])
def test_the_energy_is_the_density_of_the_state_in_other_variables(model_of, monkeypatch, name, held):
    monkeypatch.setattr(chains, "held_directions", lambda _: held)
    monkeypatch.setattr("fipsdask.inference.sampled.products.fit.MOST_ROUNDS", 1)
    monkeypatch.setattr("fipsdask.inference.sampled.products.fit.MOVES", 3)
    errors = fd.Exponential("hour", 1.0, within="site").with_std(SIGMA)
    model = model_of(problem(PRIORS[name], 2, 3, 4, errors=errors))
    fitted, target = fetch(model.coordinates(2.0)), fetch(model.target).with_gamma(2.0)
    steps, left = 1e-5 * np.eye(fitted.size), []
    is_spare = ~fitted.rooted.normals(np.eye(len(fitted.centre))).any(axis=1)  # columns of the root that do nothing

    def spare(rows):
        return fitted.steps(rows, fitted.logs(rows)).u[:, is_spare]

    for position in np.random.default_rng(0).normal(size=(3, fitted.size)):
        gradient, energy = fitted.energy(position)
        differences = fitted.energy(position + steps)[1] - fitted.energy(position - steps)[1]
        np.testing.assert_allclose(gradient, differences / 2e-5, atol=1e-4, rtol=1e-4)
        up, down = (np.hstack([fitted.values(rows), spare(rows)]) for rows in (position + steps, position - steps))
        state, numbers = np.split(fitted.values(position), [8])
        of_data, of_prior = target.split(target.scales.logs_of(numbers[None]))
        terms = target.likelihood.at(state[None], of_data), target.prior.at(state[None], of_prior, target.precision)
        dense = terms[0].energy + terms[1].energy - target.scales.parameters.log_priors(numbers).sum()
        left.append(energy - dense[0] - np.square(spare(position[None])).sum() / 2 + np.linalg.slogdet(up - down)[1])
    assert np.ptp(left) < 1e-5


@pytest.mark.parametrize("name", ["lognormal", "bounded", "correlated bounded", "partly bounded"])
def test_the_mode_is_that_of_dense_matrices(model_of, name):
    model, none = model_of(problem(PRIORS[name], noise=0.01, level=0.05)), np.zeros(0)
    found = model.mode(1.0, none, none)
    dense = super(ProductModel, model).mode(1.0, model.data.inputs.prior.values[model.free], none)
    np.testing.assert_allclose(found, dense, atol=2e-5)
    assert ((found == 0) == (dense == 0)).all() and (name in ("lognormal", "partly bounded") or (found == 0).any())


def assert_agree(posterior, mean, std, size=np.inf):
    """Compare with moments that are exact, or come from `size` effective draws."""
    share = np.hypot(posterior.diagnostics["effective_size"].to_numpy() ** -0.5, size**-0.5)
    assert (abs(posterior.mean.values - mean) < 4.5 * share * std).all()
    np.testing.assert_allclose(posterior.variances.values**0.5, std, rtol=4.5 * share.max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lognormal", "bounded", "correlated bounded"])
def test_against_rejection_sampling(name):
    given = problem(PRIORS[name], 2, 3, 4, noise=0.5, bias=fd.Independent().with_std(0.3))
    rng, every, h = np.random.default_rng(0), np.arange(8), given.forward.dense()
    covariance = given.prior_cov.matrix.entries(every, every)
    draws = rng.multivariate_normal(given.prior.values, covariance, 1_000_000)
    if name == "lognormal":
        draws[:, 2:] = np.exp(draws[:, 2:] - 1 - 0.125)
    is_inside = ((draws >= 0) & (draws <= (2.5 if name == "correlated bounded" else np.inf)))[:, 2:].all(axis=1)
    misfits = np.square((given.obs.values - draws @ h.T) / 0.5).sum(axis=1)
    kept = draws[is_inside & (misfits / 2 < rng.exponential(size=len(draws)))]
    assert_agree(fd.solve(given, "iterative", effective_size=600), kept.mean(axis=0), kept.std(axis=0), len(kept))


@pytest.mark.slow
def test_far_bounds_give_the_gaussian_posterior_of_precise_observations(monkeypatch):
    monkeypatch.setattr(chains, "held_directions", lambda _: 0)
    exact = fd.solve(problem(SMOOTH, 5, 60, noise=1e-3))
    sampled = fd.solve(problem(fd.Bounded(SMOOTH, -100), 5, 60, noise=1e-3), "iterative", effective_size=400)
    assert_agree(sampled, exact.mean.values, exact.variances.values**0.5)
    np.testing.assert_allclose(sampled.mode.values, exact.mean.values, atol=1e-5)
    seen = sampled.problem.forward
    np.testing.assert_allclose(*(each.uncertainty(seen)["posterior_std"] for each in (sampled, exact)), rtol=0.15)


@pytest.mark.slow
def test_unknowns_and_student_errors_agree_with_dense_coordinates_and_survive_saving(tmp_path):
    given = problem(PRIORS["unknown lognormal"], 2, 3, errors=fd.StudentT(fd.Independent().with_std(SIGMA), 4))
    dense, found = (fd.solve(given, method, effective_size=200) for method in ("state", "iterative"))
    assert_agree(found, dense.mean.values, dense.variances.values**0.5, 200)
    assert (abs(found.unknowns["mean"] - dense.unknowns["mean"]) < 0.4 * dense.unknowns["std"]).all()
    found.to_zarr(tmp_path / "posterior.zarr")
    opened = fd.open_posterior(tmp_path / "posterior.zarr")
    assert opened.method == "iterative" and opened.reduced_chi2 == pytest.approx(found.reduced_chi2)
    np.testing.assert_array_equal(opened.variances.values, found.variances.values)
    np.testing.assert_allclose(opened.mode.values, found.mode.values)


def test_the_plan_takes_products_only_where_matrices_are_dear():
    def planned(size, memory=4e9):
        state, rows = fd.Space({"flux": pd.RangeIndex(size)}), fd.Space({"y": pd.RangeIndex(100)})
        forward = fd.Operator(sparse.eye_array(100, size), rows, state)
        given = fd.Problem(fd.Vector(1.0, state), PRIORS["bounded"], fd.Vector(1.0, rows), fd.Independent(), forward)
        return choose(given, "auto", Resources(2, 1, memory), None)

    assert planned(500).method == "state"
    assert planned(10_000, 1e12).method == planned(100_000).method == "iterative"
    with pytest.raises(fd.PlanError, match=r"The iterative method needs [\d.]+ GB per worker"):
        planned(100_000, 6e8)


def test_observations_that_say_nothing_leave_the_prior(model_of):
    fitted = fetch(model_of(problem(PRIORS["bounded"], noise=1e9, bias=fd.Independent())).coordinates(1.0))
    position = np.random.default_rng(0).normal(size=fitted.size)
    np.testing.assert_allclose(fitted.energy(position)[0], position, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_lognormal", [True, False])
def test_intervals_cover_as_claimed(monkeypatch, is_lognormal):
    """Each day is a problem of its own, with two observations of six cells, so one solve checks them all."""
    for bound in ("USUAL_R_HAT", "MOST_R_HAT"):  # short chains will do, and meet the usual bounds only by chance
        monkeypatch.setattr(f"fipsdask.inference.chains.{bound}", 1.2)
    rng, days, km = np.random.default_rng(0), 100, np.arange(6.0)
    labels = pd.MultiIndex.from_product([np.arange(days), km], names=["day", "km"])
    state, rows = fd.Space({"flux": labels}), fd.Space({"y": pd.RangeIndex(2 * days)})
    if is_lognormal:
        prior_cov = fd.Lognormal(fd.Exponential("km", 3.0, within="day").with_std(0.4))
        truth = np.exp(rng.multivariate_normal(np.full(6, -0.08), 0.16 * np.exp(-abs(km[:, None] - km) / 3), days))
    else:
        prior_cov, truth = PRIORS["bounded"], stats.truncnorm(-1, np.inf, 1).rvs((days, 6), rng)
    h = sparse.block_diag(list(map(sparse.coo_array, rng.random((days, 2, 6)))), format="csr")
    obs, errors = fd.Vector(h @ truth.ravel() + 0.5 * rng.normal(size=2 * days), rows), fd.Independent().with_std(0.5)
    given = fd.Problem(fd.Vector(1.0, state), prior_cov, obs, errors, fd.Operator(h, rows, state))
    posterior, daily = fd.solve(given, "iterative", effective_size=100), fd.aggregate.sum(state, by="day")
    ranks = (posterior.deviations(daily) + (daily @ posterior.mean).values < truth.sum(axis=1)).mean(axis=0)
    for level in (0.8, 0.95):
        low, high = stats.binom(days, level).interval(0.995)
        print(level, (abs(ranks - 0.5) < level / 2).mean())
        assert low <= (abs(ranks - 0.5) < level / 2).sum() <= high
