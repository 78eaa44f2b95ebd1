"""The errors that an IMI run assumes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Errors:
    """The stds of a run, and the two numbers by which a mean of retrievals is better than one."""

    prior_error: float = 0.5
    obs_error: float | None = None
    boundary_error: float = 10.0
    oh_error: float = 0.1
    retrieval_correlation: float = 0.55
    transport_error: float = 4.5
