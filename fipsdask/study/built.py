"""What building gives: the problem, and what a reader of its results must know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fipsdask.api import Problem
from fipsdask.study.fluxes.emissions import Emissions


@dataclass(frozen=True)
class Built:
    problem: Problem
    left_out: Mapping[tuple[str, str], int] = field(default_factory=dict)  # by what it is, and the reason
    obs_units: str = ""
    notes: Sequence[str] = ()  # sentences on what was taken for what
    emissions: Emissions | None = None  # for a state on a grid
    gamma: float | None = None  # where the problem's own files can state it
    interest: np.ndarray | None = None  # the state's elements that lie in a region of interest, where it has one
