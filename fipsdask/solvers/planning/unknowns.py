"""What integrating over Unknowns costs, counted in fits: conditional posteriors at given values of them."""

from dataclasses import replace

from fipsdask.errors import PlanError
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import BLAS_FLOPS, dense_fit

MOST_ON_LATTICES = 2  # Unknowns
LATTICE_FITS = {1: 30, 2: 130}  # if fits are dear
LATTICE_NODES = 0.3  # the share of those that the results are a mixture of
SAMPLED_FLOPS = 1e9  # of a fit, up to which more Unknowns are sampled. Beyond it their density is interpolated.
SAMPLED_FITS, SAMPLED_NODES = 5000, 1000
MOST_BY_NEWTON = 6  # Unknowns whose peaks are climbed by Newton's method. More follow the gradient.
MOST_PAIRED = 8  # Unknowns whose correlations the nodes have too
MOST_NODES = 100  # for each peak, unless the moments of the Unknowns need more
LONGEST_SECONDS = 86_400


def first_values(unknowns: int) -> int:
    """Return how many values of the density about a peak are interpolated at first."""
    return 24 + 6 * unknowns


def takes_chains(unknowns: int, flops: float | None) -> bool:
    """`flops` is the work of a fit within a task, or None if each is a solve on the cluster."""
    return unknowns > MOST_ON_LATTICES and flops is not None and flops <= SAMPLED_FLOPS


def _flops(plan: Plan) -> float | None:
    return dense_fit(plan.sizes, plan.resources) if plan.method == "state" else None


def fits(plan: Plan) -> int:
    count, flops = plan.sizes.unknowns, _flops(plan)
    if count <= MOST_ON_LATTICES:
        return LATTICE_FITS[count]
    if takes_chains(count, flops):
        return SAMPLED_FITS
    expansion = (count + 1) * (count + 2) // 2 + count
    # A gradient takes three fits within a task, and otherwise two for each Unknown.
    by_gradients = 30 * count + expansion if flops is None else 50 + 7 * count
    climbing = 4 * expansion if count <= MOST_BY_NEWTON else by_gradients
    return climbing + 19 * count + first_values(count) + 2 * round(nodes(plan))


def nodes(plan: Plan) -> float:
    """Return how many conditional posteriors the results are a mixture of."""
    if (count := plan.sizes.unknowns) <= MOST_ON_LATTICES:
        return LATTICE_NODES * LATTICE_FITS[count] if count else 1
    if takes_chains(count, _flops(plan)):
        return SAMPLED_NODES
    moments = (count + 1) * (count + 2) // 2 if count <= MOST_PAIRED else 2 * count + 1
    return max(min(2 * moments, MOST_NODES), moments)


def with_unknowns(plan: Plan) -> Plan:
    """Return a plan with the cost of integrating over Unknowns added."""
    sizes, flops, count = plan.sizes, _flops(plan), fits(plan)
    # Nodes that are solved on the cluster are kept.
    factor = 4.0 * (sizes.elements if plan.method == "state" else sizes.observations) ** 2
    each = factor * (2 if sizes.is_prior_diagonal else 3) + sizes.kept_bytes
    kept = (plan.disk_bytes if plan.method == "sequential" else each) * nodes(plan)
    if sizes.unknowns <= MOST_ON_LATTICES:
        kept *= 2 if flops is None else 0
    if flops is not None:
        return replace(
            plan,
            task_bytes=max(plan.task_bytes, 8.0 * (8 + (sizes.classes or 1)) * sizes.elements**2),
            disk_bytes=plan.disk_bytes + (0 if takes_chains(sizes.unknowns, flops) else kept),
            flops=plan.flops + count * flops,
            seconds=plan.seconds + count * flops / BLAS_FLOPS / plan.resources.slots,
        )
    return replace(
        plan,
        passes=plan.passes * (1 if plan.method == "state" and sizes.classes else count),
        disk_bytes=plan.disk_bytes + kept,
        flops=count * plan.flops,
        seconds=count * (plan.seconds + 0.1),
    )


def check_affordable(plan: Plan) -> None:
    """Refuse three or more Unknowns that would take more than a day."""
    if plan.sizes.unknowns > MOST_ON_LATTICES and plan.seconds > LONGEST_SECONDS:
        raise PlanError(
            f"Integrating over {plan.sizes.unknowns:,} Unknowns takes about {fits(plan):,} solves, which is "
            f"{plan.seconds / 3600:,.0f} hours on {plan.resources}, and the limit is 24. Let several sites or blocks "
            "share an Unknown, coarsen the state, or add workers."
        )
