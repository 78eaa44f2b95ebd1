"""Plan a problem, solve it, or open one that was solved."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from fipsdask import limits
from fipsdask.errors import PlanError, SolveError
from fipsdask.linalg.convergence import Convergence
from fipsdask.model.labels import counted
from fipsdask.posterior import migration
from fipsdask.posterior.posterior import REVISION, Posterior, checked_gamma
from fipsdask.posterior.sampled import SampledPosterior
from fipsdask.problem import Problem
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Folder, Scratch, check_visible, scratch_place
from fipsdask.runtime.supervision import check_workers
from fipsdask.solvers.gaussian.protocol import Statistics
from fipsdask.solvers.planning.choice import choose, project, solver_for
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.store.forward import check_forward, source_of
from fipsdask.store.manifest import Location, checksum
from fipsdask.store.posterior import load_posterior

logger = logging.getLogger(__name__)


def plan(
    problem: Problem,
    method: str = "auto",
    *,
    workers: int | None = None,
    memory: str | float | None = None,
    threads: int | None = None,
    workdir: Folder | None = None,
) -> Plan:
    """Return how a problem would be solved, and what that would cost. It reads no data.

    It plans for the current client, or this process, unless given a count of workers and the memory and
    threads of each. Free space is checked in `workdir`, and for the current resources in the temporary folder.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not {type(problem).__name__}. Open a stored one with open_problem.")
    scratch = scratch_place(workdir) if workdir is not None or workers is None else None
    return choose(problem, method, Resources.of(workers, memory, threads), scratch)


def solve(
    problem: Problem,
    method: str = "auto",
    gamma: float = 1.0,
    workdir: Folder | None = None,
    *,
    tolerance: float = Convergence.tolerance,
    max_iterations: int = Convergence.max_iterations,
    effective_size: int | None = None,
    checkpoints: Folder | None = None,
) -> Posterior:
    """Return the posterior, computed on the current Dask client or else in this process.

    `gamma` divides the observation error covariance. Large intermediate results live in a folder within
    `workdir`, by default the temporary folder, for as long as the Posterior does. Every worker must see it.
    `tolerance` and `max_iterations` bound the iterative method. With a Lognormal block, chains run until every
    element has the `effective_size`, for at most `max_iterations` draws each.

    The work on a stored problem is kept in the folder `checkpoints`, by default one within `workdir` if that is
    given. A later solve then does only what is new: after an append, a changed prior, or an interruption.
    """
    gamma, chosen = checked_gamma(gamma), plan(problem, method, workdir=workdir)
    check_forward(problem)
    stored, _ = source_of(problem)
    check_workers(stored and stored.store)
    if missing := len(problem.given.obs) - len(problem.obs):
        logger.info("Left out %s whose value is NaN.", counted(missing, "observation"))
    for name in problem.indefinite:
        logger.warning("The %s is not positive semidefinite. Variances may be negative, and draws are refused.", name)
    kept = _checkpoints(problem, workdir) if checkpoints is None else scratch_place(checkpoints)
    convergence, fallback = Convergence(tolerance, max_iterations, effective_size), None
    limits.check(max_iterations, limits.ITERATIONS, "max_iterations")
    limits.check(effective_size or 0, limits.EFFECTIVE_SIZE, "The effective_size")
    if method == "auto" and chosen.method == "observation":
        with suppress(PlanError):
            fallback = plan(problem, "state", workdir=workdir)
    try:
        return _solved(
            problem, chosen, gamma, workdir, convergence=convergence, has_fallback=bool(fallback), checkpoints=kept
        )
    except SolveError:
        if fallback is None:
            raise
    logger.info("The observation method would lose digits on this problem, so the state method solves it.")
    return _solved(problem, fallback, gamma, workdir, checkpoints=kept)


def _checkpoints(problem: Problem, workdir: Folder | None) -> Path | None:
    stored, _ = source_of(problem)
    if workdir is None or stored is None:
        return None
    return scratch_place(workdir) / f"fipsdask-checkpoints-{checksum(str(stored.store))}"


def _solved(problem: Problem, chosen: Plan, gamma: float, workdir: Folder | None, **options: Any) -> Posterior:
    scratch = _scratch(workdir)
    try:
        return _kind(problem)(problem, solver_for(problem, chosen, scratch, **options), gamma)
    except BaseException:
        scratch.close()  # or the traceback, which a notebook keeps, would hold on to the files
        raise


def open_posterior(path: Location, workdir: Folder | None = None) -> Posterior:
    """Open a saved posterior. Its mean is at hand; the first use of its covariance factors it again."""
    arguments, saved = load_posterior(path)
    problem = Problem(**arguments)
    # Not refused if it does not fit: the mean and the problem can be read on any machine.
    resources = Resources.current()
    chosen = project(saved.method, Sizes.of(problem, resources), resources)
    statistics: Statistics = {name: array for name, array in saved.statistics.items() if name != REVISION}
    if is_doubtful := bool(problem.parameters) and REVISION not in saved.statistics:
        statistics = migration.still_valid(statistics, problem)
    solver = solver_for(problem, chosen, _scratch(workdir), saved=statistics)
    posterior = _kind(problem)(problem, solver, saved.gamma, saved.mean)
    if is_doubtful:
        migration.confirm_mean(posterior)
    return posterior


def _kind(problem: Problem) -> type[Posterior]:
    return SampledPosterior if len(problem.prior_cov.lognormal) else Posterior


def _scratch(workdir: Folder | None) -> Scratch:
    scratch = Scratch(workdir)
    check_visible(scratch.folder, "Pass a workdir on a file system that they share.")
    return scratch
