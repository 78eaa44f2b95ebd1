"""The four sides of a NAME or FLEXPART domain: where the particles of a footprint leave it, and at what age."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.labels import LATITUDES, LONGITUDES
from fipsdask.readers import netcdf

EDGES = ("n", "e", "s", "w")
SPARE_PLACES = 2  # that boundary values may have beyond the footprints', such as a rim of one cell


@dataclass(frozen=True)
class Edge:
    """Values along one side of the domain."""

    values: Floats  # time x height x place, each ascending
    heights: Floats
    places: Floats


def exits(path: Path, which: slice, lifetime: float) -> tuple[np.ndarray, Floats, list[Edge]]:
    """Return some receptors' times, the sum of their shares of particles, and the share at each place of each edge.

    With a `lifetime` in hours, and not NaN, the edges' shares are of what survives the journey.
    """
    with netcdf.opened(path) as file:
        along = netcdf.along_time(file, netcdf.variable(file, ["particle_locations_n"]))
        times = netcdf.instants(file.variables[along])[which]
        sides = [edge(file, f"particle_locations_{side}", which) for side in EDGES]
        sides = [replace(side, values=np.where(side.values > 0, side.values, 0)) for side in sides]
        exited = np.sum([side.values.sum(axis=(1, 2), dtype=np.float64) for side in sides], axis=0)
        if not np.isnan(lifetime):
            sides = [_surviving(file, name, side, which, lifetime) for name, side in zip(EDGES, sides, strict=True)]
    return times, exited, sides


def _surviving(file: Any, side: str, shares: Edge, which: slice, lifetime: float) -> Edge:
    if (name := f"mean_age_particles_{side}") not in file.variables:
        raise InputError(
            f"The gas has a lifetime of {lifetime:g} hours, but without {name!r} its loss since the boundary is "
            "unknown. Give footprints that have the particles' ages, or a background as it arrives at the site."
        )
    stated = netcdf.attribute(file.variables[name], "units") or "hrs"
    ages = edge(file, name, which).values * (1.0 if stated in ("hr", "hrs") else units.factor(stated, "h", repr(name)))
    left = np.exp(-np.where(ages >= 0, ages, np.nan) / lifetime)
    return replace(shares, values=np.where(shares.values == 0, 0.0, shares.values * left))


def edge(file: Any, name: str, which: slice) -> Edge:
    source = netcdf.variable(file, [name])
    along = netcdf.time_dimension(file, source.dimensions)
    sides = [each for each in source.dimensions if each.lower().endswith(LATITUDES + LONGITUDES)]
    if len(sides) != 1 or "height" not in source.dimensions:
        raise InputError(f"{name!r} has the dimensions {source.dimensions}, not a height and a latitude or longitude.")
    found = netcdf.values(source, [*filter(None, [along]), "height", sides[0]], {along: which} if along else {})
    heights, places = (netcdf.values(netcdf.variable(file, [each])) for each in ("height", sides[0]))
    heights = heights * (units.ratio(netcdf.attribute(file.variables["height"], "units") or "m", "m") or 1.0)
    places = (places + 180) % 360 - 180
    up, across = np.argsort(heights), np.argsort(places)
    return Edge(found.reshape(-1, len(up), len(across))[:, up][:, :, across], heights[up], places[across])


def onto(given: Edge, wanted: Edge) -> Floats:
    """Return an edge's values at the heights and places of another."""
    picks = []
    for name in ("heights", "places"):
        own, theirs = getattr(given, name), getattr(wanted, name)
        tolerance = 0.01 * np.diff(own).min(initial=1.0)
        picks.append(pd.Index(own).get_indexer(theirs, "nearest", tolerance=tolerance))
        if (picks[-1] < 0).any():
            raise InputError(f"It lacks the footprints' {name} {theirs[picks[-1] < 0][:3]}. Put it on their edges.")
    if len(given.places) - 1 - np.ptp(picks[1]) > SPARE_PLACES:
        raise InputError(
            f"Its edges run from {given.places[0]:g}° to {given.places[-1]:g}°, and the footprints' from "
            f"{wanted.places[0]:g}° to {wanted.places[-1]:g}°, so it is for a larger domain. Put it on their edges."
        )
    return given.values[:, picks[0]][:, :, picks[1]]
