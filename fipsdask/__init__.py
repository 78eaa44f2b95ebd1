"""Exact Bayesian linear inversions too large for memory, on Dask and Zarr."""

# Each name loads on first use, so that the command line starts quickly.
lazy from fipsdask import examples, readers, study
lazy from fipsdask.draws.draws import Draws, quantiles
lazy from fipsdask.draws.summary import summarize
lazy from fipsdask.errors import (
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
lazy from fipsdask.model import aggregate
lazy from fipsdask.model.covariances.blockwise import Lognormal
lazy from fipsdask.model.covariances.bounded import Bounded
lazy from fipsdask.model.covariances.correlation import Constant, Exponential, Gaussian, Independent, Matern
lazy from fipsdask.model.covariances.covariance import Covariance
lazy from fipsdask.model.covariances.kronecker import Kronecker
lazy from fipsdask.model.covariances.student import StudentT
lazy from fipsdask.model.operators.nonlinear import Nonlinear
lazy from fipsdask.model.operators.operator import Operator
lazy from fipsdask.model.space import Space
lazy from fipsdask.model.unknown import Flat, Unknown
lazy from fipsdask.model.vector import Vector
lazy from fipsdask.pipeline.run import Run
lazy from fipsdask.posterior.calibration import calibrate
lazy from fipsdask.posterior.checks import check
lazy from fipsdask.posterior.posterior import Posterior
lazy from fipsdask.posterior.solving import open_posterior, plan, solve
lazy from fipsdask.problem import Problem, append, open_problem
lazy from fipsdask.report import figures
lazy from fipsdask.report.inference import to_arviz
lazy from fipsdask.solvers.planning.plan import Plan
lazy from fipsdask.store.verification import verify
lazy from fipsdask.study.study import Study

__version__ = "0.4.0"

__all__ = [
    "Bounded",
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
    "Nonlinear",
    "NotGaussianError",
    "Operator",
    "Plan",
    "PlanError",
    "Posterior",
    "Problem",
    "Run",
    "SolveError",
    "Space",
    "StoreError",
    "StoreExistsError",
    "StudentT",
    "Study",
    "Unknown",
    "Vector",
    "aggregate",
    "append",
    "calibrate",
    "check",
    "examples",
    "figures",
    "open_posterior",
    "open_problem",
    "plan",
    "quantiles",
    "readers",
    "solve",
    "study",
    "summarize",
    "to_arviz",
    "verify",
]
