"""Small problems, and a check that draws follow a known Gaussian."""

import numpy as np

import fipsdask as fd


def problem_on(space, prior_cov, obs_cov=None, offset=None, count=6):
    rng, rows = np.random.default_rng(0), fd.Space({"y": np.arange(count)})
    prior, obs = fd.Vector(rng.normal(size=space.size), space), fd.Vector(rng.normal(size=count), rows)
    forward = fd.Operator(rng.normal(size=(count, space.size)), rows, space)
    return fd.Problem(prior, prior_cov, obs, obs_cov or fd.Independent(), forward, offset)


def assert_gaussian(deviates, covariance):
    """Check that the rows of `deviates` have mean zero, and a covariance that may differ from row to row."""
    covariance = np.broadcast_to(covariance, (*deviates.shape, deviates.shape[1]))
    std = np.sqrt(np.maximum(np.einsum("kii->ki", covariance), 0) + 1e-10)
    scaled, limit = deviates / std, 4.5 / np.sqrt(len(deviates))
    expected = (covariance / std[:, :, None] / std[:, None, :]).mean(axis=0)
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=limit)
    np.testing.assert_allclose(scaled.T @ scaled / len(scaled), expected, atol=np.sqrt(2) * limit)
