"""The observation method on NAME's European grid, with a correlation length and no coarsening."""

import numpy as np
import pandas as pd
from scipy import fft, linalg, sparse
from threadpoolctl import threadpool_limits

import fipsdask as fd
from benchmarks.harness import Setting, cluster, peak_bytes, report, report_ratio, write_store
from benchmarks.state import solved_mean
from benchmarks.workloads import Workload

SITES, PARTICLES, HOPS = 5, 60, 60
LENGTH_KM, EARTH_KM = 200.0, 6371.0
COLUMNS = 100  # that the baseline transforms at a time


def footprints(m: int, shape: tuple[int, int], rng: np.random.Generator) -> sparse.csr_array:
    """Each row holds where particles were as they drifted upwind from a tower and spread, until they left the grid."""
    sides = np.array(shape)[:, None, None, None]
    towers = rng.uniform(0.55, 0.8, (2, SITES))[:, np.arange(m) % SITES, None, None]
    hops = rng.normal(0, 0.007, (2, m, 1, 1)) + rng.normal(0, 0.008, (2, m, PARTICLES, HOPS))
    places = np.floor(sides * (towers + hops.cumsum(axis=-1))).astype(np.int32)
    inside = ((places >= 0) & (places < sides)).all(axis=0)
    rows, columns = np.nonzero(inside)[0].astype(np.int32), (places[0] * shape[1] + places[1])[inside]
    return sparse.csr_array((rng.random(len(rows)) / PARTICLES, (rows, columns)), (m, shape[0] * shape[1]))


def grid_problem(setting: Setting, m: int = 3_000, shape: tuple[int, int] = (293, 391)) -> tuple[Workload, fd.Problem]:
    rng, shape = setting.rng(), (setting.vary(shape[0]), setting.vary(shape[1]))
    work = Workload.around(footprints(setting.vary(m), shape, rng), rng)
    lat, lon = np.linspace(10.729, 79.057, shape[0]), np.linspace(-97.9, 39.38, shape[1])
    index = pd.MultiIndex.from_product([lat, lon], names=["lat", "lon"])
    return work, work.problem(index, fd.Exponential(["lat", "lon"], LENGTH_KM, metric="great_circle"))


def along_longitude(work: Workload, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """One matrix for each wavenumber, the lower triangle of HBHᵀ a panel at a time, and then a dense solve."""
    lat, period = np.radians(lat), 2 * fft.next_fast_len(len(lon), real=True)
    lags = np.radians(lon[1] - lon[0]) * np.minimum(np.arange(period), period - np.arange(period))
    blocks = np.empty((period // 2 + 1, len(lat), len(lat)))
    for row, own in enumerate(lat):
        squared = np.sin((lat - own) / 2) ** 2 + np.cos(own) * np.cos(lat) * np.sin(lags[:, None] / 2) ** 2
        blocks[:, row] = np.fft.rfft(np.exp(-2 * EARTH_KM / LENGTH_KM * np.arcsin(squared**0.5)), axis=0).real

    def correlated(panel: np.ndarray) -> np.ndarray:
        waves = np.fft.rfft(panel.reshape(len(lat), len(lon), -1), period, axis=1)
        mixed = blocks @ waves.view(np.float64).transpose(1, 0, 2)
        fields = np.fft.irfft(mixed.view(np.complex128).transpose(1, 0, 2), period, axis=1)
        return fields[:, : len(lon)].reshape(panel.shape)

    scaled, total = (work.forward @ sparse.diags_array(work.prior_std)).tocsr(), np.diag(work.obs_std**2)
    for start in range(0, len(total), COLUMNS):
        panel = scaled[start : start + COLUMNS].T.toarray(order="C")
        total[start:, start : start + COLUMNS] += scaled[start:] @ correlated(panel)
    weights = linalg.cho_solve(linalg.cho_factor(total, lower=True), work.obs - work.forward @ work.prior)
    return work.prior + work.prior_std * correlated(scaled.T @ weights[:, None])[:, 0]


def native_grid(setting: Setting) -> None:
    """m 3,000, 293 x 391 cells with a great-circle kernel, against FFT along longitude in NumPy on one thread."""
    work, problem = grid_problem(setting)
    store = write_store("native_grid", problem, setting)
    lat, lon = (level.to_numpy() for level in problem.prior.space["flux"].levels)

    def baseline() -> np.ndarray:
        with threadpool_limits(1):
            return along_longitude(work, lat, lon)

    with cluster(memory="4GB") as client:
        report_ratio("native_grid", *setting.race(baseline, lambda: solved_mean(store)), 2)
        peak = sum(client.run(peak_bytes).values())
    report("native_grid memory", f"{peak / 1e9:.2f} GB on both workers together", "3 GB", peak < 3e9)
