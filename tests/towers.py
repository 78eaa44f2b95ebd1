"""A small made-up campaign, written as users' files in any of their forms, and its answer by dense formulas."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

LAT, LON = 40.1 + 0.234 * np.arange(4), -1.1 + 0.352 * np.arange(6)
HOURS = pd.date_range("2024-01-30", "2024-02-03", freq="h", inclusive="left")
TIMES = pd.date_range("2024-01-31 02:00", periods=6, freq="9h")
SITES = {"Hill": (-0.5, 40.4, 10), "Town": (0.3, 40.6, 30)}
BACK = 5  # the hours that a footprint sees
NAMES = ["Sea", "<b>x</b>", "=1+1"]
EDGES = np.radians(np.append(LAT - 0.117, LAT[-1] + 0.117))
AREAS = 6371e3**2 * np.radians(0.352) * np.diff(np.sin(EDGES))[:, None] * np.ones(len(LON))
TG_PER_YEAR = 16.0425e-12 * 31556925.9747  # for 1 mol/s of methane

RUN = """
output = "result"
species = "ch4"
[[footprints]]
files = "feet/**/*.nc"
{footprints}
[[observations]]
files = "obs*.csv"
units = "ppb"
{observations}
[state]
{state}
[sectors.farms]
files = "farms*.nc"
{sector}
[background]
{background}
[errors]
{errors}
[totals.nations]
mask = "mask.nc"
{totals}
"""
DEFAULTS = dict.fromkeys(["footprints", "observations", "totals"], "") | {
    "state": 'step = "1 month"',
    "sector": 'std = "50%"',
    "background": 'value = "1.9 ppm"',
    "errors": 'std = "4 ppb"',
}


def as_it_is(data):
    return data


def turned(data):
    """The same, with dimensions reversed, latitude descending, longitude from 0 to 360, and float32 coordinates."""
    data = data.assign_coords(lon=data["lon"] % 360).sortby("lon").sortby("lat", ascending=False)
    data = data.transpose(*reversed(list(data.dims)))
    jitter = np.random.default_rng(len(data.dims)).uniform(-4e-6, 4e-6, 20)
    return data.assign_coords({k: (data[k] + jitter[: data.sizes[k]]).astype("f4") for k in ("lat", "lon")})


def gridded(name, values, units=None, times=None, lat=LAT, lon=LON):
    coordinates = ({} if times is None else {"time": times}) | {"lat": lat, "lon": lon}
    return xr.Dataset({name: (list(coordinates), values, {"units": units} if units else {})}, coordinates)


@dataclass
class Campaign:
    folder: Path
    form: object = as_it_is
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __post_init__(self):
        rng, shape = self.rng, (len(LAT), len(LON))
        self.receptors = pd.MultiIndex.from_product([list(SITES), TIMES], names=["site", "time"])
        self.feet = np.zeros((len(self.receptors), len(HOURS), *shape), np.float32)  # ppm per µmol m-2 s-1
        for k, (_, time) in enumerate(self.receptors):
            self.feet[k, self.seen(time)] = 0.1 * rng.random((BACK, *shape)) * (rng.random((BACK, *shape)) < 0.4)
        self.flux = np.repeat(rng.lognormal(-3, 0.5, (len(HOURS) // 6, *shape)), 6, axis=0)  # µmol m-2 s-1
        self.countries = np.arange(np.prod(shape)).reshape(shape) % 5 % 3
        self.signal = 1e3 * (self.feet * self.flux).sum(axis=(1, 2, 3))  # ppb
        self.values = 1900 + 1.3 * self.signal + rng.normal(0, 4, len(self.signal))

    @staticmethod
    def seen(time):
        return slice(HOURS.get_loc(time) - BACK, HOURS.get_loc(time))

    def save(self, data, name, **options):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.form(data).to_netcdf(path, **options)
        return path

    def footprint(self, k, name=None):
        site, time = self.receptors[k]
        data = gridded("foot", self.feet[k, self.seen(time)], "ppm (umol-1 m2 s)", HOURS[self.seen(time)])
        name = name or "feet/{:%Y%m%d%H%M}_{}_{}_{}_foot.nc".format(time, *SITES[site])
        return self.save(data, name, encoding={"foot": {"_FillValue": -1.0}})

    def observations(self, rows=slice(None), name="obs.csv"):
        """Two samples in each footprint's hour, 1 ppb to either side of its value."""
        table = self.receptors.to_frame(index=False).assign(value=self.values, std=2.0).iloc[rows]
        table[["lon", "lat", "height"]] = [SITES[site] for site in table["site"]]
        halves = [
            table.assign(value=table["value"] + d, time=table["time"] + pd.Timedelta(minutes=30 + 20 * d))
            for d in (-1, 1)
        ]
        pd.concat(halves).to_csv(self.folder / name, index=False)

    def write(self, rows=None):
        rows = range(len(self.receptors)) if rows is None else rows
        self.paths = [self.footprint(k) for k in rows]
        self.observations(list(rows))
        self.save(gridded("flux", 1e-6 * self.flux[::6], "mol/m2/s", HOURS[::6]), "farms.nc")
        wider = {"lat": 40.1 + 0.234 * np.arange(-1, 5), "lon": -1.1 + 0.352 * np.arange(-2, 7)}
        mask = gridded("country", np.pad(self.countries, [(1, 1), (2, 1)]).astype(float), **wider)
        self.save(mask.assign(name=("ncountries", NAMES)), "mask.nc")
        return self

    def run_file(self, more="", **keys):
        (path := self.folder / "run.toml").write_text(RUN.format(**DEFAULTS | keys) + more, "utf-8")
        return path

    def answer(self, pattern, std, rows=slice(None), hours=slice(26, 72)):
        """Return the countries' prior, posterior and posterior covariance in Tg/yr, and the change of the fluxes.

        The fluxes are the inventory plus `pattern`, hour x lat x lon x element, times elements of prior mean zero.
        """
        H = 1e3 * np.tensordot(self.feet.astype(float), pattern, 3)[rows]
        weight, prior = 1 / (4**2 + 2**2 + 1**2), np.diag(np.broadcast_to(std, H.shape[1]) ** -2.0)
        covariance = np.linalg.inv(weight * H.T @ H + prior)
        change = covariance @ H.T @ (self.values - 1900 - self.signal)[rows] * weight
        areas = np.array([1e-6 * TG_PER_YEAR * AREAS * (self.countries == k) for k in range(3)])
        before, W = (np.tensordot(areas, each[hours].mean(axis=0), 2) for each in (self.flux, pattern))
        return before, before + W @ change, W @ covariance @ W.T, pattern @ change


def elements(steps, regions):
    """Return 1 where an hour and a cell belong to an element: hour x lat x lon x element."""
    steps = pd.factorize(np.asarray(steps))[0]
    numbers = steps[:, None, None] * (regions.max() + 1) + regions
    return np.eye(numbers.max() + 1)[numbers]
