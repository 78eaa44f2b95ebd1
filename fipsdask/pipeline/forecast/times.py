"""The time that each stage of a run takes. The rates are one thread's, and `python -m benchmarks plan` tests them."""

from dataclasses import dataclass

from fipsdask.pipeline.forecast.demand import Demand
from fipsdask.pipeline.products.spreads import DRAWS as MAP_DRAWS
from fipsdask.pipeline.products.spreads import are_maps_exact
from fipsdask.report import fit
from fipsdask.solvers.methods import METHODS
from fipsdask.solvers.planning import unknowns
from fipsdask.solvers.planning.chains import DRAWS
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import BLAS_FLOPS, SPARSE_FLOPS, TYPICAL_ITERATIONS
from fipsdask.study.settings.schema import RunFile

START, REPORT = 3.0, 2.0  # seconds for a cluster to start, and for the figures and the small stages of a report
LABEL = 2e-5  # for an observation as it is matched and stored, or for a row of a table
ELEMENT = 1e-6  # for an element's labels, prior and weights
NUMBER = 5e-8  # for one that is drawn and summarized, or mapped and compressed
HELD_OUT, REWEIGHTED = 5e-5, 3e-4  # for an observation, under a Gaussian and under a sampled posterior
CHAINS = 1e-2  # for the diagnostics of an element
PROBES = 160  # the solves behind the iterative method's estimates
MOST_NODES = 100  # of a mixture over Unknowns that count, since only small problems have more


@dataclass(frozen=True)
class Queries:
    """One thread's seconds for what results ask of a posterior."""

    product: float  # Ŝ times a column, or a draw
    forward: float  # H times a column
    variances: float  # of every element
    dofs: float
    nodes: float  # the Gaussians that the posterior is a mixture of

    @classmethod
    def of(cls, plan: Plan) -> Queries:
        sizes = plan.sizes
        m, n, prior = float(sizes.observations), float(sizes.elements), 2 * sizes.prior_flops / BLAS_FLOPS
        forward = 2 * sizes.entries / (BLAS_FLOPS if sizes.is_dense else SPARSE_FLOPS)
        if sizes.is_sampled:  # whose draws are at hand
            return cls(NUMBER * n, forward, 0.0, 0.0, 1.0)
        match plan.method:
            case "state":
                product = 2 * n**2 / BLAS_FLOPS + prior
                variances, dofs = n * product / 2, n**3 / 3 / BLAS_FLOPS
            case "observation":
                product = 2 * m**2 / BLAS_FLOPS + prior + 2 * forward
                variances, dofs = m * product / 2, m**3 / 3 / BLAS_FLOPS
            case "sequential":  # whose tile is its front, and whose sweep for variances takes one thread
                product = 4 * n * plan.tile / BLAS_FLOPS + prior + NUMBER * n
                variances = dofs = 2 * n * float(plan.tile) ** 2 / BLAS_FLOPS * plan.resources.slots
            case _:
                product = TYPICAL_ITERATIONS * (2 * forward + prior)
                variances, dofs = PROBES * product, PROBES * product / 2
        nodes = min(unknowns.nodes(plan), MOST_NODES)
        return cls(product + NUMBER * n, forward, variances, dofs, nodes)


def stages(settings: RunFile, plan: Plan, demand: Demand) -> dict[str, float]:
    """Return the seconds of each stage that the run has, in order."""
    sizes, slots, reading, queries = plan.sizes, plan.resources.slots, demand.reading, Queries.of(plan)
    solve = min(METHODS[plan.method].project(sizes, plan.resources).seconds, plan.seconds)
    labels = LABEL * sizes.observations + ELEMENT * (sizes.elements + demand.weights)
    found = {"start": START, "reading": labels + reading.seconds / min(slots, reading.files or slots), "solve": solve}
    if sizes.is_sampled:
        found["sampling"] = plan.seconds - solve + CHAINS * sizes.elements / slots
    elif sizes.unknowns:
        found["Unknowns"] = plan.seconds - solve
    if settings.draws is not None:
        found["draws"] = _draws(settings, plan, demand, queries) / slots
    if checking := _checking(settings, plan, demand, queries):
        found["checks"] = checking
    return found | {"publishing": _publishing(settings, plan, demand, queries)}


def _draws(settings: RunFile, plan: Plan, demand: Demand, queries: Queries) -> float:
    assert settings.draws is not None
    replication = queries.forward + NUMBER * plan.sizes.observations
    each = queries.product + NUMBER * (demand.rows + demand.derived_rows) + 2 * demand.weights / SPARSE_FLOPS
    each += replication * (len(settings.prediction.noise) if settings.prediction else 0)
    each += (queries.product + replication) * (len(settings.checks.against) if settings.checks else 0)
    return settings.draws.count * each


def _checking(settings: RunFile, plan: Plan, demand: Demand, queries: Queries) -> float:
    """Return the time of the cross-validation, the sweep and the calibration."""
    slots, is_small = plan.resources.slots, demand.held_out <= plan.panel
    each, solves = (HELD_OUT + queries.nodes * queries.product) / slots, 1
    if plan.sizes.is_sampled:  # whose draws serve for a group that decides little of the state
        m, n = max(plan.sizes.observations, 1), plan.sizes.elements
        is_small, each, solves = demand.held_out * min(n / m, 1) < 1, REWEIGHTED + DRAWS * 2 * queries.forward / m, 2
    seconds = demand.held_out[is_small].sum() * each + (~is_small).sum() * solves * plan.seconds
    seconds += len(settings.gamma_sweep or ()) * (plan.seconds / 2 + queries.nodes * queries.dofs / slots)
    if (calibration := settings.calibration) is not None:
        simulated = 2 * (queries.product + queries.forward) + NUMBER * plan.sizes.observations
        solves = calibration.runs if plan.sizes.unknowns or plan.sizes.is_sampled else 1
        seconds += solves * plan.seconds + calibration.runs * simulated / slots
    return float(seconds)


def _publishing(settings: RunFile, plan: Plan, demand: Demand, queries: Queries) -> float:
    sizes, rows = plan.sizes, demand.rows + 2 * demand.steps * demand.countries
    exact = queries.dofs + min(rows * queries.product, 2 * queries.variances + NUMBER * demand.weights)
    drawn = 0 if settings.draws else fit.DRAWS
    if demand.cells and are_maps_exact(plan.method, sizes.observations, sizes.elements):
        exact += queries.variances * min(demand.sectors, 2)
    elif demand.cells:
        drawn += (settings.draws.count if settings.draws else MAP_DRAWS) * min(demand.sectors, 2)
    maps = 4 * (1 + demand.sectors * (demand.sectors > 1)) * demand.steps * demand.cells
    written = demand.rows + demand.derived_rows + sizes.observations * bool(settings.prediction)
    shared = queries.nodes * exact + drawn * queries.product
    return REPORT + shared / plan.resources.slots + NUMBER * maps + LABEL * (written + demand.steps * demand.sectors)
