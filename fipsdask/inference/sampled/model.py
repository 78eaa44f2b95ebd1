"""One problem as the chains need it. A subclass gives the likelihood, and the rest is the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference import hamiltonian
from fipsdask.inference.chains import Goal, Trace
from fipsdask.inference.hamiltonian import Coordinates
from fipsdask.inference.sampled import jumps, mode, transport
from fipsdask.inference.sampled.likelihood import Likelihood
from fipsdask.inference.sampled.maps import Map
from fipsdask.inference.sampled.prior import Prior, inverse_correlation
from fipsdask.inference.sampled.scales import Scales
from fipsdask.inference.sampled.target import Target
from fipsdask.inference.unknowns.density import coordinates
from fipsdask.inference.unknowns.starts import starting_values
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.dependence import is_correlation_fixed, is_varying
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.linalg.covariances.varying import Values
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.classes import Scaling, classes_of
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays

STATES_AT_ONCE = 64
LIGHT_ENTRIES = 2**20  # of the matrices that a gradient multiplies by
ADVICE = (
    "coarsen the state. A large R-hat can mean that the data lie far out in the prior's tail, where the posterior has "
    "several peaks."
)


class SampledModel(ABC):
    """It stays on the client, and serves every gamma. `saved` is from its `to_arrays`."""

    def __init__(self, data: Pass, saved: Arrays) -> None:
        self.data, self.scratch, self.saved = data, data.scratch, saved

    @property
    @abstractmethod
    def likelihood(self) -> ValueOrRef[Likelihood]:
        """On the free elements, with the classes of `scaling`."""

    @cached_property
    def free(self) -> Ints:
        """The elements that can vary: the lognormal ones, then the bounded ones, and then the others."""
        prior, every = self.data.inputs.prior_cov, np.arange(self.data.inputs.shape[1])
        free = every[(prior.matrix.diagonal() > 0) | np.isin(every, prior.flat)]
        return free[np.lexsort([~np.isin(free, prior.bounded), ~np.isin(free, prior.lognormal)])]

    @cached_property
    def _errors(self) -> tuple[Ints | None, Scaling]:
        inputs = self.data.inputs
        if not inputs.parameters:
            return None, Scaling(Diagonal(np.ones(1)), np.array(inputs.shape[:1]))
        if (found := classes_of(inputs.obs_cov.matrix)) is None:  # a saved posterior opens without a plan's checks
            raise SolveError("Where chains sample the state, Unknowns may only scale whole groups of errors.")
        return found

    @property
    def classes(self) -> Ints | None:
        """Each observation's class, or None if there is no Unknown."""
        return self._errors[0]

    @property
    def scaling(self) -> Scaling:
        return self._errors[1]

    @cached_property
    def starts(self) -> Values:
        """Where the search for the Unknowns starts."""
        inputs = self.data.inputs

        def information(values: Values) -> Floats:
            logs, found = -np.log(self.scaling.factors(values)), np.zeros(inputs.shape[1])
            state = inputs.prior.values[self.free]
            found[self.free] = self.scratch.call("weigh elements", _diagonal, self.likelihood, state, logs)
            return found

        return starting_values(inputs, information)

    @cached_property
    def prior(self) -> tuple[Prior, Scales]:
        """The prior of the free elements, and what the Unknowns do to it and to the errors."""
        inputs, free, spread = self.data.inputs, self.free, self.data.inputs.prior_cov
        matrix = composites.submatrix(spread.matrix, free)
        scales, groups = Scales.of(inputs.parameters, np.array(list(self.starts.values())), self.scaling, matrix)
        lognormal, is_bounded = int(np.isin(free, spread.lognormal).sum()), np.isin(free, spread.bounded)
        lower, upper = spread.bounds[:, free[: lognormal + is_bounded.sum()]]
        lower[:lognormal] = 0.0
        normalized = np.flatnonzero(is_bounded & is_varying(matrix))
        return Prior(inputs.prior.values[free], lognormal, lower, upper, matrix, groups, normalized), scales

    @cached_property
    def target(self) -> ValueOrRef[Target]:
        return self.scratch.call("invert prior", _target, self.likelihood, *self.prior, self.starts, self.scratch)

    @property
    def linear(self) -> Pass:
        """What has rows of H to read: the problem itself, or the tangent of a nonlinear one."""
        return self.data

    @property
    def rows(self) -> RowSample:
        return self.linear.sample

    @property
    def is_light(self) -> bool:
        """Whether a gradient takes so little arithmetic that one task does best to advance all the chains."""
        return False

    def guesses(self, gamma: float) -> list[Floats]:
        """Return values of the free elements from which to look for peaks before the prior's mean, the best first."""
        return []

    def coordinates(self, gamma: float) -> ValueOrRef[Coordinates]:
        return self.scratch.call("find mode", _fit, gamma, self.target, self.guesses(gamma), self.scratch)

    def sample(self, gamma: float, goal: Goal, name: Callable[[int], str]) -> Trace:
        """Run chains to the goal. `name` says what to call each of the free elements and the Unknowns."""
        return self._sample_in(self.coordinates(gamma), goal, name)

    def _sample_in(self, fitted: ValueOrRef[Coordinates], goal: Goal, name: Callable[[int], str]) -> Trace:
        jump = None
        if fetch(fitted).rivals:
            jump = partial(jumps.jump, self.scratch.call("measure peaks", jumps.shapes_of, fitted, self.scratch))
        return hamiltonian.sample(fitted, goal, name, self.data, self.advice, jump, self.is_light)

    @property
    def advice(self) -> str:
        """What to try if the chains do not converge."""
        return ADVICE

    def mode(self, gamma: float, start: Floats, numbers: Floats) -> Floats:
        """Return the peak of the density of the free elements, at some values of the Unknowns."""
        return self.scratch.call("find mode", _mode, gamma, self.target, start, numbers)

    def misfit(self, gamma: float, values: ValueOrRef[Floats]) -> float:
        """Return the misfit of the data, averaged over some rows of `Coordinates.values`."""
        return self.scratch.call("misfit", _misfit, gamma, self.likelihood, self.prior[1], values)

    def to_arrays(self) -> Arrays:
        return {}


