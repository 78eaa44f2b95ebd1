"""The negative log posterior of a nonlinear problem at fixed Unknowns, which is called its energy.

A place u is the state, with the logs of its lognormal elements, and has the prior N(m, B). B is never inverted: each
point carries its dual w, for which u - m = Bw, and the prior's energy is w·(u - m)/2.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.gaussians import correlated_rows
from fipsdask.inference.nonlinear.runs import Runs
from fipsdask.linalg import boxes
from fipsdask.linalg.arrays import Floats, Ints, combine, unit_panel
from fipsdask.linalg.conditioning import precision_times
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.student import StudentLoss
from fipsdask.model.inputs import Aligned
from fipsdask.solvers.statistics.passes import Pass

MOST_ROUNDS = 50  # in which further elements meet their bounds


@dataclass(frozen=True, eq=False)
class Point:
    place: Floats
    dual: Floats
    modeled: Floats  # without the offset


@dataclass(frozen=True, eq=False)
class Landscape:
    data: Pass
    gamma: float
    numbers: Floats  # of the Unknowns
    convergence: Convergence
    of_x: bool = False  # whether the density is that of a lognormal x itself, rather than of its log

    @cached_property
    def inputs(self) -> Aligned:
        return self.data.inputs.at(self.numbers) if len(self.numbers) else self.data.inputs

    @cached_property
    def runs(self) -> Runs:
        return Runs(self.data, self.inputs)

    @cached_property
    def is_log(self) -> np.ndarray:
        return np.isin(np.arange(self.inputs.shape[1]), self.inputs.prior_cov.lognormal)

    @cached_property
    def variances(self) -> Floats:
        return self.inputs.prior_cov.matrix.diagonal()

    @cached_property
    def groups(self) -> Ints:
        """Each element's group of correlated ones."""
        return combine([self.inputs.prior_cov.matrix.groups()])[0]

    @cached_property
    def _is_alone(self) -> np.ndarray:
        return np.asarray(np.bincount(self.groups)[self.groups] == 1) | (self.variances == 0)

    @cached_property
    def mean(self) -> Floats:
        """m. The density of x has a factor 1/x that the density of its log lacks, which only moves m."""
        mean = self.place_of(self.inputs.prior.values) - self.is_log * self.variances / 2
        return mean - self.inputs.prior_cov.matrix.times(1.0 * self.is_log[:, None])[:, 0] if self.of_x else mean

    def place_of(self, state: Floats) -> Floats:
        return np.log(state, out=state.copy(), where=self.is_log)

    @np.errstate(over="ignore")
    def state_of(self, place: Floats) -> Floats:
        return np.exp(place, out=place.copy(), where=self.is_log)

    def _alone(self, place: Floats) -> Floats:
        """Return the dual that a place would have if no elements were correlated."""
        return np.divide(place - self.mean, self.variances, out=np.zeros(len(place)), where=self.variances > 0)

    def dual_at(self, place: Floats, inferred: Floats) -> Floats:
        """Return a dual that a solve implies, with the exact values of the elements that are correlated with none."""
        return np.where(self._is_alone, self._alone(place), inferred)

    def near(self, state: Floats, dual: Floats | None = None) -> tuple[Floats, Floats]:
        """Return a place within the bounds that is near a state, and its dual. `dual` is that under a similar prior.

        Each group of correlated elements takes the multiple of B @ dual that comes nearest.
        """
        prior, place = self.inputs.prior_cov.matrix, self.place_of(state)
        dual = self._alone(place) if dual is None else dual
        moved = prior.times(dual[:, None])[:, 0]
        overlaps, squares = np.bincount(self.groups, moved * (place - self.mean)), np.bincount(self.groups, moved**2)
        factors = np.divide(overlaps, squares, out=np.zeros(len(squares)), where=squares > 0)[self.groups]
        place = np.where(self._is_alone, place, self.mean + factors * moved)
        place, forces = self.within_bounds(place, prior.times)
        return place, self.dual_at(place, factors * dual + forces)

    def within_bounds(self, place: Floats, covariance: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
        """Return the peak within the bounds of a Gaussian about `place`, and the forces with which they push."""
        (lower, upper), size = self.inputs.prior_cov.bounds, len(place)
        sides, forces, moved = np.zeros(size), np.zeros(size), place
        columns, pressed = np.zeros((size, 0)), np.zeros(0, int)
        for _ in range(MOST_ROUNDS):
            crossed = 1.0 * (moved < lower) - (moved > upper)
            if not (is_new := (crossed != 0) & (crossed != sides)).any():
                held = np.select([forces > 0, forces < 0], [lower, upper], moved)
                return np.clip(held, lower, upper), forces
            if len(added := np.flatnonzero(is_new & (sides == 0))):
                columns, pressed = np.hstack([columns, covariance(unit_panel(size, added))]), np.append(pressed, added)
            sides[is_new] = crossed[is_new]
            inward, gaps = sides[pressed], place[pressed] - np.where(sides > 0, lower, upper)[pressed]
            coupling = inward[:, None] * columns[pressed] * inward * (1 + 1e-12 * np.eye(len(pressed)))
            limits = np.zeros(len(pressed)), np.full(len(pressed), np.inf)
            forces[pressed] = inward * boxes.minimize(coupling, inward * gaps, *limits)
            moved = place + columns @ forces[pressed]
        raise SolveError("No step within the bounds was found. Loosen the bounds, or the prior's correlation.")

    def point(self, place: Floats, dual: Floats) -> Point:
        return Point(place, dual, self.runs.modeled(self.state_of(place)[None])[0])

    def residuals(self, point: Point) -> Floats:
        return self.inputs.row_pass.values - point.modeled

    def precision_times(self, errors: Floats) -> Floats:
        """Return γR⁻¹ @ errors."""
        row_pass = self.inputs.row_pass
        groups = None if row_pass.groups is None else correlated_rows(row_pass)
        return self.gamma * precision_times(row_pass.noise, np.arange(len(errors)), groups, errors[:, None])[:, 0]

    def weights(self, point: Point) -> Floats:
        """Return the factors on their precisions under which Student-t errors pull as Gaussian ones would."""
        if (df := self.inputs.obs_cov.df) is None:
            return np.ones(len(point.modeled))
        return StudentLoss(df).weights(np.sqrt(self.gamma) * self.runs.probe.weights * self.residuals(point))

    @np.errstate(all="ignore")
    def rise(self, start: Point, end: Point) -> float:
        """Return the energy at `end` less that at `start`, in a form in which little cancels."""
        if not np.isfinite(end.modeled).all():
            return np.inf
        before = self.residuals(start)
        terms = (start.modeled - end.modeled) * self.precision_times(before + self.residuals(end))
        if (df := self.inputs.obs_cov.df) is not None:
            squares = before * self.precision_times(before)
            terms = np.where(np.isfinite(df), (df + 1) * np.log1p(terms / (df + squares)), terms)
        found = (terms.sum() + (end.place - start.place) @ (start.dual + end.dual)) / 2
        return float(np.nan_to_num(found, nan=np.inf, posinf=np.inf))
