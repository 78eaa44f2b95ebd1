"""The two forms in which the Integrated Methane Inversion (IMI) leaves K and the observations."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.matrices import Chunked, Matrix, Weight, zeros
from fipsdask.readers import npz
from fipsdask.readers.imi_errors import Errors
from fipsdask.readers.paths import stamp
from fipsdask.readers.pickles import load_arrays
from fipsdask.readers.screening import without_fills
from fipsdask.runtime.graphs import map_tasks
from fipsdask.store.manifest import checksum
from fipsdask.store.memo import Memo

PPB = 1e9  # K is in mol/mol
PLACE = ["lat", "lon"]
NO_PLACE = -9999.0  # labels cannot be NaN
STATE_VECTOR, ORBIT = "StateVector.nc", "_GCtoSatellite.pkl"
K, OBSERVED, SIMULATED, VARIANCES = "full_jacobian_K.npz", "obs_satellite.npz", "gc_bkgd.npz", "so_super.npz"
SUBFOLDERS = ("", "inversion", "data_converted", "inversion/data_converted")
EXTRA_COLUMNS = 6  # the most that follow the emission elements


@dataclass(frozen=True)
class Files:
    """What a run's folder holds: the npz files if it has them, or else a file per orbit."""

    state_vector: Path
    merged: dict[str, Path]
    orbits: list[Path]

    @classmethod
    def find(cls, folder: Path) -> "Files":
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the folder of an IMI run.")
        folder = folder.resolve()
        below = [folder / name for name in SUBFOLDERS]
        # From one of a run's own subfolders, its state vector is further up.
        above = [p for p in folder.parents[:2] if folder.relative_to(p).as_posix() in SUBFOLDERS]

        def first(name: str, places: Sequence[Path] = below) -> Path:
            if found := next((place / name for place in places if (place / name).is_file()), None):
                return found
            raise InputError(f"There is no {name} in {folder} or its subfolders {list(SUBFOLDERS[1:])}. Put it there.")

        def has(name: str) -> bool:
            return any((place / name).is_file() for place in below)

        if has(K):
            names = [K, OBSERVED, SIMULATED, *filter(has, [VARIANCES])]
            return cls(first(STATE_VECTOR, below + above), {name: first(name) for name in names}, [])
        for place in below:
            if orbits := sorted(place.glob(f"[!.]*{ORBIT}")):
                return cls(first(STATE_VECTOR, below + above), {}, orbits)
        raise InputError(
            f"There is neither {K} nor any *{ORBIT} in {folder} or its subfolders {list(SUBFOLDERS[1:])}. "
            "Give the folder of an IMI run whose Jacobian is complete."
        )

    @property
    def paths(self) -> set[Path]:
        return {self.state_vector, *self.merged.values(), *self.orbits}


@dataclass(frozen=True)
class Output:
    """A row per observation, in ppb."""

    labels: pd.Index
    observed: Floats
    simulated: Floats
    std: Floats
    forward: Matrix
    # Each row's sum over the emission elements, and then its other entries: enough for K x0, whatever those are.
    digest: Floats


def _digest(values: np.ndarray, elements: int) -> Floats:
    with np.errstate(invalid="ignore"):
        total = values[:, :elements].sum(axis=1, dtype=np.float64)
    return np.column_stack([total, values[:, elements : elements + EXTRA_COLUMNS]])


def _labels(levels: dict[str, np.ndarray], places: dict[str, Floats]) -> pd.Index:
    levels = levels | {name: np.where(np.isfinite(values), values, NO_PLACE) for name, values in places.items()}
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))


def read_merged(files: dict[str, Path], elements: int, obs_error: float | None, workdir: npz.Workdir) -> Output:
    def column(path: Path, name: str) -> Floats:
        values = npz.load(path, name)
        if values.dtype.kind not in "iuf" or values.size != height or np.squeeze(values).ndim > 1:
            raise InputError(
                f"{name!r} in {path} holds {values.dtype} of shape {values.shape}, but K has {height:,} rows. "
                "Take all the files from one run."
            )
        return without_fills(values.astype(np.float64).ravel())

    variances = _variances_name(files.get(VARIANCES), obs_error)
    forward = npz.dense(files[K], "K", workdir, PPB)
    height = forward.shape[0]
    observed, simulated = (column(files[name], _main_name(files[name])) for name in (OBSERVED, SIMULATED))
    with np.errstate(invalid="ignore"):
        std = np.sqrt(column(files[VARIANCES], variances)) if variances else np.full(height, obs_error, np.float64)
    places = {name: column(files[OBSERVED], name) for name in PLACE if name in npz.names(files[OBSERVED])}
    digests = [_digest(block.values, elements) for _, block in forward.blocks()]
    digest = np.vstack([_digest(np.zeros((0, forward.shape[1])), elements), *digests])
    return Output(_labels({"position": np.arange(height)}, places), observed, simulated, std, forward, digest)


