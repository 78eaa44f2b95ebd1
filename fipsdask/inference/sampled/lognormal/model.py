"""A problem with lognormal blocks, reduced by one pass over H to what the chains need."""

from functools import cached_property

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.sampled.lognormal import mode, transport
from fipsdask.inference.sampled.lognormal.scales import Scales
from fipsdask.inference.sampled.lognormal.target import Target, inverse_correlation
from fipsdask.inference.sampled.protocol import Coordinates
from fipsdask.inference.unknowns.density import coordinates
from fipsdask.inference.unknowns.starts import starting_values
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, ValueOrRef
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.dependence import is_correlation_fixed
from fipsdask.linalg.covariances.roots import unit_diagonal
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.covariances.varying import Values
from fipsdask.model.unknown import Parameters
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.statistics.classes import Scaling, classes_of
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reduction import reduce_observations
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Arrays


class LognormalModel:
    def __init__(self, data: Pass, saved: Arrays) -> None:
        self._data, self._shelf, self._stack = data, data.scratch, saved.get("stack")
        self._rows: RowSample | None = None

    @cached_property
    def free(self) -> Ints:
        """The lognormal ones come first."""
        prior, every = self._data.inputs.prior_cov, np.arange(self._data.inputs.shape[1])
        is_free = (prior.matrix.diagonal() > 0) | np.isin(every, prior.flat)
        return every[is_free][np.argsort(~np.isin(every[is_free], prior.lognormal), kind="stable")]

    @property
    def rows(self) -> RowSample:
        return self._data.sample if self._rows is None else self._rows

    def coordinates(self, gamma: float) -> ValueOrRef[Coordinates]:
        return self._shelf.call("find mode", _fit, gamma, self._target, self._shelf)

    def mode(self, gamma: float, start: Floats, numbers: Floats) -> Floats:
        return self._shelf.call("find mode", _mode, gamma, self._target, start, numbers)

    def misfit(self, gamma: float, values: ValueOrRef[Floats]) -> float:
        return self._shelf.call("misfit", _misfit, gamma, self._target, values)

    def to_arrays(self) -> Arrays:
        return {} if self._stack is None else {"stack": self._stack}

    @cached_property
    def _target(self) -> ValueOrRef[Target]:
        inputs, prior, scratch = self._data.inputs, self._data.inputs.prior_cov, self._shelf
        found = classes_of(inputs.obs_cov.matrix) if inputs.parameters else None
        if inputs.parameters and found is None:  # the plan refuses this, but a saved posterior opens without one
            raise SolveError(
                "With a Lognormal block, Unknowns may only scale the errors of whole groups of observations."
            )
        classes, scaling = found or (None, Scaling(Diagonal(np.ones(1)), np.array(inputs.shape[:1])))
        if self._stack is None:
            statistics = reduce_observations(self._data, classes, len(scaling.counts))
            self._stack = scratch.call("gather statistics", Statistics.stacked, statistics, scratch)
            self._rows = statistics.sample
        stack = self._stack
        values = starting_values(inputs, lambda at: scratch.call("weigh elements", _information, stack, scaling, at))
        weights = 1 / scaling.factors(values)
        if len(prior.flat) and not scratch.call("check flat elements", _are_determined, prior.flat, stack, weights):
            determined_triangle(self._data, varying.at(inputs.obs_cov.matrix, values))
        about = inputs.prior.values, prior.matrix, len(np.intersect1d(self.free, prior.lognormal)), inputs.parameters
        start = np.array(list(values.values()))
        return scratch.call("invert prior", _target, self.free, stack, scaling, *about, start, scratch)


def _information(stack: Floats, errors: Scaling, values: Values) -> Floats:
    return 1 / errors.factors(values) @ np.diagonal(stack, axis1=1, axis2=2)[:, :-1]


def _are_determined(flat: Ints, stack: Floats, weights: Floats) -> bool:
    """Return whether the statistics leave no doubt, which spares a pass over H."""
    std, correlation = unit_diagonal(np.tensordot(weights, stack[:, flat[:, None], flat], 1))
    return bool(std.all() and np.linalg.eigvalsh(correlation)[0] > 1e-8)


def _target(
    free: Ints,
    stack: Floats,
    errors: Scaling,
    mean: Floats,
    prior: CovarianceMatrix,
    count: int,
    parameters: Parameters,
    start: Floats,
    scratch: Scratch,
) -> ValueOrRef[Target]:
    prior = composites.submatrix(prior, free)
    scales, groups = Scales.of(parameters, start, errors, prior)
    is_flat = prior.diagonal() == 0
    statistics = stack[:, free[:, None], free].copy(), stack[:, -1, free], stack[:, -1, -1].copy(), errors.counts
    is_fixed = is_correlation_fixed(prior)
    precision = inverse_correlation(prior if is_fixed else varying.at(prior, parameters.values(start)), is_flat)[0]
    spread = prior, is_flat, np.sqrt(prior.diagonal() + is_flat), precision
    return scratch.put(Target(count, mean[free], *statistics, *spread, is_fixed, scales, groups, np.ones(count)))


def _fit(gamma: float, target: Target, scratch: Scratch) -> ValueOrRef[Coordinates]:
    found = transport.fit(target.with_gamma(gamma))
    if EPSILON * np.exp(found.logs[: len(target.sizes)]) @ found.target.squares > 0.01:
        raise SolveError(
            "The prior lies so many observation errors from the data that rounding would distort the posterior. "
            "Check the units, and move the prior's mean nearer."
        )
    return scratch.put(found)


def _mode(gamma: float, target: Target, mean: Floats, numbers: Floats) -> Floats:
    point = coordinates(target.scales.parameters, numbers) if len(numbers) else numbers
    logs, (precision, _) = target.scales.logs(point), target.correlation_at(point)
    target = target.with_gamma(gamma).with_knees(mean, logs, precision)
    return target.state(mode.find_mode(target, mean, logs, precision, of_x=True)[0])


def _misfit(gamma: float, target: Target, values: Floats) -> float:
    changes, numbers = values[:, : len(target.mean)] - target.mean, values[:, len(target.mean) :]
    each = zip(target.grams, target.gradients, target.squares, strict=True)
    misfits = np.column_stack([((changes @ gram - 2 * b) * changes).sum(axis=1) + s for gram, b, s in each])
    return gamma * float((np.exp(target.scales.logs_of(numbers)[:, : len(target.sizes)]) * misfits).sum(axis=1).mean())
