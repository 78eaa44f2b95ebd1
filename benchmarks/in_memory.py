"""A problem that fits in memory, to the uncertainty of aggregates. Each library runs in a process of its own."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import linalg, sparse

import fipsdask as fd
from benchmarks import workloads
from benchmarks.harness import Setting, cluster, in_new_process, peak_bytes, report, report_ratio
from benchmarks.workloads import Workload

MONTHS = 10


def _ours(work: Workload, index: pd.MultiIndex) -> np.ndarray:
    problem = work.problem(index)
    monthly = fd.aggregate.sum(problem.prior.space, by="month")
    return fd.solve(problem).uncertainty(monthly)["posterior_std"].to_numpy()


def _numpy(work: Workload, index: pd.MultiIndex) -> np.ndarray:
    """The state form by hand, with no labels and no checks."""
    white = work.forward / work.obs_std[:, None]
    precision = white.T @ white
    precision[np.diag_indices_from(precision)] += work.prior_std**-2
    factor = linalg.cho_factor(precision.T, overwrite_a=True, check_finite=False)
    pull = white.T @ (work.obs / work.obs_std - white @ work.prior)
    monthly = np.equal.outer(index.get_level_values("month").to_numpy(), np.arange(MONTHS)).astype(float)
    solved = linalg.cho_solve(factor, np.column_stack([pull, monthly]), check_finite=False)
    return np.sqrt(np.diag(monthly.T @ solved[:, 1:]))


def _fips(work: Workload, index: pd.MultiIndex, is_sparse: bool) -> np.ndarray:
    import fips

    rows = pd.RangeIndex(len(work.obs), name="sounding")
    if is_sparse:
        errors = pd.DataFrame.sparse.from_spmatrix(sparse.diags_array(work.obs_std**2), rows, rows).fillna(0.0)
    else:
        errors = pd.DataFrame(np.diag(work.obs_std**2), rows, rows)
    problem = fips.InverseProblem(
        obs=pd.Series(work.obs, rows, name="ch4"),
        prior=pd.Series(work.prior, index, name="flux"),
        forward_operator=fips.MatrixBlock(pd.DataFrame(work.forward, rows, index), "ch4", "flux"),
        modeldata_mismatch=fips.MatrixBlock(errors, "ch4", "ch4"),
        prior_error=fips.MatrixBlock(pd.DataFrame(np.diag(work.prior_std**2), index, index), "flux", "flux"),
    )
    problem.solve("bayesian")
    covariance = problem.posterior_error
    monthly = np.equal.outer(np.arange(MONTHS), covariance.index.get_level_values("month").to_numpy()).astype(float)
    return np.sqrt(np.diag(monthly @ covariance.values @ monthly.T))


def _measure(library: Callable, setting: Setting) -> tuple[np.ndarray, float, float]:
    rng = setting.rng()
    index = pd.MultiIndex.from_product([range(MONTHS), range(setting.vary(200))], names=["month", "cell"])
    work = Workload.around(rng.random((setting.vary(10_000), len(index))), rng)
    answers = []
    time = setting.median(lambda: answers.append(library(work, index)))
    return answers[0], time, peak_bytes()


def in_memory(setting: Setting) -> None:
    """m 10,000, n 2,000, against the fips library with the quicker of a dense and a sparse R, and against NumPy."""
    libraries = _ours, _numpy, partial(_fips, is_sparse=False), partial(_fips, is_sparse=True)
    answers, times, peaks = zip(*(in_new_process(_measure, each, setting) for each in libraries), strict=True)
    for other in answers[1:]:
        np.testing.assert_allclose(other, answers[0], rtol=1e-6)
    report_ratio("in memory: NumPy", times[1], times[0], 1)
    report_ratio("in memory: fips", min(times[2:]), times[0], 25)
    least = min(peaks[2:])
    figure = f"{peaks[0] / least:.3f}: {peaks[0] / 1e6:,.0f} MB against {least / 1e6:,.0f} MB"
    report("in memory: memory", figure, "0.1", peaks[0] <= least / 10)


def small(setting: Setting) -> None:
    """Four elements and six observations, from arrays to two tables of uncertainty, with no cluster."""
    index = pd.MultiIndex.from_product([[1, 2], ["a", "b"]], names=["month", "cell"])
    work = Workload.around(workloads.dense_forward(6, 4, setting.rng()), setting.rng())

    def job() -> None:
        posterior = fd.solve(work.problem(index))
        monthly = fd.aggregate.sum(posterior.space, by="month")
        change = fd.Operator([[-1.0, 1.0]], fd.Space({"change": ["2 - 1"]}), monthly.rows)
        posterior.uncertainty(monthly)
        posterior.uncertainty(change @ monthly)

    time = setting.median(job)
    report("small", f"{time * 1e3:.1f} ms", "20 ms", time <= 0.02)


def draws(setting: Setting) -> None:
    """n 2,500 and 20,000 draws to three quantiles, against NumPy's root @ z and np.quantile."""
    rng, count, levels = setting.rng(), setting.vary(20_000), [0.025, 0.5, 0.975]
    work = Workload.around(workloads.dense_forward(3_000, setting.vary(2_500), rng), rng)
    posterior = fd.solve(work.problem())
    mean, root = posterior.mean.values, np.linalg.cholesky(posterior.cov().dense())

    def baseline() -> np.ndarray:
        return np.quantile(mean[:, None] + root @ rng.standard_normal((len(mean), count)), levels, axis=1).T

    def ours() -> np.ndarray:
        return posterior.draws(count, seed=1).quantile(levels).to_numpy()

    with cluster():
        # The draws differ, so the answers agree only to their Monte Carlo error, which is 0.03 std in the tails.
        np.testing.assert_array_less(np.abs(ours() - baseline()).T / np.sqrt(posterior.variances.values), 0.2)
        report_ratio("draws", setting.median(baseline), setting.median(ours), 2.2)
