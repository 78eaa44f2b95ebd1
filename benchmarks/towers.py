"""The files of a year of a national network of towers, and their inversion as a capable user would script it."""

import base64
import io
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy import linalg, sparse

from benchmarks.harness import Setting
from fipsdask.linalg.arrays import cut

SITES = ["AAA", "BBB", "CCC", "DDD", "EEE"]
EDGES = pd.date_range("2023", "2024", freq="MS")
COARSEN, COUNTRIES, HOURS = 8, 6, 3
BACKGROUND, PRIOR_STD, MODEL_STD, OBS_STD = 1900.0, 0.5, 10.0, 2.0
TG_PER_YEAR = 16.0425e-12 * 31556925.9747  # for 1 mol/s of methane


@dataclass(frozen=True)
class Network:
    """The files: compressed footprints in NAME's layout, one for each tower and month, that are a fifth non-zero."""

    folder: Path
    shape: tuple[int, int]
    seed: int

    @classmethod
    def written(cls, setting: Setting, pool: Executor) -> Network:
        rows, columns = (COARSEN * setting.vary(side) for side in (12, 16))
        network, rng = cls(setting.folder, (rows, columns), setting.seed), setting.rng()
        flux = rng.lognormal(-20, 1, network.shape)
        xr.DataArray(flux, network.grid, name="flux", attrs={"units": "mol/m2/s"}).to_netcdf(network.folder / "flux.nc")
        bands = np.broadcast_to(1 + np.arange(columns) * COUNTRIES // columns, network.shape)
        xr.DataArray(bands, network.grid, name="region").to_netcdf(network.folder / "countries.nc")
        for name in ("feet", "obs"):
            (network.folder / name).mkdir()
        signals = list(pool.map(network.write_month, product(range(len(SITES)), range(12))))
        times = pd.date_range(EDGES[0], EDGES[-1], freq=f"{HOURS}h", inclusive="left")
        for site, signal in zip(SITES, np.concatenate(signals).reshape(len(SITES), -1), strict=True):
            values = BACKGROUND + 1.2 * signal + rng.normal(0, MODEL_STD, len(times))
            table = pd.DataFrame({"site": site, "time": times, "value": values, "std": OBS_STD})
            table.to_csv(network.folder / f"obs/{site}.csv", index=False)
        return network

    @property
    def grid(self) -> dict[str, np.ndarray]:
        return {"lat": 38 + 0.25 * np.arange(self.shape[0]), "lon": -15 + 0.375 * np.arange(self.shape[1])}

    def path(self, site: int, month: int) -> Path:
        return self.folder / f"feet/{SITES[site]}-100magl_EUROPE_{EDGES[month]:%Y%m}.nc"

    def write_month(self, which: tuple[int, int]) -> np.ndarray:
        """Write plumes that fan out from a tower, and return their enhancements in ppb."""
        (site, month), rng = which, np.random.default_rng([self.seed, *which])
        times = pd.date_range(EDGES[month], EDGES[month + 1], freq=f"{HOURS}h", inclusive="left")
        north, east = (
            np.indices(self.shape) - np.multiply(self.shape, (0.3 + 0.1 * site, 0.7 - 0.1 * site))[:, None, None]
        )
        bearings = np.cumsum(rng.normal(0, 0.3, len(times))) + rng.uniform(0, 7)
        is_upwind = np.cos(np.arctan2(north, east)[..., None] - bearings) > 0.8
        values = is_upwind * rng.random(is_upwind.shape) * (0.1 / (1 + np.hypot(north, east)))[..., None]
        feet = xr.DataArray(values.astype(np.float32), self.grid | {"time": times})
        data = feet.assign_attrs(units="(mol/mol)/(mol/m2/s)").to_dataset(name="fp")
        data.attrs["time_period"] = f"{HOURS} hours"
        data.to_netcdf(self.path(*which), encoding={"fp": {"zlib": True, "complevel": 1}})
        return 1e9 * np.tensordot(xr.load_dataarray(self.folder / "flux.nc").to_numpy(), feet.to_numpy(), 2)


def by_hand(network: Network, pool: Executor) -> np.ndarray:
    """Read, solve, and write totals, fluxes, mole fractions and a page of figures. Return the totals and their stds.

    The pool reads the files and draws the figures, and BLAS has both cores.
    """
    (folder := network.folder / "by_hand").mkdir(exist_ok=True)
    flux, countries = (xr.load_dataarray(network.folder / name) for name in ("flux.nc", "countries.nc"))
    paths = [network.path(site, month) for month in range(12) for site in range(len(SITES))]
    read = list(pool.map(partial(_read, flux.to_numpy()), paths))
    obs = pd.concat(pd.read_csv(path, parse_dates=["time"]) for path in (network.folder / "obs").iterdir())
    obs = obs.set_index(["site", "time"]).loc[pd.concat(labels for labels, _ in read).set_index(["site", "time"]).index]
    months = [np.vstack([rows for _, rows in read[own]]) for own in cut(len(read), len(SITES))]
    H = sparse.block_diag(list(map(sparse.csr_array, months)), "csr")
    variances, prior = MODEL_STD**2 + obs["std"].to_numpy() ** 2, BACKGROUND + H.sum(axis=1)

    # As in a run, nothing here counts on the months being independent.
    white = sparse.diags_array(variances**-0.5) @ H
    precision = (white.T @ white).toarray() + np.eye(H.shape[1]) / PRIOR_STD**2
    covariance = linalg.inv(precision, assume_a="pos")
    change = covariance @ (H.T @ ((obs["value"].to_numpy() - prior) / variances))
    obs = obs.assign(prior=prior, posterior=prior + H @ change)

    lat = np.radians(flux["lat"].to_numpy())
    areas = 6371e3**2 * np.radians(0.375) * (np.sin(lat + np.radians(0.125)) - np.sin(lat - np.radians(0.125)))
    emitted = TG_PER_YEAR * areas[:, None] * flux.to_numpy()
    by_element = np.array([_coarse(emitted * (countries.to_numpy() == k + 1)) for k in range(COUNTRIES)])
    W = np.kron(np.diff(EDGES) / (EDGES[-1] - EDGES[0]), by_element)
    totals = pd.DataFrame(
        {"prior": W.sum(axis=1), "mean": W @ (1 + change), "std": np.diag(W @ covariance @ W.T) ** 0.5}
    )
    totals.to_csv(folder / "countries.csv")

    def on_grid(values: np.ndarray) -> xr.DataArray:
        coarse = values.reshape(12, -1, network.shape[1] // COARSEN)
        return xr.DataArray(coarse.repeat(COARSEN, 1).repeat(COARSEN, 2), {"time": EDGES[:-1]} | network.grid) * flux

    maps = {"prior": flux, "posterior": on_grid(1 + change), "std": on_grid(np.sqrt(np.diag(covariance)))}
    xr.Dataset(maps).to_netcdf(folder / "fluxes.nc")
    obs.reset_index().to_xarray().to_netcdf(folder / "mole_fractions.nc")
    drawings = [(_series, obs), (_maps, maps), (_residuals, obs), (_totals, totals)]
    images = [f'<img src="data:image/png;base64,{image}">' for image in pool.map(_image, drawings)]
    (folder / "report.html").write_text("".join([totals.to_html(), *images]))
    return totals[["mean", "std"]].to_numpy()


def _read(flux: np.ndarray, path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    with xr.open_dataset(path) as data:
        rows = 1e9 * _coarse(data["fp"].to_numpy() * flux[..., None]).T
        return pd.DataFrame({"site": path.name[:3], "time": data["time"]}), rows


def _coarse(values: np.ndarray) -> np.ndarray:
    """Sum the first two dimensions to the state's elements."""
    rows, columns, *rest = values.shape
    blocks = values.reshape(rows // COARSEN, COARSEN, columns // COARSEN, COARSEN, *rest)
    return blocks.sum(axis=(1, 3)).reshape(-1, *rest)


def _image(drawing: tuple[Callable[[Figure, Any], None], Any]) -> str:
    (draw, data), figure, file = drawing, Figure((10, 7)), io.BytesIO()
    draw(figure, data)
    figure.savefig(file, format="png", dpi=150)
    return base64.b64encode(file.getvalue()).decode()


def _series(figure: Figure, obs: pd.DataFrame) -> None:
    for axes, site in zip(figure.subplots(len(SITES)), SITES, strict=True):
        own = obs.loc[site]
        axes.plot(own["value"], "k.", own["prior"], "-", own["posterior"], "-", ms=2, linewidth=0.5)
        axes.set_title(site)


def _maps(figure: Figure, maps: dict[str, xr.DataArray]) -> None:
    mean, std = maps["posterior"].mean("time"), maps["std"].mean("time")
    for axes, own in zip(figure.subplots(2, 2).flat, (maps["prior"], mean, mean - maps["prior"], std), strict=True):
        figure.colorbar(axes.pcolormesh(own["lon"], own["lat"], own))


def _residuals(figure: Figure, obs: pd.DataFrame) -> None:
    left, right = figure.subplots(1, 2)
    left.plot(obs["value"], obs["posterior"], ".", ms=2)
    right.hist(obs["value"] - obs["posterior"], 50)


def _totals(figure: Figure, totals: pd.DataFrame) -> None:
    axes = figure.subplots()
    axes.errorbar(totals["mean"], totals.index, xerr=1.96 * totals["std"], fmt="o")
    axes.plot(totals["prior"], totals.index, "o")
