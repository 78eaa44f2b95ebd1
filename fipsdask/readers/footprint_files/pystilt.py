"""What PYSTILT adds to STILT's files: a receptor and settings in JSON, and sparse footprints in Parquet."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.durations import MINUTE
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers import netcdf
from fipsdask.readers.footprint_files.layers import Layers, Receptors, Spans
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.paths import on_disk

SUFFIX = ".parquet"
UNITS = "ppm m2 s umol-1"  # of every Parquet file, which does not state them
MOST_CELLS = 2**15  # along an axis, since a file numbers them in 16 bits
COLUMN_METRES = 1000  # a shallower release is a tower or an open path
HEIGHTS = ("height", "altitude", "bottom", "top")
WEIGHTS = {"pressure_weighting", "averaging_kernel"}
LOSSES = {"first_order_lifetime", "dry_deposition", "oxidation"}


@dataclass(frozen=True)
class Stated:
    receptors: Receptors
    settings: dict[str, Any]
    depth: float  # in metres, from the lowest point of the release to the highest

    @property
    def is_integrated(self) -> bool:
        return bool(self.settings.get("time_integrate"))

    @property
    def length(self) -> np.timedelta64:
        """How long each layer lasts."""
        return pd.Timedelta(self.settings.get("tres", "1h")).to_numpy()

    @property
    def lifetime(self) -> float:
        """That of the decay which was applied, in hours, or NaN."""
        return float(next((each["lifetime_hours"] for each in self.transforms if "lifetime_hours" in each), np.nan))

    @property
    def transforms(self) -> list[dict[str, Any]]:
        return list(self.settings.get("transforms") or [])

    @property
    def lacking_weights(self) -> list[str]:
        """The transforms that a retrieval's column needs, and that were not applied. A user's own may do both."""
        kinds = {each.get("kind") for each in self.transforms} - LOSSES
        is_known = kinds <= WEIGHTS and "transforms" in self.settings
        return sorted(WEIGHTS - kinds) if is_known and self.depth >= COLUMN_METRES else []

    def marked(self, layers: Layers) -> Layers:
        return replace(layers, lifetime=self.lifetime, lacking_weights=self.lacking_weights)


def is_parquet(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX)


def is_other_table(path: Path) -> bool:
    """Whether a file is one of those that PYSTILT keeps beside its footprints, such as a table of particles."""
    if not is_parquet(path):
        return False
    is_particles = "/particles/settings=" in path.as_posix()
    return is_particles or path.stem.endswith(("_traj", "_error")) or path.stem == "manifest"


def receptors(path: Path) -> Receptors | None:
    return found.receptors if (found := stated(path)) else None


def stated(path: Path) -> Stated | None:
    """Return what a file says of itself, or None if PYSTILT did not write it."""
    if is_parquet(path):
        with _opened(path) as (_, about):
            return _stated_by(about)
    with netcdf.opened(path) as file:
        return stated_in(file, file.variables["foot"]) if "foot" in file.variables else None


def _stated_by(about: dict[bytes, bytes]) -> Stated:
    settings = about[b"stilt:footprint"]
    return _stated(about.get(b"stilt:receptor") or about.get(b"stilt:release") or about[b"runtraj:release"], settings)


def stated_in(file: Any, source: Any) -> Stated | None:
    """Return the same of an open NetCDF file. Earlier releases wrote the settings as attributes of the file."""
    if receptor := netcdf.attribute(source, "stilt_release") or netcdf.attribute(source, "stilt_receptor"):
        return _stated(receptor, netcdf.attribute(source, "stilt_footprint") or "{}")
    if not (receptor := netcdf.attribute(file, "receptor") or "").startswith("{"):
        return None
    texts = {key: netcdf.attribute(file, key) for key in ("time_integrate", "transforms")}
    settings = {key: json.loads(text.lower()) for key, text in texts.items() if text}
    return _stated(receptor, json.dumps(settings))


def _stated(receptor: str | bytes, settings: str | bytes) -> Stated:
    """A receptor of several points, such as a slanted column, stands on its lowest."""
    own = json.loads(receptor)
    try:
        heights = own.get("heights") or own.get("altitudes") or [own[key] for key in HEIGHTS if key in own]
        lowest = int(np.argmin(heights))
        lat, lon = (own[key + "s"][lowest] if key + "s" in own else own[key] for key in ("latitude", "longitude"))
        time = np.array([pd.Timestamp(own["time"]).to_datetime64()], "M8[ms]")
    except KeyError, ValueError:
        raise InputError(f"Its receptor, {own}, lacks a time, a place or a height.") from None
    depth = float(np.ptp(heights))
    is_column, is_msl = "top" in own or depth >= COLUMN_METRES, own.get("height_ref", own.get("altitude_ref")) == "msl"
    level = (f"X{min(heights):.10g}-" if is_column else "") + f"{max(heights):.10g}" + "msl" * is_msl
    top = np.nan if is_msl else float(max(heights))
    height, top = (np.nan, top) if is_column else (top, np.nan)
    return Stated(
        Receptors(time, None, lat, lon, height, level, is_column=is_column, top=top), json.loads(settings), depth
    )


def check_time(own: Receptors, named: np.datetime64) -> None:
    if abs(own.times[0] - named) >= MINUTE:  # to which a name has the time
        raise InputError(f"It holds the footprint of {own.times[0]}, but its name says {named}. Restore its name.")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[bytes, bytes]]]:
    """Give an open Parquet file with its metadata, and its name to any fault in it."""
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        with on_disk(path) as local, parquet.ParquetFile(local) as file:
            yield file, file.schema_arrow.metadata or {}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} is no footprint of PYSTILT's, since it lacks {error}. Leave it out.") from None
    except (OSError, ValueError, ArrowException) as error:
        raise InputError(f"{path} cannot be read: {error}. Replace the file, or move it away.") from None


def _described(about: dict[bytes, bytes], time: np.datetime64) -> tuple[Stated, np.ndarray, Spans]:
    """Return what a file states, its layers' numbers in ascending order, and their spans."""
    own = _stated_by(about)
    check_time(own.receptors, time)
    numbers = np.unique(np.array(json.loads(about.get(b"stilt:hours") or about[b"stilt:layers"]), int))
    starts = own.receptors.times[0] + numbers * own.length
    return own, numbers, Spans.of(starts, starts if own.is_integrated else starts + own.length)


