"""Unknowns in every role and engine, against brute-force integration of the dense posterior."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fipsdask as fd
from fipsdask.inference.mixed import engines, quadrature
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import climb
from fipsdask.model.unknown import Parameter, Parameters
from fipsdask.solvers.gaussian import prior
from fipsdask.solvers.planning import projections
from tests.reference import Dense

M, N = 36, 10
RNG = np.random.default_rng(1)
SITE, HOUR = np.arange(M) % 3, np.arange(M) // 3
H, KNOWN = RNG.normal(size=(M, N)), RNG.uniform(0.2, 0.6, M)
Y = H @ RNG.normal(size=N) + RNG.normal(size=M)
Y[7] = np.nan
STATE = fd.Space({"flux": pd.RangeIndex(N, name="x")})
ROWS = fd.Space({"ch4": pd.MultiIndex.from_arrays([SITE, HOUR], names=["site", "hour"])})
PRIOR = stats.lognorm(0.5)
A, B = fd.Unknown("a", PRIOR), fd.Unknown("b", PRIOR)
WHITE, APART, LAG = (
    fd.Independent(),
    np.abs(np.subtract.outer(*[np.arange(N)] * 2)),
    np.abs(np.subtract.outer(HOUR, HOUR)),
)
SAME_SITE = np.equal.outer(SITE, SITE)

CASES = {
    "two stds": (
        (fd.Exponential("x", 2).with_std(A), WHITE.with_std(B * KNOWN)),
        lambda a, b: (a**2 * np.exp(-APART / 2), np.diag(b**2 * KNOWN**2)),
    ),
    "instruments": (
        (WHITE, WHITE.with_std(A * (SITE == 0)) + WHITE.with_std((SITE != 0) * B)),
        lambda a, b: (np.eye(N), np.diag(np.where(SITE == 0, a, b) ** 2)),
    ),
    "model error and prior scale": (
        (fd.Exponential("x", A), WHITE.with_std(KNOWN) + WHITE.with_std(B)),
        lambda a, b: (np.exp(-APART / a), np.diag(KNOWN**2 + b**2)),
    ),
    "error scale": (
        (WHITE, fd.Exponential("hour", A, within="site").with_std(B)),
        lambda a, b: (np.eye(N), b**2 * SAME_SITE * np.exp(-LAG / a)),
    ),
}


def problem(prior_cov, obs_cov):
    return fd.Problem(fd.Vector(0.5, STATE), prior_cov, fd.Vector(Y, ROWS), obs_cov, fd.Operator(H, ROWS, STATE))


def brute_force(matrices, axes, gamma=1):
    """Return the nodes, their weights, the log evidence and the dense posteriors on a grid of log values."""
    nodes = np.exp(np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes)))
    each = [Dense(H, *matrices(*node), np.full(N, 0.5), Y, gamma=gamma) for node in nodes]
    logs = np.array([dense.log_evidence for dense in each]) + (PRIOR.logpdf(nodes) + np.log(nodes)).sum(axis=1)
    return nodes, special.softmax(logs), special.logsumexp(logs) + np.log([a[1] - a[0] for a in axes]).sum(), each


def assert_mixes(posterior, matrices, axes, tolerance):
    nodes, weights, evidence, each = brute_force(matrices, axes, posterior.gamma)
    means = np.array([dense.mean for dense in each])
    cov = np.tensordot(weights, [dense.cov for dense in each], 1) + np.cov(means.T, aweights=weights, bias=True)
    np.testing.assert_allclose(posterior.mean.values, weights @ means, atol=tolerance * cov.max() ** 0.5)
    np.testing.assert_allclose(posterior.cov().dense(), cov, atol=tolerance * cov.max())
    kernel = np.tensordot(weights, [dense.kernel for dense in each], 1)
    np.testing.assert_allclose(posterior.averaging_kernel().dense(), kernel, atol=tolerance)
    np.testing.assert_allclose(posterior.variances.values, np.diag(cov), rtol=tolerance)
    np.testing.assert_allclose(posterior.unknowns["mean"], weights @ nodes, rtol=tolerance)
    assert posterior.log_evidence == pytest.approx(evidence, abs=tolerance + 4 * posterior.log_evidence_error)
    assert posterior.dofs == pytest.approx(weights @ [dense.dofs for dense in each], tolerance)

    draws = posterior.draws(400, seed=2)
    numbers = np.column_stack([draws[name].values for name in posterior.problem.parameters.unknowns])
    spread = np.sqrt(weights @ nodes**2 - (weights @ nodes) ** 2)
    assert (np.abs(numbers.mean(axis=0) - weights @ nodes) < 0.25 * spread).all()
    np.testing.assert_allclose(numbers.std(axis=0), spread, rtol=0.25)
    # Given its own Unknowns, each draw is a draw of that conditional posterior.
    given = [Dense(H, *matrices(*row), np.full(N, 0.5), Y, gamma=posterior.gamma) for row in numbers]
    scores = [
        (x - d.mean) @ np.linalg.solve(d.cov, x - d.mean) for x, d in zip(draws.data.compute(), given, strict=True)
    ]
    # An interpolated posterior draws from a node beside them, which loosens that tie but not the draws' own spread.
    assert np.mean(scores) == pytest.approx(N, rel=0.2 if posterior.approximation else 0.1)
    away = draws.data.compute() - posterior.mean.values
    assert np.vecdot(away, np.linalg.solve(posterior.cov().dense(), away.T).T).mean() == pytest.approx(N, rel=0.1)


AXES = [np.linspace(-2.6, 2.6, 41)] * 2


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("case", [*(case for case in CASES if case != "error scale"), *slow("error scale")])
def test_two_unknowns_in_any_role(case, tmp_path):
    models, matrices = CASES[case]
    problem(*models).to_zarr(tmp_path / "problem.zarr")
    assert_mixes(fd.solve(fd.open_problem(tmp_path / "problem.zarr"), gamma=1.5), matrices, AXES, 2e-4)


@pytest.mark.parametrize("case", ["two stds", *slow("instruments", "model error and prior scale")])
def test_the_engines_for_larger_problems(case, monkeypatch):
    monkeypatch.setattr(engines, "ALWAYS_TRIANGLES", 0)
    monkeypatch.setattr(engines, "DENSE_PRIOR", 0)
    monkeypatch.setattr(prior, "DENSE_PRIOR", 0)
    models, matrices = CASES[case]
    assert_mixes(fd.solve(problem(*models)), matrices, AXES, 2e-4)


@pytest.mark.parametrize("method", ["state", "observation"])
@pytest.mark.parametrize("role", ["prior", "error", "model error"])
def test_solves_on_the_cluster_where_a_task_is_too_small(method, role, monkeypatch):
    monkeypatch.setattr(projections, "LARGEST_FIT_FLOPS", 0)
    models, matrices = {
        "prior": ((WHITE.with_std(A), WHITE), lambda a: (a**2 * np.eye(N), np.eye(M))),
        "error": ((WHITE, WHITE.with_std(A)), lambda a: (np.eye(N), a**2 * np.eye(M))),
        "model error": (
            (WHITE, WHITE.with_std(KNOWN) + WHITE.with_std(A)),
            lambda a: (np.eye(N), np.diag(KNOWN**2 + a**2)),
        ),
    }[role]
    assert_mixes(fd.solve(problem(*models), method), matrices, [np.linspace(-2.6, 2.6, 90)], 3e-3)


@pytest.mark.parametrize("size", [*slow(1), 2])
def test_draws_reach_each_node_as_often_as_its_weight_says(size):
    parameters = Parameters(Parameter(each.name, None, each) for each in (A, B)[:size])
    density = Density(parameters, lambda numbers: -20 * np.log(numbers).sum(axis=1, keepdims=True) ** 2)
    lattice = quadrature.integrate(density, climb(density, np.ones(size), np.zeros(size)), quadrature.COARSE)
    points = lattice.draws(0, 2500 * (3 - size) ** 3)
    nodes = [lattice.node_for(point) for point in points]
    error = np.sqrt(lattice.weights / len(nodes)) + 1 / len(nodes)
    assert (np.abs(np.bincount(nodes, minlength=len(error)) / len(nodes) - lattice.weights) < 4 * error).all()
    assert np.abs(np.linalg.solve(lattice.steps, (lattice.points[nodes] - points).T)).max() < 1.5


@pytest.mark.slow
def test_a_std_per_site_is_sampled():
    by_site = problem(WHITE, WHITE.with_std(fd.Unknown("sigma", PRIOR, by="site")))
    posterior = fd.solve(by_site)
    table = posterior.unknowns
    assert list(table.index) == ["sigma[0]", "sigma[1]", "sigma[2]"]
    assert table["r_hat"].max() <= 1.01
    assert table["effective_size"].min() >= 1000
    assert_mixes(
        posterior, lambda *s: (np.eye(N), np.diag(np.array(s)[SITE] ** 2)), [np.linspace(-1.6, 1.4, 15)] * 3, 0.04
    )
    assert fd.to_arviz(posterior, count=40, seed=0).posterior.sigma.sizes == {"chain": 4, "draw": 10, "site": 3}
    with pytest.raises(fd.SolveError, match=r"not converged.*'sigma\["):
        fd.solve(by_site, max_iterations=10)


def test_statistics_spare_every_further_read(tmp_path):
    models, matrices = CASES["instruments"]
    problem(*models).to_zarr(tmp_path / "problem.zarr")
    fd.solve(fd.open_problem(tmp_path / "problem.zarr")).to_zarr(tmp_path / "posterior.zarr")
    (tmp_path / "problem.zarr").rename(tmp_path / "gone")
    assert_mixes(fd.open_posterior(tmp_path / "posterior.zarr").with_gamma(2), matrices, AXES, 2e-4)


def test_best_evidence_and_the_gamma_sweep():
    posterior = fd.solve(problem(WHITE, WHITE.with_std(A)))
    best = posterior.best_evidence["a"]
    gammas = best**-2 * np.array([0.999, 1, 1.001])
    sweep = fd.solve(problem(WHITE, WHITE)).gamma_sweep(gammas)
    assert sweep["log_evidence"].argmax() == 1
    expected = [Dense(H, np.eye(N), np.eye(M), np.full(N, 0.5), Y, gamma=gamma).dofs for gamma in gammas]
    np.testing.assert_allclose(sweep["dofs"], expected)


def test_the_prior_std_averages_over_the_unknowns():
    total = fd.aggregate.sum(STATE)
    scales = PRIOR.ppf((np.arange(20_000) + 0.5) / 20_000)
    expected = PRIOR.moment(2) * np.exp(-APART / scales[:, None, None]).mean(axis=0).sum()
    assert fd.Exponential("x", A).with_std(B).build(STATE).aggregate(total).dense() == pytest.approx(expected, 1e-3)
    wide = fd.solve(problem(WHITE.with_std(fd.Unknown("tau", stats.halfcauchy())), WHITE))
    assert wide.uncertainty(total)["prior_std"].item() == np.inf
    assert np.isinf(wide.uncertainty()["prior_std"]).all()


@pytest.mark.parametrize(
    "prior_cov",
    [
        fd.Constant().with_std(fd.Unknown("loose", fd.Flat())) + WHITE,
        fd.Exponential("x", fd.Unknown("loose", fd.Flat())),
    ],
)
def test_a_flat_prior_that_does_not_integrate_is_refused_by_name(prior_cov):
    with pytest.raises(fd.InputError, match="'loose' does not integrate"):
        fd.solve(problem(prior_cov, WHITE))


def test_one_name_is_one_number():
    assert len(problem(WHITE.with_std(A), WHITE.with_std(2 * fd.Unknown("a", stats.lognorm(s=0.5)))).parameters) == 1
    with pytest.raises(fd.InputError, match="Two Unknowns are named 'a'"):
        problem(WHITE.with_std(A), WHITE.with_std(fd.Unknown("a", fd.Flat())))


@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_a_flat_std_is_found_in_any_units(unit):
    sigma = WHITE.with_std(fd.Unknown("sigma", fd.Flat()))
    inputs = fd.Vector(0, STATE), fd.Flat(), fd.Vector(unit * Y, ROWS), sigma, fd.Operator(H, ROWS, STATE)
    used = ~np.isnan(Y)
    # With flat priors, the residual sum of squares over sigma² is chi-squared.
    median = np.sqrt(np.linalg.lstsq(H[used], Y[used])[1][0] / stats.chi2.median(used.sum() - N - 1))
    assert fd.solve(fd.Problem(*inputs)).unknowns.loc["sigma", "q0.5"] / unit == pytest.approx(median, 2e-3)


def test_a_flat_population_std_needs_three_groups_beside_a_flat_mean(caplog):
    def groups(count):
        state, rows = fd.Space({"mu": ["all"], "theta": range(count)}), fd.Space({"y": range(count)})
        prior = {"mu": fd.Flat(), "theta": WHITE.with_std(fd.Unknown("tau", fd.Flat()))}
        forward = fd.Operator(np.column_stack([np.ones(count), np.eye(count)]), rows, state)
        return fd.Problem(fd.Vector(0, state), prior, fd.Vector(np.arange(count), rows), WHITE, forward)

    with pytest.raises(fd.InputError, match="'tau' does not integrate"):
        fd.solve(groups(2))
    assert fd.solve(groups(3)).mean["mu"].item() == pytest.approx(1, 1e-4)
    assert "'tau' has no finite variance" in caplog.text


def test_an_exact_fit_leaves_no_error_std_to_infer():
    sigma, exact = WHITE.with_std(fd.Unknown("sigma", fd.Flat())), fd.Vector(H.sum(axis=1), ROWS)
    with pytest.raises(fd.SolveError, match=r"\['sigma'\] does not integrate"):
        fd.solve(fd.Problem(fd.Vector(0, STATE), fd.Flat(), exact, sigma, fd.Operator(H, ROWS, STATE)))
