"""The plan of a nonlinear problem: that of its tangent or of its chains, with a count of the model's runs."""

from dataclasses import replace

from fipsdask.errors import InputError, PlanError
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.free import is_matrix_free
from fipsdask.model.operators.nonlinear import Function
from fipsdask.model.operators.operator import Operator
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.planning.chains import DENSE, GRADIENTS
from fipsdask.solvers.planning.choice import fastest
from fipsdask.solvers.planning.plan import ModelRuns, Plan
from fipsdask.solvers.planning.products import TYPICAL_PRODUCTS, plan_products
from fipsdask.solvers.planning.sizes import Sizes

TYPICAL_STEPS = 15  # that the search for the mode and its checks take
CHECKING_RUNS = 32  # of the function, to check the Laplace approximation
SMALL_JACOBIAN = 10**7  # entries, up to which it hardly matters in what form a given Jacobian comes


def plan_nonlinear(
    inputs: Aligned, function: Function, sample: bool, method: str, resources: Resources, scratch: Store | None
) -> Plan:
    if inputs.indefinite:
        raise InputError(f"The {inputs.indefinite[0]} is not positive semidefinite, so the model cannot be Nonlinear.")
    (m, n), is_given = inputs.shape, function.has_jacobian
    is_large = m * n > SMALL_JACOBIAN or min(m, n) > TYPICAL_PRODUCTS
    if is_given and is_large and (first := function.attempt_jacobian(inputs.prior.values)) is not None:
        forward = Operator(first, inputs.obs.space, inputs.prior.space)
        inputs = Aligned(inputs.prior, inputs.prior_cov, inputs.obs, inputs.obs_cov, forward, None, inputs.parameters)
    sizes = replace(Sizes.of(inputs, resources), runs_function=sample)
    if sample:
        plan = _with_chains(sizes, method, resources, scratch)
    elif is_matrix_free(inputs.forward.matrix):
        plan = plan_products(inputs, method, resources, scratch)
        assert plan.products is not None
        plan = replace(plan, products=None if plan.products.is_formed else replace(plan.products, instead=None))
    else:
        plan = fastest(sizes, method, resources, scratch)
    # A step tries two states. Its differences are central, and those of a chain are one-sided.
    to_mode = TYPICAL_STEPS * (2 if is_given else 2 + 2 * n) + (0 if sample else CHECKING_RUNS)
    in_chains = sample * GRADIENTS * (1 if is_given else 1 + n)
    return replace(plan, runs=ModelRuns(to_mode, in_chains, is_given * (TYPICAL_STEPS + sample * GRADIENTS)))


def _with_chains(sizes: Sizes, method: str, resources: Resources, scratch: Store | None) -> Plan:
    instead = "Or pass sample=False, to stop at the mode and the Laplace approximation."
    if method not in ("auto", DENSE):
        raise PlanError(f"Exact draws for a Nonlinear model need the method {DENSE!r}, not {method!r}. {instead}")
    try:
        return fastest(sizes, DENSE, resources, scratch)
    except PlanError as error:
        raise PlanError(f"Exact draws cannot be had. {error}\n{instead}") from None
