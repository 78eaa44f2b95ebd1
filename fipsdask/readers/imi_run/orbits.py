"""IMI's file for each orbit of the satellite, with its observations and their rows of K."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import Chunked, MatrixSize, zeros
from fipsdask.readers.fills import without_fills
from fipsdask.readers.imi_run.domain import Domain
from fipsdask.readers.imi_run.errors import Choices
from fipsdask.readers.imi_run.folder import REFERENCE, Folder, orbits_in
from fipsdask.readers.imi_run.pickles import load_arrays
from fipsdask.readers.imi_run.rows import SuperObservations, digest_of, in_ppb, labels_of, rescaling
from fipsdask.readers.paths import stamp
from fipsdask.runtime.graphs import map_tasks
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import Checkpoints
from fipsdask.store.manifest import checksum

COLUMNS = ["observed", "simulated", "lon", "lat", "count"]
WIDTH = len(COLUMNS) + 1  # the column of a scan that holds the width of K


@dataclass(frozen=True)
class Orbit:
    path: Path
    reference: Path | None = None  # the same orbit in the run whose K is reused

    def key(self, factors: Floats) -> str:
        """Return what changes if the orbit's rows do."""
        return checksum([stamp(self.path), self.reference and stamp(self.reference), digest(factors)])

    def load(self, factors: Floats) -> tuple[Floats, Floats, np.ndarray]:
        """Return the table of COLUMNS, K in ppb, and which rows K is known for."""
        table, values = _load(self.path, needs_k=self.reference is None)
        if self.reference is None or not len(table):
            return table, in_ppb(values, factors), np.ones(len(table), bool)
        theirs, values = _load(self.reference, needs_k=True)
        if not len(theirs):
            raise InputError(f"{self.reference} is empty, so {self.path} has no K. Remove the former.")
        rows = _scenes(theirs).get_indexer(_scenes(table))
        return table, in_ppb(values[rows], factors), rows >= 0


def _load(path: Path, needs_k: bool) -> tuple[Floats, np.ndarray]:
    content = load_arrays(path)
    if isinstance(table := content.get("obs_GC"), np.ndarray) and not table.size:
        return np.zeros((0, len(COLUMNS))), np.zeros((0, 0))
    for name in ["obs_GC", "K"] if needs_k else ["obs_GC"]:
        if not isinstance(array := content.get(name), np.ndarray) or array.ndim != 2 or array.dtype.kind not in "iuf":
            raise InputError(
                f"{path} has no matrix {name!r} among {list(content)}. Write the file again or, if the run has "
                "a PrecomputedJacobian, put its config in its folder."
            )
    table = content["obs_GC"]
    values = content["K"] if needs_k else np.zeros((len(table), 0))
    if table.shape[1] != len(COLUMNS) or len(table) != len(values):
        raise InputError(
            f"In {path}, obs_GC has shape {table.shape} and K has {values.shape}. They need the same rows, and "
            f"obs_GC the columns {COLUMNS}, as in the folder data_converted of IMI 1.2 or later."
        )
    return table.astype(np.float64), values


def _scenes(table: Floats) -> pd.MultiIndex:
    """Tell observations apart by their place and count, and then by their order."""
    scenes = pd.DataFrame(table[:, 2:].round(6))
    return pd.MultiIndex.from_frame(scenes.assign(repeat=scenes.groupby([0, 1, 2], dropna=False).cumcount()))


@dataclass(frozen=True, eq=False)
class Orbits(Chunked):
    """K with a band for each file."""

    orbits: Sequence[Orbit]
    factors: Floats
    edges: Ints
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.edges[-1]), self.width

    @property
    def bands(self) -> Ints:
        return self.edges

    @property
    def weight(self) -> MatrixSize:
        entries = self.shape[0] * self.width
        return MatrixSize(entries, 8 * entries, 16 * int(np.diff(self.edges).max()) * self.width)

    @property
    def keys(self) -> list[str]:
        return [orbit.key(self.factors) for orbit in self.orbits]

    def load_band(self, band: int) -> Block:
        _, values, _ = self.orbits[band].load(self.factors)
        if values.shape != (self.edges[band + 1] - self.edges[band], self.width):
            raise InputError(f"{self.orbits[band].path} has changed since it was first read. Read the folder again.")
        return Block.of(values)


