"""The plans of problems whose state is sampled: with dense matrices by the state method, or else through products."""

from dataclasses import replace

from fipsdask.errors import InputError, PlanError
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.iterative import projection as iterative
from fipsdask.solvers.gaussian.state import projection as state
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import BLAS_FLOPS, SPARSE_FLOPS, TYPICAL_ITERATIONS
from fipsdask.solvers.planning.sizes import Sizes

DENSE, PRODUCTS = "state", "iterative"
MOST_REFACTORED = 300  # elements, if every step factors the prior
GRADIENTS = 30_000  # that chains usually take in all
MEMORY_BYTES = 1e10  # that one thread reads in a second
STEP_SECONDS, ELEMENT_SECONDS = 2e-4, 2e-7  # of a gradient beside its products: once, and for each element
DRAWS, KEPT_ENTRIES = 2_000, 2**27  # that chains usually keep, and the most numbers in those
FITTED_CURVATURES = 20  # that a dense fit forms
MOST_DIRECTIONS, BASIS_ENTRIES, HELD_ENTRIES = 4_096, 2**24, 2**25  # of a low-rank fit, in the rows and in the state
# Dense coordinates look for further peaks, and mix faster where the data determine single elements.
PRODUCTS_HANDICAP = 60.0, 2.0

SAMPLED = "a Lognormal or Bounded block, or errors or a forward model that chains must sample"


def methods_for(sizes: Sizes, method: str) -> list[str]:
    """Return the methods that can sample a problem, of those asked for, or say why none can."""
    if sizes.is_indefinite:
        raise InputError(f"The {sizes.indefinite[0]} is not positive semidefinite, so it cannot go with {SAMPLED}.")
    if method not in ("auto", DENSE, PRODUCTS):
        raise PlanError(f"With {SAMPLED}, the method must be 'auto', {DENSE!r} or {PRODUCTS!r}, not {method!r}.")
    if sizes.classes is None and sizes.observations:
        raise PlanError(
            f"With {SAMPLED}, Unknowns may only scale the errors of whole groups of observations. "
            "Write the error as a product, like Unknown * stds."
        )
    if sizes.is_prior_correlation_fixed:
        return [DENSE, PRODUCTS] if method == "auto" else [method]
    if method == PRODUCTS or sizes.elements > MOST_REFACTORED:
        raise PlanError(
            f"Where chains sample the state and an Unknown is in the prior's correlation, the state may have at most "
            f"{MOST_REFACTORED} elements and the method must be {DENSE!r}. This one has {sizes.elements:,}. "
            "Coarsen it, or give the correlation a value."
        )
    return [DENSE]


def charge(plan: Plan) -> float:
    """Return the seconds by which plans are compared."""
    return plan.seconds if plan.method == DENSE else PRODUCTS_HANDICAP[0] + PRODUCTS_HANDICAP[1] * plan.seconds


def project(method: str, sizes: Sizes, resources: Resources) -> Plan:
    return _with_products(sizes, resources) if method == PRODUCTS else _with_matrices(sizes, resources)


