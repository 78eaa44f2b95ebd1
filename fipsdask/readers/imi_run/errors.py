"""The errors that an IMI run assumes: its config's, unless the user chooses others."""

import math
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.readers.imi_run.config import Config

RETRIEVAL_ERROR = 15.0
MOST_MEMBERS = 1000


@dataclass(frozen=True)
class Choices:
    """What the user sets in place of the run's config. None leaves the config in force."""

    prior_error: float | None = None
    obs_error: float | None = None
    boundary_error: float | None = None
    oh_error: float | None = None
    retrieval_correlation: float = 0.55
    transport_error: float = 4.5
    buffer_error: float | None = None
    gamma: float | None = None
    lognormal: bool | None = None
    start: datetime | None = None
    end: datetime | None = None

    def __post_init__(self) -> None:
        for name in ("obs_error", "gamma"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a number above 0, not {value!r}.")

    def std_of_means(self, obs_error: float | None, counts: Any, is_release_1: bool) -> Any:
        """Return the stds of means of retrievals. `obs_error` is that of a single one."""
        single, shared = obs_error or RETRIEVAL_ERROR, self.retrieval_correlation

        def variance(retrievals: Any) -> Any:
            return single**2 * ((1 - shared) / retrievals + shared) + self.transport_error**2

        ratio = variance(counts) / variance(1)
        return single * (ratio if is_release_1 else ratio**0.5)  # IMI 1 scales the std by the ratio of variances


@dataclass(frozen=True)
class Hyperparameters:
    """One set of hyperparameters. The prior's are plain stds, also where it is lognormal."""

    prior_error: float
    obs_error: float | None  # None if nobody states it
    gamma: float
    boundary_error: float
    oh_error: float | None  # None if it is prior_error, with no weight
    buffer_error: float | None  # None if it is prior_error


def members(config: Config, choices: Choices, has_boundary: bool, has_oh: bool) -> list[Hyperparameters]:
    """Return every combination of the values that the config lists."""
    # IMI 2.2 solves a regional Gaussian run with the emissions' error for OH, whatever PriorErrorOH says.
    ignores_oh_error = has_oh and config.release == "2.2" and config.is_regional and not config.is_lognormal
    listed: dict[str, list[Any]] = {
        "prior_error": list(map(_plain_std, config.prior_error)) if config.is_lognormal else config.prior_error,
        "obs_error": config.obs_error or [None],
        "gamma": config.gamma,
        "boundary_error": config.boundary_error[: None if has_boundary else 1],
        "oh_error": [None] if ignores_oh_error else config.oh_error[: None if has_oh else 1],
        "buffer_error": config.buffer_error if config.is_lognormal else [None],
    }
    values = [own if (chosen := getattr(choices, name)) is None else [chosen] for name, own in listed.items()]
    if (count := math.prod(map(len, values))) > MOST_MEMBERS:
        raise InputError(
            f"The lists of errors in the run's config make {count:,} combinations, and the limit is "
            f"{MOST_MEMBERS:,}. Choose some of them, such as prior_error = 0.5."
        )
    return [Hyperparameters(*member) for member in product(*values)]


def _plain_std(geometric: float) -> float:
    """Return the std of a lognormal whose mean is 1."""
    return math.sqrt(math.expm1(math.log(geometric) ** 2))


def log_std(std: Any) -> Any:
    """Return the std of the log of a lognormal whose mean is 1."""
    return np.sqrt(np.log1p(np.square(std)))
