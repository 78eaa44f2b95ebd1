"""The errors that an IMI run assumes."""

from dataclasses import dataclass
from typing import Any

RETRIEVAL_ERROR = 15.0


@dataclass(frozen=True)
class Errors:
    """The stds of a run, and the two numbers by which a mean of retrievals is better than one."""

    prior_error: float = 0.5
    obs_error: float | None = None
    boundary_error: float = 10.0
    oh_error: float = 0.1
    retrieval_correlation: float = 0.55
    transport_error: float = 4.5

    def of_means(self, counts: Any) -> Any:
        """Return the stds of means of retrievals. `obs_error` is that of a single one."""
        single, shared = RETRIEVAL_ERROR if self.obs_error is None else self.obs_error, self.retrieval_correlation

        def variance(retrievals: Any) -> Any:
            return single**2 * ((1 - shared) / retrievals + shared) + self.transport_error**2

        return single * (variance(counts) / variance(1)) ** 0.5
