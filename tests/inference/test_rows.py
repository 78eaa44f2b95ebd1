"""The likelihood on rows, and inverses through structure, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import fipsdask as fd
from fipsdask.inference.sampled.row_model import RowModel
from fipsdask.linalg.arrays import fetch
from fipsdask.linalg.covariances import composites, inverses, varying
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.passes import Pass

BY_SITE = fd.Unknown("error", stats.lognorm(0.5), by="site")


def rows_of(steps):
    return fd.Space({"y": pd.MultiIndex.from_product([np.arange(1.0 * steps), ["a", "b"]], names=["hour", "site"])})


@pytest.mark.parametrize(
    ("steps", "errors"),
    [
        (9, fd.Independent()),
        (9, fd.Exponential("hour", 3.0, within="site")),
        (60, fd.Exponential("hour", 3.0, within="site")),
        (520, fd.Exponential("hour", 3.0, within="site")),
    ],
)
def test_the_likelihood_is_the_gaussian_density(steps, errors):
    rng, rows, state = np.random.default_rng(steps), rows_of(steps), fd.Space({"flux": pd.RangeIndex(70, name="cell")})
    h = sparse.random_array((len(rows), 70), density=0.1, rng=rng, format="csr")
    y, x, stds = rng.normal(size=len(rows)), rng.uniform(1, 2, 70), np.append(0.0, np.ones(69))
    spread = fd.Lognormal(fd.Independent().with_std(fd.Vector(stds, state)))
    given = fd.Vector(y, rows), errors.with_std(BY_SITE), fd.Operator(h, rows, state)
    problem = fd.Problem(fd.Vector(x, state), spread, *given, offset=0.5)
    with Scratch() as scratch:
        likelihood = fetch(RowModel(Pass(problem, fd.plan(problem), scratch), {}).likelihood).with_gamma(2.0)
        numbers, every, h = np.array([0.7, 1.5]), np.arange(len(rows)), h.toarray()
        noise = varying.at(problem.obs_cov.matrix, problem.parameters.values(numbers)).entries(every, every) / 2
        logs, pull = -2 * np.log(numbers), np.linalg.solve(noise, y - 0.5 - h @ x)
        fit, misfit = likelihood.at(x[None, 1:], logs[None]), (y - 0.5 - h @ x) * pull
        assert fit.energy[0] == pytest.approx(misfit.sum() / 2 + steps * np.log(numbers).sum())
        np.testing.assert_allclose(fit.gradient[0], -pull @ h[:, 1:], atol=1e-9)
        np.testing.assert_allclose(fit.by_logs[0], (misfit.reshape(-1, 2).sum(axis=0) - steps) / 2)
        gram = h[:, 1:].T @ np.linalg.solve(noise, h[:, 1:])
        np.testing.assert_allclose(likelihood.curvature(x[1:], logs, np.ones(2)), gram, atol=1e-9)
        assert likelihood.diagonal(x[1:], logs).sum() == pytest.approx(np.trace(gram), rel=0.15)


@pytest.mark.parametrize("largest", [0, 6000])
def test_inverses(monkeypatch, largest):
    monkeypatch.setattr(inverses, "LARGE_KERNEL", largest)
    rng = np.random.default_rng(0)
    labels = pd.MultiIndex.from_product([np.arange(3.0), np.arange(50.0)], names=["day", "km"])[rng.permutation(150)]
    state = fd.Space({"whole": labels, "masked": labels[:-7], "plain": labels[:3]})
    kronecker = fd.Kronecker(fd.Exponential("day", 2.0), fd.Exponential("km", 5.0))
    models = {"whole": kronecker.with_std(2.0), "masked": kronecker, "plain": fd.Independent().with_std(3.0)}
    rows = rows_of(1)
    given = fd.Vector(np.ones(2), rows), fd.Independent(), fd.Operator(np.ones((2, len(state))), rows, state)
    matrix = fd.Problem(fd.Vector(np.ones(len(state)), state), models, *given).prior_cov.matrix
    is_land = np.append(labels.get_level_values("km") > 3, np.ones(146, bool))
    matrix = composites.submatrix(matrix, np.flatnonzero(is_land))
    panel = rng.normal(size=(matrix.size, 2))
    assert inverses.is_inverted_directly(matrix) == bool(largest)
    np.testing.assert_allclose(matrix.times(inverses.inverse(matrix)(panel)), panel, atol=1e-6)
