"""Sampling through products: the coverage of its intervals, and a run file that reaches it."""

import numpy as np
import pytest
from scipy import stats

import fipsdask as fd
from tests.inference.test_products import PRIORS, problem

RUNS = 40


@pytest.mark.parametrize("name", ["lognormal", "bounded"])
def test_intervals_cover_as_claimed(name):
    given = problem(PRIORS[name], 3, 10, 6, bias=fd.Independent().with_std(0.3))
    found = fd.calibrate(given, runs=RUNS, levels=[0.8, 0.95], seed=0, method="iterative", effective_size=100)
    for level in (0.8, 0.95):
        low, high = np.divide(stats.binom(RUNS, level).interval(0.9999), RUNS)
        assert found[f"coverage_{level}"].between(low, high).all()
        assert abs(found[f"coverage_{level}"].mean() - level) < 0.04
