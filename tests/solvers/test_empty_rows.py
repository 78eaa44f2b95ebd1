"""A row of H that is empty does not widen the sequential method's front."""

import numpy as np
import pandas as pd

import fipsdask as fd


def test_a_site_whose_series_starts_with_an_empty_footprint():
    days, rng = pd.date_range("2020", periods=40), np.random.default_rng(0)
    state = fd.Space({"x": pd.MultiIndex.from_product([days, range(20)], names=["time", "cell"])})
    obs = fd.Space({"y": pd.MultiIndex.from_product([["a", "b"], days], names=["site", "time"])})
    H = np.tile(np.kron(np.eye(40), np.ones(20)), (2, 1)) * rng.random((80, 800))
    H[[0, 40, 60]] = 0
    errors = fd.Exponential("time", "2D", within="site") + fd.Independent()
    values = fd.Vector(rng.normal(size=80), obs)
    problem = fd.Problem(fd.Vector(0.0, state), fd.Independent(), values, errors, fd.Operator(H, obs, state))
    posterior = fd.solve(problem, "sequential")
    assert posterior.inference.solver._rows.schedule.sizes.max() < 150
    expected = H.T @ np.linalg.solve(H @ H.T + problem.obs_cov.dense(), values.values)
    np.testing.assert_allclose(posterior.mean.values, expected, atol=1e-10)
