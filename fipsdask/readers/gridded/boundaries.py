"""Mole fractions on the edges of the domain, and the baselines that they give."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers import netcdf
from fipsdask.readers.footprint_files.edges import EDGES, edge, exits, onto
from fipsdask.readers.gridded.dates import Dating, timeline_of
from fipsdask.readers.gridded.timeline import Timeline

BASELINE = (*EDGES, "exited")  # what each edge gives a receptor, and the sum of its shares
TITLED_GAS = re.compile(r"(\S+) volume mixing ratios")  # as in ACRG's files, which state no units
LARGEST_FRACTION = 1e-3  # above that of any trace gas, in mol/mol


@dataclass(frozen=True, eq=False)
class Boundaries:
    timeline: Timeline
    units: Sequence[str | None]  # of each file
    species: Sequence[str | None]

    @classmethod
    def open(cls, paths: Sequence[Path], stamp: str | None = None) -> Boundaries:
        datings, units, species = [], [], []
        for path in paths:
            with netcdf.opened(path) as file:
                sides = [netcdf.variable(file, [f"vmr_{side}"]) for side in EDGES]
                if len(stated := {netcdf.attribute(side, "units") for side in sides}) > 1:
                    raise InputError(f"The edges are in different units: {stated}.")
                datings.append(Dating.of(path, file, sides[0]))
                titled = TITLED_GAS.search(netcdf.attribute(file, "title") or "")
                species.append(netcdf.attribute(file, "species") or (titled[1] if titled else None))
                own = stated.pop() or netcdf.attribute(file, "units")
                if own is None and titled and np.nanmax(netcdf.values(sides[0])) < LARGEST_FRACTION:
                    own = "mol/mol"
                units.append(own)
        return cls(timeline_of(datings, stamp)[0], units, species)

    def baselines(self, footprints: Path, which: slice, factors: Floats, lifetime: float) -> Floats:
        """Return BASELINE for some of a file's receptors, with NaN where values lack.

        `factors` convert each file's units, and `lifetime` is the gas's in hours, or NaN.
        """
        times, exited, sides = exits(footprints, which, lifetime)
        steps = self.timeline.at(times)
        out = np.full((len(times), len(EDGES)), np.nan)
        for step in np.unique(steps[steps >= 0]):
            number, position, own = self.timeline.files[step], self.timeline.positions[step], steps == step
            with netcdf.opened(self.timeline.paths[number]) as file:
                for k, (side, shares) in enumerate(zip(EDGES, sides, strict=True)):
                    values = onto(edge(file, f"vmr_{side}", slice(position, position + 1)), shares).astype(np.float64)
                    values[(values < 0) | (values > 1e19)] = np.nan  # fills that the file does not declare
                    # A value may be missing where no particle leaves.
                    products = np.where(shares.values[own] == 0, 0.0, shares.values[own] * values)
                    out[own, k] = factors[number] * products.sum(axis=(1, 2))
        return np.column_stack([out, exited])
