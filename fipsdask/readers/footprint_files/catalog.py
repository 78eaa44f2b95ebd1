"""A set of footprint files, of any of the models, and the receptors that they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask import gases
from fipsdask.errors import InputError, prefixed
from fipsdask.linalg.arrays import Floats
from fipsdask.readers.footprint_files import name, pystilt, stilt
from fipsdask.readers.footprint_files.layers import Layers, Receptors, Spans
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.paths import NETCDF, Paths, expand
from fipsdask.runtime.sharing import shared

SUFFIXES = (*NETCDF, pystilt.SUFFIX, stilt.EMPTY)
TOWER_DEGREES = 0.05  # the most by which the stated positions of a site that stands still differ
# What holds for all of a file's receptors.
OF_FILES = {
    "site": "object",
    "level": "object",
    "is_column": "bool",
    "max_level": "float",
    "top": "float",
    "species": "object",
    "lifetime": "float",
}
OF_EACH = {"lat": "float", "lon": "float", "height": "float", "period": "m8[ms]", "lead": "float"}


@dataclass(frozen=True)
class File:
    path: Path
    count: int  # of receptors
    time: np.datetime64 | None  # that of a STILT file's one receptor
    is_resolved: bool = False  # whether to take NAME's time-resolved variable
    has_hours: bool = False  # whether it has one
    may_lack_decay: bool = True  # whether it serves a short-lived gas although its layers state no lifetime

    @property
    def is_empty(self) -> bool:
        return self.path.name.endswith(stilt.EMPTY) or not self.count

    @shared(lambda self: self)
    def describe(self) -> tuple[Grid, Spans]:
        """Return the grid, and the spans of all layers."""
        if self.time is None:
            return name.describe(self.path, self.is_resolved)
        return stilt.describe(self.path, self.time)

    def places(self) -> tuple[Floats, Floats]:
        """Return the latitude and the longitude of each receptor, or NaN."""
        own = _receptors(self.path)
        return np.full(self.count, own.lat), np.full(self.count, own.lon)

    def slabs(self) -> list[slice]:
        """Return the runs of receptors to read at a time."""
        return name.slabs(self.path, self.is_resolved) if self.time is None else [slice(0, 1)]

    def read(self, which: slice, grid: Grid) -> Layers:
        if self.is_empty:
            return stilt.empty(grid)
        own = name.read(self.path, which, self.is_resolved) if self.time is None else stilt.read(self.path, self.time)
        with prefixed(f"{self.path}: "):
            return own.on(grid)


def find(paths: Paths) -> list[Path]:
    """Return the footprint files that some paths, folders or patterns stand for."""
    every = expand(paths, SUFFIXES)
    if not (found := [path for path in every if not pystilt.is_other_table(path)]):
        raise InputError(f"{every[0]} and the files beside it hold PYSTILT's particles. Give its footprints.")
    return found


@shared(lambda path: path)
def _receptors(path: Path) -> Receptors:
    if found := stilt.receptors(path) or name.receptors(path) or pystilt.receptors(path):
        return found
    raise InputError(
        f"{path}: It has none of NAME's and FLEXPART's variables 'fp', 'srr' and 'fp_HiTRes', and its name does not "
        "start with the receptor's time as STILT's do, like 202401311200_-111.85_40.77_10_foot.nc."
    )


def catalog(paths: Sequence[Path], is_resolved: bool) -> tuple[list[File], pd.DataFrame]:
    """Return the files in the order of their first times, and a row for each receptor. STILT's are not opened.

    A receptor has its `file`, its `position` there, its `folder` and `time`, and what else `Receptors` holds.
    """
    found = [(path, _receptors(path)) for path in paths]
    found.sort(key=lambda pair: pair[1].times[:1].tolist())
    files = [
        File(path, len(own.times), own.times[0] if own.is_stilt else None, is_resolved, own.has_hours)
        for path, own in found
    ]
    each = pd.DataFrame({key: [getattr(own, key) for _, own in found] for key in OF_FILES}).astype(OF_FILES)
    each["folder"] = [path.parent.name for path, _ in found]
    table = each.loc[each.index.repeat([file.count for file in files])].reset_index(names="file")
    for key, kind in OF_EACH.items():
        table[key] = np.concatenate([np.full(len(own.times), getattr(own, key), kind) for _, own in found])
    times = np.concatenate([own.times for _, own in found]).astype("M8[ms]")
    return files, table.assign(position=table.groupby("file").cumcount(), time=times)


def settled(receptors: pd.DataFrame) -> pd.DataFrame:
    """Give each tower one position. Those that its files state differ in the last digits, or are missing."""
    is_named = receptors["site"].notna() & ~receptors["is_column"]
    sites = receptors.loc[is_named, ["lat", "lon"]].groupby(receptors["site"][is_named].map(str.casefold))
    is_still = ~(sites.transform("max") - sites.transform("min") > TOWER_DEGREES).any(axis=1)
    return receptors.assign(**sites.transform("first")[is_still].combine_first(receptors[["lat", "lon"]]))


def places(receptors: pd.DataFrame) -> pd.Series:
    """Return each receptor's site, or its place as STILT writes it. A site with several inlets gets their heights."""
    codes = receptors.groupby(["site", "lon", "lat", "height", "level"], dropna=False, sort=False).ngroup()
    return _spelled(receptors[~codes.duplicated()]).take(codes).set_axis(receptors.index)


