"""What a prior's folder provides, so that the Hamiltonian sampler can draw from its posterior."""

from typing import Protocol

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays


class Coordinates(Protocol):
    """The posterior, in positions without bounds that are roughly standard normal. Fit for tasks."""

    @property
    def size(self) -> int: ...

    @property
    def rivals(self) -> tuple[Floats, ...]:
        """The positions of other peaks that matter."""

    def energy(self, position: Floats) -> tuple[Floats, float]:
        """Return the gradient and the value of the negative log density."""

    def values(self, position: Floats) -> Floats:
        """Return the free elements, and then the Unknowns."""


class SampledModel(Protocol):
    """One problem, as the client sees it. It is made from a Pass and saved arrays, and serves every gamma."""

    @property
    def free(self) -> Ints:
        """The elements that can vary, in the order in which the other members have them."""

    @property
    def rows(self) -> RowSample: ...

    def coordinates(self, gamma: float) -> ValueOrRef[Coordinates]: ...

    def mode(self, gamma: float, start: Floats, numbers: Floats) -> Floats:
        """Return the peak of the density of the free elements, at some values of the Unknowns."""

    def misfit(self, gamma: float, values: ValueOrRef[Floats]) -> float:
        """Return the misfit of the data, averaged over some rows of `Coordinates.values`."""

    def to_arrays(self) -> Arrays: ...
