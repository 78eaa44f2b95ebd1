"""Write a small synthetic IMI run. `python -m tests.imi_files fipsdask-demo/imi` makes the satellite example's."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import xarray as xr

ELEMENTS = 20
LAT, LON = 30 + 0.25 * np.arange(6), -104 + 0.3125 * np.arange(7)


def write_orbit(path, table, K, protocol=5):
    path.write_bytes(pickle.dumps({"obs_GC": table, "K": K}, protocol))


def write_imi(folder, form="npz", boundary=True, oh=False, count=240, save=np.savez, seed=0):
    """Write the run as "npz" or "orbits", and return what it holds: K in ppb, x0, truth, table, variances, cells, flux.

    The inventory is `prior_emissions.nc`, with `EmisCH4_Total` in kg/m2/s.
    """
    rng, folder = np.random.default_rng(seed), Path(folder)
    (folder / "inversion/data_converted").mkdir(parents=True, exist_ok=True)
    cells = np.full((6, 7), -9999.0)
    cells[1:5, 1:5] = np.arange(1, 17).reshape(4, 4)
    cells[0, :6], cells[5, :6], cells[1:5, 0], cells[1:5, 5] = 17, 18, 19, 20  # buffer elements
    grid = {"time": np.array(["2020-05-01"], "datetime64[ns]"), "lat": LAT, "lon": LON}
    xr.Dataset({"StateVector": (tuple(grid), cells[None])}, grid).to_netcdf(
        folder / "StateVector.nc", encoding={"StateVector": {"_FillValue": -9999.0}}
    )
    flux = rng.lognormal(np.log(4e-10), 0.6, cells.shape)
    emissions = xr.Dataset({"EmisCH4_Total": (tuple(grid), flux[None], {"units": "kg/m2/s"})}, grid)
    emissions.to_netcdf(folder / "prior_emissions.nc")

    lat, lon = rng.uniform(LAT[0], LAT[-1], count), rng.uniform(LON[0], LON[-1], count)
    plumes = np.exp(-((lat[:, None, None] - LAT[:, None]) ** 2 + (lon[:, None, None] - LON) ** 2) / 0.1) * flux * 5e10
    parts = [np.column_stack([plumes[:, cells == k + 1].sum(axis=1) for k in range(ELEMENTS)])]
    parts += [rng.dirichlet(np.ones(4), count)] * boundary + [-rng.uniform(20, 40, (count, 1))] * oh
    K = np.hstack(parts)
    x0 = np.array([1.0] * ELEMENTS + [0.0] * 4 * boundary + [1.0] * oh)
    std = np.array([0.5] * ELEMENTS + [10.0] * 4 * boundary + [0.1] * oh)
    truth = x0 + 0.7 * std * rng.normal(size=len(x0))
    simulated = 1850 + rng.normal(0, 3, count) + K @ x0
    retrievals = rng.integers(1, 30, count)
    variances = 15**2 * (15**2 * (0.45 / retrievals + 0.55) + 4.5**2) / (15**2 + 4.5**2)
    observed = simulated + K @ (truth - x0) + rng.normal(0, np.sqrt(variances))
    table = np.column_stack([observed, simulated, lon, lat, retrievals])
    if form == "npz":
        save(folder / "inversion/full_jacobian_K.npz", K=K / 1e9)
        save(folder / "inversion/obs_satellite.npz", obs_satellite=observed[None], lat=lat, lon=lon)
        save(folder / "inversion/gc_bkgd.npz", gc_bkgd=simulated[None])
        save(folder / "inversion/so_super.npz", **{"so_15.0": variances})
    else:
        for day, rows in enumerate(np.array_split(np.arange(count), 3), 1):
            path = folder / f"inversion/data_converted/2020050{day}_GCtoSatellite.pkl"
            write_orbit(path, table[rows], K[rows] / 1e9, protocol=(2, 4, 5)[day - 1])
    return SimpleNamespace(K=K, x0=x0, std=std, truth=truth, table=table, variances=variances, cells=cells, flux=flux)


def posterior_mean(run, rows=slice(None)):
    """The analytical solution as IMI writes it, from the mismatch to the prior's simulation."""
    K, weights, mismatch = run.K[rows], 1 / run.variances[rows], (run.table[:, 0] - run.table[:, 1])[rows]
    return run.x0 + np.linalg.solve(K.T * weights @ K + np.diag(run.std**-2.0), K.T @ (weights * mismatch))


if __name__ == "__main__":
    write_imi(sys.argv[1])
