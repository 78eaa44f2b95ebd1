"""The mode of a nonlinear problem and its Laplace covariance, against NIST's certified values and dense answers."""

import logging
import os
import re
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, stats
from scipy.sparse.linalg import aslinearoperator

import fipsdask as fd

NIST = Path(__file__).parents[3] / "shared/data/nist/nonlinear"
TIMES = np.linspace(0.1, 4, 12)


def space(name, size):
    return fd.Space({name: pd.RangeIndex(size, name="k")})


def problem_of(function, guess, observed, prior_cov=None, errors=0.05, jacobian=None):
    state, rows = space("x", len(guess)), space("y", len(observed))
    errors = errors if hasattr(errors, "structure") else fd.Independent().with_std(errors)
    forward = fd.Nonlinear(function, rows, state, jacobian)
    return fd.Problem(fd.Vector(guess, state), prior_cov or fd.Flat(), fd.Vector(observed, rows), errors, forward)


def decay(x):
    return x[0] * np.exp(-x[1] * TIMES) + x[2]


def decay_jacobian(x):
    falling = np.exp(-x[1] * TIMES)
    return np.column_stack([falling, -x[0] * TIMES * falling, np.ones(len(TIMES))])


OBSERVED = decay([2.0, 0.9, 0.3]) + 0.05 * np.random.default_rng(0).standard_normal(len(TIMES))
GUESS = np.array([1.0, 0.5, 0.2])
BEST = optimize.least_squares(lambda x: decay(x) - OBSERVED, GUESS, decay_jacobian, xtol=1e-15, ftol=1e-15).x


def laplace(problem, **options):
    return fd.solve(problem, sample=False, **options)


def peaks(b, x):
    return b[0] * np.exp(-b[1] * x) + sum(b[k] * np.exp(-((x - b[k + 1]) ** 2) / b[k + 2] ** 2) for k in (2, 5))


def cubics(b, x):
    return np.polyval(b[3::-1], x) / (1 + x * np.polyval(b[:3:-1], x))


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Eckerle4": lambda b, x: b[0] / b[1] * np.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": peaks,
    "Hahn1": cubics,
    "Lanczos1": lambda b, x: b[::2] @ np.exp(-np.outer(b[1::2], x)),
    "Thurber": cubics,
}


@pytest.mark.skipif(not NIST.exists(), reason=f"NIST's nonlinear regressions are not at {NIST}")
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("start", "has_jacobian", "is_unknown"), [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1)]
)
def test_nist(name, start, has_jacobian, is_unknown):
    lines = (NIST / f"{name}.dat").read_text().splitlines()
    table = np.array([line.split()[2:] for line in lines[38:60] if re.match(r"\s*b\d =", line)], float)
    std = next(float(line.split()[-1]) for line in lines if line.startswith("Residual Standard"))
    (y, x), model = np.loadtxt(lines[60:]).T, MODELS[name]

    def by_complex_steps(b):
        return np.array([model(b + 1e-100j * unit, x).imag * 1e100 for unit in np.eye(len(b))]).T

    errors = fd.Unknown("std", fd.Flat()) if is_unknown else std
    problem = problem_of(
        lambda b: model(b, x), table[:, start], y, None, errors, by_complex_steps if has_jacobian else None
    )
    try:
        post = laplace(problem)
    except fd.SolveError:
        assert start == 0
        return
    np.testing.assert_allclose(post.mode.values, table[:, 2], rtol=2e-6)
    if not is_unknown:
        np.testing.assert_allclose(np.sqrt(post.variances.values), table[:, 3], rtol=1e-4)


