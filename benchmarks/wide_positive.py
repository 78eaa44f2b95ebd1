"""Positive fluxes on 100,000 elements, sampled through products: the time, the memory, and the truth's place."""

import time

import numpy as np
import pandas as pd
from scipy import linalg, sparse, stats

import fipsdask as fd
from benchmarks.harness import Setting, cluster, peak_bytes, report
from benchmarks.native_grid import footprints

SIDES, SEEN_DAYS, PERIODS = (25, 40), 2, 10
LOG_STD, DAYS, CELLS = 0.5, 10.0, 4.0  # the prior's std and its two correlation scales
NOISE = 0.1  # as a share of the mean signal
MOST_BYTES = 4e9  # of one process. A single n x n matrix would take 80 GB.


def _correlated(days: int, rng: np.random.Generator) -> np.ndarray:
    field = rng.standard_normal((days, *SIDES))
    for scale in (DAYS, CELLS, CELLS):  # each product moves its axis to the end
        root = np.linalg.cholesky(linalg.toeplitz(np.exp(-np.arange(len(field)) / scale)))
        field = np.tensordot(field, root, (0, 1))
    return field.ravel()


def wide_problem(
    setting: Setting, is_lognormal: bool, days: int = 100, m: int = 1_000
) -> tuple[fd.Problem, np.ndarray]:
    """Return towers' observations of daily scale factors, and the truth, which is a draw of the prior."""
    rng, days, m, cells = setting.rng(), setting.vary(100), setting.vary(1_000), SIDES[0] * SIDES[1]
    seen = sparse.hstack([footprints(m, SIDES, rng) for _ in range(SEEN_DAYS)], format="coo")
    first = np.arange(m) * (days - SEEN_DAYS + 1) // m
    forward = sparse.csr_array((seen.data, (seen.row, seen.col + cells * first[seen.row])), (m, days * cells))
    if is_lognormal:
        truth = np.exp(LOG_STD * _correlated(days, rng) - LOG_STD**2 / 2)
        kernel = fd.Kronecker(fd.Exponential("day", DAYS), fd.Exponential("y", CELLS), fd.Exponential("x", CELLS))
        prior_cov = fd.Lognormal(kernel.with_std(LOG_STD))
    else:
        truth, prior_cov = stats.truncnorm(-1, np.inf, 1).rvs(days * cells, rng), fd.Bounded(fd.Independent(), 0)
    labels = pd.MultiIndex.from_product([np.arange(1.0 * size) for size in (days, *SIDES)], names=["day", "y", "x"])
    state, rows, std = fd.Space({"flux": labels}), fd.Space({"ch4": pd.RangeIndex(m)}), NOISE * forward.sum() / m
    obs, errors = fd.Vector(forward @ truth + std * rng.standard_normal(m), rows), fd.Independent().with_std(std)
    return fd.Problem(fd.Vector(1.0, state), prior_cov, obs, errors, fd.Operator(forward, rows, state)), truth


def _sample(name: str, setting: Setting, is_lognormal: bool) -> None:
    problem, truth = wide_problem(setting, is_lognormal)
    W = fd.aggregate.sum(problem.prior.space, by=np.arange(len(truth)) * PERIODS // len(truth))
    with cluster(memory="4GB") as client:
        start = time.perf_counter()
        posterior = fd.solve(problem, effective_size=100)
        totals, seconds = posterior.uncertainty(W), time.perf_counter() - start
        peak, size = max(peak_bytes(), *client.run(peak_bytes).values()), posterior.diagnostics["effective_size"].min()
    score = np.abs((totals["posterior_mean"] - W.dense() @ truth) / totals["posterior_std"]).max()
    report(f"{name}: truth", f"the totals within {score:.1f} posterior stds", "4 stds", score < 4)
    figure = f"{seconds:.0f} s (planned {posterior.plan.seconds:.0f}) to an effective size of {size:.0f}"
    report(name, f"{figure}, {peak / 1e9:.2f} GB", f"{MOST_BYTES / 1e9:g} GB", peak < MOST_BYTES)


def wide_lognormal(setting: Setting) -> None:
    """n 100,000, m 1,000, a lognormal prior that is correlated in time and space. It takes minutes."""
    _sample("wide lognormal", setting, is_lognormal=True)


def wide_bounded(setting: Setting) -> None:
    """The same with independent elements that are cut off at zero."""
    _sample("wide bounded", setting, is_lognormal=False)