def _spelled(receptors: pd.DataFrame) -> pd.Series:
    lon, lat, height = (receptors[axis].map("{:.10g}".format).astype(str) for axis in ("lon", "lat", "height"))
    level = receptors["level"].fillna(height).astype(str)
    site, is_named = receptors["site"].astype(str), receptors["site"].notna()
    inlets = receptors.groupby("site")["height"].transform("nunique") > 1
    return site.where(~inlets, site + "-" + height + "m").where(is_named, lon + "_" + lat + "_" + level)


def check_distinct(receptors: pd.DataFrame, files: Sequence[File]) -> None:
    """Refuse two footprints of one receptor, which would count its observation twice."""
    keys = receptors[["time", "lat", "lon"]].fillna(0).assign(place=places(receptors).str.casefold())
    if (repeated := keys.duplicated(keep=False)).any():
        first = keys[repeated].iloc[0]
        one, other = receptors["file"][(keys == first).all(axis=1)].iloc[:2]
        raise InputError(
            f"Both {files[one].path} and {files[other].path} hold the footprint of {first['place']!r} at "
            f"{first['time']}. Give each receptor once."
        )


def check_decay(receptors: pd.DataFrame, files: Sequence[File]) -> None:
    """Refuse footprints that hold different decays, unless they name one gas, whose lifetime changes by the month."""
    each = receptors[np.array([file.time is None for file in files])[receptors["file"]]].drop_duplicates("file")
    names = each["species"].fillna("").map(gases.key)
    is_one_gas = names.nunique() == 1 and gases.stated(names.iloc[0])
    for _, own in each.groupby(each["time"].dt.to_period("M")) if is_one_gas else [(None, each)]:
        unlike = ~np.isclose(own["lifetime"], own["lifetime"].to_numpy()[:1], rtol=0.01, equal_nan=True)
        if unlike.any():
            one, other = (
                f"{files[int(k)].path} is for " + ("an inert gas" if np.isnan(h) else f"a lifetime of {h:g} hours")
                for k, h in own[["file", "lifetime"]].to_numpy()[[0, unlike.argmax()]]
            )
            raise InputError(f"{one}, and {other}. Give only the footprints of your gas.")


def runs(files: Sequence[File], most: int) -> Iterator[slice]:
    """Cut the files into runs of at most `most` of STILT's, or of one other."""
    start = 0
    for stop in range(1, len(files) + 1):
        if stop == len(files) or stop - start == most or None in (files[stop].time, files[start].time):
            yield slice(start, stop)
            start = stop