def most_directions(sizes: Sizes) -> int:
    """Return the largest rank of the fit to what the data add."""
    fitting = max(BASIS_ENTRIES // max(sizes.observations, 1), 16)
    return min(sizes.observations, sizes.root_width + sizes.flat, MOST_DIRECTIONS, fitting)


def held_directions(sizes: Sizes) -> int:
    """Return the rank up to which those directions are quicker to read from memory than to get through products."""
    width, seconds = sizes.root_width + sizes.flat, _forward_seconds(sizes) + _root_seconds(sizes) + STEP_SECONDS
    return int(min(seconds * MEMORY_BYTES / 8, HELD_ENTRIES) / width)


def _forward_seconds(sizes: Sizes) -> float:
    """Return the time of H times one vector."""
    return 8 * sizes.entries / MEMORY_BYTES if sizes.is_dense else 2 * sizes.entries / SPARSE_FLOPS


def _root_seconds(sizes: Sizes) -> float:
    """One vector gets less from BLAS than a panel does."""
    return 2 * sizes.prior_flops / BLAS_FLOPS + ELEMENT_SECONDS / 20 * sizes.panel_height


def _held_bytes(sizes: Sizes) -> float:
    """Return the memory of H in double precision, and of the factor of R."""
    return (8 if sizes.is_dense else 12) * sizes.entries + 12.0 * sizes.observations * sizes.largest_factored


def _kept_bytes(sizes: Sizes) -> float:
    return 8.0 * min(DRAWS * sizes.elements, KEPT_ENTRIES)


def _with_matrices(sizes: Sizes, resources: Resources) -> Plan:
    """A gradient reads its matrices once, and memory sets its pace."""
    plan, n, m = state.project(sizes, resources), sizes.elements, sizes.observations
    matrices = (1 if sizes.needs_rows else sizes.classes or 1) + (5 if sizes.unknowns else 3)
    held = _held_bytes(sizes) if sizes.needs_rows else 0.0
    step = 4.0 * matrices * n**2 / MEMORY_BYTES + STEP_SECONDS
    fitting = FITTED_CURVATURES * (float(n) ** 3 / BLAS_FLOPS + sizes.needs_rows * plan.seconds * resources.slots)
    if sizes.needs_rows:
        step += 2 * _forward_seconds(sizes) + ELEMENT_SECONDS / 4 * m
    # Student-t errors alone leave a posterior so nearly Gaussian that a draw takes few steps.
    is_mild = sizes.student and not (sizes.constrained or sizes.unknowns)
    gradients = GRADIENTS / 3 if is_mild else GRADIENTS
    return replace(
        plan,
        task_bytes=max(plan.task_bytes, 8.0 * (2 * matrices + 3) * n**2 + held + 2e8),
        disk_bytes=plan.disk_bytes + 3 * 8.0 * matrices * n**2 + held + 2 * _kept_bytes(sizes),
        flops=plan.flops + gradients * (2.0 * matrices * n**2 + 4 * sizes.needs_rows * sizes.entries),
        seconds=plan.seconds + fitting + gradients * step / min(resources.slots, 4),
    )


def _with_products(sizes: Sizes, resources: Resources) -> Plan:
    """A gradient takes four products with H and the prior's root, and six with the fitted directions."""
    plan, m, width = iterative.project(sizes, resources), sizes.observations, sizes.root_width + sizes.flat
    rank, product = most_directions(sizes), _forward_seconds(sizes) + _root_seconds(sizes)
    held = 8.0 * width * min(rank, held_directions(sizes))
    step = 4 * product + 6 * (held + 8 * m * rank) / MEMORY_BYTES + 5 * STEP_SECONDS + ELEMENT_SECONDS * (width + m)
    step += 2 * _root_seconds(sizes) * {"none": 0, "direct": 1, "iterated": TYPICAL_ITERATIONS}[sizes.bounded_solve]
    fitting = 8 * rank * product + 10.0 * m * rank**2 / BLAS_FLOPS + GRADIENTS / 30 * step
    roots = sum(8.0 * side**2 for side in sizes.dense_sides) + sum(grid.root_bytes for grid in sizes.grids)
    mapped = _held_bytes(sizes) + roots * (2 if sizes.bounded_solve == "direct" else 1)
    working = 2 * held + 40.0 * m * rank + 32.0 * rank**2 + 2_500.0 * sizes.longest + 2e8
    return replace(
        plan,
        task_bytes=max(sizes.reading_bytes + sizes.whitening_bytes, mapped + working),
        disk_bytes=sizes.staged_bytes + mapped + held + 2 * _kept_bytes(sizes),
        flops=10 * GRADIENTS * (2 * sizes.entries + sizes.prior_flops),
        passes=1,
        is_iterated=False,
        seconds=fitting + GRADIENTS * step / min(resources.slots, 4),
    )
