"""The demo's grid, and a map of its countries that is filled in from real coasts and borders."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.report.outlines import KM_PER_DEGREE, outlines

SOUTH, NORTH, WEST, EAST = 49.0, 61.0, -11.0, 7.4
SHAPE = 48, 46  # cells of 0.25° by 0.4°
FINER = 6  # cells of the mask along one cell of the grid

# The outlines have no names, so each country is known by a place in every part of it that a border cuts off.
COUNTRIES = {
    "United Kingdom": [(51.5, -0.1), (54.6, -6.2)],
    "Ireland": [(53.3, -7.0), (54.9, -8.0)],
    "Netherlands": [(52.1, 5.1), (51.3, 3.9), (50.9, 5.9)],
    "Belgium": [(50.8, 4.4)],
    "Luxembourg": [(49.7, 6.1)],
    "France": [(49.4, 2.0), (49.3, -1.3)],
    "Germany": [(50.9, 7.0), (53.4, 7.3), (52.6, 7.3)],
    "Norway": [(59.0, 6.8), (60.5, 7.0)],
    "Isle of Man": [(54.2, -4.5)],
    "Jersey": [(49.21, -2.13)],
    "Guernsey": [(49.45, -2.58)],
}
# The Irish border ends in two loughs that are too narrow to be drawn. These lines, by longitude and latitude, go on.
LOUGHS = np.array([[(-7.25, 55.07), (-6.85, 55.28)], [(-6.27, 54.1), (-5.95, 53.97)]])


def centres(finer: int = 1) -> tuple[Floats, Floats]:
    """Return the latitudes and the longitudes of the grid's cells, or of cells that many times finer."""
    lat, lon = ((np.arange(finer * count) + 0.5) / (finer * count) for count in SHAPE)
    return SOUTH + (NORTH - SOUTH) * lat, WEST + (EAST - WEST) * lon


def position(lat: Floats | float, lon: Floats | float) -> tuple[Floats, Floats]:
    """Return how many cells north and east of the grid's corner a place lies."""
    north, east = np.subtract(lat, SOUTH), np.subtract(lon, WEST)
    return north * SHAPE[0] / (NORTH - SOUTH), east * SHAPE[1] / (EAST - WEST)


def km_per_degree_east(lat: Floats | float) -> Floats:
    return np.asarray(KM_PER_DEGREE * np.cos(np.radians(lat)))


def country_map() -> Ints:
    """Return the number of each fine cell's country, counted from 1, with 0 for the sea."""
    is_land, is_border = _drawn()
    parts, _ = ndimage.label(is_land & ~is_border)
    known = np.zeros(parts.shape, np.int64)
    for number, places in enumerate(COUNTRIES.values(), 1):
        for place in places:
            cell = tuple(int(FINER * along) for along in position(*place))
            known[parts == parts[cell] if parts[cell] else cell] = number
    # Islands, and the cells under a border, go to the nearest country.
    nearest = ndimage.distance_transform_edt(known == 0, return_distances=False, return_indices=True)
    return is_land * known[tuple(nearest)]


def _drawn() -> tuple[np.ndarray, np.ndarray]:
    """Return the fine cells of land, and those under a border. Borders are wide, to reach the coast without a gap."""
    land, borders = (Image.new("1", (FINER * SHAPE[1], FINER * SHAPE[0])) for _ in range(2))
    for ring in outlines("coasts", SOUTH, NORTH, WEST, EAST, lakes=False):
        ImageDraw.Draw(land).polygon(_pixels(ring), fill=1)
    for line in [*outlines("borders", SOUTH, NORTH, WEST, EAST), *LOUGHS]:
        ImageDraw.Draw(borders).line(_pixels(line), fill=1)
    return np.array(land), ndimage.binary_dilation(np.array(borders), np.ones((3, 3)))


def _pixels(line: Floats) -> list[tuple[float, float]]:
    rows, columns = position(line[:, 1], line[:, 0])
    return list(zip(FINER * columns, FINER * rows, strict=True))
