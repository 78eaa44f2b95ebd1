"""Local influence: the share of a footprint that lies near its receptor, where a model resolves transport worst."""

from pathlib import Path

import numpy as np

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances.lattice import on_unit_sphere
from fipsdask.model.covariances.correlation import EARTH_RADIUS_KM
from fipsdask.readers.footprint_files.layers import Layers
from fipsdask.study.settings.choosing import Filter

NEAR_CELLS = 5  # along each side, as RHIME takes them
IN_CELLS = 0.0  # the radius that stands for those


def radius_of(test: Filter) -> float:
    if test.radius is None:
        return IN_CELLS
    if (radius := units.required(test.radius, "km", "radius")) <= 0:
        raise InputError(f"The 'radius' of a filter must be above zero, not {test.radius!r}.")
    return radius


def column_of(radius: float) -> str:
    return f"local {radius!r}"


def local_shares(layers: Layers, lat: Floats, lon: Floats, radius: float, path: Path) -> Floats:
    """Return each receptor's share: that of the cells with centres within `radius` km, and of its own cell."""
    grid, values = layers.grid, layers.values
    if not grid.is_spherical or np.isnan(lat).all():
        raise InputError(f"Local influence needs the receptor's place and a grid in degrees, and {path} lacks one.")
    receptors = np.repeat(layers.rows, np.diff(values.indptr))
    i, j = np.divmod(values.indices, len(grid.east))
    north = (grid.north[i] - lat[receptors]) / np.diff(grid.edges[0])[i]
    east = ((grid.east[j] - lon[receptors] + 180) % 360 - 180) / np.diff(grid.edges[1])[j]
    half = (NEAR_CELLS if radius == IN_CELLS else 1) / 2
    north, east = north.round(3), east.round(3)  # so that a receptor on an edge lies in one cell
    is_near = (north > -half) & (north <= half) & (east > -half) & (east <= half)
    if radius != IN_CELLS:
        chords = on_unit_sphere(grid.north[i], grid.east[j]) - on_unit_sphere(lat, lon)[receptors]
        is_near |= np.linalg.norm(chords, axis=1) <= 2 * np.sin(min(radius / EARTH_RADIUS_KM, np.pi) / 2)
    near, whole = (np.bincount(receptors, own, len(lat)) for own in (values.data * is_near, values.data))
    return np.where(np.isnan(lat + lon), np.nan, near / np.where(whole == 0, 1.0, whole))
