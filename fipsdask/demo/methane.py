"""An invented country whose towers measure methane, with fluxes in nmol/m²/s and mole fractions in ppb."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage, sparse

import fipsdask as fd
from fipsdask.linalg.arrays import Floats

DESCRIPTION = """\
Ten towers measure methane for six weeks over an invented country. Its inventory, the prior, has too little from
the cities and too much from the wetlands. The tables show how near the inversion comes to the truth, in Tg a year.
"""

STEP, KM_PER_DEGREE = 0.3, 111.2
LATS, LONS = (np.round(start + STEP * np.arange(count), 2) for start, count in ((48.15, 20), (6.15, 28)))
WEEKS = pd.date_range("2024-06-03", periods=6, freq="7D")
HOURS = 24 * 7 * len(WEEKS)
AFTERNOON = range(12, 18)  # when the boundary layer is well mixed
TOWERS = {
    "ALD": (49.0, 7.9),
    "BRK": (49.3, 10.6),
    "CRN": (48.9, 13.2),
    "DUN": (50.6, 8.8),
    "ELM": (50.9, 11.5),
    "FEN": (50.5, 13.9),
    "GLN": (52.1, 7.6),
    "HOL": (52.4, 10.2),
    "IVY": (53.2, 12.0),
    "JUN": (52.7, 13.9),
}
# Latitude, longitude, radius in km and peak flux.
CITIES = [(51.5, 7.2, 35, 70), (49.6, 8.9, 25, 55), (48.7, 11.7, 25, 45), (50.1, 12.6, 20, 40)]
WETLANDS = [(53.0, 12.6, 75, 35), (53.2, 8.6, 45, 20)]
FARMLAND = 6.0
BACKGROUND = 1950.0

PARTICLES, HOURS_BACK = 30, 30
PPB_PER_HOUR = 0.09  # that a unit flux adds to a boundary layer 1 km deep
INSTRUMENT_STD, TRANSPORT_STD, TRANSPORT_HOURS, OFFSET_STD = 2.0, 4.0, 3, 3.0


@dataclass(frozen=True)
class World:
    problem: fd.Problem
    truth: fd.Vector
    cells: pd.DataFrame  # the region and area of each


def simulate(seed: int = 1) -> World:
    rng = np.random.default_rng(seed)
    grid = pd.MultiIndex.from_product([WEEKS, LATS, LONS], names=["time", "lat", "lon"])
    state = fd.Space({"flux": grid, "offset": pd.Index(list(TOWERS), name="site")})
    hours = np.array([hour for hour in range(48, HOURS) if hour % 24 in AFTERNOON])
    times = WEEKS[0] + pd.to_timedelta(hours, "h")
    receptors = fd.Space({"ch4": pd.MultiIndex.from_product([list(TOWERS), times], names=["site", "time"])})

    inventory, flux = _fluxes(rng)
    truth = np.concatenate([flux, rng.normal(0, OFFSET_STD, len(TOWERS))])
    own_site = sparse.kron(sparse.eye_array(len(TOWERS)), np.ones((len(hours), 1)))
    forward = sparse.hstack([_footprints(hours, rng), own_site], format="csr")
    measured = BACKGROUND + forward @ truth + _errors(receptors.size, rng)
    measured[rng.choice(receptors.size, 24, replace=False)] = np.nan  # instruments being calibrated

    in_space = fd.Exponential(["lat", "lon"], 100, metric="great_circle")
    transport = fd.Exponential("time", f"{TRANSPORT_HOURS}h", within=["site", pd.Grouper(level="time", freq="D")])
    problem = fd.Problem(
        prior=fd.Vector(np.concatenate([inventory, np.zeros(len(TOWERS))]), state),
        prior_cov={
            "flux": fd.Kronecker(fd.Exponential("time", "30D"), in_space).with_std(0.5 * inventory),
            "offset": fd.Independent().with_std(OFFSET_STD),
        },
        obs=fd.Vector(measured, receptors),
        obs_cov=transport.with_std(TRANSPORT_STD) + fd.Independent().with_std(INSTRUMENT_STD),
        forward=fd.Operator(forward, receptors, state),
        offset=BACKGROUND,
    )
    return World(problem, fd.Vector(truth, state), _cells())


def _km_per_degree_east(lat: Floats | float) -> Floats | float:
    return KM_PER_DEGREE * np.cos(np.radians(lat))


def _patches(sources: list[tuple[float, float, int, int]]) -> Floats:
    """Return a map with a Gaussian patch for each source."""
    total = np.zeros((len(LATS), len(LONS)))
    for lat, lon, radius, peak in sources:
        km = np.hypot(KM_PER_DEGREE * (LATS[:, None] - lat), _km_per_degree_east(lat) * (LONS - lon))
        total += peak * np.exp(-0.5 * (km / radius) ** 2)
    return total


def _smooth_noise(shape: tuple[int, ...], widths: tuple[float, ...], rng: np.random.Generator) -> Floats:
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), widths)
    return noise / noise.std()


def _fluxes(rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return the inventory and the true flux. Wetlands emit more as the summer warms them."""
    cities, wetlands = _patches(CITIES), np.linspace(0.8, 1.2, len(WEEKS))[:, None, None] * _patches(WETLANDS)
    inventory = FARMLAND + cities + wetlands
    unforeseen = np.exp(0.2 * _smooth_noise(inventory.shape, (2, 2, 3), rng))
    return inventory.ravel(), ((FARMLAND + 1.7 * cities + 0.5 * wetlands) * unforeseen).ravel()


