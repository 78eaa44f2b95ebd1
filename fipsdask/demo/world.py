"""Invented methane emissions of the British Isles and their neighbours, and what invented towers measure of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fipsdask.demo import land
from fipsdask.demo.transport import PERIOD_HOURS, RELEASES, TIMES, Footprints, Weather, smooth_noise
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.report.outlines import KM_PER_DEGREE

DESCRIPTION = """\
Eight towers measure methane for four weeks in Britain, Ireland and the Netherlands. The coasts and borders are real,
but the towers, the weather and the emissions are invented, so the numbers say nothing about these countries.
The inventory has too little from farms and too much from waste. The tables show the truth beside the estimates.
"""

TOWERS = {
    "ALD": (53.3, -8.9),
    "BRK": (52.7, -6.6),
    "CRN": (56.3, -3.1),
    "DUN": (54.1, -1.2),
    "ELM": (51.9, -2.0),
    "FEN": (52.4, 1.0),
    "GLN": (51.2, 0.5),
    "HOL": (52.3, 5.9),
}
PLANNED = {"IVY": (50.9, 5.1), "JUN": (54.6, -6.1)}  # these have footprints, and no observations
INLET = 100  # m

# Latitude, longitude, radius in km, and peak flux in nmol/m²/s.
PASTURES = [(52.5, -8.2, 90, 22), (54.5, -6.8, 50, 16), (52.9, -2.7, 70, 16), (50.9, -3.5, 60, 16), (52.0, 5.6, 80, 26)]
CITIES = [
    (51.5, -0.1, 35, 70),
    (52.5, -1.9, 25, 40),
    (53.5, -2.0, 35, 40),
    (55.9, -3.9, 25, 35),
    (53.3, -6.4, 22, 40),
    (52.1, 4.6, 30, 45),
    (51.0, 4.3, 30, 45),
    (51.4, 7.0, 30, 50),
]
TRUE_FACTORS = {"farms": 1.25, "waste": 0.8}  # on the inventory, around which the truth varies from place to place

HEIGHTS = np.array([500.0, 1500.0, 2500.0])  # of the boundary, in m
PROFILE = np.array([0.6, 0.3, 0.1])  # the share of the air that comes in at each

# The errors that the run file states, in ppb and as shares.
INSTRUMENT_STD, MODEL_STD, RELATIVE_STD, ERROR_HOURS, BOUNDARY_STD = 1.0, 4.0, 0.1, 6, 0.002
SHALLOW, SHALLOW_EXCESS = 600, 0.5  # under a boundary layer of fewer metres, towers see that much more than the model
CALIBRATIONS = 6  # periods without a value, at each tower


@dataclass(frozen=True)
class World:
    countries: Ints  # on the fine grid
    inventory: dict[str, Floats]  # each sector's map, in nmol/m²/s
    truth: dict[str, Floats]
    boundary: dict[str, Floats]  # each edge's height x place, in ppb
    depth: Floats  # of the boundary layer at TIMES, in m
    footprints: dict[str, Footprints]
    observations: dict[str, pd.DataFrame]


def simulate(seed: int = 1) -> World:
    rng = np.random.default_rng(seed)
    countries, weather, boundary = land.country_map(), Weather.invent(rng), _boundary()
    on_land = (countries > 0).reshape(land.SHAPE[0], land.FINER, -1, land.FINER).mean(axis=(1, 3))
    inventory = {"farms": on_land * (4 + _patches(PASTURES)), "waste": on_land * (1 + _patches(CITIES))}
    unforeseen = {name: np.exp(0.2 * smooth_noise(land.SHAPE, (4, 4), rng)) for name in inventory}
    truth = {name: TRUE_FACTORS[name] * unforeseen[name] * flux for name, flux in inventory.items()}
    inflow = {edge: rng.normal(1, BOUNDARY_STD) * (PROFILE @ values) for edge, values in boundary.items()}
    footprints = {site: Footprints.follow(*place, weather, rng) for site, place in (TOWERS | PLANNED).items()}
    depth, observations = weather.depth[RELEASES], {}
    for site in TOWERS:
        own = footprints[site]
        baseline = sum(own.exits[edge] @ inflow[edge] for edge in inflow)
        expected, rise = (np.tensordot(own.values, flux["farms"] + flux["waste"]) for flux in (inventory, truth))
        values = baseline + rise * (1 + SHALLOW_EXCESS * (depth < SHALLOW)) + _errors(expected, rng)
        values[rng.choice(len(TIMES), CALIBRATIONS, replace=False)] = np.nan
        observations[site] = pd.DataFrame({"site": site, "time": TIMES, "ch4": values.round(2), "std": INSTRUMENT_STD})
    return World(countries, inventory, truth, boundary, depth, footprints, observations)


def _patches(sources: list[tuple[float, float, int, int]]) -> Floats:
    """Return a map with a Gaussian patch for each source."""
    (lats, lons), total = land.centres(), np.zeros(land.SHAPE)
    for lat, lon, radius, peak in sources:
        km = np.hypot(KM_PER_DEGREE * (lats[:, None] - lat), land.km_per_degree_east(lat) * (lons - lon))
        total += peak * np.exp(-0.5 * (km / radius) ** 2)
    return total


def _boundary() -> dict[str, Floats]:
    """Methane rises towards the north and the continent, and falls with height."""
    lats, lons = land.centres()
    field = 1975 + 2.5 * (lats[:, None] - 55) + 0.8 * lons - 0.004 * HEIGHTS[:, None, None]
    return {"n": field[:, -1], "e": field[:, :, -1], "s": field[:, 0], "w": field[:, :, 0]}


def _errors(enhancement: Floats, rng: np.random.Generator) -> Floats:
    """Return the instrument's noise plus an error of transport, which grows with the signal and lasts for hours."""
    hours = PERIOD_HOURS * np.arange(len(TIMES))
    correlation = np.exp(-np.abs(hours[:, None] - hours) / ERROR_HOURS)
    lasting = np.linalg.cholesky(correlation) @ rng.standard_normal(len(hours))
    return np.hypot(MODEL_STD, RELATIVE_STD * enhancement) * lasting + rng.normal(0, INSTRUMENT_STD, len(hours))
