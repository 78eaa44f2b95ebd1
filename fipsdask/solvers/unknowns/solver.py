"""The posterior of a problem with Unknowns, behind the one protocol: find their peaks, integrate, and mix."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fipsdask.errors import SolveError
from fipsdask.linalg import varying
from fipsdask.linalg.arrays import Floats, cut
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.structures import CovarianceMatrix
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.gaussian.protocol import Estimate, Solution, Solver, Statistics
from fipsdask.solvers.unknowns import quadrature
from fipsdask.solvers.unknowns.density import Density, check_integrable, coordinates
from fipsdask.solvers.unknowns.engines import Engines
from fipsdask.solvers.unknowns.lattices import cover
from fipsdask.solvers.unknowns.mixture import NEGLIGIBLE, Driver, Fitter, Mixture, sampler_of
from fipsdask.solvers.unknowns.peaks import THOROUGH, THRIFTY, Effort, find_peaks, that_matter
from fipsdask.solvers.unknowns.quadrature import Integral
from fipsdask.solvers.unknowns.starts import starting_values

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
                start = self._start(fitter)
                peaks = that_matter(
                    self._run("find peaks", fitter, partial(find_peaks, start=start, effort=self._effort(fitter)))
                )
            except SolveError:
                self._explain()
                continue
            if all(self._is_accurate(fitter, density.numbers(peak.centre)) for peak in peaks):
                break
        else:
            raise SolveError(
                f"The posterior of the Unknowns {list(parameters.labels)} does not integrate within the precision of "
                "float64: its peak lies where the observations are fitted to rounding, or cannot be found. "
                "Give them priors that fall off towards zero, or add a known error."
            )
        scales = [*varying.scales_of(self.inputs.prior_cov.matrix), *varying.scales_of(self.inputs.obs_cov.matrix)]
        self._run("check tails", fitter, partial(check_integrable, peak=peaks[0], start=start, scales=scales))
        if len(parameters) > 2:
            from fipsdask.solvers.unknowns import chains  # slow to import

            integral: Integral = chains.sample(Density(parameters, fitter.rows), density, peaks, self.scratch)
        else:
            fineness = quadrature.FINE if self._is_cheap(fitter) else quadrature.COARSE
            integral = lattice = self._run("integrate", fitter, partial(cover, peaks=peaks, fineness=fineness))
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
        return Mixture(gamma, shift, self.scratch, nodes, weights, components, driver)

    def _explain(self) -> None:
        """Raise the cause of a search that found no evidence anywhere, if it lies in the inputs."""
        inputs = self.inputs
        noise = varying.at(inputs.obs_cov.matrix, starting_values(inputs))
        if len(inputs.prior_cov.flat):
            determined_triangle(self, noise)
        self.by_shares("check errors", _whiten, noise)  # which a singular R fails

    def _start(self, fitter: Fitter) -> Floats:
        values = starting_values(self.inputs, partial(self.engines.information, fitter.engine))
        return coordinates(self.inputs.parameters, np.array(list(values.values())))

    def _effort(self, fitter: Fitter) -> Effort:
        """A thorough search costs little where fits are cheap, or beside the thousands of fits that chains take."""
        return THOROUGH if self._is_cheap(fitter) or len(self.inputs.parameters) > 2 else THRIFTY

    def _is_accurate(self, fitter: Fitter, numbers: Floats) -> bool:
        return fitter.engine.flops is None or self.scratch.call("check digits", Fitter.is_accurate, fitter, numbers)

    @staticmethod
    def _is_cheap(fitter: Fitter) -> bool:
        return fitter.engine.flops is not None and fitter.engine.flops < CHEAP_FLOPS

    def _evaluate(self, fitter: Fitter, numbers: Floats) -> Floats:
        if fitter.engine.flops is None:
            return fitter.rows(numbers)
        batches = [numbers[some] for some in cut(len(numbers), -(-len(numbers) // self.plan.resources.slots))]
        return np.concatenate(self.scratch.map("evaluate evidence", _rows, batches, fitter))

    def _run[T](self, stage: str, fitter: Fitter, job: Callable[[Density], T]) -> T:
        """Do a job on the density: within one task if fits are cheap, and otherwise here, with fits as tasks."""
        if self._is_cheap(fitter):
            return self.scratch.call(stage, job, Density(self.inputs.parameters, fitter.rows))
        return job(Density(self.inputs.parameters, partial(self._evaluate, fitter)))

    def draw_unknowns(self, solution: Mixture, seed: int, count: int) -> Floats:
        return solution.driver.density.numbers(solution.driver.integral.draws(seed, count))

    def sampler(self, solution: Mixture) -> Callable[[RandomStreams], Floats]:
        return sampler_of(solution)

    def dofs(self, solution: Mixture) -> Estimate:
        if fits := solution.driver.fits:
            return Estimate(solution.weights @ [fit.dofs() for fit in fits])
        batches = np.array_split(solution.nodes, 2 * self.plan.resources.slots)
        each = self.scratch.map("degrees of freedom", _dofs, batches, solution.driver.fitter)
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
        fitter, integral = solution.driver.fitter, solution.driver.integral
        # Priors can hold the posterior's top far from the highest peak of the evidence, so search from both places.
        starts = integral.points[integral.rows[:, 0].argmax()], self._start(fitter)
        job = partial(_evidence_peaks, starts=starts, effort=self._effort(fitter))
        found = self._run("find best evidence", fitter, job)
        return next((numbers for numbers in found if self._is_accurate(fitter, numbers)), found[0])


def _whiten(share: slice, row_pass: RowPass, noise: CovarianceMatrix) -> None:
    for _ in stream_whitened(row_pass.with_noise(noise), share):
        pass


def _rows(numbers: Floats, fitter: Fitter) -> Floats:
    return fitter.rows(numbers)


def _dofs(numbers: Floats, fitter: Fitter) -> Floats:
    return np.array([fitter(point).dofs() for point in numbers])


def _evidence_peaks(density: Density, starts: Sequence[Floats], effort: Effort) -> list[Floats]:
    """Return the values at the peaks of the evidence alone, from the highest down."""

    def evidence(points: Floats) -> Floats:
        return np.nan_to_num(density.evaluate(density.numbers(points))[:, 0], nan=-np.inf, neginf=-np.inf)

    peaks = [peak for start in starts for peak in find_peaks(evidence, start, effort, 1e-8)]
    return [density.numbers(peak.top) for peak in sorted(peaks, key=lambda peak: -peak.height)]
