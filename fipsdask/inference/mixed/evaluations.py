"""Evaluations of the evidence that outlive a kill.

The search and the lattices are deterministic. So a run that is resumed asks for the same values of the Unknowns in
the same order, finds those that were kept, and goes on where they end.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil

import numpy as np

from fipsdask.inference.unknowns.density import Evaluate
from fipsdask.linalg.arrays import Floats
from fipsdask.solvers.statistics.checkpoint_keys import model_key
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store import unfinished
from fipsdask.store.arrays import digest
from fipsdask.store.manifest import checksum
from fipsdask.store.unfinished import Steps


@dataclass(eq=False)
class KeptEvaluations:
    """`evaluate`, on the client, in rounds between which it keeps the rows that are new."""

    evaluate: Evaluate
    width: int  # how many points are evaluated side by side
    data: Pass
    gamma: float
    steps: Steps
    _new: dict[bytes, tuple[Floats, Floats]] = field(default_factory=dict)  # the numbers and the row of each point
    _seconds: float = 0.0  # that the new ones took
    _pace: float = np.inf  # the seconds that a point took in the last round
    _open: tuple[str, Floats | None] = ("", None)  # the step that was last read, and its rows

    def __call__(self, numbers: Floats) -> Floats:
        rows, missing = np.empty((len(numbers), 2 + self.data.inputs.shape[1])), []
        for k, point in enumerate(numbers):
            if (row := self._row(point.tobytes())) is None:
                missing.append(k)
            else:
                rows[k] = row
        while missing:
            waves = max(ceil(unfinished.LEAST_SECONDS / self._pace / self.width), 1)
            some, missing = missing[: waves * self.width], missing[waves * self.width :]
            rows[some] = self._round(numbers[some])
        return rows

    def _round(self, numbers: Floats) -> Floats:
        began = time.monotonic()
        rows = self.evaluate(numbers)
        seconds = max(time.monotonic() - began, 1e-9)
        self._pace, self._seconds = seconds / len(numbers), self._seconds + seconds
        for point, row in zip(numbers, rows, strict=True):
            if np.isfinite(row[0]):  # a failure may have a passing cause
                self._new[point.tobytes()] = point, row.copy()
        if self._new and self._seconds >= unfinished.LEAST_SECONDS:
            self._keep()
        return rows

    def _keep(self) -> None:
        numbers, rows = (np.array(each) for each in zip(*self._new.values(), strict=True))
        if unfinished.is_due(time.monotonic() - self._seconds, rows.nbytes):
            # Where an Unknown is least, it hides the least of any known term that is added to it.
            probes = numbers[np.unique([rows[:, 0].argmax(), *numbers.argmin(axis=0)])]
            about = {"numbers": numbers, "probes": probes, "gamma": np.array([self.gamma])}
            self.steps.write(name := self._name(**about), {**about, "rows": rows})
            self._places |= {point: (name, k) for k, point in enumerate(self._new)}
        self._new, self._seconds = {}, 0.0

    def _name(self, numbers: Floats, probes: Floats, gamma: Floats) -> str:
        """Return a key of the points, and of the whole model at some of them."""
        models = [model_key(self.data.inputs.at(point)) for point in probes]
        return checksum([digest(gamma), digest(numbers), models])

    @cached_property
    def _places(self) -> dict[bytes, tuple[str, int]]:
        """The step that holds each point, and its row there. Steps of another model are removed."""
        places: dict[bytes, tuple[str, int]] = {}
        count = len(self.data.inputs.parameters)
        for name in self.steps.names():
            kept = self.steps.read(name, "numbers", "probes", "gamma")
            if kept is None or kept["probes"].shape[1] != count or name != self._name(**kept):
                self.steps.remove(name)
            elif kept["gamma"][0] == self.gamma:
                places |= {point.tobytes(): (name, k) for k, point in enumerate(kept["numbers"])}
        return places

    def _row(self, point: bytes) -> Floats | None:
        if point in self._new:
            return self._new[point][1]
        if point not in self._places:
            return None
        name, k = self._places[point]
        if self._open[0] != name:
            kept = self.steps.read(name, "rows")
            self._open = name, None if kept is None else kept["rows"]
        return None if self._open[1] is None else self._open[1][k]
