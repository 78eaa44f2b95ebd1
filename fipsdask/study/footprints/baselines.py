"""The background that a run takes from the edges of the domain."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from uuid import UUID, uuid4

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.durations import DAY
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers import netcdf
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.readers.footprint_files.edges import EDGES, edge
from fipsdask.readers.gridded.boundaries import Boundaries
from fipsdask.readers.paths import netcdf_files
from fipsdask.runtime.sharing import shared
from fipsdask.store.arrays import digest
from fipsdask.store.manifest import checksum
from fipsdask.study.fluxes import signatures
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.unknowns import Spread
from fipsdask.study.steps import Period

LONGEST_LAG = DAY  # of a receptor behind the latest flux that it sees
LARGEST_GAP = 0.05  # by which shares may miss their due sum. Those of whole domains miss it by under 1%
WHOLE_GAP = 0.02
ROUNDING = 5e-5  # a gap that the files' single precision explains, which is left as it is
KERNEL_SUMS = (0.2, 1.5)  # between which a column's shares must sum, if its kernel is unknown


def _bearing_on_values(_: type, settings: Settings, footprints: Sequence[File], __: pd.DataFrame) -> Hashable:
    """Scenarios share their baselines, whatever the prior of the boundary's factors is."""
    section = settings.background and settings.background.boundary
    keys = section and [own for own in section if own[0] not in {*Spread.model_fields, "step"}]
    return repr(keys), settings.gas, settings.obs_units, tuple(footprints)


@dataclass(frozen=True, eq=False)
class Baselines:
    boundaries: Boundaries
    factors: Floats  # from each file's units to the observations'
    lifetimes: Mapping[Path, float]  # in hours, as the footprints of a short-lived gas state them
    token: UUID = field(default_factory=uuid4)  # which the copies that tasks get share

    @classmethod
    @shared(_bearing_on_values)
    def open(cls, settings: Settings, footprints: Sequence[File], receptors: pd.DataFrame) -> Baselines | None:
        if settings.background is None or (section := settings.background.boundary) is None:
            return None
        if stilt := [file.path for file in footprints if file.time is not None]:
            raise InputError(f"A boundary needs to know where particles leave, and {stilt[0]} does not say.")
        paths = netcdf_files(section.files)
        found = Boundaries.open(paths, section.stamp)
        for path, species in zip(paths, found.species, strict=True):
            settings.gas.check(species, path)
        stated = units.in_force(section.units, dict(zip(paths, found.units, strict=True)))
        factors = [units.factor(own, units.MOLE_FRACTION, str(path)) for path, own in zip(paths, stated, strict=True)]
        scale = units.factor(units.MOLE_FRACTION, settings.obs_units, "")
        hours = receptors.groupby("file")["lifetime"].first().dropna()
        return cls(found, scale * np.array(factors), {footprints[k].path: own for k, own in hours.items()})

    def of(self, file: File, which: slice) -> Floats:
        return self.boundaries.baselines(file.path, which, self.factors, self.lifetimes.get(file.path, np.nan))

    def require(self, times: np.ndarray) -> None:
        line = self.boundaries.timeline
        if len(outside := times[line.at(times) < 0]):
            raise InputError(f"The boundary values in {line.paths[0]} and beside it lack {outside[0]}. Add files.")

    def signature(self, period: Period) -> str:
        """Return what changes if the baselines would, of footprints whose fluxes lie in a period."""
        line = self.boundaries.timeline

        def of_step(step: int) -> object:
            path = line.paths[number := line.files[step]]
            return self.factors[number], _digests_in(path, self.token)[line.positions[step]]

        return signatures.of_steps(line, Period(period.start, period.end + LONGEST_LAG), of_step)


@lru_cache(maxsize=1024)
def _digests_in(path: Path, _token: UUID) -> list[str]:
    """Return a checksum of each step of a file, which is read once however many footprints see it."""
    with netcdf.opened(path) as file:
        sides = (edge(file, f"vmr_{side}", slice(None)) for side in EDGES)
        each = [[digest(np.r_[step.ravel(), side.heights, side.places]) for step in side.values] for side in sides]
    return [checksum(step) for step in zip(*each, strict=True)]


def completed(rows: pd.DataFrame, footprints: Sequence[File]) -> pd.DataFrame:
    """Return each edge's part of the baseline, with the shares of particles scaled to their due sum, `kernel_sum`.

    All air comes from the boundary. A share of 1% that is lost on the way would leave 19 ppb of methane to be
    explained by emissions. A receptor without any shares gets NaN.
    """
    exited = rows["exited"].where((rows["exited"] > 0) & (rows["is_missing"] == 0))
    due = rows["kernel_sum"].fillna(exited.clip(*KERNEL_SUMS))
    gaps = (exited / due - 1).abs()
    is_whole = (exited - 1).abs() <= WHOLE_GAP  # NAME's shares for TCCON also count the levels above the footprint
    if len(far := rows[(gaps > LARGEST_GAP) & ~is_whole]):
        row = far.iloc[0]
        cause = "The footprint may be for another retrieval or 'max_level', or " if row["is_column"] else "It may be "
        raise InputError(
            f"In {footprints[row['file']].path} the shares particle_locations_* sum to {row['exited']:.4g} at "
            f"{row['time']}, and not to {due[far.index[0]]:.4g}, so the baseline would be wrong. {cause}cut from a "
            "larger domain. Give the whole footprints, or a background 'value' or 'series' with offsets."
        )
    return rows[list(EDGES)].mul((due / exited).mask(gaps < ROUNDING, 1.0), axis=0)
