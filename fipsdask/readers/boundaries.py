"""Mole fractions on the edges of the domain, and the baselines that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers import name, netcdf
from fipsdask.readers.timeline import Timeline, bounds_of


@dataclass(frozen=True, eq=False)
class Boundaries:
    timeline: Timeline
    units: Sequence[str | None]  # of each file

    @classmethod
    def open(cls, paths: Sequence[Path], stamp: str | None = None) -> "Boundaries":
        bounds, units = [], []
        for path in paths:
            with netcdf.opened(path) as file:
                sides = [netcdf.variable(file, [f"vmr_{side}"]) for side in name.EDGES]
                if len(stated := {netcdf.attribute(side, "units") for side in sides}) > 1:
                    raise InputError(f"The edges are in different units: {stated}.")
                bounds.append(bounds_of(file, sides[0].dimensions))
                units.append(stated.pop())
        return cls(Timeline.of(paths, bounds, stamp), units)

    def baselines(self, footprints: Path, which: slice, factors: Floats) -> Floats:
        """Return what each edge gives some of a file's receptors, or NaN. `factors` convert each file's units."""
        times, exits = name.exits(footprints, which)
        steps = self.timeline.at(times)
        out = np.full((len(times), len(exits)), np.nan)
        for step in np.unique(steps[steps >= 0]):
            number, position, own = self.timeline.files[step], self.timeline.positions[step], steps == step
            with netcdf.opened(self.timeline.paths[number]) as file:
                for k, (side, shares) in enumerate(zip(name.EDGES, exits, strict=True)):
                    values = name.onto(name.edge(file, f"vmr_{side}", slice(position, position + 1)), shares).values
                    # A value may be missing where no particle leaves.
                    products = np.where(shares.values[own] == 0, 0.0, shares.values[own] * values.astype(np.float64))
                    out[own, k] = factors[number] * products.sum(axis=(1, 2))
        return out
