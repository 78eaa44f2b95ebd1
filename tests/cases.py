"""Problems for the tests of the model, the store and the posterior, each beside its dense form."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.model.operators import matrices
from tests.reference import Dense


def line(block, size):
    return fd.Space({block: pd.RangeIndex(size, name="k")})


def small(m=12, n=5, seed=0):
    """Return the arrays of a problem, named as `Dense` takes them."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(n, n))
    return {
        "H": rng.normal(size=(m, n)),
        "B": root @ root.T / n + np.eye(n),
        "R": np.diag(rng.uniform(0.5, 2, m)),
        "x0": rng.normal(size=n),
        "y": rng.normal(size=m),
    }


def labelled(arrays, **changes):
    """Return the Problem of such arrays, with some of its arguments replaced."""
    rows, cols = line("obs", len(arrays["y"])), line("flux", len(arrays["x0"]))
    arguments = {
        "prior": fd.Vector(arrays["x0"], cols),
        "prior_cov": fd.Covariance(arrays["B"], cols),
        "obs": fd.Vector(arrays["y"], rows),
        "obs_cov": fd.Covariance(arrays["R"], rows),
        "forward": fd.Operator(arrays["H"], rows, cols),
        "offset": arrays.get("offset"),
    }
    return fd.Problem(**arguments | changes)


def assert_close(found, expected, tolerance=1e-8):
    scale = np.nanmax(np.abs(np.append(expected, 1e-6)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assert_solves(post, arrays, gamma=1):
    dense = Dense(**arrays, gamma=gamma)
    assert_close(post.mean.values, dense.mean)
    assert_close(post.cov().dense(), dense.cov)
    assert_close(post.log_evidence, dense.log_evidence)
    modeled = arrays["H"] @ dense.mean + arrays.get("offset", 0)
    assert_close(post.modeled_obs.values, modeled[~np.isnan(arrays["y"])])


def stored(problem, folder):
    problem.to_zarr(folder / "problem.zarr")
    return fd.open_problem(folder / "problem.zarr")


@contextmanager
def blocks_of(size):
    """Read H in blocks of about `size` bytes, so that a small one has many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "BLOCK_BYTES", size)
        patch.setattr(matrices, "BLOCK_ROWS", 1)
        yield
