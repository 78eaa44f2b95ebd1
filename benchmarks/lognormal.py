"""Lognormal priors: effective draws of regional totals for each second."""

import logging

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from threadpoolctl import threadpool_limits

import fipsdask as fd
from benchmarks.harness import Setting, cluster, report
from fipsdask.runtime.progress import timing

REGIONS, LOG_STD, NOISE = 10, 0.5, 1.0


def _problem(m: int, n: int, rng: np.random.Generator) -> tuple[fd.Problem, np.ndarray, fd.Operator]:
    """Soundings over a square of cells, each of which sees a plume upwind of it."""
    side = round(n**0.5)
    cells, forward = np.column_stack(np.divmod(np.arange(n), side)).astype(np.float32), np.empty((m, n), np.float32)
    for row, place, wind in zip(forward, rng.uniform(0, side, (m, 2)), rng.normal(0, 1.5, (m, 2)), strict=True):
        row[:] = np.exp(-0.5 * ((cells - place - wind) ** 2).sum(axis=1) / rng.uniform(0.5, 2) ** 2)
    forward[forward < 1e-4] = 0
    values = forward @ rng.lognormal(-(LOG_STD**2) / 2, LOG_STD, n) + rng.normal(0, NOISE, m)
    state, rows = (
        fd.Space({"flux": pd.RangeIndex(n, name="cell")}),
        fd.Space({"xch4": pd.RangeIndex(m, name="sounding")}),
    )
    prior = fd.Vector(np.ones(n), state), fd.Lognormal(fd.Independent().with_std(LOG_STD))
    problem = fd.Problem(
        *prior, fd.Vector(values, rows), fd.Independent().with_std(NOISE), fd.Operator(forward, rows, state)
    )
    return problem, forward, fd.aggregate.sum(state, by=np.arange(n) * REGIONS // n)


def _sizes(chains: np.ndarray) -> np.ndarray:
    return array_stats.ess(chains, method="bulk", chain_axis=0, draw_axis=1)


def _ours(problem: fd.Problem, W: fd.Operator) -> tuple[fd.Posterior, float, float, float]:
    """Return the posterior, the least effective size of a total, the seconds in all, and those after the pass."""
    with timing() as watch:
        posterior = fd.solve(problem)
        seconds = watch.elapsed
    reading = sum(time for stage, time in watch.seconds.items() if stage in ("reduce observations", "sum tiles"))
    return posterior, _sizes(posterior.deviations(W).reshape(4, -1, REGIONS)).min(), seconds, seconds - reading


def lognormal(setting: Setting) -> None:
    """m 5,000, n 200, against PyMC's NUTS on the same model, which must agree within Monte Carlo error."""
    import pymc

    logging.getLogger("pymc").setLevel(logging.ERROR)
    problem, forward, W = _problem(setting.vary(5000), setting.vary(200), setting.rng())
    # Without the limit, the threads of the chains' BLAS fight over the cores, and PyMC is many times slower.
    with pymc.CovarianceModel(), threadpool_limits(1):
        flux = pymc.LogNormal("flux", -(LOG_STD**2) / 2, LOG_STD, shape=forward.shape[1])
        pymc.Normal("xch4", forward.astype(float) @ flux, NOISE, observed=problem.obs.values)
        options = {
            "chains": 4,
            "cores": 2,
            "mp_ctx": "fork",  # so that the chains inherit the limit
            "blas_cores": None,
            "progressbar": False,
            "compute_convergence_checks": False,
        }
        found = pymc.sample(random_seed=1, **options).posterior
    chains = found["flux"].to_numpy()
    theirs = _sizes(chains @ W.dense().T).min() / found.attrs["sampling_time"]  # which leaves out compiling
    with cluster():
        runs = [_ours(problem, W) for _ in range(1 + setting.repeats)][1:]
    posterior, ours = runs[0][0], np.median([size / seconds for _, size, seconds, _ in runs])
    errors = np.hypot(chains.std(axis=(0, 1)) / _sizes(chains) ** 0.5, posterior.diagnostics["mean_error"])
    scores = (posterior.mean.values - chains.mean(axis=(0, 1))) / errors
    ratios = posterior.variances.values**0.5 / chains.std(axis=(0, 1))
    figure = f"means within {abs(scores).max():.1f} errors, rms {scores.std():.2f}; "
    figure += f"stds {ratios.min():.2f} to {ratios.max():.2f}"
    report("lognormal: agreement", figure, "4 errors", abs(scores).max() < 4 and abs(ratios - 1).max() < 0.15)
    report(
        "lognormal",
        f"{ours / theirs:.1f}x: {ours:.0f} effective draws a second against {theirs:.1f}",
        "10x",
        ours >= 10 * theirs,
    )


def large_lognormal(setting: Setting) -> None:
    """n 2,000 with m 200,000, to 400 effective draws of each of ten totals."""
    problem, _, W = _problem(setting.vary(200_000), setting.vary(2000), setting.rng())
    problem.to_zarr(setting.folder / "p.zarr")
    with cluster():
        _, size, seconds, sampling = _ours(fd.open_problem(setting.folder / "p.zarr"), W)
    figure = f"{size:,.0f} effective draws in {seconds:.0f} s, of which {sampling:.0f} s after the pass"
    report("large lognormal", figure, "400 in 600 s", size >= 400 and seconds <= 600)
