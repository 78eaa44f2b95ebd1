"""Plan a problem, solve it, or open one that was solved."""

import logging

from fipsdask import limits
from fipsdask.errors import InputError, SolveError, WideFrontError
from fipsdask.inference import matrix_free
from fipsdask.inference.choice import inference_for, is_sampled
from fipsdask.inference.nonlinear.sampling import check_affordable
from fipsdask.linalg.convergence import Convergence
from fipsdask.model.labels import counted
from fipsdask.model.operators.free import is_matrix_free
from fipsdask.model.operators.nonlinear import function_of
from fipsdask.posterior import migration
from fipsdask.posterior.posterior import REVISION, Posterior, checked_gamma
from fipsdask.problem import Problem
from fipsdask.runtime.clusters.supervision import check_workers
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import Resources, current_client
from fipsdask.runtime.scratch import FolderPath, Scratch, check_visible, scratch_place
from fipsdask.solvers.methods import METHODS
from fipsdask.solvers.planning.choice import choose, fallback_for, project
from fipsdask.solvers.planning.nonlinear import plan_nonlinear
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.products import plan_products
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
    sample: bool | None = None,
) -> Plan:
    """Return how a problem would be solved and what that would cost, without reading H.

    Parameters
    ----------
    problem : Problem
        The problem.
    method : str, default "auto"
        A method, as for `solve`.
    workers, threads : int, optional
        The count of workers to plan for, and the threads of each. By default the plan is for the current Dask client,
        or else for this process.
    memory : str or float, optional
        The memory of each of those workers, such as "4GB".
    workdir : path, optional
        The folder whose free space is checked. For the current client or process, the default is the temporary folder.
    checkpoints : path, optional
        As for `solve`. A factor that an earlier solve has kept here, or in `workdir`, needs no more room.
    sample : bool, optional
        As for `solve`. The plan of a `Nonlinear` model counts its runs. If it has a large Jacobian, that is called
        once, to learn its form.

    Returns
    -------
    Plan

    Raises
    ------
    PlanError
        If the problem does not fit.

    Examples
    --------
    >>> fd.plan(fd.examples.towers(), workers=2, memory="2GB").method
    'state'
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not {type(problem).__name__}. Open a stored one with open_problem.")
    kept = _checkpoints(problem, workdir, checkpoints)
    scratch = scratch_place(workdir) if workdir is not None or workers is None else None
    resources = Resources.of(workers, memory, threads)
    if sample not in (None, True, False):
        raise InputError(f"sample must be True, False or None, not {sample!r}.")
    is_wanted = sample is None or bool(sample)
    if (function := function_of(problem.forward.matrix)) is not None:
        return plan_nonlinear(problem, function, is_wanted, method, resources, scratch)
    if not is_wanted and is_sampled(problem):
        raise InputError("sample=False is for a Nonlinear model. This linear problem must be sampled, so leave it out.")
    if is_matrix_free(problem.forward.matrix):
        return plan_products(problem, method, resources, scratch)
    return choose(problem, method, resources, scratch, kept)


def solve(
    problem: Problem,
    method: str = "auto",
    gamma: float = 1.0,
    workdir: FolderPath | None = None,
    *,
    tolerance: float | None = None,
    max_iterations: int = Convergence.max_iterations,
    effective_size: int | None = None,
    checkpoints: FolderPath | None = None,
    sample: bool | None = None,
) -> Posterior:
    r"""Return the posterior of a problem, computed on the current Dask client or else in this process.

    With Gaussian priors and errors, the posterior is Gaussian, with this covariance and mean:

    .. math::

        \hat S = (B^{-1} + \gamma H^T R^{-1} H)^{-1}, \qquad
        \hat x = x_0 + \gamma \hat S H^T R^{-1} (y - H x_0 - c)

    Parameters
    ----------
    problem : Problem
        The problem.
    method : {"auto", "state", "observation", "sequential", "iterative"}, default "auto"
        How to solve. All methods solve the same problem, and differ in their cost. With "auto", the plan chooses.
    gamma : float, default 1
        A number that divides R, so that below 1 the observations count for less.
    workdir : path or str, optional
        Where large intermediate results are kept, for as long as the Posterior lives. By default it is Dask's temporary
        folder. Every worker must see it, so where they share no disk give "s3://bucket/path".
    tolerance : float, optional
        The error at which the iterative method stops, by default 1e-10. Where H is a LinearOperator the default is
        1e-6, and it bounds the relative error of each std, and the error of each mean in posterior stds.
    max_iterations : int, default 5000
        The iterations after which the iterative method fails. Where the posterior is sampled, it is the most draws of
        each chain.
    effective_size : int, optional
        Chains run until every number that they sample has this many effective draws. By default that is 400 to 4,000
        with a `Lognormal` block, by the size of the state, and otherwise 1,000.
    checkpoints : path or str, optional
        Where the work on a stored problem is kept, so that a later solve does only what is new: after an append, a
        changed prior or an interruption. By default it is a folder within `workdir`, if that is given.
    sample : bool, optional
        For a `Nonlinear` model. By default its posterior is sampled, unless the model's runs would take over an hour,
        which raises PlanError. True samples at any cost. False stops at the mode and the Laplace approximation.

    Returns
    -------
    Posterior

    Raises
    ------
    PlanError
        If the problem does not fit the workers.
    SolveError
        If the arithmetic cannot give a trustworthy answer, or if iterations or chains do not converge.

    Examples
    --------
    >>> posterior = fd.solve(fd.examples.two_regions())
    >>> posterior.mean["flux"].round(2).to_dict()
    {'north': 11.97, 'south': 9.57}
    """
    gamma, chosen = checked_gamma(gamma), plan(problem, method, workdir=workdir, checkpoints=checkpoints, sample=sample)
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
    if tolerance is None:
        tolerance = Convergence.tolerance if chosen.products is None else matrix_free.TOLERANCE
    convergence = Convergence(tolerance, max_iterations, effective_size)
    limits.check(max_iterations, limits.ITERATIONS, "max_iterations")
    limits.check(effective_size or 0, limits.EFFECTIVE_SIZE, "The effective_size")
    if chosen.runs is not None:
        data = Pass(problem, chosen, _scratch(workdir))
        if sample is None:
            check_affordable(data)
        return _solved(problem, data, gamma, convergence, False)
    if chosen.products is not None:
        problem = matrix_free.with_products(problem, chosen.products, _scratch(workdir))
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
    """Open a saved posterior. Its mean is at hand, and the first use of its covariance factors that again.

    Parameters
    ----------
    path : path or str
        A store that `Posterior.to_zarr` or a run wrote, as a folder or as "s3://bucket/path".
    workdir : path or str, optional
        Where scratch files go, as for `solve`.

    Returns
    -------
    Posterior

    Examples
    --------
    >>> fd.solve(fd.examples.two_regions()).to_zarr("posterior.zarr")
    >>> fd.open_posterior("posterior.zarr").mean.values.round(2)
    array([11.97,  9.57])
    """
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