def _main_name(path: Path) -> str:
    """Return the member that is named like the file, or else the only one that is not a coordinate."""
    others = [name for name in npz.names(path) if name not in PLACE]
    return others[0] if len(others) == 1 else path.stem


def _variances_name(path: Path | None, obs_error: float | None) -> str | None:
    if path is None:
        if obs_error is None:
            raise InputError(f"There is no {VARIANCES}. Put it beside {K}, or give all observations one obs_error.")
        return None
    names = npz.names(path)
    if obs_error is None and len(names) == 1:
        return names[0]
    if obs_error is None:
        raise InputError(f"{path} holds the variances {names}. Choose one by its number, such as obs_error = 15.")
    for name in names:
        if pd.to_numeric(name.removeprefix("so_"), errors="coerce") == obs_error:
            return name
    raise InputError(f"{path} has no variances for obs_error = {obs_error:g}, only {names}. Choose one of those.")


@dataclass(frozen=True, eq=False)
class Orbits(Chunked):
    """K with a band for each file."""

    paths: Sequence[Path]
    edges: Ints
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.edges[-1]), self.width

    @property
    def bands(self) -> Ints:
        return self.edges

    @property
    def weight(self) -> Weight:
        entries = self.shape[0] * self.width
        return Weight(entries, 8 * entries, 16 * int(np.diff(self.edges).max()) * self.width)

    def load_band(self, band: int) -> Block:
        _, values = _load_orbit(self.paths[band])
        if values.shape != (self.edges[band + 1] - self.edges[band], self.width):
            raise InputError(f"{self.paths[band]} has changed since it was first read. Read the folder again.")
        return Block.of(np.multiply(values, PPB, dtype=np.float64))


def _load_orbit(path: Path) -> tuple[Floats, np.ndarray]:
    """Return an orbit's table (observed, simulated, lon, lat, count) and its rows of K."""
    content = load_arrays(path)
    table, values = content.get("obs_GC"), content.get("K")
    if isinstance(table, np.ndarray) and not table.size:
        return np.zeros((0, 5)), np.zeros((0, 0))
    for name, array in (("obs_GC", table), ("K", values)):
        if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "iuf":
            raise InputError(f"{path} has no matrix {name!r} among {list(content)}. Write the file again.")
    table, values = content["obs_GC"], content["K"]
    if table.shape[1] < 5 or len(table) != len(values):
        raise InputError(
            f"In {path}, obs_GC has shape {table.shape} and K has {values.shape}. They need the same rows, and "
            "obs_GC the columns observed, simulated, lon, lat and count."
        )
    return table[:, :5].astype(np.float64), values


def _scan_orbit(task: tuple[Path, str], elements: int, memo: Memo) -> tuple[Floats, Floats, int]:
    """Return an orbit's table, the digest of its K, and its count of columns."""

    def scan() -> Floats:
        table, values = _load_orbit(task[0])
        return np.column_stack([table, PPB * _digest(values, elements), np.full(len(table), values.shape[1])])

    rows = memo.get(task[1], scan)
    return rows[:, :5], rows[:, 5:-1], int(rows[:, -1].max(initial=0))


def read_orbits(paths: Sequence[Path], elements: int, errors: Errors, memo: Memo) -> Output:
    """Read each file in a task, unless the `memo` has all of it but K."""
    release = version("fipsdask")
    keys = [checksum([stamp(path), elements, release]) for path in paths]
    memo.keep_only(keys)
    scanned = map_tasks("scan orbits", _scan_orbit, zip(paths, keys, strict=True), elements, memo)
    scans = {path: scan for path, scan in zip(paths, scanned, strict=True) if len(scan[0])}
    firsts: dict[bytes, Path] = {}
    for path, (table, _, _) in scans.items():
        if (first := firsts.setdefault(table.tobytes(), path)) != path:
            raise InputError(f"{first} and {path} hold the same observations, which would count twice. Remove one.")
    widths = {width: path for path, (_, _, width) in scans.items()}
    if len(widths) > 1:
        found = " and ".join(f"{width:,} in {path}" for width, path in widths.items())
        raise InputError(f"The orbits differ in their columns of K: {found}. Take all the files from one run.")
    tables, digests = [scan[0] for scan in scans.values()], [scan[1] for scan in scans.values()]
    observed, simulated, lon, lat, count = np.vstack([np.zeros((0, 5)), *tables]).T
    observed, simulated = without_fills(observed), without_fills(simulated)
    sizes = np.array([len(table) for table in tables], int)
    edges = offsets(sizes).astype(np.int64)
    names = np.array([path.name.removesuffix(ORBIT) for path in scans], object)
    levels = {"orbit": np.repeat(names, sizes), "position": np.arange(edges[-1]) - np.repeat(edges[:-1], sizes)}

    std = errors.of_means(np.fmax(count, 1))
    forward = Orbits(list(scans), edges, next(iter(widths))) if scans else zeros(0, elements)
    digest = np.vstack(digests or [np.zeros((0, 1))])
    return Output(_labels(levels, {"lat": lat, "lon": lon}), observed, simulated, std, forward, digest)
