"""What each way of integrating over the Unknowns gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats
from fipsdask.solvers.gaussian.protocol import Estimate


@dataclass(frozen=True, eq=False)
class Integral(ABC):
    """The posterior of the Unknowns as weighted points, in the density's coordinates."""

    points: Floats
    weights: Floats
    rows: Floats  # of the density, at the points

    @abstractmethod
    def log_mass(self) -> Estimate:
        """Return the log of the density's integral: the evidence of the whole model."""

    @abstractmethod
    def draws(self, seed: int, count: int) -> Floats:
        """Return a point for each draw."""

    @abstractmethod
    def fine(self) -> tuple[Floats, Floats]:
        """Return enough points and weights for quantiles."""

    def node_for(self, point: Floats) -> int:
        """Return one of the `points` near a draw, such that draws reach each as often as its weight says."""
        return int(np.linalg.norm(self.points - point, axis=1).argmin())

    @property
    def diagnostics(self) -> dict[str, Floats]:
        return {}

    @property
    def chains(self) -> int:
        return 1