def with_references(paths: Sequence[Path], folder: Folder) -> list[Orbit]:
    """Return the orbits. Where K is another run's, return only those which that run has too."""
    if not folder.is_precomputed:
        return list(map(Orbit, paths))
    link = folder.require_for("PrecomputedJacobian", REFERENCE)
    known: dict[str, Path] = {}
    for path in orbits_in(link):
        if (first := known.setdefault(_number(path), path)) != path:
            raise InputError(f"{first} and {path} are the same orbit. Remove one.")
    found = [Orbit(path, known[_number(path)]) for path in paths if _number(path) in known]
    if paths and not found:
        raise InputError(f"{link} has none of this run's orbits. Link it to the reference run's data_converted.")
    return found


def _name(path: Path) -> str:
    return path.name.rpartition("_")[0]


def _number(path: Path) -> str:
    """Return TROPOMI's number of an orbit, which stays when the orbit is processed again, or else the whole name."""
    parts = _name(path).split("_")
    return parts[-4] if len(parts) > 4 and parts[-4].isdigit() else _name(path)


def _scan(task: tuple[Orbit, str], factors: Floats, checkpoints: Checkpoints) -> Floats:
    """Return for each row its COLUMNS, whether its K is known, the width of K, and its digest."""

    def scan() -> Floats:
        table, values, is_known = task[0].load(factors)
        width = np.full(len(table), values.shape[1])
        return np.column_stack([table, is_known, width, digest_of(values, len(factors))])

    return checkpoints.get(task[1], scan)


def read_orbits(
    orbits: Sequence[Orbit], folder: Folder, domain: Domain, choices: Choices, checkpoints: Checkpoints
) -> SuperObservations:
    """Read each file in a task, unless the `checkpoints` have all of it but K."""
    factors, release = rescaling(folder, domain.elements), version("fipsdask")
    keys = [checksum([orbit.key(factors), release]) for orbit in orbits]
    checkpoints.keep_only(keys)
    scanned = map_tasks("scan orbits", _scan, zip(orbits, keys, strict=True), factors, checkpoints)
    scans = {orbit: scan for orbit, scan in zip(orbits, scanned, strict=True) if len(scan)}
    _check_together(scans)
    rows = np.vstack(list(scans.values()) or [np.zeros((0, WIDTH + 2))])
    observed, simulated, lon, lat, count, is_known, widths = rows[:, : WIDTH + 1].T
    sizes = np.array([len(scan) for scan in scans.values()], int)
    edges = offsets(sizes).astype(np.int64)
    names = np.array([_name(orbit.path) for orbit in scans], object)
    levels = {"orbit": np.repeat(names, sizes), "position": np.arange(edges[-1]) - np.repeat(edges[:-1], sizes)}
    return SuperObservations(
        labels_of(levels, {"lat": lat, "lon": lon}),
        without_fills(observed),
        without_fills(simulated),
        lambda obs_error: choices.std_of_means(obs_error, np.fmax(count, 1), folder.config.is_release_1),
        Orbits(list(scans), factors, edges, int(widths[0])) if scans else zeros(0, domain.elements),
        rows[:, WIDTH + 1 :],
        domain.faults(lat, lon, keep_rim=folder.is_lognormal_run) | {"not in the reference run": is_known == 0},
    )


def _check_together(scans: dict[Orbit, Floats]) -> None:
    firsts: dict[bytes, Path] = {}
    for orbit, scan in scans.items():
        if (first := firsts.setdefault(scan[:, : len(COLUMNS)].tobytes(), orbit.path)) != orbit.path:
            raise InputError(
                f"{first} and {orbit.path} hold the same observations, which would count twice. Remove one."
            )
    widths = {int(scan[0, WIDTH]): orbit.reference or orbit.path for orbit, scan in scans.items()}
    if len(widths) > 1:
        found = " and ".join(f"{width:,} in {path}" for width, path in widths.items())
        raise InputError(f"The orbits differ in their columns of K: {found}. Take all the files from one run.")
