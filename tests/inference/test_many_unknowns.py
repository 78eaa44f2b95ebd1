"""Three or more Unknowns by each way of integrating, against differences, grids and simulated truths."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fipsdask as fd
from fipsdask.inference.mixed import emulation, sampling, search
from fipsdask.inference.mixed.proposal import Proposal
from fipsdask.inference.unknowns import many_peaks
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import Peak
from fipsdask.report import verdict
from fipsdask.solvers.planning import projections, unknowns
from tests.inference.test_mixture import KNOWN, PRIOR, SITE, WHITE, A, B, H, M, N, assert_mixes, problem, slow

BY_SITE = fd.Unknown("sigma", PRIOR, by="site")
IN_TIME = fd.Exponential("hour", 2, within="site")
MODELS = {
    "site errors": (fd.Exponential("x", 2), WHITE.with_std(BY_SITE)),
    "and a prior's std": (fd.Exponential("x", 2).with_std(A), IN_TIME.with_std(BY_SITE)),
    "and a std for each element": (WHITE.with_std(fd.Unknown("tau", PRIOR, by="x")) + WHITE, WHITE.with_std(BY_SITE)),
    "flat": (fd.Flat(), WHITE.with_std(fd.Unknown("sigma", stats.uniform(0.1, 5), by="site"))),
    "added to known errors": (WHITE.with_std(A), WHITE.with_std(KNOWN) + WHITE.with_std(BY_SITE)),
    "scales": (fd.Exponential("x", A) + WHITE.with_std(B), fd.Exponential("hour", A, within="site").with_std(BY_SITE)),
    "added to correlated errors": (WHITE, IN_TIME + WHITE.with_std(BY_SITE)),
    "unlike within a group": (WHITE, fd.Exponential("hour", 2, across="site").with_std(BY_SITE) + WHITE),
}


def density_of(models, monkeypatch, engine):
    """Return the density of the Unknowns under the first engine, or the second."""
    found = []

    def note(engines, gamma):
        inputs = engines.inputs
        free = inputs.shape[0] - len(inputs.prior_cov.flat)
        fitter = search.Fitter(list(engines)[engine], inputs.parameters, gamma, free, inputs.shape[1])
        found.append(search.Search(engines.data, fitter, None))
        raise InterruptedError

    monkeypatch.setattr("fipsdask.inference.mixed.inference.searched", note)
    with pytest.raises(InterruptedError):
        fd.solve(problem(*models), "state", gamma=1.5)
    return found[0]


@pytest.mark.parametrize("engine", [0, 1], ids=["normal", "triangles"])
@pytest.mark.parametrize("case", MODELS)
def test_the_gradient_and_the_quick_fits_are_those_of_whole_fits(case, engine, monkeypatch):
    density = (kept := density_of(MODELS[case], monkeypatch, engine)).local_density
    size = len(kept.fitter.parameters)
    point, steps = np.sin(np.arange(1.0, size + 1)), 1e-4 * np.eye(size)
    (height,), (gradient,) = density.with_gradients(point[None])
    whole = replace(kept.fitter, engine=replace(kept.fitter.engine, quick=None))
    up, down = (replace(density, evaluate=whole.rows).rows(point + each) for each in (steps, -steps))
    np.testing.assert_allclose(gradient, (up - down)[:, 0] / 2e-4, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(density.rows(point + steps), up)
    assert height == pytest.approx(density(point[None])[0])


def take(way, monkeypatch):
    if way == "gradients":
        monkeypatch.setattr(sampling, "GOOD_FIT", 2)
    if way in ("interpolation", "interpolation after gradients"):
        monkeypatch.setattr(unknowns, "SAMPLED_FLOPS", 0)
        monkeypatch.setattr(search, "CHEAP_FLOPS", 0)
    if way.endswith("after gradients"):
        monkeypatch.setattr(search, "MOST_BY_NEWTON", 0)
        monkeypatch.setattr(many_peaks, "MOST_BY_NEWTON", 0)
    if way in ("state", "observation"):
        monkeypatch.setattr(projections, "LARGEST_FIT_FLOPS", 0)
    return "observation" if way == "observation" else "state"


@pytest.mark.parametrize("way", slow("gradients", "interpolation", "state", "observation"))
def test_site_errors_agree_with_a_grid(way, monkeypatch):
    posterior = fd.solve(problem(WHITE, WHITE.with_std(BY_SITE)), take(way, monkeypatch))
    axes = [np.linspace(-1.6, 1.4, 13)] * 3
    assert_mixes(posterior, lambda *s: (np.eye(N), np.diag(np.array(s)[SITE] ** 2)), axes, 0.04)
    is_named = way != "gradients"
    for named in posterior.uncertainty(), posterior.unknowns, posterior.draws(4).quantile(0.5):
        assert named.attrs == ({"approximation": "interpolated"} if is_named else {})
    assert ("interpolated" in repr(posterior)) == is_named
    assert any("interpolated" in finding.text for finding in verdict.of_convergence(posterior, 0)) == is_named


def test_an_interpolation_that_misses_the_values_at_its_nodes_is_refused(monkeypatch):
    """The density is smooth at the points that are fitted, and has no value at any other."""
    calls = []

    def evaluate(numbers):
        calls.append(len(numbers))
        return np.full((len(numbers), 1), 0.0 if len(calls) < 3 else -np.inf)

    monkeypatch.setattr(emulation, "MOST_VALUES", 42)
    monkeypatch.setattr(emulation, "FINE_POINTS", 2000)
    monkeypatch.setattr(emulation, "TRIES", 2)
    density, middle = Density(problem(WHITE, WHITE.with_std(BY_SITE)).parameters, evaluate), np.zeros(3)
    peak = Peak.of(middle, 0.0, np.eye(3) / np.log(PRIOR.ppf(stats.norm.cdf(1)) / PRIOR.median()) ** 2, middle)
    with pytest.raises(fd.SolveError, match="known to inf"):
        emulation.emulate(density, Proposal.of(density, [peak]), 100)


def test_a_search_that_is_cut_short_is_refused(monkeypatch):
    """In each of two pairs of sites either can be the wrong one, which makes four peaks."""
    take("proposals after gradients", monkeypatch)
    monkeypatch.setattr(many_peaks, "MOST_PEAKS", 2)
    site, state = np.arange(4).repeat(6), fd.Space({"x": ["east", "west"]})
    rows = fd.Space({"y": pd.MultiIndex.from_arrays([site, np.arange(24)], names=["site", "hour"])})
    y, forward = np.tile([-1.0, 1.0], 12) + 12 * (site % 2), fd.Operator(np.eye(2)[site // 2], rows, state)
    with pytest.raises(fd.SolveError, match="more than 2 separate peaks"):
        fd.solve(fd.Problem(fd.Vector(6.0, state), fd.Flat(), fd.Vector(y, rows), WHITE.with_std(BY_SITE), forward))


@pytest.mark.parametrize("way", ["proposals after gradients", *slow("gradients", "interpolation after gradients")])
def test_either_of_two_sites_that_disagree_can_be_the_wrong_one(way, monkeypatch):
    site = np.repeat([0, 1, 2], [8, 8, 4])
    forward = np.column_stack([site < 2, site == 2]).astype(float)
    y = np.random.default_rng(0).normal(size=20) + 12 * (site == 1)
    state = fd.Space({"x": ["disputed", "other"]})
    rows = fd.Space({"y": pd.MultiIndex.from_arrays([site, np.arange(20)], names=["site", "hour"])})
    inputs = fd.Vector(6.0, state), fd.Flat(), fd.Vector(y, rows), WHITE.with_std(BY_SITE)
    posterior = fd.solve(fd.Problem(*inputs, fd.Operator(forward, rows, state)), take(way, monkeypatch))
    # Given the disputed element, each site's std is integrated by itself.
    x, stds = np.linspace(-8, 20, 500), np.geomspace(0.1, 60, 300)
    each = [stats.norm.logpdf(y[site == k, None, None], x[:, None], stds).sum(axis=0) for k in (0, 1)]
    weights = special.softmax(sum(special.logsumexp(one + PRIOR.logpdf(stds) + np.log(stds), axis=1) for one in each))
    assert 0.15 < weights[x > 6].sum() < 0.85
    assert posterior.mean.values[0] == pytest.approx(weights @ x, abs=0.6)
    assert posterior.variances.values[0] == pytest.approx(weights @ x**2 - (weights @ x) ** 2, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["proposals", "interpolation"])
def test_intervals_cover_as_claimed(way, monkeypatch):
    rng, ranks = np.random.default_rng(0), []
    rows = fd.Space({"y": pd.MultiIndex.from_arrays([np.arange(M) % 8, np.arange(M)], names=["site", "hour"])})
    state, method = fd.Space({"x": pd.RangeIndex(N)}), take(way, monkeypatch)
    for _ in range(20 if way == "proposals" else 5):
        stds = PRIOR.rvs(9, rng)
        x = rng.normal(0, stds[0], N)
        y = H @ x + rng.normal(0, stds[1 + np.arange(M) % 8])
        inputs = fd.Vector(0.0, state), WHITE.with_std(A), fd.Vector(y, rows), WHITE.with_std(BY_SITE)
        draws = fd.solve(fd.Problem(*inputs, fd.Operator(H, rows, state)), method, effective_size=300).draws(
            200, seed=0
        )
        drawn = np.column_stack([draws["a"].values, draws["sigma"].values, draws.data.compute()])
        ranks.extend((drawn < np.append(stds, x)).mean(axis=0))
    for level in 0.8, 0.95:
        covered = np.mean(np.abs(np.array(ranks) - 0.5) < level / 2)
        assert covered == pytest.approx(level, abs=3.5 * np.sqrt(level * (1 - level) / len(ranks)))


@pytest.mark.slow
def test_the_observation_method_agrees_with_the_state_method_where_both_covariances_have_unknowns(monkeypatch):
    take("interpolation", monkeypatch)
    both = problem(fd.Exponential("x", A).with_std(B), WHITE.with_std(fd.Unknown("c", PRIOR)))
    tall, wide = (fd.solve(both, method) for method in ("state", "observation"))
    np.testing.assert_allclose(wide.unknowns, tall.unknowns, rtol=1e-5)
    np.testing.assert_allclose(wide.variances.values, tall.variances.values, rtol=1e-5)


def test_the_mode_is_the_mean_with_the_unknowns_at_their_medians():
    posterior = fd.solve(problem(WHITE, WHITE.with_std(A)))
    fixed = fd.solve(problem(WHITE, WHITE.with_std(posterior.unknowns["q0.5"].item())))
    np.testing.assert_allclose(posterior.mode.values, fixed.mean.values)


def test_what_would_take_days_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(projections, "LARGEST_FIT_FLOPS", 0)
    monkeypatch.setattr(unknowns, "LONGEST_SECONDS", 1)
    with pytest.raises(fd.PlanError, match=r"over 3 Unknowns takes about \d+ solves.* share an Unknown"):
        fd.solve(problem(WHITE, WHITE.with_std(BY_SITE)))


@pytest.mark.parametrize(
    "prior",
    [
        *(stats.lognorm(0.4, 1, 2), stats.gamma(3, scale=1e-9), stats.invgamma(3), stats.expon(scale=2)),
        *(stats.uniform(1, 2), stats.loguniform(1, 9), stats.norm(1, 2), stats.halfnorm(scale=3)),
        *(stats.truncnorm(-1, 2, 3), stats.cauchy(1), stats.halfcauchy(scale=5), stats.weibull_min(2)),
    ],
    ids=lambda prior: prior.dist.name,
)
def test_a_prior_has_scipys_density_on_its_positive_part(prior):
    unknown = fd.Unknown("a", prior)
    values = unknown.quantile([0.001, 0.3, 0.999])
    np.testing.assert_allclose(unknown.log_density(values), prior.logpdf(values) - prior.logsf(0))
