"""Prior and data in conflict: either std can take it up, so the evidence has two peaks."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fipsdask as fd
from fipsdask.inference.mixed import search

N = 50
Y = 30 * np.random.default_rng(0).normal(size=N)
STATE, ROWS = fd.Space({"x": pd.RangeIndex(N)}), fd.Space({"y": pd.RangeIndex(N)})
WHITE, LOGS = fd.Independent(), np.linspace(-3, 5, 400)


def conflict(tau, sigma):
    """Return the problem, and the gain, its share from the peak of a large tau and the evidence, from a grid."""
    a, b = np.meshgrid(np.exp(LOGS), np.exp(LOGS), indexing="ij")
    total = a**2 + b**2
    logs = -0.5 * (N * np.log(2 * np.pi * total) + Y @ Y / total) + tau.logpdf(a) + sigma.logpdf(b) + np.log(a * b)
    weights, evidence = special.softmax(logs), special.logsumexp(logs) + 2 * np.log(LOGS[1] - LOGS[0])
    models = WHITE.with_std(fd.Unknown("tau", tau)), WHITE.with_std(fd.Unknown("sigma", sigma))
    problem = fd.Problem(
        fd.Vector(0.0, STATE), models[0], fd.Vector(Y, ROWS), models[1], fd.Operator(np.eye(N), ROWS, STATE)
    )
    return problem, (weights * a**2 / total).sum(), weights[a > b].sum(), evidence


@pytest.mark.parametrize("is_cheap", [True, False])
@pytest.mark.parametrize("widths", [(0.3, 0.28), (0.28, 0.3), (0.3, 0.298)])
def test_lattices_weigh_both_peaks(widths, is_cheap, monkeypatch):
    if not is_cheap:
        monkeypatch.setattr(search, "CHEAP_FLOPS", 0)
    problem, gain, share, evidence = conflict(*map(stats.lognorm, widths))
    posterior = fd.solve(problem)
    np.testing.assert_allclose(posterior.mean.values / Y, gain, atol=3e-3)
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.01)
    draws = posterior.draws(400, seed=0)
    assert (draws["tau"].values > draws["sigma"].values).mean() == pytest.approx(share, abs=0.07)


@pytest.mark.slow
def test_chains_weigh_both_peaks():
    tau, sigma = stats.lognorm(0.3), stats.lognorm(0.298)
    _, gain, share, evidence = conflict(tau, sigma)
    assert 0.1 < share < 0.9
    # A third Unknown, on an element that nothing sees, leaves the integral as it is.
    state = fd.Space({"x": pd.RangeIndex(N), "unseen": ["one"]})
    prior = {"x": WHITE.with_std(fd.Unknown("tau", tau)), "unseen": WHITE.with_std(fd.Unknown("third", tau))}
    errors, forward = WHITE.with_std(fd.Unknown("sigma", sigma)), fd.Operator(np.eye(N, N + 1), ROWS, state)
    posterior = fd.solve(fd.Problem(fd.Vector(0.0, state), prior, fd.Vector(Y, ROWS), errors, forward))
    np.testing.assert_allclose(posterior.mean.values[:N] / Y, gain, atol=0.06)
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.1)


def test_the_best_evidence_lies_beyond_the_peak_that_the_prior_favours():
    """Ten precise observations want a tau near 1, and one imprecise one wants it near 10,000."""
    stds, y = np.array([0.1] * 10 + [300.0]), np.array([1.0, -1.0] * 5 + [30_000.0])
    state, rows = fd.Space({"x": pd.RangeIndex(11)}), fd.Space({"y": pd.RangeIndex(11)})
    prior, forward = WHITE.with_std(fd.Unknown("tau", stats.halfnorm())), fd.Operator(np.eye(11), rows, state)
    posterior = fd.solve(fd.Problem(fd.Vector(0.0, state), prior, fd.Vector(y, rows), WHITE.with_std(stds), forward))
    taus = np.geomspace(0.1, 1e5, 20_000)
    evidence = stats.norm.logpdf(y, scale=np.hypot(taus[:, None], stds)).sum(axis=1)
    assert posterior.unknowns["mean"]["tau"] < 3
    assert posterior.best_evidence["tau"] == pytest.approx(taus[evidence.argmax()], rel=2e-3)


def far_in_the_tail(row, value, std):
    state, rows = fd.Space({"x": pd.RangeIndex(len(row))}), fd.Space({"y": ["one"]})
    prior_cov, forward = fd.Lognormal(WHITE.with_std(0.1)), fd.Operator(np.array([row]), rows, state)
    return fd.Problem(fd.Vector(1.0, state), prior_cov, fd.Vector([value], rows), WHITE.with_std(std), forward)


@pytest.mark.parametrize("method", ["state", "iterative"])
def test_a_lognormal_state_leaves_a_low_peak_by_its_prior(method):
    x = np.geomspace(0.5, 200, 20_000)
    weights = special.softmax(stats.norm.logpdf(np.log(x), -0.005, 0.1) + stats.norm.logpdf(100, x, 2))
    posterior = fd.solve(far_in_the_tail([1.0], 100, 2), method, effective_size=200)
    assert posterior.mean.values[0] == pytest.approx(weights @ x, abs=0.6)


def test_products_refuse_lognormal_peaks_of_equal_mass():
    with pytest.raises(fd.SolveError, match=r"separate peaks.*method='state'"):
        fd.solve(far_in_the_tail([1.0, 1.0], 100, 0.5), "iterative")


def test_chains_jump_between_lognormal_peaks_of_equal_mass():
    """Either element can be near 98, while the other stays near 1."""
    posterior = fd.solve(far_in_the_tail([1.0, 1.0], 100, 0.5), effective_size=200)
    np.testing.assert_allclose(posterior.mean.values, 49.5, atol=10)
    np.testing.assert_allclose(posterior.variances.values**0.5, 48.5, atol=2)


def two_sites(counts):
    """They disagree on one positive element, and each has an unknown error. Also return its density on a grid."""
    site, prior = np.repeat([0, 1], counts), stats.lognorm(1)
    y, state = 10 + 0.3 * np.resize([-1, 1], len(site)) + 12 * site, fd.Space({"x": ["disputed"]})
    rows = fd.Space({"y": pd.MultiIndex.from_arrays([site, np.arange(len(site))], names=["site", "hour"])})
    errors, forward = WHITE.with_std(fd.Unknown("sigma", prior, by="site")), fd.Operator(y[:, None] ** 0, rows, state)
    problem = fd.Problem(fd.Vector(16.0, state), fd.Bounded(WHITE.with_std(20), 0), fd.Vector(y, rows), errors, forward)
    x, stds = np.linspace(5, 27, 600), np.geomspace(0.05, 80, 200)
    each = [stats.norm.logpdf(y[site == k, None, None], x[:, None], stds).sum(axis=0) for k in (0, 1)]
    logs = sum(special.logsumexp(one + prior.logpdf(stds) + np.log(stds), axis=1) for one in each)
    return problem, x, special.softmax(logs)


@pytest.mark.slow
def test_a_sampled_state_has_a_peak_for_each_site_that_may_be_wrong():
    problem, x, weights = two_sites([10, 10])
    assert weights[x > 16].sum() == pytest.approx(0.5)
    posterior = fd.solve(problem, effective_size=200)
    assert posterior.mean.values[0] == pytest.approx(weights @ x, abs=1.5)
    with pytest.raises(fd.SolveError, match="separate peaks"):
        fd.solve(problem, "iterative")
