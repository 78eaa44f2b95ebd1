"""Bounded priors and posteriors against rejection sampling, SciPy's truncated normal and its bounded least squares."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import fipsdask as fd
from fipsdask.linalg import boxes, truncated

KM = pd.Index([0.0, 1.0, 2.0], name="km")
STATE, ROWS = fd.Space({"bias": pd.Index(["all"]), "flux": KM}), fd.Space({"y": pd.Index(list("abcde"), name="site")})
H = np.array([[1, 1.0, 0.2, 0], [1, 0.3, 1, 0.5], [1, 2, 1.5, 0.1], [1, 0, 0, 0], [1, 0, 0.4, 1]])
Y, X0 = np.array([-0.9, 1.6, 0.2, 0.4, 3.9]), np.array([0.0, 0, 1, 1.5])
LOWER, UPPER = np.array([0, 0, -np.inf]), pd.Series([np.inf, 1.5, 2.0], KM)
NEAR, B = fd.Exponential("km", 2.0), np.exp(-abs(KM.values[:, None] - KM.values) / 2)
TAU, FREE = fd.Unknown("tau", stats.uniform(0.3, 3)), fd.Independent()
TOTAL = fd.aggregate.sum(STATE, blocks="flux")


def problem(model=NEAR, bias=FREE, unit=1.0, noise=0.7):
    covariance = {"bias": bias, "flux": fd.Bounded(model.with_std(unit), unit * LOWER, unit * UPPER)}
    prior, forward = fd.Vector(unit * X0, STATE), fd.Operator(H / [1, unit, unit, unit], ROWS, STATE)
    return fd.Problem(prior, covariance, fd.Vector(Y, ROWS), FREE.with_std(noise), forward)


def within(x):
    return x[((x[:, 1:] >= LOWER) & (x[:, 1:] <= UPPER.values)).all(axis=1)]


def rejected(count=1_000_000):
    """Draws from the correlated prior."""
    deviates = np.random.default_rng(0).standard_normal((count, 4))
    deviates[:, 1:] = deviates[:, 1:] @ np.linalg.cholesky(B).T
    return within(X0 + deviates)


def cut(std):
    return stats.truncnorm((LOWER - X0[1:]) / std, (UPPER.values - X0[1:]) / std, X0[1:], std)


def agrees(mean, std, draws, weights=None, share=0.12):
    expected = np.average(draws, 0, weights)
    spread = np.average((draws - expected) ** 2, 0, weights) ** 0.5
    np.testing.assert_allclose((mean - expected) / spread, 0, atol=share)
    np.testing.assert_allclose(std, spread, rtol=share)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_against_rejection_sampling_and_bounded_least_squares(unit):
    post, x, units = fd.solve(problem(unit=unit), effective_size=1500), rejected(), np.array([1, unit, unit, unit])
    agrees(post.mean.values / units, post.variances.values**0.5 / units, x, stats.norm(x @ H.T, 0.7).pdf(Y).prod(1))
    root = np.eye(4)
    root[1:, 1:] = np.linalg.inv(np.linalg.cholesky(B))
    box = np.append(-np.inf, LOWER), np.append(np.inf, UPPER)
    peak = optimize.lsq_linear(np.vstack([H / 0.7, root]), np.append(Y / 0.7, root @ X0), box, "bvls").x
    np.testing.assert_allclose(post.mode.values / units, peak, atol=1e-9)
    assert post.mode.values[1] == 0 and post.mode.values[3] == 2 * unit


@pytest.mark.slow
@pytest.mark.parametrize("observed", [-1e3, 0.0, 40.0])
def test_data_that_press_against_a_bound(observed):
    one = fd.Space({"x": pd.Index([0])})
    prior_cov, errors = fd.Bounded(FREE, 0, 1), FREE.with_std(0.1)
    own = fd.Problem(fd.Vector(0.0, one), prior_cov, fd.Vector(observed, one), errors, identity(one))
    post = fd.solve(own, effective_size=200)
    centre, std = observed / 1.01, 101**-0.5
    exact = stats.truncnorm(-centre / std, (1 - centre) / std, centre, std)
    assert stats.kstest(post.draws(1000, seed=0).data.compute()[:, 0], exact.cdf).statistic < 0.08
    assert post.mode.values[0] == pytest.approx(np.clip(centre, 0, 1), abs=0, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("model", [fd.Gaussian("km", 30.0), fd.Constant()])
def test_a_prior_that_is_almost_singular(model):
    matrix = model.build(fd.Space({"flux": KM})).dense()
    rng = np.random.default_rng(0)
    x = within(X0 + np.column_stack([rng.normal(size=200_000), rng.multivariate_normal(np.zeros(3), matrix, 200_000)]))
    post = fd.solve(problem(model), effective_size=1500)
    agrees(post.mean.values, post.variances.values**0.5, x, stats.norm(x @ H.T, 0.7).pdf(Y).prod(axis=1))


def test_a_precise_sum_of_positive_elements_is_shared_as_dirichlet_says():
    space, row = fd.Space({"flux": KM}), fd.Space({"y": pd.Index(["sum"])})
    prior, forward = (fd.Vector(0.0, space), fd.Bounded(FREE.with_std(20), 0)), fd.Operator(np.ones((1, 3)), row, space)
    post = fd.solve(fd.Problem(*prior, fd.Vector(1.0, row), FREE.with_std(1e-4), forward), effective_size=300)
    agrees(post.mean.values, post.variances.values**0.5, stats.dirichlet([1, 1, 1]).rvs(20_000, 0), share=0.2)


@pytest.mark.slow
def test_a_thin_ridge_with_unknown_errors_and_an_unknown_std():
    model, rng, count = fd.Gaussian("km", 30.0), np.random.default_rng(0), 400_000
    tau, matrix = rng.uniform(0.3, 3.3, count), model.build(fd.Space({"flux": KM})).dense()
    x = X0 + np.column_stack([tau * rng.normal(size=count), rng.multivariate_normal(np.zeros(3), matrix, count)])
    x = np.column_stack([x, rng.lognormal(0, 0.4, count), tau])[
        ((x[:, 1:] >= LOWER) & (x[:, 1:] <= UPPER.values)).all(1)
    ]
    post = fd.solve(
        problem(model, FREE.with_std(TAU), noise=fd.Unknown("sigma", stats.lognorm(0.4))), effective_size=600
    )
    mean, std = np.append(post.mean.values, post.unknowns["mean"]), post.variances.values**0.5
    agrees(mean, np.append(std, post.unknowns["std"]), x, stats.norm(x[:, :4] @ H.T, x[:, 4:5]).pdf(Y).prod(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("is_lognormal", [False, True])
def test_far_more_elements_than_observations(is_lognormal):
    rng, count = np.random.default_rng(0), 200_000
    space, rows = fd.Space({"flux": pd.RangeIndex(8, name="cell")}), fd.Space({"y": pd.Index(["a", "b"], name="site")})
    matrix, sigma = rng.random((2, 8)) ** 3, rng.lognormal(np.log(0.4), 0.3, (count, 2))
    y, each = matrix.sum(axis=1) * [1.4, 0.8], stats.lognorm(0.5, scale=np.exp(-0.125))
    x = (each if is_lognormal else stats.truncnorm(-1, np.inf, 1)).rvs((count, 8), rng)
    spread = fd.Lognormal(FREE.with_std(0.5)) if is_lognormal else fd.Bounded(FREE.with_std(1e-9), 0)
    errors = FREE.with_std(fd.Unknown("sigma", stats.lognorm(0.3, scale=0.4), by="site"))
    own = fd.Problem(fd.Vector(1e-9, space), spread, fd.Vector(y, rows), errors, fd.Operator(1e9 * matrix, rows, space))
    post = fd.solve(own, effective_size=1500, gamma=2)
    mean = np.append(1e9 * post.mean.values, post.unknowns["mean"])
    std = np.append(1e9 * post.variances.values**0.5, post.unknowns["std"])
    agrees(mean, std, np.hstack([x, sigma]), stats.norm(x @ matrix.T, sigma / 2**0.5).pdf(y).prod(axis=1))


@pytest.mark.parametrize("method", ["state", "iterative"])
def test_without_observations_the_posterior_is_the_prior(method):
    own = problem(FREE)
    missing = fd.Problem(own.prior, own.prior_cov, fd.Vector(np.nan, ROWS), FREE, own.forward)
    post = fd.solve(missing, method=method, effective_size=100)
    np.testing.assert_allclose(post.mean.values, [0, *cut(1.0).mean()], atol=0.15)


def identity(space):
    return fd.Operator(np.eye(space.size), space, space)


@pytest.mark.slow
def test_an_unknown_std_beside_a_lognormal_block_and_unknown_errors():
    rng, count = np.random.default_rng(0), 400_000
    tau, sigma = rng.uniform(0.3, 3.3, (count, 1)), rng.lognormal(0, 0.4, (count, 1))
    x = np.column_stack([0.2 * rng.lognormal(-0.5, 1, count), cut(tau).rvs(random_state=rng)])
    covariance = {"bias": fd.Lognormal(FREE), "flux": fd.Bounded(FREE.with_std(TAU), LOWER, UPPER)}
    errors = FREE.with_std(fd.Unknown("sigma", stats.lognorm(0.4)))
    prior = fd.Vector(np.append(0.2, X0[1:]), STATE)
    own = fd.Problem(prior, covariance, fd.Vector(Y, ROWS), errors, fd.Operator(H, ROWS, STATE))
    post = fd.solve(own, effective_size=800)
    mean, std = np.append(post.mean.values, post.unknowns["mean"]), post.variances.values**0.5
    weights = stats.norm(x @ H.T, sigma).pdf(Y).prod(axis=1)
    agrees(mean, np.append(std, post.unknowns["std"]), np.hstack([x, sigma, tau]), weights, 0.15)


def test_the_independent_prior_is_the_truncated_one():
    own = problem(FREE, fd.Flat())
    np.testing.assert_allclose(own.prior_mean.values, [0, *cut(1.0).mean()], rtol=1e-12)
    np.testing.assert_allclose(own.prior_cov.variances.values, [np.inf, *cut(1.0).var()], rtol=1e-12)


def test_an_unknown_std_ties_the_elements_of_the_prior():
    own, rng = problem(FREE.with_std(TAU)), np.random.default_rng(0)
    x = cut(rng.uniform(0.3, 3.3, (40_000, 1))).rvs(random_state=rng)
    agrees(own.prior_mean.values[1:], own.prior_cov.variances.values[1:] ** 0.5, x, share=0.02)
    np.testing.assert_allclose(own.prior_cov.dense()[1, 3], np.cov(x.T)[0, 2], rtol=0.1)
    drawn = own.draws(2000, seed=0).data.compute()
    assert len(within(drawn)) == 2000
    agrees(drawn[:, 1:].mean(axis=0), drawn[:, 1:].std(axis=0), x)


@pytest.mark.slow
def test_the_correlated_prior_is_the_truncated_one():
    own, x = problem(), rejected()
    agrees(own.prior_mean.values, own.prior_cov.variances.values**0.5, x, share=0.05)
    assert own.prior_cov.aggregate(TOTAL).dense().item() == pytest.approx(x[:, 1:].sum(axis=1).var(), rel=0.08)
    drawn = own.draws(2000, seed=0).data.compute()
    assert len(within(drawn)) == 2000
    agrees(drawn.mean(axis=0), drawn.std(axis=0), x)
    np.testing.assert_array_equal(own.draws(2000, seed=0, chunk=300).data.compute(), drawn)


def test_new_labels_keep_the_bounds():
    space = fd.Space({"flux": KM})
    own = fd.Problem(fd.Vector(0.0, space), fd.Bounded(FREE, 0), fd.Vector(0.0, space), FREE, identity(space))
    new = own.draws(2000, seed=0).extend(fd.Vector([1.0], fd.Space({"flux": pd.Index([5.0], name="km")})))
    assert stats.kstest(new.data.compute()[:, 3], stats.truncnorm(-1, np.inf, 1).cdf).pvalue > 0.01


@pytest.mark.slow
def test_bounds_survive_a_store_an_append_and_a_saved_posterior(tmp_path):
    problem(FREE).to_zarr(tmp_path / "p")
    row = fd.Space({"y": pd.Index(["f"], name="site")})
    fd.append(tmp_path / "p", fd.Vector([1.0], row), FREE, fd.Operator(np.ones((1, 4)), row, STATE))
    post = fd.solve(fd.open_problem(tmp_path / "p"), effective_size=200)
    np.testing.assert_array_equal(post.problem.prior_cov.bounds[:, 1:], [LOWER, UPPER])
    post.to_zarr(tmp_path / "saved")
    opened = fd.open_posterior(tmp_path / "saved")
    pd.testing.assert_frame_equal(opened.uncertainty(TOTAL), post.uncertainty(TOTAL))
    assert opened.uncertainty(TOTAL)["prior_std"].item() == pytest.approx(cut(1.0).var().sum() ** 0.5)
    assert len(within(opened.draws(100, seed=0).data.compute())) == 100


def test_bounds_that_are_infinite_leave_a_gaussian():
    space = fd.Space({"flux": KM})
    own = fd.Problem(fd.Vector(0.0, space), fd.Bounded(FREE, -np.inf), fd.Vector(-2.0, space), FREE, identity(space))
    np.testing.assert_allclose(fd.solve(own).mean.values, -1)


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (0, np.inf), (-np.inf, -4), (9, 9.5), (-np.inf, np.inf)])
def test_the_truncated_normal(low, high):
    exact, ends, deviates = stats.truncnorm(low, high), np.array([[low], [high]], float), np.array([-2.0, 0.3, 3.0])
    np.testing.assert_allclose(np.ravel(truncated.moments(*ends)), exact.stats(), rtol=1e-8, atol=1e-14)
    mapped = truncated.QuantileMap.between(*ends).at(deviates).values
    np.testing.assert_allclose(mapped, exact.ppf(stats.norm.cdf(deviates)), rtol=1e-9)
    inside = exact.median()
    assert truncated.log_mass(*ends) == pytest.approx(stats.norm.logpdf(inside) - exact.logpdf(inside), abs=1e-10)
    slope = (truncated.log_mass(*ends * np.exp(-1e-5)) - truncated.log_mass(*ends * np.exp(1e-5))) / 2e-5
    assert truncated.mass_elasticity(*ends) == pytest.approx(slope, rel=1e-6, abs=1e-9)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 30), st.sampled_from([1.0, 1e-3]))
def test_the_least_point_in_a_box(seed, size, ridge):
    rng = np.random.default_rng(seed)
    design = np.vstack([rng.uniform(size=(5, size)), ridge * np.eye(size)])
    wanted = 3 * rng.standard_normal(len(design))
    lower, upper = rng.choice([-np.inf, -1, 0], size), rng.choice([np.inf, 0.5], size)
    found = boxes.minimize(design.T @ design, -design.T @ wanted, lower, upper)
    pull = design.T @ (design @ found - wanted)
    assert ((found >= lower) & (found <= upper)).all()
    assert (pull[found > lower] < 1e-6).all() and (pull[found < upper] > -1e-6).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problem(NEAR.with_std(TAU)), "'tau' is within the Bounded block 'flux', whose elements are correl"),
        (lambda: problem(FREE.with_std(fd.Unknown("t", fd.Flat()))), "need not integrate"),
        (lambda: problem(bias=fd.Bounded(FREE, 2, 1)), "lower bound must be below the upper bound, but is 2.0"),
        (lambda: problem(bias=fd.Bounded(FREE, np.nan)), "lower bound must be a number"),
        (lambda: problem(bias=fd.Bounded(FREE.with_std(0), 1)), "whose std is zero must be within its bounds"),
        (lambda: problem(bias=fd.Bounded(FREE, [0, 1])), "Give one value for each"),
        (lambda: fd.Bounded(FREE, 0).with_std(2), "Do that within it"),
        (lambda: fd.plan(problem(), "sequential"), "not 'sequential'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fd.FipsdaskError, match=message):
        call()


@pytest.mark.parametrize("kind", ["lognormal", pytest.param("bounded", marks=pytest.mark.slow)])
def test_a_prior_keeps_its_correlation_between_blocks(kind):
    state, matrix = fd.Space({"farms": ["all"], "waste": ["all"]}), np.array([[1, 0.9], [0.9, 1]]) / 4
    model, x = fd.Covariance(matrix, state), np.random.default_rng(0).multivariate_normal([0, 0], matrix, 200_000)
    if kind == "lognormal":
        model, x = fd.Lognormal(model), np.exp(x - 1 / 8)
    else:
        model, x = fd.Bounded(model, [1, -np.inf]), 1 + x[x[:, 0] > 0]
    own = fd.Problem(fd.Vector(1.0, state), model, fd.Vector(Y, ROWS), FREE, fd.Operator(H[:, :2], ROWS, state))
    np.testing.assert_allclose(own.prior_mean.values, x.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(own.prior_cov.dense(), np.cov(x.T), rtol=0.08)
    np.testing.assert_allclose(np.cov(own.draws(4000, seed=0).data.compute().T), np.cov(x.T), rtol=0.15)
