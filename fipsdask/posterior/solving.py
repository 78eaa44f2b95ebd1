"""Plan a problem, solve it, or open one that was solved."""

import logging

from fipsdask import limits
from fipsdask.errors import SolveError, WideFrontError
from fipsdask.inference.choice import inference_for
from fipsdask.linalg.convergence import Convergence
from fipsdask.model.labels import counted
from fipsdask.posterior import migration
from fipsdask.posterior.posterior import REVISION, Posterior, checked_gamma
from fipsdask.problem import Problem
from fipsdask.runtime.clusters.supervision import check_workers
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import Resources, current_client
from fipsdask.runtime.scratch import FolderPath, Scratch, check_visible, scratch_place
from fipsdask.solvers.methods import METHODS
from fipsdask.solvers.planning.choice import choose, fallback_for, project
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.solvers.statistics.passes import Pass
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
    workdir: FolderPath | None = None,
    checkpoints: FolderPath | None = None,
) -> Plan:
    """Return how a problem would be solved, and what that would cost. It reads no data.

    It plans for the current client, or this process, unless given a count of workers and the memory and
    threads of each. Free space is checked in `workdir`, and for the current resources in the temporary folder.
    A factor that an earlier `solve` has kept there, or in `checkpoints`, needs no more room.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not {type(problem).__name__}. Open a stored one with open_problem.")
    kept = _checkpoints(problem, workdir, checkpoints)
    scratch = scratch_place(workdir) if workdir is not None or workers is None else None
    return choose(problem, method, Resources.of(workers, memory, threads), scratch, kept)


def solve(
    problem: Problem,
    method: str = "auto",
    gamma: float = 1.0,
    workdir: FolderPath | None = None,
    *,
    tolerance: float = Convergence.tolerance,
    max_iterations: int = Convergence.max_iterations,
    effective_size: int | None = None,
    checkpoints: FolderPath | None = None,
) -> Posterior:
    """Return the posterior, computed on the current Dask client or else in this process.

    `gamma` divides the observation error covariance. Large intermediate results live in a folder within
    `workdir`, by default the temporary folder, for as long as the Posterior does. Every worker must see it,
    so where they share no disk give a URL, "s3://bucket/path". `checkpoints` may be one too.
    `tolerance` and `max_iterations` bound the iterative method. Chains, which sample a Lognormal block or three
    or more Unknowns, run until every number has the `effective_size`, for at most `max_iterations` draws each.

    The work on a stored problem is kept in the folder `checkpoints`, by default one within `workdir` if that is
    given. A later solve then does only what is new: after an append, a changed prior, or an interruption.
    """
    gamma, chosen = checked_gamma(gamma), plan(problem, method, workdir=workdir, checkpoints=checkpoints)
    check_forward(problem)
    stored, _ = source_of(problem)
    check_workers(stored and stored.store)
    if missing := len(problem.given.obs) - len(problem.obs):
        logger.info("Left out %s whose value is NaN.", counted(missing, "observation"))
    for name in problem.indefinite:
        logger.warning("The %s is not positive semidefinite. Variances may be negative, and draws are refused.", name)
    kept = _checkpoints(problem, workdir, checkpoints)
    if stored is not None and checkpoints is not None and current_client() is not None:
        with Scratch(kept) as trial:
            check_visible(trial.folder, "Give `checkpoints` on a file system that they share, or as s3://bucket/path.")
    convergence = Convergence(tolerance, max_iterations, effective_size)
    limits.check(max_iterations, limits.ITERATIONS, "max_iterations")
    limits.check(effective_size or 0, limits.EFFECTIVE_SIZE, "The effective_size")
    fallback = fallback_for(chosen, scratch_place(workdir)) if method == "auto" else None
    # Fewer digits are still better than the iterative method's estimates.
    is_strict = fallback is not None and METHODS[fallback.method].is_exact
    try:
        return _solved(problem, Pass(problem, chosen, _scratch(workdir), kept), gamma, convergence, is_strict)
    except SolveError as error:
        if fallback is None:
            raise
        why = "would hold too many steps at once" if isinstance(error, WideFrontError) else "would lose digits"
    logger.info("The %s method %s on this problem, so the %s method solves it.", chosen.method, why, fallback.method)
    return _solved(problem, Pass(problem, fallback, _scratch(workdir), kept), gamma, convergence, False)


def _checkpoints(problem: Problem, workdir: FolderPath | None, given: FolderPath | None) -> Store | None:
    if given is not None:
        return scratch_place(given)
    stored, _ = source_of(problem)
    if workdir is None or stored is None:
        return None
    return scratch_place(workdir) / f"fipsdask-checkpoints-{checksum(str(stored.store))}"


def _solved(problem: Problem, data: Pass, gamma: float, convergence: Convergence, has_fallback: bool) -> Posterior:
    try:
        inference = inference_for(data, gamma, convergence, has_fallback=has_fallback)
        return Posterior(problem, inference, inference.mean)
    except BaseException:
        data.scratch.close()  # or the traceback, which a notebook keeps, would hold on to the files
        raise


def open_posterior(path: Location, workdir: FolderPath | None = None) -> Posterior:
    """Open a saved posterior. Its mean is at hand; the first use of its covariance factors it again."""
    arguments, saved = load_posterior(path)
    problem = Problem(**arguments)
    # Not refused if it does not fit: the mean and the problem can be read on any machine.
    resources = Resources.current()
    chosen = project(saved.method, Sizes.of(problem, resources), resources)
    data, arrays = Pass(problem, chosen, _scratch(workdir)), dict(saved.statistics)
    if arrays.pop(REVISION, None) is not None or not problem.parameters:
        return Posterior(problem, inference_for(data, saved.gamma, saved=arrays), saved.mean)
    inference = inference_for(data, saved.gamma, saved=migration.still_valid(arrays, problem))
    mean = migration.confirmed_mean(inference, saved.mean)
    return Posterior(problem, inference, saved.mean if mean is None else mean, is_confirmed=mean is not None)


def _scratch(workdir: FolderPath | None) -> Scratch:
    scratch = Scratch(workdir)
    check_visible(scratch.folder)
    return scratch