def _diagonal(likelihood: Likelihood, state: Floats, logs: Floats) -> Floats:
    return likelihood.diagonal(state, logs)


def _target(
    likelihood: Likelihood, prior: Prior, scales: Scales, starts: Values, scratch: Scratch
) -> ValueOrRef[Target]:
    is_fixed = is_correlation_fixed(prior.matrix)
    precision = inverse_correlation(prior.matrix if is_fixed else varying.at(prior.matrix, starts), prior.is_flat)[0]
    unfitted = Map(prior.lower, prior.upper, np.ones(len(prior.lower)))
    return scratch.put(Target(likelihood, prior, scales, precision, is_fixed, unfitted))


def _fit(gamma: float, target: Target, guesses: list[Floats], scratch: Scratch) -> ValueOrRef[Coordinates]:
    return scratch.put(transport.fit(target.with_gamma(gamma), guesses))


def _mode(gamma: float, target: Target, start: Floats, numbers: Floats) -> Floats:
    point = coordinates(target.scales.parameters, numbers)
    return mode.state_mode(target.with_gamma(gamma), start, target.scales.logs(point), target.correlation_at(point)[0])


def _misfit(gamma: float, likelihood: Likelihood, scales: Scales, values: Floats) -> float:
    states, numbers = np.hsplit(values, [values.shape[1] - len(scales.parameters)])
    likelihood, logs = likelihood.with_gamma(gamma), scales.logs_of(numbers)[:, : likelihood.classes]
    misfits = [likelihood.misfits(states[some], logs[some]) for some in cut(len(states), STATES_AT_ONCE)]
    return float(np.concatenate(misfits).mean())
