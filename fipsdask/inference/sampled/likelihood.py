"""What the sampler needs to know of the observations.

States are rows, on the elements that can vary. Each class of observations has a factor on its precision, through
which Unknowns act, and `logs` has a row of their logs for each state.
"""

from typing import NamedTuple, Protocol, Self

from fipsdask.linalg.arrays import Floats


class Fit(NamedTuple):
    """A negative log density and its gradients, with a row for each state."""

    energy: Floats
    gradient: Floats  # along the state
    by_logs: Floats  # along the logs of the factors


class Likelihood(Protocol):
    """Fit for tasks."""

    @property
    def classes(self) -> int: ...

    def with_gamma(self, gamma: float) -> Self:
        """Return the likelihood with every error's variance divided by gamma."""

    def at(self, states: Floats, logs: Floats) -> Fit:
        """Return the negative log likelihood, with the part of its normalization that the factors change."""

    def misfits(self, states: Floats, logs: Floats) -> Floats:
        """Return for each state a sum that is near the count of observations if the errors are as stated."""

    def diagonal(self, state: Floats, logs: Floats) -> Floats:
        """Return the diagonal of the Gauss-Newton curvature at one state. An estimate will do."""

    def curvature(self, state: Floats, logs: Floats, weights: Floats) -> Floats:
        """Return a new matrix: each class's Gauss-Newton curvature at one state, times its weight, summed."""
