"""No result depends on the units of the state, the observations or the distances."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scipy import stats

import fipsdask as fd
from fipsdask.inference.mixed import engines
from fipsdask.solvers.gaussian import prior
from fipsdask.solvers.planning import projections

M, N = 24, 6
RNG = np.random.default_rng(3)
H, KNOWN = RNG.normal(size=(M, N + 1)), np.tile([0.2, 0.9], M // 2)
Y = H @ RNG.uniform(0.3, 2.5, N + 1) + RNG.normal(0, 0.8, M)
MATRIX = np.cov(RNG.normal(size=(N, 20)))
WHITE = fd.Independent()


def unknown(name, unit, **options):
    return fd.Unknown(name, stats.lognorm(0.4, scale=unit), **options)


def flat(name):
    return fd.Unknown(name, fd.Flat())


# B and R, for the units x of the state, y of the observations and d of distances.
KNOWN_MODELS = {
    "kernels": lambda x, y, d: (
        fd.Matern("km", 2 * d).with_std(x) + WHITE.with_std(0.1 * x),
        fd.Exponential("along", 3 * d, within="site").with_std(y) + WHITE.with_std(KNOWN * y),
    ),
    "singular": lambda x, y, d: (fd.Gaussian("km", 40 * d).with_std(x), WHITE.with_std(KNOWN * y)),
    "explicit": lambda x, y, d: (
        fd.Covariance(MATRIX * x**2, fd.Space({"flux": cells(d)})),
        fd.Constant(within="site").with_std(y) + WHITE.with_std(KNOWN * y),
    ),
}
# Each name starts with its unit.
UNKNOWN_MODELS = {
    "model error": lambda x, y, d: (WHITE.with_std(x), WHITE.with_std(KNOWN * y) + WHITE.with_std(unknown("y", y))),
    "flat beside correlated errors": lambda x, y, d: (
        WHITE.with_std(x),
        fd.Exponential("along", 3 * d, within="site").with_std(0.3 * y) + WHITE.with_std(flat("y")),
    ),
    "nugget": lambda x, y, d: (
        fd.Exponential("km", 2 * d).with_std(x) + WHITE.with_std(fd.Unknown("x", stats.norm(0.5 * x, 0.3 * x))),
        WHITE.with_std(y),
    ),
    "flat prior std": lambda x, y, d: (fd.Exponential("km", d).with_std(flat("x")), WHITE.with_std(y)),
    "length in B": lambda x, y, d: (fd.Matern("km", unknown("d", 2 * d)).with_std(x), WHITE.with_std(y)),
    "length in R": lambda x, y, d: (
        WHITE.with_std(x),
        fd.Exponential("along", fd.Unknown("d", stats.uniform(0.2 * d, 3 * d)), within="site").with_std(y),
    ),
    "by site": lambda x, y, d: (WHITE.with_std(x), WHITE.with_std(unknown("y", y, by="site"))),
}
MODELS = KNOWN_MODELS | UNKNOWN_MODELS

UNIT = st.floats(-12, 12).map(lambda power: 10.0**power)


def in_any_units(test):
    """The two extremes, and in a thorough run many more."""
    test = example(x=1e-12, y=1e12, d=1e12)(example(x=1e12, y=1e-12, d=1e-12)(test))
    phases = [Phase.explicit] if settings().derandomize else list(Phase)
    return settings(max_examples=10, phases=phases)(given(x=UNIT, y=UNIT, d=UNIT)(test))


def cells(d):
    return pd.Index(d * np.arange(N), name="km")


def problem(model, x, y, d):
    """The flat block is in the observations' unit, so one state mixes both."""
    places = pd.MultiIndex.from_product([["a", "b"], d * np.arange(M // 2)], names=["site", "along"])
    state, rows = fd.Space({"flux": cells(d), "bias": ["all"]}), fd.Space({"ch4": places})
    columns = fd.Space({"flux": cells(d).astype(np.float32), "bias": ["all"]})
    (prior_cov, obs_cov), units = MODELS[model](x, y, d), np.array([x] * N + [y])
    forward = fd.Operator(H * y / units, rows, columns)
    return fd.Problem(
        fd.Vector(units, state), {"flux": prior_cov, "bias": fd.Flat()}, fd.Vector(Y * y, rows), obs_cov, forward
    )


@cache
def results(model, method, x=1.0, y=1.0, d=1.0):
    """Return what a posterior tells, converted to the units of 1."""
    posterior, units = fd.solve(problem(model, x, y, d), method), np.array([x] * N + [y])
    names = posterior.problem.parameters
    own = np.array([{"x": x, "y": y, "d": d}[each.name] for each in names])
    flats = y * np.prod(own[[each.unknown.is_flat for each in names]])  # a flat prior's density is 1 in any unit
    table, scores = posterior.uncertainty(), posterior.cross_validate(by="site")
    found = {
        "mean": posterior.mean.values / units,
        "cov": posterior.cov().dense() / np.outer(units, units),
        "prior_std": table["prior_std"].to_numpy() / units,
        "posterior_std": table["posterior_std"].to_numpy() / units,
        "fit": [posterior.dofs, posterior.reduced_chi2],
        "log_evidence": posterior.log_evidence + M * np.log(y) - np.log(flats),
        "draws": posterior.draws(8, seed=1).data.compute() / units,
        "held out": [scores["log_density"] + scores["count"] * np.log(y), scores["rmse"] / y, scores["reduced_chi2"]],
    }
    if names:
        found["unknowns"] = posterior.unknowns.to_numpy() / own[:, None]
    return found


def assert_same(model, method, units, tolerance):
    found = results(model, method, *units)
    for name, expected in results(model, method).items():
        np.testing.assert_allclose(found[name], expected, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("method", ["state", "observation", "sequential", "iterative"])
@pytest.mark.parametrize("model", KNOWN_MODELS)
@in_any_units
def test_known_covariances(model, method, x, y, d):
    assert_same(model, method, (x, y, d), 1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_checks_and_calibration(unit):
    """The noise of a prediction is keyed on its rows, so these agree only within their Monte Carlo errors."""
    plain, scaled = (
        fd.solve(problem("kernels", 1 / u, u, u)).check("std", count=1000, seed=1).iloc[0] for u in (1.0, unit)
    )
    sizes = ["observed", "mean", "std"]
    np.testing.assert_allclose(scaled[sizes] / unit, plain[sizes], rtol=0.1)
    assert scaled["tail_probability"] == pytest.approx(plain["tail_probability"], abs=0.07)
    some = problem("kernels", 1 / unit, unit, unit)
    proper = fd.Problem(some.prior, WHITE.with_std(some.prior), some.obs, some.obs_cov, some.forward)
    coverage = fd.calibrate(proper, fd.aggregate.sum(some.prior.space), runs=400, levels=[0.8], seed=1)
    np.testing.assert_allclose(coverage["coverage_0.8"], 0.8, atol=0.07)


@pytest.mark.parametrize("model", [name for name in UNKNOWN_MODELS if name != "by site"])
@in_any_units
def test_unknowns(model, x, y, d):
    assert_same(model, "state", (x, y, d), 1e-4)


def test_a_std_for_each_site():
    plain, scaled = (fd.solve(problem("by site", u, u, u)).unknowns / u for u in (1.0, 1e-12))
    np.testing.assert_allclose(scaled, plain, rtol=1e-4)


@pytest.mark.parametrize("engine", ["normal equations", "state", "observation", "sequential"])
@pytest.mark.parametrize("model", ["model error", "flat prior std"])
def test_unknowns_in_the_engines_for_larger_problems(model, engine, monkeypatch):
    monkeypatch.setattr(engines, "ALWAYS_TRIANGLES", 0)
    monkeypatch.setattr(prior, "DENSE_PRIOR", 0)
    if engine != "normal equations":
        monkeypatch.setattr(projections, "LARGEST_FIT_FLOPS", 0)
    posterior = fd.solve(problem(model, 1e-12, 1e-9, 1e12), "state" if engine == "normal equations" else engine)
    monkeypatch.undo()
    units, expected = np.array([1e-12] * N + [1e-9]), results(model, "state")
    np.testing.assert_allclose(posterior.mean.values / units, expected["mean"], atol=1e-3)
    np.testing.assert_allclose(posterior.variances.values**0.5 / units, expected["posterior_std"], rtol=3e-3)


@pytest.mark.slow
def test_lognormal():
    """The first of two cells is observed at three times its prior, which the correlation hands to the second."""
    x, y, d = 1e-12, 1e-9, 1e12
    state, rows = fd.Space({"flux": cells(d)[:2]}), fd.Space({"ch4": pd.RangeIndex(2)})
    prior_cov = fd.Lognormal(fd.Exponential("km", 2 * d).with_std(0.5))
    obs_cov = WHITE.with_std(np.array([50, 0.02]) * y) + WHITE.with_std(unknown("y", 0.02 * y))
    forward = fd.Operator(np.array([[1.0, 0], [1, 0]]) * y / x, rows, state)
    problem = fd.Problem(fd.Vector(x, state), prior_cov, fd.Vector([20 * y, 3 * y], rows), obs_cov, forward)
    rho = np.exp(-0.5)
    second = np.exp(-0.125 + rho * (np.log(3) + 0.125) + 0.125 * (1 - rho**2))
    np.testing.assert_allclose(fd.solve(problem, effective_size=100).mean.values / x, [3, second], rtol=0.1)


@pytest.mark.parametrize("d", [1e-12, 1e12])
def test_a_flat_length_that_does_not_integrate_is_refused(d, monkeypatch):
    monkeypatch.setitem(MODELS, "flat", lambda *_: (fd.Exponential("km", flat("d")) + WHITE, WHITE))
    with pytest.raises(fd.InputError, match=r"'d'.*towards infinity"):
        fd.solve(problem("flat", 1.0, 1.0, d))


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_long_markov_chain(unit):
    count = 600
    values, forward = np.sin(np.arange(count) / 30), np.cos(np.arange(count) / 50)[:, None]

    def solved(u):
        state, rows = fd.Space({"x": ["all"]}), fd.Space({"y": pd.Index(np.arange(count) / u, name="km")})
        errors = fd.Exponential("km", 20 / u).with_std(u) + WHITE.with_std(0.1 * u)
        obs, operator = fd.Vector(values * u, rows), fd.Operator(forward * u, rows, state)
        posterior = fd.solve(fd.Problem(fd.Vector(0.0, state), WHITE, obs, errors, operator))
        return [*posterior.mean.values, *posterior.variances.values, posterior.log_evidence + count * np.log(u)]

    np.testing.assert_allclose(solved(unit), solved(1.0), rtol=1e-8)
