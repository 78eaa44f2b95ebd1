"""The background that a run takes from the edges of the domain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask import units
from fipsdask.building.steps import Period
from fipsdask.config.schema import RunFile
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers.boundaries import Boundaries
from fipsdask.readers.catalog import File
from fipsdask.readers.paths import expand, stamp

LONGEST_LAG = np.timedelta64(24, "h")  # of a receptor behind the latest flux that it sees


@dataclass(frozen=True, eq=False)
class Baselines:
    boundaries: Boundaries
    factors: Floats  # from each file's units to the observations'
    stamps: Sequence[list[object]]

    @classmethod
    def open(cls, settings: RunFile, footprints: Sequence[File]) -> "Baselines | None":
        if settings.background is None or (section := settings.background.boundary) is None:
            return None
        if stilt := [file.path for file in footprints if file.time is not None]:
            raise InputError(f"A boundary needs to know where particles leave, and {stilt[0]} does not say.")
        paths = expand(section.files, (".nc", ".nc4"))
        stamps, found = list(map(stamp, paths)), Boundaries.open(paths, section.stamp)
        stated = units.in_force(section.units, dict(zip(paths, found.units, strict=True)))
        factors = [units.factor(own, units.MOLE_FRACTION, str(path)) for path, own in zip(paths, stated, strict=True)]
        return cls(found, np.array(factors) * units.factor(units.MOLE_FRACTION, settings.obs_units, ""), stamps)

    def of(self, file: File, which: slice) -> Floats:
        return self.boundaries.baselines(file.path, which, self.factors)

    def require(self, times: np.ndarray) -> None:
        line = self.boundaries.timeline
        if len(outside := times[line.at(times) < 0]):
            raise InputError(f"The boundary values in {line.paths[0]} and beside it lack {outside[0]}. Add files.")

    def signature(self, period: Period) -> list[object]:
        """Return what changes if the baselines would, of footprints whose fluxes lie in a period."""
        about = [*zip(self.stamps, self.factors, strict=True)]
        return self.boundaries.timeline.used(period.start, period.end + LONGEST_LAG, about)
