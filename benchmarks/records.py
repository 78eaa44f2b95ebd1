"""The sequential method on long records: daily steps of 20 x 20 cells, and 100 rows a step that each see 4 steps."""

import shutil
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import fipsdask as fd
from benchmarks.harness import Setting, cluster, peak_bytes, report, report_ratio, reset_peak, seconds

SIDE, ROWS, SEEN_STEPS, YEAR = 20, 100, 4, 365
PRIOR = fd.Kronecker(fd.Exponential("time", "10D"), fd.Exponential(["y", "x"], 3.0)).with_std(0.5)


def days(setting: Setting, first: int, stop: int) -> dict:
    """Return the observations of some days, and the prior of the state up to them."""
    rng, rows, cells = np.random.default_rng([setting.seed, first]), setting.vary(ROWS), SIDE**2
    times = pd.date_range("2010", periods=SEEN_STEPS - 1 + stop)
    state = fd.Space({"flux": pd.MultiIndex.from_product([times, range(SIDE), range(SIDE)], names=["time", "y", "x"])})
    index = pd.MultiIndex.from_product([times[SEEN_STEPS - 1 + first :], range(rows)], names=["time", "site"])
    observed, width = fd.Space({"ch4": index}), SEEN_STEPS * cells
    starts = np.repeat(np.arange(first, stop, dtype=np.int32), rows) * cells
    columns = (starts[:, None] + np.arange(width, dtype=np.int32)).ravel()
    entries = rng.random(len(columns), np.float32) ** 4
    ends = np.arange(len(index) + 1, dtype=np.int32) * width
    forward = sparse.csr_array((entries, columns, ends), (observed.size, state.size))
    return {
        "prior": fd.Vector(1.0, state),
        "prior_cov": PRIOR,
        "obs": fd.Vector(forward.sum(axis=1) + rng.normal(0, 10, len(index)), observed),
        "obs_cov": fd.Independent().with_std(5.0),
        "forward": fd.Operator(forward, observed, state),
    }


def stored(setting: Setting, years: int) -> Path:
    """Write a record a year at a time, and print how long that took."""
    store, year = setting.folder / f"{years}.zarr", setting.vary(YEAR)
    spent = seconds(lambda: fd.Problem(**days(setting, 0, year)).to_zarr(store))
    for start in range(year, years * year, year):
        spent += seconds(lambda start=start: fd.append(store, **days(setting, start, start + year)))
    print(f"{years * year:,} steps were made and stored in {spent:.1f} s", flush=True)
    return store


def totals(store: Path, method: str = "sequential", workdir: Path | None = None, newest: bool = False) -> np.ndarray:
    """Return the mean and the std of each month's total, or of the newest one's, and the log evidence."""
    posterior = fd.solve(fd.open_problem(store), method, workdir=workdir)
    W = fd.aggregate.sum(posterior.space, pd.Grouper(level="time", freq="MS"))
    if newest:
        W = fd.Operator(W.matrix.whole().csr()[-1:], fd.Space({"month": ["newest"]}), posterior.space)
    stds = posterior.uncertainty(W)["posterior_std"]
    return np.concatenate([(W @ posterior.mean).values, stds, [posterior.log_evidence]])


def long_record(setting: Setting) -> None:
    """365 daily steps of 400 cells to monthly totals, against the observation method, which runs once."""
    store, answers = stored(setting, 1), []
    with cluster():
        ours = setting.median(lambda: answers.append(totals(store)))
        baseline = seconds(lambda: answers.append(totals(store, "observation")))
    np.testing.assert_allclose(answers[0], answers[-1], rtol=1e-7)
    report_ratio("long record", baseline, ours, 15)


def ten_years(setting: Setting) -> None:
    """3,650 such steps against 365, in time and in a worker's peak memory. It needs 35 GB of disk."""
    times, peaks = [], []
    for years in (1, 10):
        store = stored(setting, years)
        with cluster() as client:
            client.run(reset_peak)
            times.append(setting.median(lambda store=store: totals(store)))
            peaks.append(max(client.run(peak_bytes).values()))
    figure = f"{times[1] / times[0]:.1f} times: {times[1]:.1f} s against {times[0]:.1f} s"
    report("ten years: time", figure, "12 times", times[1] <= 12 * times[0])
    figure = f"{peaks[1] / peaks[0] - 1:+.0%}: {peaks[1] / 1e6:,.0f} MB against {peaks[0] / 1e6:,.0f} MB"
    report("ten years: peak", figure, "< +20%", peaks[1] < 1.2 * peaks[0])


def one_more_step(setting: Setting, years: int = 10) -> None:
    """One more day on 3,650, appended and solved to the newest month's total, against the first solve."""
    store, work, end, times = stored(setting, years), setting.folder / "work", years * setting.vary(YEAR), []
    with cluster():
        first = seconds(lambda: totals(store, workdir=work, newest=True))
        for day in range(end, end + setting.repeats):
            new = days(setting, day, day + 1)
            appending = seconds(lambda new=new: fd.append(store, **new))
            times.append((appending, seconds(lambda: totals(store, workdir=work, newest=True))))
        resumed = totals(store, workdir=work, newest=True)
        shutil.rmtree(work)
        np.testing.assert_allclose(resumed, totals(store, newest=True), rtol=1e-9)
    appending, solving = map(statistics.median, zip(*times, strict=True))
    share = (appending + solving) / first
    figure = f"{share:.1%}: {appending:.2f} s to append and {solving:.2f} s to solve, against {first:.1f} s"
    report("one more step", figure, "2%", share <= 0.02)