@pytest.mark.parametrize("form", [None, np.asarray, sparse.coo_array, aslinearoperator])
def test_labels_arrange_the_function_and_nan_rows_are_left_out(form):
    rows, cols, shuffled = space("y", 12), space("x", 3), np.random.default_rng(1).permutation(12)
    observed = pd.Series(OBSERVED + 5, rows["y"]).where(np.arange(12) != 4).iloc[shuffled]
    prior = fd.Vector.from_series(pd.Series(GUESS, cols["x"]).iloc[[1, 2, 0]], "x")

    def careless(x):
        values, x[:] = decay(x), np.nan
        return np.where(np.arange(12) == 4, np.nan, values)

    forward = fd.Nonlinear(careless, rows, cols, form and (lambda x: form(decay_jacobian(x))))
    errors = fd.Independent().with_std(0.05)
    post = laplace(fd.Problem(prior, fd.Flat(), fd.Vector.from_series(observed, "y"), errors, forward, offset=5.0))

    used = np.arange(12) != 4
    best = optimize.least_squares(lambda x: (decay(x) - OBSERVED)[used], BEST, xtol=1e-15, ftol=1e-15).x
    slopes = decay_jacobian(best)[used] / 0.05
    np.testing.assert_allclose(post.mode["x"].sort_index(), best, rtol=1e-6)
    np.testing.assert_allclose(post.variances["x"].sort_index(), np.diag(np.linalg.inv(slopes.T @ slopes)), rtol=1e-5)
    np.testing.assert_allclose(post.modeled_obs["y"].sort_index(), decay(best)[used] + 5, rtol=1e-6)
    np.testing.assert_allclose(post.prior_modeled_obs["y"].sort_index(), decay(GUESS)[used] + 5)


@pytest.mark.parametrize("method", ["state", "observation", "iterative"])
def test_the_linear_limit_with_correlated_prior_and_errors(method):
    rng, state, rows = np.random.default_rng(2), space("x", 8), space("y", 6)
    matrix = rng.standard_normal((6, 8))
    given = fd.Vector(1.0, state), fd.Exponential("k", 3).with_std(2), fd.Vector(rng.normal(size=6), rows)
    errors = fd.Exponential("k", 1).with_std(0.3)
    exact = fd.solve(fd.Problem(*given, errors, fd.Operator(matrix, rows, state)), gamma=2)
    post = laplace(fd.Problem(*given, errors, fd.Nonlinear(lambda x: matrix @ x, rows, state)), method=method, gamma=2)
    np.testing.assert_allclose(post.mean.values, exact.mean.values, atol=1e-7)
    np.testing.assert_allclose(post.cov().dense(), exact.cov().dense(), atol=1e-7)
    assert post.nonlinearity < 1e-6
    assert post.reduced_chi2 == pytest.approx(exact.reduced_chi2)


CORRELATION = np.exp(-np.abs(np.subtract.outer(np.arange(3), np.arange(3))) / 2)


def gaussian_errors(x):
    return 0.5 * np.sum(((OBSERVED - decay(x)) / 0.05) ** 2)


def correlated_prior(x, mean=GUESS):
    return -stats.multivariate_normal.logpdf(x, mean, 0.16 * CORRELATION)


