"""Intervals cover as they claim when the model is right, and are seen not to when it is wrong."""

import numpy as np
import pytest
from scipy import stats

import fipsdask as fd
from fipsdask.posterior import calibration
from tests.cases import labelled, small
from tests.solvers.problems import towers

SIGMA = fd.Unknown("sigma", stats.lognorm(0.5))


def assert_covers(found, runs):
    for level in (0.8, 0.95):
        low, high = stats.binom(runs, level).interval(0.999)
        assert found[f"coverage_{level}"].between(low / runs, high / runs).all()


@pytest.mark.parametrize("method", ["state", "observation", "iterative"])
def test_one_solve_serves_every_run(method, monkeypatch):
    problem, solves = towers(m=40)[0], []
    monkeypatch.setattr(calibration, "solve", lambda *given, **more: solves.append(1) or fd.solve(*given, **more))
    W = fd.aggregate.sum(problem.prior.space, by="y")
    found = fd.calibrate(problem, W, runs=1000, seed=1, method=method)
    assert len(solves) == 1
    assert found.index.equals(W.rows.index)
    assert_covers(found, 1000)
    np.testing.assert_allclose(found["error_0.8"], np.sqrt(0.8 * 0.2 / 1000), rtol=0.1)


@pytest.mark.slow
def test_intervals_cover_with_an_unknown():
    found = fd.calibrate(labelled(small(m=8, n=3), obs_cov=fd.Independent().with_std(SIGMA)), runs=100, seed=1)
    assert found.loc["unknown"].index.get_level_values("unknown").tolist() == ["sigma"]
    assert len(found) == 4
    assert_covers(found, 100)


def test_understated_errors_cover_as_little_as_theory_says():
    arrays = small(m=60, n=3)
    found = fd.calibrate(labelled(arrays), runs=2000, seed=1, truth=labelled(arrays | {"R": 9 * arrays["R"]}))
    for level in (0.8, 0.95):
        expected = 2 * stats.norm.cdf(stats.norm.ppf((1 + level) / 2) / 3) - 1
        np.testing.assert_allclose(found[f"coverage_{level}"], expected, atol=0.04)


def test_a_wrong_prior_on_an_unknown_shows():
    def with_prior(scale):
        sigma = fd.Unknown("sigma", stats.lognorm(0.1, scale=scale))
        return labelled(small(m=8, n=3), obs_cov=fd.Independent().with_std(sigma))

    found = fd.calibrate(with_prior(1), runs=6, levels=0.95, seed=1, truth=with_prior(5))
    assert found.loc["unknown", "coverage_0.95"].tolist() == [0]


def test_an_element_without_uncertainty_is_always_covered():
    problem = labelled(small(), prior_cov=fd.Independent().with_std(np.arange(5.0)))
    assert fd.calibrate(problem, runs=20, seed=0)["coverage_0.8"].iloc[0] == 1


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"prior_cov": fd.Flat()}, {}, "'flux'"),
        ({"obs_cov": fd.Independent().with_std(fd.Unknown("sigma", fd.Flat()))}, {}, "'sigma' is Flat"),
        ({}, {"levels": [80]}, r"between 0 and 1.*not \[80\]"),
        ({}, {"runs": 0}, "at least 1, not 0"),
    ],
)
def test_what_cannot_be_simulated_is_refused(changes, arguments, message):
    with pytest.raises(fd.InputError, match=message):
        fd.calibrate(labelled(small(), **changes), **arguments)
