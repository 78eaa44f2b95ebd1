"""The table of methods. A new method is a folder in `gaussian`, and an entry here."""

from collections.abc import Callable
from dataclasses import dataclass

from fipsdask.linalg.convergence import Convergence
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.iterative import projection as iterative
from fipsdask.solvers.gaussian.iterative.solver import IterativeSolver
from fipsdask.solvers.gaussian.observation import projection as observation
from fipsdask.solvers.gaussian.observation.solver import ObservationSolver
from fipsdask.solvers.gaussian.prior import Prior
from fipsdask.solvers.gaussian.protocol import Solver
from fipsdask.solvers.gaussian.sequential import projection as sequential
from fipsdask.solvers.gaussian.sequential.solver import SequentialSolver
from fipsdask.solvers.gaussian.state import projection as state
from fipsdask.solvers.gaussian.state.indefinite import IndefiniteSolver
from fipsdask.solvers.gaussian.state.solver import StateSolver
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.solvers.statistics.passes import Pass


@dataclass(frozen=True)
class Method:
    project: Callable[[Sizes, Resources], Plan]
    solver: type[Solver]
    handicap: tuple[float, float]  # "auto" charges it this many seconds more, and this many times as long
    is_exact: bool  # in its evidence, which Unknowns need
    from_statistics: bool = False  # whether it works from Statistics, which samplers and small fits need
    indefinite: type[Solver] | None = None  # its form for a covariance that has no root
    suits: Callable[[Sizes], bool] = lambda _: True  # whether "auto" considers it
    hindrance: Callable[[Sizes], str] = lambda _: ""  # a sentence on what makes it large, for a refusal
    fallbacks: tuple[str, ...] = ()  # that "auto" moves to, if it turns out not to suit a problem

    def charge(self, seconds: float) -> float:
        return self.handicap[0] + self.handicap[1] * seconds


# The state method keeps its digits on any problem, and gives everything exactly and cheaply afterwards. The
# iterative one must estimate some results, and its projected time is only a guess for the mean alone.
METHODS = {
    "state": Method(
        state.project, StateSolver, (0, 1), is_exact=True, from_statistics=True, indefinite=IndefiniteSolver
    ),
    "observation": Method(observation.project, ObservationSolver, (1, 1.5), is_exact=True, fallbacks=("state",)),
    "sequential": Method(
        sequential.project,
        SequentialSolver,
        (1, 1.5),
        is_exact=True,
        suits=sequential.is_long,
        hindrance=sequential.hindrance,
        fallbacks=("state", "observation", "iterative"),
    ),
    "iterative": Method(iterative.project, IterativeSolver, (3600, 100), is_exact=False),
}


def solver_for(
    data: Pass, prior: Prior | None = None, *, convergence: Convergence | None = None, has_fallback: bool = False
) -> Solver:
    """Return the solver of the plan's method. It takes any Unknowns to be 1."""
    method = METHODS[data.plan.method]
    kind = method.indefinite if method.indefinite and data.inputs.indefinite else method.solver
    return kind(data, prior or Prior.of(data), convergence=convergence or Convergence(), has_fallback=has_fallback)
