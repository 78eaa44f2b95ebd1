"""Synthetic problems of the shapes that users have."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

import fipsdask as fd


@dataclass(frozen=True)
class Workload:
    """A problem with independent errors, as bare arrays."""

    forward: Any
    obs: np.ndarray
    obs_std: np.ndarray
    prior: np.ndarray
    prior_std: np.ndarray

    @classmethod
    def around(cls, forward: Any, rng: np.random.Generator) -> Workload:
        m, n = forward.shape
        obs_std, prior_std = rng.uniform(0.5, 2, m), rng.uniform(0.3, 0.7, n)
        truth = 1 + prior_std * rng.standard_normal(n)
        obs = np.asarray(forward @ truth.astype(forward.dtype)) + obs_std * rng.standard_normal(m)
        return cls(forward, obs, obs_std, np.ones(n), prior_std)

    def problem(self, index: pd.Index | None = None, correlation: Any = None) -> fd.Problem:
        state = fd.Space({"flux": pd.RangeIndex(len(self.prior), name="cell") if index is None else index})
        rows = fd.Space({"ch4": pd.RangeIndex(len(self.obs), name="sounding")})
        return fd.Problem(
            prior=fd.Vector(self.prior, state),
            prior_cov=(correlation or fd.Independent()).with_std(self.prior_std),
            obs=fd.Vector(self.obs, rows),
            obs_cov=fd.Independent().with_std(self.obs_std),
            forward=fd.Operator(self.forward, rows, state),
        )

    def mean_from(self, gram: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Finish a baseline: the textbook solve from HᵀR⁻¹H and HᵀR⁻¹y."""
        gradient = gradient - gram @ self.prior
        gram[np.diag_indices_from(gram)] += self.prior_std**-2
        factor = linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
        return self.prior + linalg.cho_solve(factor, gradient, check_finite=False)


def dense_forward(m: int, n: int, rng: np.random.Generator) -> np.ndarray:
    return rng.random((m, n), np.float32)


def banded_forward(m: int, n: int, rng: np.random.Generator, periods: int = 12) -> np.ndarray:
    """Rows in time order, each seeing its own period and the one before."""
    forward, edges = np.zeros((m, n), np.float32), np.linspace(0, n, periods + 1).astype(int)
    for period, rows in enumerate(np.array_split(forward, periods)):
        seen = rows[:, edges[max(period - 1, 0)] : edges[period + 1]]
        seen[:] = rng.random(seen.shape, np.float32)
    return forward


def plume_forward(
    m: int, shape: tuple[int, int, int], seen: tuple[int, int, int], rng: np.random.Generator
) -> sparse.csr_array:
    """Rows in no order, each seeing a box `seen` of a (time, y, x) grid, at a random place."""
    box = np.ravel_multi_index(np.indices(seen).reshape(3, -1), shape)
    corners = [rng.integers(0, size - span + 1, m) for size, span in zip(shape, seen, strict=True)]
    columns = (np.ravel_multi_index(corners, shape)[:, None] + box).astype(np.int32).ravel()
    starts = np.arange(m + 1, dtype=np.int32) * len(box)
    return sparse.csr_array((rng.random(len(columns)) / 10, columns, starts), (m, int(np.prod(shape))))
