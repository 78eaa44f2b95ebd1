"""A problem that fits in memory, to the uncertainty of aggregates. Each library runs in a process of its own."""

from collections.abc import Callable

import numpy as np
import pandas as pd

import fipsdask as fd
from benchmarks import workloads
from benchmarks.harness import Setting, cluster, in_new_process, peak_bytes, report, report_ratio
from benchmarks.workloads import Workload

MONTHS = 10


def _ours(work: Workload, index: pd.MultiIndex) -> np.ndarray:
    problem = work.problem(index)
    monthly = fd.aggregate.sum(problem.prior.space, by="month")
    return fd.solve(problem).uncertainty(monthly)["posterior_std"].to_numpy()


def _fips(work: Workload, index: pd.MultiIndex) -> np.ndarray:
    import fips

    rows = pd.RangeIndex(len(work.obs), name="sounding")
    problem = fips.InverseProblem(
        obs=pd.Series(work.obs, rows, name="ch4"),
        prior=pd.Series(work.prior, index, name="flux"),
        forward_operator=fips.MatrixBlock(pd.DataFrame(work.forward, rows, index), "ch4", "flux"),
        modeldata_mismatch=fips.MatrixBlock(pd.DataFrame(np.diag(work.obs_std**2), rows, rows), "ch4", "ch4"),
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
    """m 10,000, n 2,000, against the fips library."""
    answers, times, peaks = zip(*(in_new_process(_measure, f, setting) for f in (_fips, _ours)), strict=True)
    np.testing.assert_allclose(*answers, rtol=1e-6)
    report_ratio("in memory", *times, 25)
    figure = f"{peaks[1] / peaks[0]:.3f}: {peaks[1] / 1e6:,.0f} MB against {peaks[0] / 1e6:,.0f} MB"
    report("in memory: memory", figure, "0.1", peaks[1] <= peaks[0] / 10)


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
        report_ratio("draws", setting.median(baseline), setting.median(ours), 1.7)