PRIOR = fd.Exponential("k", 2).with_std(0.4)
COMBINED = {
    "gaussian": (PRIOR, 0.05, lambda x: gaussian_errors(x) + correlated_prior(x), None),
    "bounded": (fd.Bounded(PRIOR, 0.45, 1.7), 0.05, lambda x: gaussian_errors(x) + correlated_prior(x), (0.45, 1.7)),
    "lognormal": (
        fd.Lognormal(PRIOR),
        0.05,
        lambda x: gaussian_errors(x) + correlated_prior(np.log(x), np.log(GUESS) - 0.08) + np.log(x).sum(),
        (1e-3, 10),
    ),
    "student": (
        PRIOR,
        fd.StudentT(fd.Independent().with_std(0.02), df=3),
        lambda x: correlated_prior(x) - stats.t.logpdf((OBSERVED - decay(x)) / 0.02, 3).sum(),
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("kind", COMBINED)
def test_the_mode_under_each_prior_and_error(kind, sample):
    prior, errors, energy, bounds = COMBINED[kind]

    def guarded(x):
        if kind == "bounded" and not np.all((x >= 0.45) & (x <= 1.7)):
            pytest.fail(f"The model was run at {x}, outside its bounds.")
        return decay(x)

    post = fd.solve(problem_of(guarded, GUESS, OBSERVED, prior, errors), sample=sample, effective_size=100)
    best = optimize.minimize(energy, [1.6, 0.9, 0.5], jac="3-point", bounds=bounds and [bounds] * 3, tol=1e-14).x
    np.testing.assert_allclose(post.mode.values, best, rtol=1e-5)
    assert post.is_laplace != sample


def test_the_mode_is_at_the_median_of_an_unknown_std():
    post = laplace(problem_of(decay, GUESS, OBSERVED, PRIOR, fd.Unknown("std", stats.halfnorm(scale=1))))
    fixed = laplace(problem_of(decay, GUESS, OBSERVED, PRIOR, post.unknowns["q0.5"].item()))
    np.testing.assert_allclose(post.mode.values, fixed.mode.values, rtol=1e-6)
    assert 0.03 < post.unknowns["q0.5"].item() < 0.08


@pytest.mark.parametrize(
    ("units", "origin"), [([1e-12, 1e9, 1e-7], 0.0), ([1.0, 1.0, 1.0], [0, 1e8, 0]), ([1e6, 1e-9, 1e12], -GUESS)]
)
def test_differences_suit_any_scale(units, origin):
    units, origin = np.array(units), np.array(origin)
    post = laplace(problem_of(lambda x: decay(x / units - origin), (GUESS + origin) * units, OBSERVED))
    np.testing.assert_allclose(post.mode.values / units - origin, BEST, rtol=1e-5)
    slopes = decay_jacobian(BEST) / 0.05
    np.testing.assert_allclose(post.variances.values / units**2, np.diag(np.linalg.inv(slopes.T @ slopes)), rtol=1e-3)


def test_a_model_in_single_precision():
    post = laplace(problem_of(lambda x: decay(x).astype(np.float32), GUESS, OBSERVED))
    np.testing.assert_allclose(post.mode.values, BEST, rtol=1e-3)


@pytest.mark.parametrize("raises", [False, True])
def test_steps_back_away_from_where_the_model_fails(raises):
    failures = []

    def logarithm(x):
        if x[0] <= 0:
            failures.append(x)
            if raises:
                raise RuntimeError("no such state")
        return np.log(x)

    assert laplace(problem_of(logarithm, [50.0], [0.0])).mode.values == pytest.approx([1.0])
    assert failures


@pytest.mark.parametrize(
    ("problem", "why"),
    [
        (problem_of(np.square, [0.0], [4.0], fd.Independent().with_std(1)), "saddle"),
        (problem_of(lambda x: [x[0] * x[1], x[0] - x[1]], [0.0, 0.0], [4.0, 0.0], fd.Independent()), "saddle"),
        (problem_of(lambda x: [x[0], x[0] ** 2], [0.0], [0.0, 4.0]), "saddle"),
        (problem_of(np.tanh, [0.5], [1.5]), "plateau|do not determine"),
        (problem_of(lambda x: x[0] * x[1] * TIMES, [1.0, 1.0], 3 * TIMES + OBSERVED), "plateau|do not determine"),
    ],
)
def test_only_a_peak_is_returned(problem, why):
    with pytest.raises(fd.SolveError, match=why):
        laplace(problem)


def test_too_few_steps_are_an_error():
    with pytest.raises(fd.SolveError, match="still moving after 2 steps"):
        laplace(problem_of(decay, GUESS, OBSERVED), max_iterations=2)


@pytest.mark.parametrize(
    ("function", "jacobian", "message"),
    [
        (decay, lambda x: decay_jacobian(x) * [1, -1, 1], "does not match the function at the first guess"),
        (decay, lambda x: decay_jacobian(x) * [1, 1, 0], "does not match"),
        pytest.param(decay, lambda x: decay_jacobian(x) * [1, 1 / x[0], 1], "at a state that", marks=pytest.mark.slow),
        (decay, lambda x: decay_jacobian(x).T, r"jacobian of a Nonlinear returned the shape \(3, 12\)"),
        (lambda x: decay(x)[1:], None, r"returned the shape \(11,\)"),
        (lambda x: None, None, "but returned None"),
        (lambda x: np.log(decay(x) - 1), None, "At the first guess, which is the prior, the model gives nan"),
        (lambda x: x[5], None, "function raised IndexError"),
    ],
)
def test_faulty_models_are_refused(function, jacobian, message):
    with pytest.raises(fd.InputError, match=message):
        laplace(problem_of(function, GUESS, OBSERVED, jacobian=jacobian))


def test_a_laplace_result_says_so_and_predicts_with_the_function(caplog):
    with caplog.at_level(logging.WARNING):
        post = laplace(problem_of(decay, GUESS, OBSERVED, errors=0.3))
    assert post.nonlinearity > 1 and "not close to linear" in caplog.text
    draws = post.draws(5, seed=0)
    assert post.is_laplace and all("Laplace" in text for text in (repr(post), post._repr_html_(), repr(draws)))
    for named in (post.uncertainty(), draws["x"], draws.quantile(0.5), fd.to_arviz(post, count=10)["posterior"]):
        assert named.attrs["approximation"] == "Laplace"
    expected = [decay(state) for state in draws.data.compute()]
    np.testing.assert_allclose(draws.predict(noise=False).data.compute(), expected)
    np.testing.assert_allclose((post.problem.forward @ draws).data.compute(), expected)
    assert len(post.check("max", 20, seed=0)) == 1 and len(post.cross_validate()) == 12
    assert post.with_gamma(1e6).nonlinearity < 0.05


def test_nothing_is_stored(tmp_path):
    post = laplace(problem_of(decay, GUESS, OBSERVED))
    for owner in (post, post.problem):
        with pytest.raises(fd.FipsdaskError, match="cannot be stored"):
            owner.to_zarr(tmp_path / "out.zarr")
    assert not list(tmp_path.iterdir())


def test_a_function_is_never_taken_for_a_matrix():
    problem = problem_of(decay, GUESS, OBSERVED)
    summed = fd.Operator(np.ones((1, 12)), space("y", 1), problem.obs.space) @ problem.forward
    with pytest.raises(fd.InputError, match="has no matrix"):
        fd.solve(fd.Problem(problem.prior, PRIOR, fd.Vector(1.0, summed.rows), fd.Independent(), summed))
    with pytest.raises(fd.InputError, match="has no matrix"):
        laplace(problem).uncertainty(problem.forward)


def test_the_plan_counts_runs():
    calls = []
    problem = problem_of(lambda x: calls.append(x) or decay(x), GUESS, OBSERVED)
    plan = fd.plan(problem, sample=False)
    assert not calls and "model runs" in str(plan)
    laplace(problem)
    assert plan.runs.to_mode / 2 < len(calls) < plan.runs.to_mode * 2
    assert fd.plan(problem).runs.in_chains > 10_000


@pytest.mark.slow
@pytest.mark.parametrize("form", [sparse.csr_array, aslinearoperator])
def test_a_large_jacobian_keeps_its_form(form):
    size = 600
    observed = np.sin(np.arange(size))
    prior, errors = fd.Independent().with_std(0.5), 0.4

    def jacobian(x):
        return form(sparse.diags_array(1 + 0.3 * x**2))

    post = laplace(problem_of(lambda x: x + 0.1 * x**3, np.zeros(size), observed, prior, errors, jacobian))
    x = post.mode.values
    np.testing.assert_allclose((observed - x - 0.1 * x**3) * (1 + 0.3 * x**2) / errors**2, x / 0.25, atol=1e-4)
    total = post.uncertainty(fd.aggregate.sum(post.space))["posterior_std"].item()
    assert total**2 == pytest.approx(np.sum(1 / (4 + ((1 + 0.3 * x**2) / errors) ** 2)), rel=1e-4)
    assert (post.plan.products is not None) == (form is aslinearoperator)


@pytest.mark.slow
def test_differences_run_on_the_workers():
    times, here = TIMES, os.getpid()

    def elsewhere(x):
        assert os.getpid() != here
        return x[0] * np.exp(-x[1] * times) + x[2]

    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        post = laplace(problem_of(elsewhere, GUESS, OBSERVED))
        np.testing.assert_allclose(post.modeled_obs.values, decay(BEST), rtol=1e-6)
