"""Which inference a problem takes."""

from dataclasses import replace

from fipsdask.inference.fixed import FixedInference
from fipsdask.inference.matrix_free import MatrixFreeInference
from fipsdask.inference.mixed.engines import Engines
from fipsdask.inference.mixed.inference import MixedInference
from fipsdask.inference.nonlinear.laplace import LaplaceInference
from fipsdask.inference.nonlinear.sampling import EFFECTIVE_SIZE, NonlinearModel
from fipsdask.inference.protocol import Inference
from fipsdask.inference.sampled.inference import SampledInference
from fipsdask.inference.sampled.model import SampledModel
from fipsdask.inference.sampled.products.model import ProductModel
from fipsdask.inference.sampled.row_model import RowModel
from fipsdask.inference.sampled.statistics import StatisticsModel
from fipsdask.linalg.convergence import Convergence
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.nonlinear import function_of
from fipsdask.solvers.methods import solver_for
from fipsdask.solvers.planning import chains
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.checkpoints import Arrays


def is_sampled(inputs: Aligned) -> bool:
    """Return whether chains sample the state. `Sizes.is_sampled` says the same to the planner."""
    return not inputs.prior_cov.is_gaussian or inputs.obs_cov.df is not None


def _sampled_model(data: Pass, saved: Arrays) -> SampledModel:
    if data.plan.method == chains.PRODUCTS:
        return ProductModel(data, saved)
    return RowModel(data, saved) if data.plan.sizes.needs_rows else StatisticsModel(data, saved)


def is_gaussian(inputs: Aligned) -> bool:
    """Return whether the posterior is one Gaussian, whose covariance no observed value changes."""
    return not inputs.parameters and not is_sampled(inputs) and function_of(inputs.forward.matrix) is None


def inference_for(
    data: Pass,
    gamma: float,
    convergence: Convergence | None = None,
    saved: Arrays | None = None,
    has_fallback: bool = False,
) -> Inference:
    """Return the inference. `saved` is from its `to_arrays`, and with a fallback it raises rather than lose digits."""
    convergence = convergence or Convergence()
    if function_of(data.inputs.forward.matrix) is not None:
        if data.plan.sizes.runs_function:
            modest = replace(convergence, effective_size=convergence.effective_size or EFFECTIVE_SIZE)
            return SampledInference(data, gamma, NonlinearModel(data, gamma, modest), modest, {})
        return LaplaceInference(data, gamma, convergence, inference_for)
    if is_sampled(data.inputs):
        return SampledInference(data, gamma, _sampled_model(data, saved or {}), convergence, saved or {})
    if data.inputs.parameters:
        return MixedInference(data, gamma, Engines(data, saved or {}), convergence)
    if data.plan.products is not None and not data.plan.products.is_formed:
        return MatrixFreeInference.of(data, gamma, convergence)
    solver = solver_for(data, convergence=convergence, has_fallback=has_fallback)
    return FixedInference(data, gamma, solver if saved is None else solver.restored(saved))
