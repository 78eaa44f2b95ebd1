"""Cross-validation of sampled posteriors, against quadrature and against the exact scores of a Gaussian."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd
from fipsdask.posterior.holdout import sampled
from tests.inference.test_student import WHITE, by_site, problem, student

pytestmark = pytest.mark.slow

FAR_BOUND = -100.0  # which makes a prior sampled, and leaves it as it is


def assert_same(found, exact):
    assert (abs(found["log_density"] - exact["log_density"]) < 4 * found["log_density_error"] + 0.01).all()
    assert found["bias"].to_numpy() == pytest.approx(exact["bias"].to_numpy(), abs=0.1)
    assert found["reduced_chi2"].to_numpy() == pytest.approx(exact["reduced_chi2"].to_numpy(), rel=0.1, abs=0.05)


@pytest.mark.parametrize("by", [None, "site", "half"])
def test_errors_that_are_correlated_across_groups(by):
    rng, rows = np.random.default_rng(0), by_site("AB", 190)
    H = rng.random((380, 3)) * np.repeat([[1, 1, 1], [1, 1, 0]], 190, axis=0)
    errors = fd.Exponential("i", 3.0, within="site").with_std(rng.uniform(1, 2, 380)) + WHITE.with_std(0.5)
    y = H @ rng.normal(size=3) + np.linalg.cholesky(errors.build(rows).dense()) @ rng.normal(size=380)
    if by == "half":
        by = pd.Series(np.arange(190) // 95, pd.RangeIndex(190, name="i"), name=by)
    exact, found = (
        fd.solve(problem(H, y, errors, prior_cov, rows=rows), gamma=0.8, effective_size=1500).cross_validate(by)
        for prior_cov in (WHITE, fd.Bounded(WHITE, FAR_BOUND))
    )
    assert_same(found, exact)
    assert found["replication"].equals(exact["replication"])


def test_a_site_with_its_own_unknown_error():
    rng, errors = np.random.default_rng(1), WHITE.with_std(fd.Unknown("std", stats.lognorm(0.5), by="site"))
    H, y = rng.random((60, 2)), rng.normal(size=60) * np.repeat([0.5, 2], 30)
    exact, found = (
        fd.solve(problem(H, y, errors, prior_cov, rows=by_site("AB", 30)), effective_size=500).cross_validate("site")
        for prior_cov in (WHITE, fd.Bounded(WHITE, FAR_BOUND))
    )
    assert (abs(found["log_density"] - exact["log_density"]) < 4 * found["log_density_error"]).all()


def test_a_group_that_decides_many_elements_is_crossed_in_parts(monkeypatch, caplog):
    y = np.random.default_rng(2).normal(size=16)
    exact, post = (
        fd.solve(problem(np.eye(16), y, WHITE.with_std(0.2), prior_cov, rows=by_site("A", 16)), effective_size=1500)
        for prior_cov in (WHITE, fd.Bounded(WHITE, FAR_BOUND))
    )
    assert_same(post.cross_validate("site"), exact.cross_validate("site"))
    monkeypatch.setattr(sampled, "MOST_HALVINGS", 0)
    scores = post.cross_validate("site").iloc[0]
    assert np.isnan(scores["log_density"]) and "too far apart" in caplog.text
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(y**2)), rel=0.05)


def test_student_errors_and_a_lognormal_prior_agree_with_quadrature():
    y, x = np.array([0.3, 1.1, 0.6, 2.0, 9.0]), np.arange(5e-4, 40, 1e-3)
    found = fd.solve(
        problem(np.ones(5), y, student(0.5, 3), fd.Lognormal(WHITE), 1.0), effective_size=2000
    ).cross_validate()
    errors = y[:, None] - x
    each = stats.t.pdf(errors, 3, scale=0.5)
    whole = stats.lognorm(1, scale=np.exp(-0.5)).pdf(x) * each.prod(axis=0)
    rest = whole / each
    missed, pulls = (
        (rest * errors).sum(axis=1) / rest.sum(axis=1),
        4 * errors / (0.75 + errors**2) @ whole / whole.sum(),
    )
    exact = {"log_density": np.log(whole.sum() / rest.sum(axis=1)), "bias": -missed, "reduced_chi2": missed * pulls}
    assert_same(found, pd.DataFrame(exact, found.index))


@pytest.mark.parametrize("what", ["element", "Unknown"])
def test_a_group_that_alone_determines_something_flat_has_no_scores(what):
    H = np.column_stack([np.ones(20), np.repeat([1, what == "Unknown"], 10) * np.linspace(1, 2, 20)])
    errors = student(fd.Unknown("scale", fd.Flat(), by="site") if what == "Unknown" else 1.0)
    given = problem(H, np.random.default_rng(3).normal(size=20), errors, fd.Flat(), rows=by_site("AB", 10))
    scores = fd.solve(given, effective_size=200).cross_validate("site").loc["y"]
    assert scores["replication"]["A"].startswith("none") and np.isnan(scores["rmse"]["A"])
