"""What the Hamiltonian sampler needs of a posterior."""

from typing import Any, Protocol

from fipsdask.linalg.arrays import Floats


class Coordinates(Protocol):
    """The posterior, in positions without bounds that are roughly standard normal. Fit for tasks."""

    @property
    def size(self) -> int: ...

    @property
    def rivals(self) -> tuple[Floats, ...]:
        """The positions of other peaks that matter."""

    def energy(self, positions: Floats, /) -> tuple[Floats, Any]:
        """Return the gradient and the value of the negative log density, at each row of positions."""

    def values(self, positions: Floats, /) -> Floats:
        """Return the free elements, and then the Unknowns, at each row of positions."""
