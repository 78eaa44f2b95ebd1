"""Problems of awkward shapes, each with its dense answer, and a way to cut them into many small tiles."""

import dask.array as da
import numpy as np
import pandas as pd
from scipy import linalg, sparse

import fipsdask as fd
from fipsdask.model.operators import matrices
from fipsdask.solvers.gaussian import factorization
from fipsdask.solvers.gaussian.observation import modeled_covariance
from fipsdask.solvers.gaussian.sequential import assembly, schedule
from fipsdask.solvers.planning import projections
from tests.reference import Dense

STEPS, YS, XS, SITES = 9, 3, 4, 3


def shrink(monkeypatch):
    """Make every limit so small that these problems have many ragged blocks, tiles and panels."""
    for name in ("SMALLEST_TILE", "USUAL_TILE"):
        monkeypatch.setattr(projections, name, 23)
    monkeypatch.setattr(projections, "LARGEST_TILE", 41)
    monkeypatch.setattr(projections, "WIDEST_PANEL", 17)
    monkeypatch.setattr(matrices, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(matrices, "BLOCK_ROWS", 11)
    monkeypatch.setattr(modeled_covariance, "PANEL_ROWS", (5, 9))
    monkeypatch.setattr(factorization, "DENSE_ROOT_SIZE", 10)
    monkeypatch.setattr(factorization, "ROOT_TILE", 29)
    monkeypatch.setattr(schedule, "SPAN_BYTES", 20_000)
    monkeypatch.setattr(assembly, "PANEL_ENTRIES", 1500)


def _priors(index):
    """Return each kind of correlation as a model and as a matrix."""
    t, y, x = (np.abs(np.subtract.outer(*[index.get_level_values(name).to_numpy(float)] * 2)) for name in "tyx")
    d, space = np.hypot(y, x), fd.Exponential(["y", "x"], 2.0)
    return {
        "independent": (fd.Independent(), np.eye(len(index))),
        "exponential": (fd.Kronecker(fd.Exponential("t", 3.0), space), np.exp(-t / 3 - d / 2)),
        "smooth": (
            fd.Kronecker(fd.Gaussian("y", 4.0), fd.Gaussian("t", 5.0), fd.Matern("x", 2.0, nu=1.5)),
            np.exp(-(y**2) / 32 - t**2 / 50 - 3**0.5 * x / 2) * (1 + 3**0.5 * x / 2),
        ),
        "steps apart": (fd.Kronecker(fd.Independent("t"), space), (t == 0) * np.exp(-d / 2)),
        "singular kernel": (fd.Gaussian(["t", "y", "x"], 9.0), np.exp(-(t**2 + d**2) / 162)),
        "sum": (
            fd.Kronecker(fd.Exponential("t", 3.0), space) + fd.Constant("t").with_std(0.5) + fd.Independent(),
            np.exp(-t / 3 - d / 2) + 0.25 * (t == 0) + np.eye(len(index)),
        ),
    }


PRIORS = ("independent", "exponential", "smooth", "steps apart", "singular kernel", "sum")


def towers(prior="exponential", source="sparse", correlated=True, masked=True, m=70, seed=0):
    """Return a Problem and the arrays of its Dense reference. Rows come in no order, and see three steps."""
    rng = np.random.default_rng(seed)
    grid = pd.MultiIndex.from_product([range(STEPS), np.arange(YS) * 1.0, np.arange(XS) * 1.0], names=list("tyx"))
    grid = grid[rng.permutation(len(grid))[: len(grid) - 13]] if masked else grid
    state = fd.Space({"flux": grid, "bias": pd.RangeIndex(SITES, name="site")})
    model, correlation = _priors(grid)[prior]
    std = rng.uniform(0.5, 2, len(grid))
    std[3] = 0
    B = linalg.block_diag(std[:, None] * correlation * std, 4 * np.eye(SITES))

    site, hour = rng.integers(SITES, size=m), rng.permutation(m)
    rows = fd.Space({"ch4": pd.MultiIndex.from_arrays([site, hour], names=["site", "hour"])})
    back = (hour * STEPS // max(m, 1))[:, None] - grid.get_level_values("t").to_numpy()
    seen = (back >= 0) & (back < 3) & (rng.random(back.shape) < (0.15 if source == "sparse" else 0.9))
    H = np.hstack([seen * rng.random(back.shape), np.eye(SITES)[site]])
    H[1:2] = 0
    noise = rng.uniform(0.3, 1, m)
    R, obs_cov = np.diag(noise**2), fd.Independent().with_std(noise)
    if correlated:
        R = R + 0.16 * np.equal.outer(site, site) * np.exp(-np.abs(np.subtract.outer(hour, hour)) / 5)
        obs_cov = obs_cov + fd.Exponential("hour", 5.0, within="site").with_std(0.4)
    x0, y, offset = rng.normal(1, 1, state.size), rng.normal(3, 3, m), rng.random(m)
    y[5:6] = np.nan
    data = {"sparse": sparse.csr_array, "dense": np.array, "dask": lambda H: da.from_array(H, (13, 40))}[source](H)
    problem = fd.Problem(
        prior=fd.Vector(x0, state),
        prior_cov={"flux": model.with_std(std), "bias": fd.Independent().with_std(2)},
        obs=fd.Vector(y, rows),
        obs_cov=obs_cov,
        forward=fd.Operator(data, rows, state),
        offset=offset,
    )
    return problem, {"H": H, "B": B, "R": R, "x0": x0, "y": y, "offset": offset}


def assert_close(actual, expected, share=1e-8):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * max(np.abs(expected).max(), 1e-3))


def assert_solves(posterior, arrays):
    """Hold every member of a posterior against the textbook."""
    dense, W = Dense(**arrays, gamma=posterior.gamma), fd.aggregate.sum(posterior.space, by="t")
    weights = W.dense()
    assert_close(posterior.mean.values, dense.mean)
    assert_close(posterior.variances.values, np.diag(dense.cov))
    assert_close(posterior.cov(W).dense(), weights @ dense.cov @ weights.T)
    assert_close(posterior.uncertainty(W)["posterior_std"] ** 2, np.diag(weights @ dense.cov @ weights.T))
    if posterior.method != "iterative":  # which solves for each row
        many = np.vstack([np.eye(len(dense.mean)), *[weights] * len(arrays["y"])])  # more than elements or observations
        found = posterior.uncertainty(fd.Operator(many, fd.Space({"many": range(len(many))}), posterior.space))
        assert_close(found["posterior_std"] ** 2, np.einsum("ij,jk,ik->i", many, dense.cov, many))
    assert_close(posterior.averaging_kernel(W).dense(), weights @ dense.kernel @ np.linalg.pinv(weights))
    for name in ("dofs", "reduced_chi2", "log_evidence"):
        np.testing.assert_allclose(getattr(posterior, name), getattr(dense, name), rtol=1e-8, atol=1e-9)
    used = ~np.isnan(arrays["y"])
    np.testing.assert_allclose(posterior.modeled_obs.values, (arrays["H"] @ dense.mean + arrays["offset"])[used], 1e-7)
