"""When iterations and chains stop."""

from dataclasses import dataclass
from numbers import Integral

from fipsdask.errors import InputError, SolveError


@dataclass(frozen=True)
class Convergence:
    """When an iteration stops: at this relative error in the norm of P, or else with an error."""

    tolerance: float = 1e-10
    max_iterations: int = 5000
    effective_size: int | None = None  # at which chains stop

    def __post_init__(self) -> None:
        if self.effective_size is not None and not (
            isinstance(self.effective_size, Integral) and self.effective_size >= 100
        ):
            raise InputError(f"The effective_size must be a whole number of at least 100, not {self.effective_size!r}.")
        if not 0 < self.tolerance < 1 or not isinstance(self.max_iterations, Integral) or self.max_iterations < 1:
            raise InputError(f"The tolerance must lie between 0 and 1, and max_iterations be 1 or more: {self}.")

    def distance(self, error: float, count: int) -> str:
        """Return how far an iteration is from stopping."""
        iteration = f"iteration {count + 1:,} of at most {self.max_iterations:,}"
        return f"error {error:.1e}, to reach {self.tolerance:g}; {iteration}"

    def failure(self, state: str) -> SolveError:
        return SolveError(
            f"The iterative method did not converge: {state}. Raise max_iterations or the tolerance, "
            "or give the cluster the memory and disk for method='state' or 'observation'."
        )
