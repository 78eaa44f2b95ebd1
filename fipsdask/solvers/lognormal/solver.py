"""The posterior of a problem with lognormal blocks, as draws from chains, behind the one protocol."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fipsdask.errors import NotGaussianError, SolveError
from fipsdask.linalg import composites, varying
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, ValueOrRef, fetch
from fipsdask.linalg.dependence import is_correlation_fixed
from fipsdask.linalg.roots import unit_diagonal
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.varying import Values
from fipsdask.model.unknown import Parameters
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.gaussian.protocol import Estimate, Solution, Solver, Statistics
from fipsdask.solvers.lognormal import mode, transport
from fipsdask.solvers.lognormal.scales import Scales
from fipsdask.solvers.lognormal.target import Target, inverse_correlation
from fipsdask.solvers.statistics.normal_equations import stacked
from fipsdask.solvers.statistics.reduction import reduce_by_class
from fipsdask.solvers.unknowns.classes import Scaling, classes_of
from fipsdask.solvers.unknowns.density import coordinates
from fipsdask.solvers.unknowns.starts import starting_values
from fipsdask.store.arrays import digest

if TYPE_CHECKING:
    from fipsdask.solvers.lognormal.chains import Chains
    from fipsdask.solvers.lognormal.sampling import Sampled

# The least effective size falls from the most to the least as draws get dear.
MOST_SIZE, LEAST_SIZE, SIZE_TIMES_ELEMENTS = 4000, 400, 400_000


def not_gaussian(member: str) -> NoReturn:
    raise NotGaussianError(
        f"Only a Gaussian posterior has {member}, and this problem has a Lognormal block. "
        "Use uncertainty(W) for what the data add, and check(...) for how well the model fits."
    )


@dataclass(frozen=True, eq=False)
class Samples(Solution):
    states: ValueOrRef[Floats]  # draw x element, less their mean
    unknowns: Floats  # draw x Unknown
    r_hat: Floats  # of the elements and then the Unknowns; NaN for an element that cannot vary
    effective_size: Floats
    divergences: int

    def covariance_times(self, panel: Floats) -> Floats:
        states = fetch(self.states)
        return states.T @ (states @ panel) / (len(states) - 1)

    def spread(self, panel: Floats) -> Floats:
        return np.asarray((fetch(self.states) @ panel).var(axis=0, ddof=1))

    def kernel_times(self, panel: Floats) -> Floats:
        not_gaussian("an averaging kernel")


@dataclass(eq=False)
class LognormalSolver(Solver):
    _sampled: dict[float, tuple[Sampled, Chains]] = field(default_factory=dict)

    @cached_property
    def _arrays(self) -> dict[str, ValueOrRef[np.ndarray]]:
        return dict(self.saved or {})

    def statistics(self) -> Statistics:
        return self._arrays

    @cached_property
    def _free(self) -> Ints:
        """The elements that can vary, the lognormal ones first."""
        prior, every = self.inputs.prior_cov, np.arange(self.inputs.shape[1])
        is_free = (prior.matrix.diagonal() > 0) | np.isin(every, prior.flat)
        return every[is_free][np.argsort(~np.isin(every[is_free], prior.lognormal), kind="stable")]

    @cached_property
    def _target(self) -> ValueOrRef[Target]:
        inputs, prior = self.inputs, self.inputs.prior_cov
        found = classes_of(inputs.obs_cov.matrix) if inputs.parameters else None
        if inputs.parameters and found is None:  # the plan refuses this, but a saved posterior opens without one
            raise SolveError(
                "With a Lognormal block, Unknowns may only scale the errors of whole groups of observations."
            )
        classes, scaling = found or (None, Scaling(Diagonal(np.ones(1)), np.array(inputs.shape[:1])))
        if "stack" not in self._arrays:
            equations = reduce_by_class(self, classes, len(scaling.counts))
            self._arrays["stack"] = self.scratch.call("gather statistics", stacked, equations, self.scratch)
        stack = self._arrays["stack"]
        values = starting_values(
            inputs, lambda at: self.scratch.call("weigh elements", _information, stack, scaling, at)
        )
        weights = 1 / scaling.factors(values)
        if len(prior.flat) and not self.scratch.call(
            "check flat elements", _are_determined, prior.flat, stack, weights
        ):
            determined_triangle(self, varying.at(inputs.obs_cov.matrix, values))
        about = inputs.prior.values, prior.matrix, len(np.intersect1d(self._free, prior.lognormal)), inputs.parameters
        start = np.array(list(values.values()))
        return self.scratch.call("invert prior", _target, self._free, stack, scaling, *about, start, self.scratch)

    def _sample(self, gamma: float) -> tuple[Sampled, Chains]:
        from fipsdask.solvers.lognormal import sampling  # slow to import

        if gamma not in self._sampled:
            fitted, key = self.scratch.call("find mode", _fit, gamma, self._target, self.scratch)
            usual = int(np.clip(SIZE_TIMES_ELEMENTS // len(self._free), LEAST_SIZE, MOST_SIZE))
            effort = np.array([self.convergence.effective_size or usual, self.convergence.max_iterations])
            least, budget = fetch(self._arrays.setdefault("effort", effort)).tolist()  # a saved posterior keeps its own
            memo = self.memo("chains", gamma, key, least, budget)
            self._sampled[gamma] = sampling.sample(fitted, least, budget, self._name, self.scratch, memo)
        return self._sampled[gamma]

    def _name(self, number: int) -> str:
        if number < len(self._free):
            return self.inputs.prior.space.quote(self._free[number : number + 1])
        return f"the Unknown {str(self.inputs.parameters[number - len(self._free)])!r}"

    def _split(self, values: Floats, fill: Any) -> tuple[Floats, Floats]:
        """Return rows of the numbers that chains move as rows of all elements, and of the Unknowns."""
        states = np.full((len(values), self.inputs.shape[1]), fill)
        states[:, self._free] = values[:, : len(self._free)]
        return states, values[:, len(self._free) :]

    def solve(self, gamma: float) -> Solution:
        if not len(self._free):
            raise SolveError("Every std of the prior is zero, so there is nothing to sample. Give a std above zero.")
        names = [f"{kind}-{gamma!r}" for kind in ("samples", "diagnostics", "divergences")]
        if names[0] not in self._arrays:
            found = self._sample(gamma)[0]
            rows, diagnostics = found.values.reshape(found.count, -1), np.array([found.r_hat, found.effective_size])
            self._arrays.update(
                zip(names, map(self.scratch.put, (rows, diagnostics, np.array([found.divergences]))), strict=True)
            )
        values, diagnostics, divergences = (np.array(fetch(self._arrays[name])) for name in names)
        states, unknowns = self._split(values, self.inputs.prior.values)
        states -= self.inputs.prior.values
        shift, (r_hat, size) = states.mean(axis=0), np.hstack(self._split(diagnostics, np.nan))
        return Samples(
            gamma, shift, self.scratch, self.scratch.put(states - shift), unknowns, r_hat, size, int(divergences[0])
        )

    def draws(self, solution: Samples, seed: int, count: int) -> tuple[Callable[[RandomStreams], Floats], Floats]:
        from fipsdask.solvers.lognormal import sampling

        earlier, chains = self._sample(solution.gamma)
        values = sampling.draw(chains, earlier, seed, count, self.convergence.max_iterations)
        states, unknowns = self._split(values, self.inputs.prior.values)
        return partial(_pick, self.scratch.put(states)), unknowns

    def sampler(self, solution: Samples) -> NoReturn:
        not_gaussian("independent deviates")

    def variances(self, solution: Samples) -> Estimate:
        squares = fetch(solution.states) ** 2
        # Squares mix more slowly than the draws themselves, by up to a half.
        sizes = np.fmin(solution.effective_size[: squares.shape[1]], len(squares)) / 2
        return Estimate(squares.sum(axis=0) / (len(squares) - 1), squares.std(axis=0) / np.sqrt(sizes))

    def mode(self, solution: Samples, mean: Floats) -> Floats:
        numbers = np.median(solution.unknowns, axis=0)
        found = self.scratch.call("find mode", _mode, solution.gamma, self._target, mean[self._free], numbers)
        return self._split(found[None], self.inputs.prior.values)[0][0]

    def misfit(self, solution: Samples) -> float:
        """Return the misfit of the data alone, averaged over the draws: like the Gaussian one, it is near m."""
        return self.scratch.call(
            "misfit", _misfit, solution.gamma, self._target, self._arrays[f"samples-{solution.gamma!r}"]
        )

    def dofs(self, solution: Samples) -> NoReturn:
        not_gaussian("degrees of freedom for signal")

    def log_det(self, solution: Samples) -> NoReturn:
        not_gaussian("an evidence in closed form")


def _pick(states: ValueOrRef[Floats], noise: RandomStreams) -> Floats:
    return np.array(fetch(states)[noise.draws].T)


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


def _fit(gamma: float, target: Target, scratch: Scratch) -> tuple[ValueOrRef[transport.StandardCoordinates], str]:
    found = transport.fit(target.with_gamma(gamma))
    if EPSILON * np.exp(found.logs[: len(target.sizes)]) @ found.target.squares > 0.01:
        raise SolveError(
            "The prior lies so many observation errors from the data that rounding would distort the posterior. "
            "Check the units, and move the prior's mean nearer."
        )
    return scratch.put(found), fingerprint(found)


def fingerprint(fitted: transport.StandardCoordinates) -> str:
    """Return what changes if chains would. The fit alone misses the shapes of the Unknowns' priors."""
    position = np.sin(1 + np.arange(fitted.size))
    with np.errstate(all="ignore"):
        return digest(np.hstack([fitted.centre, fitted.values(position), *fitted.energy(position)]))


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
