"""The public names. `fipsdask` loads this on first use, so that the command line starts quickly."""

from fipsdask.draws.draws import Draws, quantiles
from fipsdask.draws.summary import summarize
from fipsdask.errors import (
    BusyError,
    ClusterError,
    FipsdaskError,
    InputError,
    NotGaussianError,
    PlanError,
    SolveError,
    StoreError,
    StoreExistsError,
)
from fipsdask.model import aggregate
from fipsdask.model.blockwise import Lognormal
from fipsdask.model.correlation import Constant, Exponential, Gaussian, Independent, Matern
from fipsdask.model.covariance import Covariance
from fipsdask.model.kronecker import Kronecker
from fipsdask.model.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.unknown import Flat, Unknown
from fipsdask.model.vector import Vector
from fipsdask.posterior.calibration import calibrate
from fipsdask.posterior.checks import check
from fipsdask.posterior.posterior import Posterior
from fipsdask.posterior.solving import open_posterior, plan, solve
from fipsdask.problem import Problem, append, open_problem
from fipsdask.report.inference import to_arviz
from fipsdask.solvers.planning.plan import Plan
from fipsdask.store.verification import verify

__all__ = [
    "BusyError",
    "ClusterError",
    "Constant",
    "Covariance",
    "Draws",
    "Exponential",
    "FipsdaskError",
    "Flat",
    "Gaussian",
    "Independent",
    "InputError",
    "Kronecker",
    "Lognormal",
    "Matern",
    "NotGaussianError",
    "Operator",
    "Plan",
    "PlanError",
    "Posterior",
    "Problem",
    "SolveError",
    "Space",
    "StoreError",
    "StoreExistsError",
    "Unknown",
    "Vector",
    "aggregate",
    "append",
    "calibrate",
    "check",
    "open_posterior",
    "open_problem",
    "plan",
    "quantiles",
    "solve",
    "summarize",
    "to_arviz",
    "verify",
]
