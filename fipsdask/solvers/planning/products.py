"""The plan for a matrix-free H: form it and use an exact method, or iterate on its products."""

from contextlib import suppress
from dataclasses import replace

from distributed.system import MEMORY_LIMIT

from fipsdask.errors import PlanError
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators import adjoint
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.methods import METHODS
from fipsdask.solvers.planning import chains
from fipsdask.solvers.planning.choice import fastest
from fipsdask.solvers.planning.plan import Plan, ProductPlan
from fipsdask.solvers.planning.sizes import Sizes

TYPICAL_PRODUCTS = 400  # of iterating to the mean and some totals
FLAT_PRODUCTS = 3  # that each flat element adds to those
CHAIN_PRODUCTS = 4 * chains.GRADIENTS
DIRECTION_BYTES = 40  # for each row: a direction and its image, and the copies that growing them takes


def plan_products(inputs: Aligned, method: str, resources: Resources, scratch: Store | None) -> Plan:
    """Return the plan with the fewest products."""
    sizes, forming = Sizes.of(inputs, resources), ProductPlan(adjoint.PRODUCTS + min(inputs.shape))

    def formed(name: str) -> Plan:
        plan = fastest(replace(sizes, staged_bytes=sizes.forward_bytes), name, resources, scratch)
        return replace(plan, products=forming)

    def unformed(products: ProductPlan) -> Plan:
        whitening = 24.0 * sizes.largest_factored**2
        unread = replace(sizes, entries=0, forward_bytes=0, reading_bytes=0, whitening_bytes=whitening)
        return replace(fastest(unread, "iterative", resources, scratch), products=products)

    needs_rows = not sizes.is_prior_correlation_fixed if sizes.is_sampled else sizes.unknowns
    if method not in ("auto", "iterative") or needs_rows or sizes.is_indefinite:
        return formed(method)
    if sizes.is_sampled:
        with suppress(PlanError):  # where H does not fit, the chains run on the model itself
            if forming.count <= CHAIN_PRODUCTS:
                return formed(method)
        return unformed(ProductPlan(CHAIN_PRODUCTS, is_formed=False))
    exact = []
    for name in ("state", "observation") if method == "auto" else ():
        with suppress(PlanError):
            exact.append(formed(name))
    best = min(exact, key=lambda plan: METHODS[plan.method].charge(plan.seconds), default=None)
    iterating = adjoint.PRODUCTS + TYPICAL_PRODUCTS + FLAT_PRODUCTS * sizes.flat
    if best is not None and forming.count <= iterating:
        return best
    room = min(resources.task_bytes / 2, MEMORY_LIMIT / 4)  # the client keeps the directions, and tasks get copies
    directions = int(room / (DIRECTION_BYTES * max(sizes.root_width + sizes.flat, 1)))
    return unformed(ProductPlan(iterating, is_formed=False, directions=directions, instead=best))
