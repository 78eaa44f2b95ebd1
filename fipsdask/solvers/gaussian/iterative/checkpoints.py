"""Where conjugate gradients keep their place, so that a solve which was killed goes on from its last iterations."""

import time
from dataclasses import dataclass, field

import numpy as np

from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.krylov import Iterate
from fipsdask.store.unfinished import Steps, is_due


@dataclass
class Bookmark:
    """That of one system. A solve checks its true residual at the end, wherever it went on from."""

    steps: Steps
    name: str
    since: float = field(default_factory=time.monotonic)
    is_open: bool = False  # whether an unfinished solve is kept

    def load(self) -> Iterate | None:
        if (kept := self.steps.read(self.name)) is None:
            return None
        self.is_open, zeros = "residual" in kept, np.zeros(kept["solution"].shape)
        residual, directions = kept.get("residual", zeros), kept.get("directions", zeros)
        return Iterate(kept["solution"], residual, directions, int(kept["count"][0]))

    def passed(self, now: Iterate) -> None:
        if is_due(self.since, 3 * now.solution.nbytes):
            self._write(now.iterations, solution=now.solution, residual=now.residual, directions=now.directions)
            self.is_open = True

    def finished(self, solution: Floats, count: int) -> None:
        if self.is_open:
            self._write(count, solution=solution)

    def _write(self, count: int, **arrays: Floats) -> None:
        self.steps.write(self.name, {**arrays, "count": np.array([float(count)])})
        self.since = time.monotonic()
