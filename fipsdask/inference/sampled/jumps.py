"""Moves between peaks of different shapes, which a shift alone would almost never get accepted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.inference.sampled import mode
from fipsdask.inference.sampled.transport import StandardCoordinates
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.runtime.scratch import Scratch

STEP = 1e-3  # of a position. The coordinates are linear in it, so only rounding matters
LEAST_STRETCH = 0.01  # in the log of a width: smaller differences are not kept


@dataclass(frozen=True, eq=False)
class Shape:
    """A peak's place among the positions, and how much wider it is than the best peak along some axes."""

    centre: Floats
    axes: Floats  # orthonormal columns
    logs: Floats

    @classmethod
    def of(cls, fitted: StandardCoordinates, position: Floats) -> Shape:
        target, count = fitted.target, len(fitted.centre)
        point = fitted.best + fitted.axes @ position[count:]
        logs, precision = target.scales.logs(point), target.correlation_at(point)[0]
        lower = mode.find_mode(target, fitted.values(position)[:count], logs, precision, least_gain=np.inf)[1]
        # The coordinates themselves follow the Unknowns, so their slopes are taken where this peak lies.
        steps = position + STEP * np.eye(count + 1, len(position), -1)
        places = np.array([target.map.coordinates(state) for state in fitted.values(steps)[:, :count]])
        axes, steepness, _ = np.linalg.svd((places[1:] - places[0]) @ lower / STEP)
        kept = np.abs(np.log(steepness)) > LEAST_STRETCH
        return cls(position, np.pad(axes[:, kept], [(0, len(point)), (0, 0)]), -np.log(steepness[kept]))

    def stretched(self, away: Floats, power: int) -> Floats:
        return away + self.axes @ (np.expm1(power * self.logs) * (away @ self.axes))


def shapes_of(fitted: StandardCoordinates, scratch: Scratch) -> ValueOrRef[Sequence[Shape]]:
    best = Shape(np.zeros(fitted.size), np.zeros((fitted.size, 0)), np.zeros(0))
    return scratch.put([best, *(Shape.of(fitted, position) for position in fitted.rivals)])


def jump(held: ValueOrRef[Sequence[Shape]], position: Floats, rng: np.random.Generator) -> tuple[Floats, float]:
    """Map one peak onto another, both at random. Return the new position, and the log of the change in volume."""
    shapes = fetch(held)
    here, there = (shapes[k] for k in rng.choice(len(shapes), 2, replace=False).tolist())
    moved = there.centre + there.stretched(here.stretched(position - here.centre, -1), 1)
    return moved, float(there.logs.sum() - here.logs.sum())
