"""A problem whose chains need its rows at every step: for Student-t errors, a function, or products with H."""

from functools import cached_property
from typing import Any

import numpy as np

from fipsdask.inference.hamiltonian import Coordinates
from fipsdask.inference.sampled import outliers
from fipsdask.inference.sampled.forward import Forward, forward_of
from fipsdask.inference.sampled.model import LIGHT_ENTRIES, SampledModel
from fipsdask.inference.sampled.rows import RowLikelihood, loss_of
from fipsdask.inference.sampled.target import Target
from fipsdask.linalg.arrays import Floats, ValueOrRef, as_run, fetch
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.whitening import inverse_root
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import determined_triangle


class RowModel(SampledModel):
    @cached_property
    def likelihood(self) -> ValueOrRef[RowLikelihood]:
        inputs = self.data.inputs
        observed = inputs.obs.values if inputs.offset is None else inputs.obs.values - inputs.offset.values
        class_of = np.zeros(len(observed), np.int64) if self.classes is None else self.classes
        rest = class_of, loss_of(inputs), inputs.prior.values, as_run(self.free)
        with inputs.naming_faults():
            given = self.forward(), observed, inputs.obs_cov.matrix, *rest
            return self.scratch.call("factor errors", _likelihood, self.scratch, *given)

    def forward(self) -> Forward:
        return forward_of(self.data)

    @property
    def is_light(self) -> bool:
        """A user's own model may be slow, whatever its size."""
        plan, (rows, columns) = self.data.plan, self.data.inputs.shape
        is_matrix = plan.products is None or plan.products.is_formed
        return is_matrix and (2 * rows + 3 * columns) * columns <= LIGHT_ENTRIES

    def check_flat(self) -> None:
        """Refuse flat elements that the observations do not determine."""
        if len(self.data.inputs.prior_cov.flat):
            determined_triangle(self.data, varying.at(self.data.inputs.obs_cov.matrix, self.starts))

    @cached_property
    def target(self) -> ValueOrRef[Target]:
        self.check_flat()
        return super().target

    def coordinates(self, gamma: float) -> ValueOrRef[Coordinates]:
        if self.data.inputs.obs_cov.df is None:
            return super().coordinates(gamma)
        fitted = self.scratch.call("find mode", outliers.fit, gamma, self.target, self.guesses(gamma), self.scratch)
        self._peaks[gamma] = outliers.peaks_of(fetch(fitted))[:, : len(self.free)]
        return fitted

    @property
    def advice(self) -> str:
        return super().advice if self.data.inputs.obs_cov.df is None else outliers.ADVICE

    @cached_property
    def _peaks(self) -> dict[float, Floats]:
        """For each gamma, the states at the peaks that Student-t errors give."""
        return {}

    def mode(self, gamma: float, start: Floats, numbers: Floats) -> Floats:
        if self.data.inputs.obs_cov.df is None:
            return super().mode(gamma, start, numbers)
        if gamma not in self._peaks:
            self.coordinates(gamma)
        tops = [SampledModel.mode(self, gamma, peak, numbers) for peak in self._peaks[gamma]]
        return self.scratch.call("find mode", outliers.highest, gamma, self.target, np.array(tops), numbers)


def _likelihood(
    scratch: Scratch, forward: Forward, observed: Floats, noise: CovarianceMatrix, *rest: Any
) -> ValueOrRef[RowLikelihood]:
    return scratch.put(RowLikelihood(forward, observed, inverse_root(noise), *rest))
