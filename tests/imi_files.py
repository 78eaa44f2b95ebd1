"""Write a small synthetic IMI run. `python -m tests.imi_files fipsdask-demo/imi` makes the satellite example's."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import xarray as xr
import yaml

from tests.towers import TG_PER_YEAR

ELEMENTS, OF_INTEREST = 20, 16
LAT, LON = 29 + 0.25 * np.arange(14), -105.25 + 0.3125 * np.arange(14)
ORBITS = "inversion/data_converted"
CONFIG = {
    "RunName": "imi",
    "StartDate": 20200501,
    "EndDate": 20200504,
    "Res": "0.25x0.3125",
    "isRegional": True,
    "nBufferClusters": 4,
    "PriorError": [0.5],
    "PriorErrorBufferElements": [0.5],
    "PriorErrorBCs": [10.0],
    "PriorErrorOH": [0.1],
    "ObsError": [15],
    "Gamma": [1.0],
}


def write_orbit(path, table, K, protocol=5):
    path.write_bytes(pickle.dumps({"obs_GC": table, "K": K}, protocol))


def orbit_name(day):
    return f"S5P_BLND_L2__CH4____202005{day:02}T190000_202005{day:02}T204000_{13200 + day}_03_020400_20230101T000000"


def configure(folder, release="2.3.0", **keys):
    """Change the run's config. None removes a key."""
    path = folder / "config_imi.yml"
    config = (yaml.safe_load(path.read_bytes()) if path.exists() else CONFIG) | keys
    text = yaml.safe_dump({key: value for key, value in config.items() if value is not None})
    path.write_text(f"{text}# Run with IMI version: imi-{release}\n", "utf-8")


def write_map(path, time="2020-05-01", units="kg/m2/s", **maps):
    path.parent.mkdir(parents=True, exist_ok=True)
    grid = {"time": pd.to_datetime([time]), "lat": LAT, "lon": LON}
    data = {name: (tuple(grid), values[None], {"units": units}) for name, values in maps.items()}
    xr.Dataset(data, grid).to_netcdf(path, encoding={name: {"_FillValue": -9999.0} for name in maps})


def write_imi(folder, form="orbits", boundary=True, oh=False, count=240, save=np.savez, seed=0):
    """Write a run, and return what it holds: K in ppb, x0, std, table, variances, cells, flux, soil.

    As "orbits" it is a Gaussian run. As "npz" it is a lognormal one, whose simulation has no emissions.
    The `table` holds the prior's simulation in either case, and `flux` is without the sink.
    """
    rng, folder = np.random.default_rng(seed), Path(folder)
    (folder / ORBITS).mkdir(parents=True, exist_ok=True)
    configure(folder, OptimizeBCs=boundary, OptimizeOH=oh, LognormalErrors=form == "npz")
    if form == "npz":
        configure(folder, PriorError=[float(np.exp(np.log(1.25) ** 0.5))])  # whose plain std is 0.5
    cells = np.full((14, 14), -9999.0)
    cells[3:-3, 3:-3] = np.kron([[17, 18], [19, 20]], np.ones((4, 4)))  # the buffer
    cells[5:9, 5:9] = np.arange(1, 17).reshape(4, 4)
    write_map(folder / "StateVector.nc", units="none", StateVector=cells)
    flux, soil = rng.lognormal(np.log(4e-10), 0.6, cells.shape), -rng.uniform(0, 4e-11, cells.shape)
    for day in ("20200501", "20200502", "20200503"):
        path = folder / f"hemco_prior_emis/OutputDir/HEMCO_sa_diagnostics.{day}0000.nc"
        write_map(path, day, EmisCH4_Total=flux + soil, EmisCH4_SoilAbsorb=soil)

    lat, lon = rng.uniform(LAT[4], LAT[-5], count), rng.uniform(LON[4], LON[-5], count)
    plumes = np.exp(-((lat[:, None, None] - LAT[:, None]) ** 2 + (lon[:, None, None] - LON) ** 2) / 0.1) * flux * 5e10
    parts = [np.column_stack([plumes[:, cells == k + 1].sum(axis=1) for k in range(ELEMENTS)])]
    parts += [rng.dirichlet(np.ones(4), count)] * boundary + [-rng.uniform(20, 40, (count, 1))] * oh
    K = np.hstack(parts)
    x0 = np.array([1.0] * ELEMENTS + [0.0] * 4 * boundary + [1.0] * oh)
    others = ELEMENTS + 4 * boundary - OF_INTEREST * (form == "npz")  # against which IMI weighs OH
    std = np.array([0.5] * ELEMENTS + [10.0] * 4 * boundary + [0.1 / others**0.5] * oh)
    background = 1850 + rng.normal(0, 3, count)
    simulated = background + parts[0].sum(axis=1)
    retrievals = rng.integers(1, 30, count)
    variances = 15**2 * (15**2 * (0.45 / retrievals + 0.55) + 4.5**2) / (15**2 + 4.5**2)
    observed = simulated + K @ (0.7 * std * rng.normal(size=len(x0))) + rng.normal(0, np.sqrt(variances))
    table = np.column_stack([observed, simulated, lon, lat, retrievals])
    if form == "npz":
        save(folder / "inversion/full_jacobian_K.npz", K=K / 1e9)
        save(folder / "inversion/obs_satellite.npz", obs_satellite=observed[None])
        save(folder / "inversion/gc_bkgd.npz", gc_bkgd=background[None])
        save(folder / "inversion/so_super.npz", **{"so_15.0": variances})
    else:
        for day, rows in enumerate(np.array_split(np.arange(count), 3), 1):
            path = folder / ORBITS / f"{orbit_name(day)}_GCtoSatellite.pkl"
            write_orbit(path, table[rows], K[rows] / 1e9, protocol=(2, 4, 5)[day - 1])
    return SimpleNamespace(K=K, x0=x0, std=std, table=table, variances=variances, cells=cells, flux=flux, soil=soil)


def solution(run, rows=slice(None), B=None):
    """The mean and the covariance of a Gaussian posterior, from the mismatch to the prior's simulation."""
    K, weights, mismatch = run.K[rows], 1 / run.variances[rows], (run.table[:, 0] - run.table[:, 1])[rows]
    cov = np.linalg.inv(K.T * weights @ K + np.linalg.inv(np.diag(run.std**2) if B is None else B))
    return run.x0 + cov @ K.T @ (weights * mismatch), cov


def posterior_mean(run, rows=slice(None)):
    return solution(run, rows)[0]


def in_tg_per_year(flux):
    """Each cell's emissions, from kg/m2/s."""
    areas = 6371e3**2 * np.radians(0.3125) * np.diff(np.sin(np.radians([LAT - 0.125, LAT + 0.125])), axis=0).T
    return flux * areas / 16.0425e-3 * TG_PER_YEAR


if __name__ == "__main__":
    write_imi(sys.argv[1])
