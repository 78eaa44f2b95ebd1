"""A small particle model, which gives the demo's towers their footprints."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from fipsdask.demo.land import SHAPE, km_per_degree_east, position
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.report.outlines import KM_PER_DEGREE

PERIOD_HOURS, PARTICLES, HOURS_BACK = 2, 30, 60
TIMES = pd.date_range("2024-06-03", "2024-07-01", freq=f"{PERIOD_HOURS}h", inclusive="left")
RELEASES = HOURS_BACK + PERIOD_HOURS * np.arange(len(TIMES))  # in hours since the weather began
MEAN_WIND, WIND_STD, EDDY_STD = (3.0, 13.0), 17.0, 20.0  # in km/h, towards the north and the east
AIR = 41.0  # mol/m³
SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Weather:
    """The same everywhere, hour by hour."""

    wind: Floats  # (north, east) x hour, in km/h
    depth: Floats  # of the boundary layer, in m

    @classmethod
    def invent(cls, rng: np.random.Generator) -> Weather:
        hours = np.arange(RELEASES[-1] + 1)
        wind = np.array(MEAN_WIND)[:, None] + WIND_STD * smooth_noise((2, len(hours)), (0, 14), rng)
        sun = np.cos(2 * np.pi * (hours - HOURS_BACK - 14) / 24).clip(0)
        return cls(wind, (450 + 700 * sun) * np.exp(0.35 * smooth_noise(hours.shape, (10,), rng)))


@dataclass(frozen=True)
class Footprints:
    """Those of one tower, at all TIMES."""

    values: Floats  # time x lat x lon, in (mol/mol)/(mol/m²/s)
    exits: dict[str, Floats]  # for each edge, the share of the air that came in at each time x place

    @classmethod
    def follow(cls, lat: float, lon: float, weather: Weather, rng: np.random.Generator) -> Footprints:
        """Follow particles back along the wind, and count the hours that they spend over each cell."""
        hours = RELEASES[:, None, None] - np.arange(HOURS_BACK)  # time x particle x step
        moves = rng.normal(0, EDDY_STD, (2, len(TIMES), PARTICLES, HOURS_BACK)) - weather.wind[:, hours]
        north, east = np.cumsum(moves, axis=-1) - moves / 2
        place = position(lat + north / KM_PER_DEGREE, lon + east / km_per_degree_east(lat))
        row, column = np.floor(place).astype(int)
        is_within = (row >= 0) & (row < SHAPE[0]) & (column >= 0) & (column < SHAPE[1])
        has_stayed = np.logical_and.accumulate(is_within, axis=-1)
        time = np.arange(len(TIMES))[:, None, None]
        cell = np.ravel_multi_index((time, row, column), (len(TIMES), *SHAPE), mode="clip")
        rise = has_stayed * SECONDS_PER_HOUR / (AIR * weather.depth[hours] * PARTICLES)
        values = np.bincount(cell.ravel(), rise.ravel(), len(TIMES) * SHAPE[0] * SHAPE[1])
        last = has_stayed.sum(axis=-1, keepdims=True) - 1
        ends = (np.take_along_axis(own, last, axis=-1)[..., 0] for own in (row, column))
        return cls(values.reshape(-1, *SHAPE), _exits(*ends))


def _exits(row: Ints, column: Ints) -> dict[str, Floats]:
    """Count each particle to the edge nearest its last cell in the grid. The arguments are time x particle."""
    nearest = np.argmin([SHAPE[0] - 1 - row, SHAPE[1] - 1 - column, row, column], axis=0)
    shares = {}
    for number, edge in enumerate("nesw"):
        along, size = (column, SHAPE[1]) if edge in "ns" else (row, SHAPE[0])
        is_here = (nearest == number)[..., None] & (along[..., None] == np.arange(size))
        shares[edge] = is_here.mean(axis=1)
    return shares


def smooth_noise(shape: tuple[int, ...], widths: tuple[float, ...], rng: np.random.Generator) -> Floats:
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), widths)
    return noise / noise.std()
