"""Exact draws for nonlinear models, against quadrature and over simulated problems."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fipsdask as fd
from fipsdask.inference.nonlinear import sampling
from tests.inference.test_nonlinear_mode import GUESS, OBSERVED, decay, decay_jacobian, problem_of

ROOT = Path(__file__).parents[2]
GINNINDERRA = ROOT.parent / "shared/data/ginninderra"


def moments(grids, log_density):
    weights = np.exp(log_density - log_density.max())
    means = np.array([np.average(grid, weights=weights) for grid in grids])
    squares = [np.average((grid - mean) ** 2, weights=weights) for grid, mean in zip(grids, means, strict=True)]
    return means, np.sqrt(squares)


@pytest.mark.slow
def test_a_curved_posterior_where_laplace_is_wrong():
    problem = problem_of(lambda x: [x[1] + x[0] ** 2], [0.3, 0.0], [0.3], fd.Independent(), 0.6)
    a, b = np.meshgrid(np.linspace(-5, 5, 501), np.linspace(-6, 6, 601))
    means, stds = moments([a, b], -0.5 * ((a - 0.3) ** 2 + b**2 + ((b + a**2 - 0.3) / 0.6) ** 2))
    post, approximate = fd.solve(problem, effective_size=400), fd.solve(problem, sample=False)
    np.testing.assert_allclose(post.mean.values, means, atol=0.15 * stds.max())
    np.testing.assert_allclose(np.sqrt(post.variances.values), stds, rtol=0.15)
    np.testing.assert_allclose(post.mode.values, approximate.mode.values, atol=1e-6)
    assert abs(approximate.mean.values[1] - means[1]) > 0.3 * stds[1] and approximate.nonlinearity > 1
    assert not post.is_laplace and "approximation" not in post.uncertainty().attrs


@pytest.mark.slow
def test_both_peaks_beside_a_saddle_get_their_weight():
    problem = problem_of(lambda x: [x[0] ** 2], [0.2], [2.0], fd.Independent(), 0.2)
    x = np.linspace(-3, 3, 6001)
    density = np.exp(-0.5 * ((x - 0.2) ** 2 + ((x**2 - 2) / 0.2) ** 2))
    drawn = fd.solve(problem, effective_size=400).draws(1000, seed=0).data.compute()
    assert np.mean(drawn > 0) == pytest.approx(density[x > 0].sum() / density.sum(), abs=0.07)


@pytest.mark.slow
def test_a_bound_student_errors_and_an_unknown_together():
    times, observed = np.arange(1.0, 7), np.array([0.9, 0.8, 0.1, 0.75, 0.5, 0.65])
    errors = fd.StudentT(fd.Independent().with_std(fd.Unknown("scale", stats.halfnorm(scale=0.3))), df=3)
    prior = fd.Bounded(fd.Independent().with_std(0.5), lower=0.08)
    post = fd.solve(problem_of(lambda x: np.exp(-x[0] * times), [0.3], observed, prior, errors), effective_size=400)
    rate, scale = np.meshgrid(np.arange(0.0805, 2.5, 0.001), np.arange(0.002, 1.5, 0.004))
    data = stats.t.logpdf(observed, 3, np.exp(-rate[..., None] * times), scale[..., None]).sum(axis=-1)
    means, stds = moments([rate, scale], data - 0.5 * ((rate - 0.3) / 0.5) ** 2 - 0.5 * (scale / 0.3) ** 2)
    assert post.mean.values[0] == pytest.approx(means[0], abs=0.15 * stds[0])
    assert post.unknowns["mean"].item() == pytest.approx(means[1], abs=0.15 * stds[1])
    assert post.observation_weights.values.argmin() == 2


@pytest.mark.slow
def test_intervals_cover_as_claimed():
    prior = fd.Independent().with_std([0.4, 0.3, 0.2])
    problem = problem_of(decay, GUESS, OBSERVED, prior, 0.2, decay_jacobian)
    found = fd.calibrate(problem, runs=40, seed=0, effective_size=100)
    for level in (0.8, 0.95):
        assert found[f"coverage_{level}"].mean() == pytest.approx(level, abs=2 * np.sqrt(level * (1 - level) / 40))


def test_draws_that_cannot_be_afforded_are_refused(monkeypatch):
    monkeypatch.setattr(sampling, "LONGEST_SAMPLING", 1e-9)
    with pytest.raises(fd.PlanError, match=r"120,000 runs of the model.*sample=False"):
        fd.solve(problem_of(decay, GUESS, OBSERVED))


@pytest.mark.skipif(not GINNINDERRA.exists(), reason=f"the Ginninderra data set is not at {GINNINDERRA}")
@pytest.mark.slow
def test_the_ginninderra_mode_lies_in_the_interval_that_the_docs_report():
    example = runpy.run_path(str(ROOT / "pipelines/ginninderra.py"))
    problem = example["problem_of"](example["read"](GINNINDERRA / "GA-inversion-data-2.csv", 5.0))
    assert problem.shape == (64, 8)
    assert 5.1 < np.exp(fd.solve(problem, sample=False, effective_size=100).mode["plume"]["rate"]) < 8.5
