"""Lognormal posteriors against integrals of the textbook density."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import fipsdask as fd
from fipsdask.inference.hamiltonian import fingerprint
from fipsdask.inference.sampled.statistics import StatisticsModel
from fipsdask.linalg.arrays import fetch
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.passes import Pass

KM = pd.Index([0.0, 1.0], name="km")
STATE, ROWS = fd.Space({"bias": pd.Index(["all"]), "flux": KM}), fd.Space({"y": pd.Index(list("abcdef"), name="site")})
H = np.array([[1, 1.0, 0.2], [1, 0.3, 1], [1, 2, 1.5], [1, 0, 0], [1, 0, 0.4], [1, 0.1, 0]])
Y, X0 = np.array([1.1, 3.6, 5.0, 0.4, 1.9, -0.2]), np.array([0.0, 1, 2])
LOGS = fd.Exponential("km", 2.0).with_std(0.8)
B = 0.64 * np.exp(-abs(KM.values[:, None] - KM.values) / 2)
TAU, SIGMA = fd.Unknown("tau", stats.uniform(0.5, 1)), fd.Unknown("sigma", stats.lognorm(0.4))


def problem(logs=LOGS, bias=fd.Independent().with_std(0.0), errors=fd.Independent().with_std(0.5), x0=X0):  # noqa: B008
    covariance = {"bias": bias, "flux": fd.Lognormal(logs)}
    return fd.Problem(fd.Vector(x0, STATE), covariance, fd.Vector(Y, ROWS), errors, fd.Operator(H, ROWS, STATE))


def log_density(flux):
    """Of the fluxes themselves, with the bias fixed at 0."""
    prior = stats.multivariate_normal(np.log(X0[1:]) - 0.32, B).logpdf(np.log(flux)) - np.log(flux).sum(axis=-1)
    return prior + stats.norm(flux @ H[:, 1:].T, 0.5).logpdf(Y).sum(axis=-1)


@pytest.fixture(scope="module")
def posterior():
    return fd.solve(problem(), effective_size=1000)


def test_against_a_grid(posterior):
    axis = np.linspace(0.005, 7, 500)
    points = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
    weights = np.exp(log_density(points))
    mean, covariance = np.average(points, 0, weights), np.cov(points.T, aweights=weights, ddof=0)
    found = posterior.diagnostics.loc["flux"]
    assert (found["r_hat"] <= 1.01).all() and (found["effective_size"] >= 1000).all() and posterior.divergences <= 2
    assert (abs(posterior.mean.values[1:] - mean) < 4 * found["mean_error"]).all()
    np.testing.assert_allclose(posterior.cov().dense()[1:, 1:], covariance, rtol=0.2)
    np.testing.assert_allclose(
        posterior.median.values[1:], np.quantile(points, 0.5, 0, weights=weights, method="inverted_cdf"), 0.06
    )
    peak = optimize.minimize(lambda u: -log_density(np.exp(u)), [0, 0]).x
    np.testing.assert_allclose(posterior.mode.values, [0, *np.exp(peak)], rtol=1e-4)
    misfit = np.average((((Y - points @ H[:, 1:].T) / 0.5) ** 2).mean(axis=1), weights=weights)
    assert posterior.reduced_chi2 == pytest.approx(misfit, rel=0.1)
    total = posterior.uncertainty(fd.aggregate.sum(STATE, blocks="flux")).iloc[0]
    assert total["prior_std"] == pytest.approx((X0[1:] @ np.expm1(B) @ X0[1:]) ** 0.5)
    assert total["posterior_std"] == pytest.approx(covariance.sum() ** 0.5, rel=0.1)


def test_draws_are_new_and_survive_saving(posterior, tmp_path):
    draws = posterior.draws(120, seed=1)
    values = draws.data.compute()
    assert (values[:, 1:] > 0).all() and len(np.unique(values[:, 1])) > 100
    assert not np.isin(values[:, 1], posterior.draws(8, seed=2).data.compute()).any()
    np.testing.assert_allclose(draws.predict(noise=False).data.compute(), values @ H.T)
    posterior.to_zarr(tmp_path / "saved")
    opened = fd.open_posterior(tmp_path / "saved")
    pd.testing.assert_frame_equal(opened.uncertainty(), posterior.uncertainty())
    np.testing.assert_array_equal(opened.draws(120, seed=1, chunk=7).data.compute(), values)


@pytest.mark.parametrize("member", ["dofs", "log_evidence", "best_evidence", "averaging_kernel"])
def test_gaussian_members_say_so(posterior, member):
    with pytest.raises(fd.NotGaussianError, match="Only a Gaussian posterior has"):
        getattr(posterior, member)()


@pytest.mark.parametrize(
    ("count", "starts", "length"), [(40, [0, 10, 20, 30], 10), (10, [0, 3, 6, 8], 2), (2, [0, 1], 1)]
)
def test_arviz_gets_each_chain_apart(posterior, count, starts, length):
    tree, values = fd.to_arviz(posterior, count=count, seed=3), posterior.draws(count, seed=3).data.compute()
    np.testing.assert_array_equal(tree.posterior.flux, [values[k : k + length, 1:] for k in starts])
    assert tree.posterior_predictive.y.shape == (len(starts), length, 6) and tree.prior.sizes["chain"] == 1
    assert ("in each chain" in tree.attrs["left_out"]) == (count == 10)


def test_only_a_sampled_posterior_has_chains(posterior):
    gaussian = fd.solve(
        fd.Problem(
            posterior.problem.prior,
            fd.Independent(),
            posterior.problem.obs,
            fd.Independent(),
            posterior.problem.forward,
        )
    )
    assert posterior.is_sampled and not gaussian.is_sampled and not hasattr(gaussian, "diagnostics")
    with pytest.raises(fd.NotGaussianError, match="an evidence"):
        posterior.gamma_sweep([2.0])


@pytest.mark.slow
def test_unknowns_and_a_flat_block_against_importance_sampling():
    rng, count = np.random.default_rng(0), 400_000
    tau, sigma, bias = (
        rng.uniform(0.5, 1.5, (count, 1)),
        rng.lognormal(0, 0.4, (count, 1)),
        rng.uniform(-2, 2.5, (count, 1)),
    )
    x = np.hstack([bias, X0[1:] * np.exp(tau * rng.multivariate_normal([0, 0], B, count) - 0.32 * tau**2)])
    weights = stats.norm(x @ H.T, 0.5 * sigma).pdf(Y).prod(axis=1)
    every = np.hstack([x, sigma, tau])
    mean = np.average(every, 0, weights)
    std = np.average((every - mean) ** 2, 0, weights) ** 0.5
    post = fd.solve(problem(LOGS.with_std(TAU), fd.Flat(), fd.Independent().with_std(0.5 * SIGMA)), effective_size=400)
    assert (abs(np.append(post.mean.values, post.unknowns["mean"]) - mean) < 0.2 * std).all()
    np.testing.assert_allclose(np.append(post.variances.values**0.5, post.unknowns["std"]), std, rtol=0.2)


def fitted(own):
    with Scratch() as scratch:
        return fetch(StatisticsModel(Pass(own, fd.plan(own, "state"), scratch), {}).coordinates(1.0))


MODELS = [
    {},
    {"logs": fd.Constant().with_std(0.5), "bias": fd.Independent()},
    {
        "logs": fd.Independent().with_std(fd.Unknown("t", stats.halfnorm(), by="km")),
        "bias": fd.Independent().with_std(TAU),
    },
    {"logs": fd.Exponential("km", fd.Unknown("length", stats.lognorm(1))) + fd.Independent().with_std(TAU)},
    {
        "errors": fd.Independent().with_std(np.repeat([0.3, 0.6], 3)) + fd.Independent().with_std(SIGMA),
        "bias": fd.Flat(),
    },
]


@pytest.mark.parametrize("model", MODELS)
def test_the_gradient_is_that_of_the_energy(model):
    found = fitted(problem(**model))

    @settings(max_examples=4)
    @given(st.integers(0, 2**32))
    def check(seed):
        position, along = np.random.default_rng(seed).standard_normal((2, found.size))
        slope = (found.energy(position + 1e-3 * along)[1] - found.energy(position - 1e-3 * along)[1]) / 2e-3
        assert found.energy(position)[0] @ along == pytest.approx(slope, rel=2e-3, abs=2e-3)

    check()


def test_kept_chains_do_not_serve_another_prior_of_an_unknown():
    priors = [stats.lognorm(0.02), stats.lognorm(0.04), stats.lognorm(0.02)]  # whose peaks are fitted alike
    first, wider, again = (fitted(problem(LOGS.with_std(fd.Unknown("tau", prior)))) for prior in priors)
    assert fingerprint(first) == fingerprint(again) != fingerprint(wider)


def test_a_lognormal_block_that_cannot_vary_leaves_a_gaussian():
    found = fitted(problem(LOGS.with_std(0.0), fd.Independent()))
    assert found.centre == pytest.approx([4 * (Y - H @ X0).sum() / 25]) and found.basis[0, 0] == pytest.approx(0.2)


def test_the_prior_is_the_mean_in_draws_and_extensions():
    own = problem(LOGS.with_std(TAU))
    new = fd.Vector([3.0], fd.Space({"flux": pd.Index([2.0], name="km")}))
    draws = problem().draws(40_000, seed=0).extend(new).data.compute()[:, 1:]
    np.testing.assert_allclose(draws.mean(axis=0), [1, 2, 3], rtol=0.02)
    np.testing.assert_allclose(np.cov(np.log(draws).T)[2], 0.64 * np.exp([-1, -0.5, 0]), rtol=0.05)
    np.testing.assert_allclose(own.draws(3000, seed=0).data.compute().mean(axis=0), X0, rtol=0.08)
    square = TAU.prior.expect(lambda tau: np.expm1(0.64 * tau**2))
    np.testing.assert_allclose(own.prior_cov.variances.values, X0**2 * square, rtol=1e-3)


@pytest.mark.parametrize(("prior", "square"), [(stats.halfnorm(scale=0.5), 0.68**-0.5 - 1), (stats.halfnorm(), np.inf)])
def test_the_prior_variance_is_infinite_where_its_tail_says(prior, square):
    variances = problem(LOGS.with_std(fd.Unknown("tau", prior))).prior_cov.variances.values
    np.testing.assert_allclose(variances[1:], X0[1:] ** 2 * square, rtol=1e-3)


def wide(size, model):
    state = fd.Space({"flux": pd.Index(np.arange(size), name="km")})
    forward = fd.Operator(np.ones((6, size)), ROWS, state)
    return fd.Problem(
        fd.Vector(np.ones(size), state), fd.Lognormal(model), fd.Vector(Y, ROWS), fd.Independent(), forward
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problem(x0=np.array([0, 1, -2.0])), r"must be above zero, but is -2.0 at \('flux', 1.0\)"),
        (lambda: problem(errors=fd.Lognormal(fd.Independent())), "observation error cannot be Lognormal"),
        (lambda: problem(LOGS.with_std(fd.Unknown("tau", fd.Flat()))), "would not integrate"),
        (lambda: problem(LOGS.with_std(50)), "std of log x in a Lognormal must be at most 10"),
        (lambda: fd.Lognormal(LOGS).with_std(2), "Do that within it"),
        (lambda: fd.plan(problem(), "observation"), "not 'observation'"),
        (lambda: fd.plan(wide(301, fd.Exponential("km", TAU))), "correlation, the state may have at most 300"),
        (lambda: fd.solve(problem(), max_iterations=20), "not converged in 20 draws each. The effective size of"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fd.FipsdaskError, match=message):
        call()


@pytest.mark.slow
def test_a_large_basis_in_single_precision_gives_the_same_density():
    found = fitted(wide(600, fd.Independent().with_std(0.3)))
    position, target = np.random.default_rng(0).standard_normal(600), found.target
    exact = target.terms(found.centre + found.basis.astype(float) @ position, found.logs, target.precision)
    assert found.basis.dtype == np.float32
    assert found.energy(position)[1] == pytest.approx(exact.energy[0], abs=1e-3)
