"""The state method, from a stored problem to the posterior mean."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import zarr
from scipy import linalg, stats
from scipy import sparse as sp

import fipsdask as fd
from benchmarks import workloads
from benchmarks.harness import Setting, cluster, report, report_ratio, seconds, write_store
from benchmarks.workloads import Workload
from fipsdask.linalg.arrays import cut


def solved_mean(store: Path) -> np.ndarray:
    return fd.solve(fd.open_problem(store)).mean.values


def _against_dask_array(name: str, make: Callable, goal: float, setting: Setting) -> Path:
    m, n, rng = setting.vary(200_000), setting.vary(2_000), setting.rng()
    work, plain, store = Workload.around(make(m, n, rng), rng), setting.folder / "h.zarr", setting.folder / "p.zarr"

    def write_plain() -> None:
        shutil.rmtree(plain, ignore_errors=True)
        zarr.create_array(plain, data=work.forward, chunks=(setting.vary(10_000), n))

    def write_ours() -> None:
        shutil.rmtree(store, ignore_errors=True)
        work.problem().to_zarr(store)

    def baseline() -> np.ndarray:
        forward = da.from_zarr(plain)
        weighted = forward.T * da.from_array(work.obs_std**-2, forward.chunks[:1])
        return work.mean_from(*da.compute(weighted @ forward, weighted @ da.from_array(work.obs, forward.chunks[:1])))

    theirs, ours = setting.median(write_plain), setting.median(write_ours)
    report(
        f"{name}: writing",
        f"{ours / theirs:.2f} of Zarr's time: {ours:.2f} s against {theirs:.2f} s",
        "2",
        ours <= 2 * theirs,
    )
    with cluster():
        times = setting.race(baseline, lambda: solved_mean(store))
    report_ratio(name, *times, goal)
    print(f"{name + ': with writing':<28}{(theirs + times[0]) / (ours + times[1]):.2f}x", flush=True)
    shutil.rmtree(plain)
    return store


def _syrk_rate() -> float:
    panel, out = np.random.default_rng(0).random((10_000, 2_000)), np.empty((2_000, 2_000))
    return panel.size * len(out) / np.median([seconds(lambda: np.matmul(panel.T, panel, out=out)) for _ in range(7)])


def dense(setting: Setting) -> None:
    """m 200,000, n 2,000, float32, against dask.array's (H.T * w) @ H and against bare syrk."""
    store = _against_dask_array("dense", workloads.dense_forward, 2.2, setting)
    m, n = fd.open_problem(store).shape
    with cluster() as client:
        solved_mean(store)
        # In turn, since the machine's speed wanders.
        rounds = [
            (m * n**2 / seconds(lambda: solved_mean(store)), sum(client.run(_syrk_rate).values()))
            for _ in range(setting.repeats)
        ]
    rate, limit = np.median(rounds, axis=0)
    figure = f"{rate / limit:.0%}: {rate / 1e9:.0f} of {limit / 1e9:.0f} GFLOP/s"
    report("dense: share of syrk", figure, "92%", rate >= 0.92 * limit)


def banded(setting: Setting) -> None:
    """As dense, with 12 periods of which a row sees 2."""
    _against_dask_array("banded", workloads.banded_forward, 30, setting)


def sparse_workload(setting: Setting) -> Workload:
    rng, shape = setting.rng(), (6, setting.vary(40), 40)
    return Workload.around(workloads.plume_forward(setting.vary(100_000), shape, (4, 10, 10), rng), rng)


def sparse(setting: Setting) -> None:
    """m 100,000 in no order, n 9,600, 400 clustered entries a row, against SciPy's H.T @ H on both cores."""
    work = sparse_workload(setting)
    store, n = write_store("sparse", work.problem(), setting), len(work.prior)

    def baseline() -> np.ndarray:
        white = sp.diags_array(1 / work.obs_std) @ work.forward
        turned, gram = white.T.tocsr(), np.empty((n, n))
        with ThreadPoolExecutor(2) as pool:  # SciPy's product frees the GIL, and many shares keep both cores busy
            list(pool.map(lambda share: (turned[share] @ white).toarray(out=gram[share]), cut(n, 300)))
        return work.mean_from(gram, turned @ (work.obs / work.obs_std))

    with cluster():
        report_ratio("sparse", *setting.race(baseline, lambda: solved_mean(store)), 7)


def correlated(setting: Setting) -> None:
    """m 40,000 at 8 sites whose errors decay in time, n 200, against a dense Cholesky factor for each site."""
    rng, sites, count = setting.rng(), 8, setting.vary(5_000)
    work = Workload.around(workloads.dense_forward(sites * count, setting.vary(200), rng), rng)
    hours = np.cumsum(rng.exponential(1, (sites, count)), axis=1)
    index = pd.MultiIndex.from_arrays([np.repeat(range(sites), count), hours.ravel()], names=["site", "hour"])
    rows, plain = fd.Space({"ch4": index}), work.problem()
    errors = fd.Exponential("hour", 6.0, within="site") + fd.Independent().with_std(work.obs_std)
    forward = fd.Operator(work.forward, rows, plain.prior.space)
    problem = fd.Problem(plain.prior, plain.prior_cov, fd.Vector(work.obs, rows), errors, forward)
    store = write_store("correlated", problem, setting)

    def baseline() -> np.ndarray:
        total = 0.0
        for times, own in zip(hours, np.split(np.arange(len(index)), sites), strict=True):
            noise = np.exp(-np.abs(np.subtract.outer(times, times)) / 6) + np.diag(work.obs_std[own] ** 2)
            factor = linalg.cholesky(noise.T, lower=True, overwrite_a=True, check_finite=False)
            white = linalg.solve_triangular(factor, np.column_stack([work.forward[own], work.obs[own]]), lower=True)
            total = total + white.T @ white
        return work.mean_from(total[:-1, :-1].copy(), total[:-1, -1])

    with cluster():
        report_ratio("correlated", *setting.race(baseline, lambda: solved_mean(store)), 2)


def unknowns(setting: Setting) -> None:
    """The dense problem with two unknown stds, against its plain solve: of B and R, and of two halves of R."""
    rng, stores = (
        setting.rng(),
        {name: setting.folder / name for name in ("plain", "prior and error", "two instruments")},
    )
    work = Workload.around(workloads.dense_forward(setting.vary(200_000), setting.vary(2_000), rng), rng)
    plain, first = work.problem(), np.arange(len(work.obs)) % 2 == 0
    a, b = (fd.Unknown(name, stats.halfnorm(scale=3)) for name in "ab")
    covariances = [
        (plain.prior_cov, plain.obs_cov),
        (plain.prior_cov.with_std(a), plain.obs_cov.with_std(b)),
        (plain.prior_cov, plain.obs_cov.with_std(a * first) + plain.obs_cov.with_std(b * ~first)),
    ]
    for store, (prior_cov, obs_cov) in zip(stores.values(), covariances, strict=True):
        fd.Problem(plain.prior, prior_cov, plain.obs, obs_cov, plain.forward).to_zarr(store)
    with cluster():
        times = {name: setting.median(partial(solved_mean, store)) for name, store in stores.items()}
    base = times.pop("plain")
    for name, time in times.items():
        report(
            f"unknowns: {name}",
            f"{time / base:.2f} of the time: {time:.1f} s against {base:.1f} s",
            "2",
            time <= 2 * base,
        )
