"""Problems larger than the workers' memory, scaling with workers, and planning."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd

import fipsdask as fd
from benchmarks import state, wide, workloads
from benchmarks.harness import Setting, cluster, peak_bytes, report, reset_peak
from benchmarks.workloads import Workload
from fipsdask.linalg.arrays import refined
from fipsdask.runtime import progress
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import cholesky_graph
from fipsdask.solvers.statistics.reduction import pieces

PASS_STAGES = {"reduce observations", "scan observations", "pack panels", "multiply panels"}


@contextmanager
def _within(name: str, memory: str, store: Path, peaks: list[float]) -> Iterator[fd.Problem]:
    """Give a stored problem on two new workers, then report their peak against the plan's."""
    with cluster(memory=memory) as client:
        workers, start = set(client.nthreads()), time.perf_counter()
        reset_peak()
        problem = fd.open_problem(store)
        plan = fd.plan(problem)
        yield problem
        peaks.append(max(client.run(peak_bytes).values()))
        steady = set(client.nthreads()) == workers
    figure = (
        f"{plan.method}, {time.perf_counter() - start:.0f} s: worker {peaks[-1] / 1e6:,.0f} MB, plan "
        f"{plan.peak_bytes / 1e6:,.0f} MB, client {peak_bytes() / 1e6:,.0f} MB" + ("" if steady else ", RESTARTED")
    )
    report(name, figure, "< plan", steady and peaks[-1] <= plan.peak_bytes)


def lazy_workload(m: int, n: int, chunk: int, seed: int) -> Workload:
    forward = da.random.default_rng(seed).random((m, n), np.float32, chunks=(chunk, n))
    return Workload(forward, np.broadcast_to(n / 2, m), 3.0, np.ones(n), 0.5)


def tall(setting: Setting) -> None:
    """14 GB of H, and a tenth of that, on two workers of 700 MB."""
    peaks, n, store = [], setting.vary(2_000), setting.folder / "p.zarr"
    for name, size in (("tall: 1.4 GB", 1.4e9), ("tall: 14 GB", 14e9)):
        with cluster(memory="700MB"):
            lazy_workload(int(size / 4 / n), n, setting.vary(4_000), setting.seed).problem().to_zarr(
                store, overwrite=True
            )
        with _within(name, "700MB", store, peaks) as problem:
            fd.solve(problem)
    report("tall: ten times the rows", f"peak {peaks[1] / peaks[0] - 1:+.0%}", "< +20%", peaks[1] < 1.2 * peaks[0])


def _to_results(problem: fd.Problem, W: fd.Operator, count: int) -> fd.Posterior:
    """Solve, and check that the draws of aggregates have the stds that the covariance gives."""
    posterior = fd.solve(problem)
    stds, totals = posterior.uncertainty(W)["posterior_std"], W @ posterior.draws(count, seed=1)
    scores = (totals.data.compute() - (W @ posterior.mean).values) / stds.to_numpy()
    np.testing.assert_allclose(scores.std(), 1, atol=4 / np.sqrt(2 * count))
    return posterior


def _gridded(store: Path, setting: Setting, m: int, shape: tuple[int, int, int], seen: tuple[int, int, int]) -> None:
    rng, index = setting.rng(), pd.MultiIndex.from_product(map(range, shape), names=["step", "y", "x"])
    prior = fd.Kronecker(fd.Exponential("step", 2.0), fd.Exponential("y", 3.0), fd.Exponential("x", 3.0))
    Workload.around(workloads.plume_forward(m, shape, seen, rng), rng).problem(index, prior).to_zarr(store)


def square(setting: Setting) -> None:
    """n 20,000 and m 60,000 with a Kronecker prior, to totals and draws, on two workers of 1.5 GB."""
    _gridded(store := setting.folder / "p.zarr", setting, 60_000, (8, 50, 50), (6, 8, 8))
    with _within("square", "1.5GB", store, []) as problem:
        _to_results(problem, fd.aggregate.sum(problem.prior.space, by="step"), 500)


def million(setting: Setting) -> None:
    """n 1 million and m 6,000, to regional totals and each cell's quantiles of 1,000 draws, on two workers of 3 GB."""
    wide.tower_problem(setting, steps=245)[1].to_zarr(store := setting.folder / "p.zarr")
    with _within("million", "3GB", store, []) as problem:
        bands = [pd.interval_range(0, 80, freq=16, name=level, closed="left") for level in "yx"]
        W, posterior = fd.aggregate.sum(problem.prior.space, by=bands), fd.solve(problem)
        stds, draws = posterior.uncertainty(W)["posterior_std"], posterior.draws(1000, seed=1)
        cells, totals = fd.quantiles([draws, W @ draws], [0.1587, 0.5, 0.8413])
        np.testing.assert_allclose((totals[0.8413] - totals[0.1587]) / 2, stds, rtol=0.15)
        np.testing.assert_allclose(cells[0.5], posterior.mean.values, atol=0.2)


def iterative(setting: Setting) -> None:
    """n = m = 200,000, sparse, with a Kronecker prior, to totals and draws, on two workers of 3 GB."""
    _gridded(store := setting.folder / "p.zarr", setting, 200_000, (20, 100, 100), (2, 5, 5))
    with _within("iterative", "3GB", store, []) as problem:
        _to_results(problem, fd.aggregate.sum(problem.prior.space, by="step"), 32)


def two_workers(setting: Setting) -> None:
    """The pass over H on two workers against one, for the dense, sparse and wide problems."""
    rng, store = setting.rng(), setting.folder / "p.zarr"
    problems = {
        "dense": lambda: Workload.around(workloads.dense_forward(setting.vary(200_000), 2_000, rng), rng).problem(),
        "sparse": lambda: state.sparse_workload(setting).problem(),
        "wide": lambda: wide.tower_problem(setting)[1],
    }
    for name, make in problems.items():
        make().to_zarr(store, overwrite=True)
        times = []
        for workers in (1, 2):
            with cluster(workers):
                times.append(np.median([_pass_seconds(store) for _ in range(1 + setting.repeats)][1:]))
        one, two = times
        report(f"two workers: {name}", f"{one / two:.2f}x: {two:.2f} s against {one:.2f} s", "1.8x", one >= 1.8 * two)


def _pass_seconds(store: Path) -> float:
    moments: list[float] = []
    with progress.watching(lambda stage, *_: moments.append(time.perf_counter()) if stage in PASS_STAGES else None):
        state.solved_mean(store)
    return moments[-1] - moments[0]


def planning(setting: Setting) -> None:
    """m 100 million and n 100,000 on 500 workers of 16 GB: the plan, and the graphs of the pass and the factor."""
    problem = lazy_workload(10**8, 10**5, 2_000, setting.seed).problem()
    start = time.perf_counter()
    plan = fd.plan(problem, workers=500, memory="16GB")
    with Scratch() as scratch:
        factor = cholesky_graph(None, refined(plan.edges, plan.tile), scratch, "cholesky")
    tasks = len(pieces(problem.row_pass, plan)) + sum(map(len, plan.patches)) + len(factor)
    elapsed = time.perf_counter() - start
    report(
        "planning", f"{plan.method}: {elapsed:.1f} s, {tasks:,} tasks", "10 s, 500k", elapsed <= 10 and tasks < 500_000
    )
