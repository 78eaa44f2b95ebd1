"""The plan of a nonlinear problem: that of its tangent or of its chains, with a count of the model's runs."""

from dataclasses import replace

from fipsdask.errors import InputError
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.nonlinear import Function
from fipsdask.model.operators.operator import Operator
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.planning.chains import GRADIENTS
from fipsdask.solvers.planning.choice import fastest
from fipsdask.solvers.planning.plan import ModelRuns, Plan
from fipsdask.solvers.planning.sizes import Sizes

TYPICAL_STEPS = 15  # that the search for the mode and its checks take
CHECKING_RUNS = 32  # of the function, to check the Laplace approximation
SMALL_JACOBIAN = 10**7  # entries, up to which it hardly matters whether a given Jacobian is sparse


def plan_nonlinear(
    inputs: Aligned, function: Function, sample: bool, method: str, resources: Resources, scratch: Store | None
) -> Plan:
    if inputs.indefinite:
        raise InputError(f"The {inputs.indefinite[0]} is not positive semidefinite, so the model cannot be Nonlinear.")
    (m, n), is_given = inputs.shape, function.derivatives is not None
    if is_given and m * n > SMALL_JACOBIAN and (first := function.attempt_jacobian(inputs.prior.values)) is not None:
        forward = Operator(first, inputs.obs.space, inputs.prior.space)
        inputs = Aligned(inputs.prior, inputs.prior_cov, inputs.obs, inputs.obs_cov, forward, None, inputs.parameters)
    plan = fastest(replace(Sizes.of(inputs, resources), runs_function=sample), method, resources, scratch)
    # A step tries two states. Its differences are central, and those of a chain are one-sided.
    to_mode = TYPICAL_STEPS * (2 if is_given else 2 + 2 * n) + (0 if sample else CHECKING_RUNS)
    in_chains = sample * GRADIENTS * (1 if is_given else 1 + n)
    return replace(plan, runs=ModelRuns(to_mode, in_chains, is_given * (TYPICAL_STEPS + sample * GRADIENTS)))