def _footprints(hours: np.ndarray, rng: np.random.Generator) -> sparse.csr_array:
    """Follow particles back along a veering westerly wind, and count the hours that they spend over each cell."""
    wind = np.array([[0.0], [9.0]]) + 13 * _smooth_noise((2, HOURS), (0, 14), rng)  # north and east, in km/h
    before = hours[:, None, None] - np.arange(HOURS_BACK)  # receptor x particle x step
    shape, towers = (len(WEEKS), len(LATS), len(LONS)), []
    for lat, lon in TOWERS.values():
        eddies = rng.normal(0, 9, (2, len(hours), PARTICLES, HOURS_BACK))
        north, east = np.cumsum(eddies - wind[:, before], axis=-1)
        row = np.rint((lat + north / KM_PER_DEGREE - LATS[0]) / STEP).astype(int)
        column = np.rint((lon + east / _km_per_degree_east(lat) - LONS[0]) / STEP).astype(int)
        inside = (row >= 0) & (row < len(LATS)) & (column >= 0) & (column < len(LONS))
        cell = np.ravel_multi_index((before // (24 * 7), row, column), shape, mode="clip")[inside]
        entries = np.full(len(cell), PPB_PER_HOUR / PARTICLES), (np.nonzero(inside)[0], cell)
        towers.append(sparse.csr_array(entries, (len(hours), np.prod(shape))))
    return sparse.vstack(towers)


def _errors(count: int, rng: np.random.Generator) -> Floats:
    """Return instrument noise plus a transport error that persists through each site's afternoon."""
    correlation = np.exp(-np.abs(np.subtract.outer(AFTERNOON, AFTERNOON)) / TRANSPORT_HOURS)
    days = rng.standard_normal((count // len(AFTERNOON), len(AFTERNOON))) @ np.linalg.cholesky(correlation).T
    return TRANSPORT_STD * days.ravel() + rng.normal(0, INSTRUMENT_STD, count)


def _cells() -> pd.DataFrame:
    index = pd.MultiIndex.from_product([LATS, LONS], names=["lat", "lon"])
    lat = index.get_level_values("lat").to_numpy()
    is_city, is_wetland = (_patches(sources).ravel() > FARMLAND for sources in (CITIES, WETLANDS))
    region = np.select([is_city, is_wetland, lat > LATS.mean()], ["Cities", "Wetlands", "North farms"], "South farms")
    return pd.DataFrame(
        {"region": region, "area_km2": np.round(STEP**2 * KM_PER_DEGREE * _km_per_degree_east(lat))}, index
    )
