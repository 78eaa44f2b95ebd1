"""What the iterative method estimates from random probes, each with its Monte Carlo error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg import krylov
from fipsdask.linalg.arrays import Floats, unit_panel
from fipsdask.linalg.covariances.roots import unit_diagonal
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.gaussian.iterative.solution import IterativeSolution
from fipsdask.solvers.gaussian.protocol import LAST_AMPLIFICATION, Estimate, Solved

EXACT_SIZE = 256  # up to here solving for every column costs no more than an estimate
VARIANCE_DRAWS = 128
TRACE_PROBES = 32
PROBE_SEED = 0x5EED_F1D5
# The draws behind the variances are solved until no element is off by more than this many of its posterior stds.
# That moves a variance by at most 2%, and mostly by far less, beside a Monte Carlo error of 13%.
VARIANCE_TOLERANCE = 1e-2


@dataclass(frozen=True, eq=False)
class IterativeSolved(Solved):
    solution: IterativeSolution
    prior_misfit: float
    noise_log_det: float  # of R, less what whitening the flat elements adds to log det P

    def sampler(self) -> Callable[[RandomStreams], Floats]:
        return self.solution.deviates

    def _by_probes(self, stage: str, function: Callable[..., Floats], count: int) -> list[Floats]:
        return self.data.by_panels(stage, _probed, count, function, PROBE_SEED, self.solution)

    def variances(self) -> Estimate:
        """Estimate from draws x and the prior draws u behind them.

        x and u - x are independent, with variances Ŝ and B - Ŝ. Each gives an estimate, weighted by its precision.
        """
        if self.data.inputs.shape[1] <= EXACT_SIZE:
            return super().variances()
        kept, lost = np.sum(self._by_probes("variances", _squares, VARIANCE_DRAWS), 0) / VARIANCE_DRAWS
        prior, share = self.data.inputs.prior_cov.matrix.diagonal(), np.zeros(len(kept))
        np.divide(kept, kept + lost, out=share, where=prior > 0)  # of the prior variance that is left
        weight = (1 - share) ** 2 / (share**2 + (1 - share) ** 2)
        value = (weight * kept + (1 - weight) * (prior - lost)).clip(0, self.data.inputs.prior_cov.variances.values)
        return Estimate(value, value * np.sqrt(2 * weight / VARIANCE_DRAWS))

    def dofs(self) -> Estimate:
        if (size := len(self.solution.proper)) <= EXACT_SIZE:
            return Estimate(size - self.solution.proper @ np.diagonal(np.linalg.inv(self._precision())))
        return _mean(self._by_probes("degrees of freedom", _dofs, TRACE_PROBES))

    def log_det(self) -> Estimate:
        noise = self._noise_log_det(self.noise_log_det)
        if len(self.solution.proper) <= EXACT_SIZE:
            return Estimate(noise + np.linalg.slogdet(self._precision())[1])
        found = _mean(self._by_probes("log determinant", _log_det, TRACE_PROBES))
        return Estimate(noise + found.value, found.error)

    def _precision(self) -> Floats:
        size = len(self.solution.proper)
        precision = np.hstack(self.data.by_panels("precision", _precision_columns, size, self.solution))
        if precision.size and np.linalg.eigvalsh(unit_diagonal(precision)[1])[0] < 1 / LAST_AMPLIFICATION:
            raise krylov.ill_conditioned("fewer than five digits of the DOFS and the evidence would be left")
        return precision

    def misfit(self) -> float:
        return self._data_misfit() + self.prior_misfit


def _probed(some: slice, function: Callable[..., Floats], seed: int, solution: IterativeSolution) -> Floats:
    return function(RandomStreams(seed, some), solution)


def _mean(samples: list[Floats]) -> Estimate:
    values = np.concatenate(samples)
    return Estimate(values.mean(), values.std(ddof=1) / np.sqrt(len(values)))


def _squares(noise: RandomStreams, solution: IterativeSolution) -> Floats:
    draws = solution.rough_deviates(noise, VARIANCE_TOLERANCE)
    return np.square([draws, solution.root @ solution.prior_noise(noise) - draws]).sum(axis=2)


def _dofs(noise: RandomStreams, solution: IterativeSolution) -> Floats:
    signs = solution.proper[:, None] * np.sign(noise.normal("trace", len(solution.proper)))
    return len(signs) - solution.inverse_form(signs)


def _log_det(noise: RandomStreams, solution: IterativeSolution) -> Floats:
    (times, rest), signs = solution.balanced(), np.sign(noise.normal("determinant", len(solution.proper)))
    return rest + krylov.log_quadrature(times, signs, solution.stop)


def _precision_columns(columns: slice, solution: IterativeSolution) -> Floats:
    return solution.precision_times(unit_panel(len(solution.proper), columns))