def _grid(own: Stated) -> Grid:
    grid = own.settings["grid"]
    crs = grid.get("crs") or grid.get("projection") or "+proj=longlat"
    return _lattice(crs, *(grid[key] for key in ("xmin", "xmax", "xres", "ymin", "ymax", "yres")))


@lru_cache(maxsize=16)
def _lattice(crs: str, west: float, east: float, width: float, south: float, north: float, height: float) -> Grid:
    metres = None
    if "+proj=longlat" not in crs:
        from pyproj import CRS, Transformer  # slow to import

        if not (system := CRS.from_user_input(crs)).is_geographic:
            metres = system.axis_info[0].unit_conversion_factor
            # Earlier releases gave the limits in degrees. Later ones refuse limits that look like degrees.
            if max(abs(west), abs(east)) <= 360 and max(abs(south), abs(north)) <= 90:
                xs, ys = Transformer.from_crs("EPSG:4326", system, always_xy=True).transform(
                    (west, east), (south, north)
                )
                (west, east), (south, north) = sorted(xs), sorted(ys)
    if metres is None and east < west:  # across the date line
        east += 360
    axes = _centres(south, north, size=height), _centres(west, east, size=width)
    return Grid.of(axes[0] * (metres or 1), axes[1] * (metres or 1), metres is None)[0]


def _centres(*limits: float, size: float) -> Floats:
    """Return the centres of the whole cells that fit between two limits."""
    count = np.floor((limits[1] - limits[0]) / size + 1e-8) if size > 0 else 0
    if not 1 <= count <= MOST_CELLS:
        raise InputError(f"Its grid has {count:g} cells of {size} from {limits[0]} to {limits[1]}.")
    return np.asarray(np.round(limits[0] + size * (np.arange(count) + 0.5), 10))


def describe(path: Path, time: np.datetime64) -> tuple[Grid, Spans]:
    with _opened(path) as (_, about):
        own, _, spans = _described(about, time)
        return _grid(own), spans


def read(path: Path, time: np.datetime64) -> Layers:
    with _opened(path) as (file, about):
        own, numbers, spans = _described(about, time)
        grid, names = _grid(own), ["hour" if "hour" in file.schema_arrow.names else "layer", "y", "x", "foot"]
        table = file.read(names, use_threads=False)
        number, y, x, foot = (table[name].to_numpy() for name in names)
        layers = np.searchsorted(numbers, number)
        if (np.append(numbers, np.nan)[layers] != number).any() or not np.isfinite(foot).all():
            raise InputError(f"It has values that are not finite, or that lie outside its layers {numbers.tolist()}.")
        cells = np.ravel_multi_index((y, x), grid.shape)
    values = sparse.csr_array((foot.astype(np.float64), (layers, cells)), (len(numbers), grid.size))
    return own.marked(Layers.single(grid, values, spans, UNITS))
