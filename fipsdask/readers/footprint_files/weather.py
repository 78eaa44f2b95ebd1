"""What a footprint file holds for each receptor beside the footprint, such as the boundary layer's height."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.names import match, suggestion
from fipsdask.readers import netcdf
from fipsdask.readers.fills import without_fills
from fipsdask.readers.footprint_files.pystilt import is_parquet
from fipsdask.readers.footprint_files.stilt import EMPTY

# ACRG's older names, and those of CF that newer files have. Either finds both.
SYNONYMS = (
    ("PBLH", "atmosphere_boundary_layer_thickness"),
    ("wind_direction", "wind_from_direction"),
    ("temperature", "air_temperature"),
    ("pressure", "air_pressure"),
)


def read_weather(path: Path, names: Iterable[str], count: int) -> dict[str, tuple[Floats, str | None]]:
    """Return each variable's value at each of a file's `count` receptors, and its units."""
    if path.name.endswith(EMPTY):
        return dict.fromkeys(names, (np.full(count, np.nan), None))
    if is_parquet(path):
        raise InputError(f'{path} holds no weather. For a column of the observations, add of = "observations".')
    found = {}
    with netcdf.opened(path) as file:
        clock = netcdf.time_dimension(file, list(file.dimensions))
        known = [
            name
            for name, own in file.variables.items()
            if np.dtype(own.dtype).kind in "fiu" and (own.size == 1 or (own.size == count and clock in own.dimensions))
        ]
        for name in names:
            spellings = [name, *next((own for own in SYNONYMS if match(name, own)), ())]
            if (own := next(filter(None, (match(spelling, known) for spelling in spellings)), None)) is None:
                raise InputError(
                    f"It has no variable {name!r} with a value for each receptor. {suggestion(name, known)} "
                    'For a column of the observations, add of = "observations".'
                )
            values = without_fills(netcdf.values(file.variables[own]).ravel().astype(np.float64))
            found[name] = np.broadcast_to(values, count), netcdf.attribute(file.variables[own], "units")
    return found
