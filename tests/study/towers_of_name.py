"""Three towers with hourly footprints in NAME's form, and the dense H and the posterior that they should give."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

import fipsdask as fd
from tests.towers import gridded

LAT, LON = 50 + 0.25 * np.arange(7), 0.4 * np.arange(8)
TIMES = pd.date_range("2024-07-01", periods=48, freq="h")
SITES = {"AAA": (50.3, 0.5, 10), "BBB": (51.0, 1.5, 100), "CCC": (51.45, 2.7, 50)}
SECTORS = ("farms", "wells")
SIDES = {"n": "lon", "e": "lat", "s": "lon", "w": "lat"}
QUARTERS = np.eye(4)[(2 * (np.arange(7)[:, None] // 4) + np.arange(8) // 4)]  # lat x lon x element


@dataclass
class Towers:
    folder: object

    def __post_init__(self):
        rng = np.random.default_rng(1)
        table = pd.MultiIndex.from_product([list(SITES), TIMES], names=["site", "time"]).to_frame(index=False)
        count = len(table)
        self.feet = rng.random((count, len(LAT), len(LON))) ** 8  # in (mol/mol) / (mol/m2/s)
        self.flux = {name: rng.uniform(1e-9, 5e-9, (len(LAT), len(LON))) for name in SECTORS}
        self.shares = rng.dirichlet(np.ones(4), count)  # of the particles, by edge
        self.edges = np.array([1900.0, 1910, 1880, 1920])
        self.table = table.assign(
            value=1900 + 1.2 * self.H().sum(axis=1) + rng.normal(0, 3, count),
            std=rng.uniform(1, 3, count),
            PBLH=rng.uniform(20, 900, count),
            direction=rng.uniform(0, 360, count),
            celsius=rng.uniform(5, 25, count),
            gust=rng.uniform(0, 10, count),
        )
        self.table.loc[[3, 60], "PBLH"] = self.table.loc[[5, 70, 71], "gust"] = np.nan
        for site in SITES:
            self.footprints(site).to_netcdf(self.folder / f"{site}_feet.nc")
        for name, flux in self.flux.items():
            gridded("flux", flux, "mol/m2/s", None, LAT, LON).to_netcdf(self.folder / f"{name}.nc")
        self.boundary(self.edges, "ppb").to_netcdf(self.folder / "edges.nc")
        self.observations().rename(columns={"gust": "Gust (m/s)"}).to_csv(self.folder / "obs.csv", index=False)

    def footprints(self, site):
        own, (lat, lon, height) = self.table[self.table["site"] == site], SITES[site]
        data = gridded("fp", self.feet[own.index], "(mol/mol)/(mol/m2/s)", TIMES, LAT, LON).assign_coords(
            height=[500.0]
        )
        for name, column, unit in (
            ("atmosphere_boundary_layer_thickness" if site == "BBB" else "PBLH", "PBLH", "m"),
            ("wind_direction", "direction", "degrees"),
            ("temperature", "celsius", "C"),
        ):
            data[name] = "time", own[column].to_numpy(), {"units": unit}
        data["release_lat"], data["release_lon"] = (("time", np.full(len(TIMES), at)) for at in (lat, lon))
        for shares, (side, along) in zip(self.shares[own.index].T, SIDES.items(), strict=True):
            size = data.sizes[along]
            data[f"particle_locations_{side}"] = ("time", "height", along), np.tile(shares[:, None, None] / size, size)
        return data.assign_attrs(site=site, inlet_height=f"{height}m", time_period="1 hour")

    @staticmethod
    def boundary(values, unit):
        data = xr.Dataset(coords={"time": pd.date_range("2024-07", periods=2, freq="MS"), "lat": LAT, "lon": LON})
        for value, (side, along) in zip(values, SIDES.items(), strict=True):
            data[f"vmr_{side}"] = ("time", "height", along), np.full((2, 1, data.sizes[along]), value), {"units": unit}
        return data.assign_coords(height=[500.0])

    def observations(self, rows=slice(None)):
        table = self.table.loc[rows, ["site", "time", "value", "std", "gust"]]
        return table.assign(time=table["time"] + pd.Timedelta("30min"))

    def H(self, ratios=(1, 1)):
        """Return ppb for a unit of each sector's factor in each quarter of the grid."""
        fluxes = [ratio * flux for ratio, flux in zip(ratios, self.flux.values(), strict=True)]
        return 1e9 * np.hstack([np.tensordot(self.feet * flux, QUARTERS, 2) for flux in fluxes])

    def keys(self, observations=None, sector=None, **keys):
        return {
            "species": "ch4",
            "footprints": {"files": "*_feet.nc"},
            "observations": {"files": "obs.csv", "units": "ppb"} | (observations or {}),
            "sectors": {name: {"files": f"{name}.nc", "coarsen": 4, "std": "50%"} | (sector or {}) for name in SECTORS},
            "background": {"value": "1900 ppb"},
            "errors": {"std": "4 ppb"},
            "totals": {"all": {}},
        } | keys

    def study(self, *more, **keys):
        return fd.Study(self.keys(*more, **keys), self.folder)

    def rows_of(self, space):
        """Return the positions in `table` of some observations' labels."""
        labels = pd.MultiIndex.from_frame(self.table[["site", "time"]])
        return labels.get_indexer(space.index.droplevel("block"))


def textbook(H, residuals, variances, prior_variances=0.25):
    """Return the change of the mean, and the covariance."""
    precision = np.diag(1 / np.broadcast_to(prior_variances, H.shape[1])) + H.T @ (H / variances[:, None])
    covariance = np.linalg.inv(precision)
    return covariance @ H.T @ (residuals / variances), covariance
