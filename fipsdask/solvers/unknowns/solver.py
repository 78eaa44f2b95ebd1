"""The posterior of a problem with Unknowns, behind the one protocol: find their peak, integrate, and mix."""

import logging
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fipsdask.errors import SolveError
from fipsdask.linalg import varying
from fipsdask.linalg.arrays import Floats, T, cut
from fipsdask.linalg.sampling import Noise
from fipsdask.solvers.flat import determined_triangle
from fipsdask.solvers.protocol import Estimate, Solution, Solver, Statistics
from fipsdask.solvers.unknowns import quadrature
from fipsdask.solvers.unknowns.density import Density, check_integrable, find_peak
from fipsdask.solvers.unknowns.engines import Engines
from fipsdask.solvers.unknowns.mixture import NEGLIGIBLE, Driver, Fitter, Mixture, sampler_of
from fipsdask.solvers.unknowns.quadrature import Integral

logger = logging.getLogger(__name__)

CHEAP_FLOPS = 5e7  # a fit below this costs less than a task does, and affords a fine lattice
SUMMARY_QUANTILES = (0.025, 0.5, 0.975)


class MixtureSolver(Solver):
    @cached_property
    def engines(self) -> Engines:
        return Engines(self)

    def statistics(self) -> Statistics:
        return self.engines.arrays

    def solve(self, gamma: float) -> Solution:
        (m, n), parameters = self.inputs.shape, self.inputs.parameters
        for engine in self.engines:
            fitter = Fitter(engine, parameters, gamma, m - len(self.inputs.prior_cov.flat), n)
            density = Density(parameters, partial(self._evaluate, fitter))
            try:
                peak = self._run("find peak", fitter, lambda density: find_peak(density, density.start))
            except SolveError:
                self._explain()
                continue
            numbers = density.numbers(peak.centre)
            if engine.flops is None or self.shelf.call("check digits", Fitter.is_accurate, fitter, numbers):
                break
        else:
            raise SolveError(
                f"The posterior of the Unknowns {list(parameters.labels)} does not integrate within the precision of "
                "float64: its peak lies where the observations are fitted to rounding, or cannot be found. "
                "Give them priors that fall off towards zero, or add a known error."
            )
        scales = [*varying.scales_of(self.inputs.prior_cov.matrix), *varying.scales_of(self.inputs.obs_cov.matrix)]
        self._run("check tails", fitter, partial(check_integrable, peak=peak, scales=scales))
        if len(parameters) > 2:
            from fipsdask.solvers.unknowns import chains  # slow to import

            integral: Integral = chains.sample(Density(parameters, fitter.rows), density, peak, self.shelf)
        else:
            fineness = quadrature.FINE if self._is_cheap(fitter) else quadrature.COARSE
            integral = lattice = self._run(
                "integrate", fitter, partial(quadrature.integrate, peak=peak, fineness=fineness)
            )
            if lattice.heavy is not None:
                logger.warning(
                    "The posterior of the Unknown %r has no finite variance. A std that grows with it has none "
                    "either, and is reported as a lower bound: use quantiles of draws, or a prior with a lighter tail.",
                    str(parameters[lattice.heavy]),
                )
        used = integral.weights > NEGLIGIBLE
        nodes, weights = density.numbers(integral.points[used]), integral.weights[used]
        fits = [fitter(numbers) for numbers in nodes] if engine.flops is None else []
        components = [fit.solution for fit in fits] or fitter
        shift, driver = weights @ integral.rows[used, 2:], Driver(fitter, density, integral, fits)
        return Mixture(gamma, shift, self.shelf, nodes, weights, components, driver)

    def _explain(self) -> None:
        """Raise the cause of a search that found no evidence anywhere, if it lies in the inputs."""
        if len(self.inputs.prior_cov.flat):
            determined_triangle(self)
        self.data_misfit(self.inputs.prior.values)  # which a singular R fails

    @staticmethod
    def _is_cheap(fitter: Fitter) -> bool:
        return fitter.engine.flops is not None and fitter.engine.flops < CHEAP_FLOPS

    def _evaluate(self, fitter: Fitter, numbers: Floats) -> Floats:
        if fitter.engine.flops is None:
            return fitter.rows(numbers)
        batches = [numbers[some] for some in cut(len(numbers), -(-len(numbers) // self.plan.resources.slots))]
        return np.concatenate(self.shelf.map("evaluate evidence", _rows, batches, fitter))

    def _run(self, stage: str, fitter: Fitter, job: Callable[[Density], T]) -> T:
        """Do a job on the density: within one task if fits are cheap, and otherwise here, with fits as tasks."""
        if self._is_cheap(fitter):
            return self.shelf.call(stage, job, Density(self.inputs.parameters, fitter.rows))
        return job(Density(self.inputs.parameters, partial(self._evaluate, fitter)))

    def draw_unknowns(self, solution: Mixture, seed: int, count: int) -> Floats:
        return solution.driver.density.numbers(solution.driver.integral.draws(seed, count))

    def sampler(self, solution: Mixture) -> Callable[[Noise], Floats]:
        return sampler_of(solution)

    def dofs(self, solution: Mixture) -> Estimate:
        if fits := solution.driver.fits:
            return Estimate(solution.weights @ [fit.dofs() for fit in fits])
        batches = np.array_split(solution.nodes, 2 * self.plan.resources.slots)
        each = self.shelf.map("degrees of freedom", _dofs, batches, solution.driver.fitter)
        return Estimate(solution.weights @ np.concatenate(each))

    def misfit(self, solution: Mixture) -> float:
        """Return the misfit averaged over the Unknowns."""
        return float(solution.driver.integral.weights @ solution.driver.integral.rows[:, 1])

    def log_det(self, solution: Mixture) -> Estimate:
        """Return what stands in the log determinant's place in the evidence of the whole model."""
        mass = solution.driver.integral.log_mass()
        constant = solution.driver.fitter.free * np.log(2 * np.pi)
        return Estimate(-2 * mass.value - self.misfit(solution) - constant, 2 * mass.error)

    def summary(self, solution: Mixture) -> pd.DataFrame:
        integral, density = solution.driver.integral, solution.driver.density
        points, weights = integral.fine()
        quantiles = np.quantile(density.numbers(points), SUMMARY_QUANTILES, 0, weights=weights, method="inverted_cdf")
        mean = solution.weights @ solution.nodes
        columns = {"mean": mean, "std": np.sqrt(solution.weights @ (solution.nodes - mean) ** 2)}
        columns |= {f"q{q}": row for q, row in zip(SUMMARY_QUANTILES, quantiles, strict=True)}
        return pd.DataFrame(columns | integral.diagnostics, self.inputs.parameters.labels)

    def best_evidence(self, solution: Mixture) -> Floats:
        start = solution.driver.integral.weights @ solution.driver.integral.points
        return self._run("find best evidence", solution.driver.fitter, partial(_best_evidence, start=start))


def _rows(numbers: Floats, fitter: Fitter) -> Floats:
    return fitter.rows(numbers)


def _dofs(numbers: Floats, fitter: Fitter) -> Floats:
    return np.array([fitter(point).dofs() for point in numbers])


def _best_evidence(density: Density, start: Floats) -> Floats:
    return density.numbers(find_peak(lambda at: density.evaluate(density.numbers(at))[:, 0], start, 1e-8).top)
