"""Runs of a nonlinear model as tasks: its values, its derivatives, and the check of a Jacobian that the user gives."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse.linalg import LinearOperator

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, cut
from fipsdask.linalg.differences import FIRST_STEP, Difference, best_difference, difference, power_of_two
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.adjoint import check_adjoint
from fipsdask.model.operators.free import LinearModel
from fipsdask.model.operators.nonlinear import Function, Jacobian, ResultError, function_of
from fipsdask.model.operators.operator import Operator
from fipsdask.runtime.products import Products
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.passes import Pass

MOST_CHECKED = 20  # directions. Up to so many elements are checked one by one, and more in groups.
MISMATCH = 1e-3  # by which a given derivative may differ from the function's, beyond the error of the difference


@dataclass(frozen=True, eq=False)
class Probe:
    """The function, with the scales that its differences need. It is never run outside the bounds. Fit for tasks."""

    function: Function
    weights: Floats  # of the observations: one over their stds
    bounds: Floats
    stds: Floats  # of the elements a priori, and infinite for a flat one

    @classmethod
    def of(cls, inputs: Aligned) -> Probe:
        function, prior = function_of(inputs.forward.matrix), inputs.prior_cov
        assert function is not None
        stds, bounds = np.sqrt(prior.matrix.diagonal()), prior.bounds.copy()
        stds[prior.lognormal] *= inputs.prior.values[prior.lognormal]
        stds[prior.flat], bounds[0, prior.lognormal] = np.inf, np.finfo(float).tiny
        return cls(function, inputs.obs_cov.matrix.diagonal() ** -0.5, bounds, stds)

    def __call__(self, state: Floats) -> Floats:
        if not np.all(np.isfinite(state) & (self.bounds[0] <= state) & (state <= self.bounds[1])):
            return np.full(len(self.weights), np.nan)
        with np.errstate(all="ignore"):
            return self.function.attempt(state)

    def along(self, state: Floats, direction: Floats, distance: float) -> Floats:
        return self(state + distance * direction)

    def sizes(self, state: Floats) -> Floats:
        """Return a first idea of each element's scale."""
        return np.where(state != 0, np.abs(state), np.where(np.isfinite(self.stds), self.stds, 1.0))


class Runs:
    """Stays on the client, and remembers the steps that suited the last differences."""

    def __init__(self, data: Pass, inputs: Aligned) -> None:
        self.inputs, self.scratch, self.slots = data.inputs, data.scratch, data.plan.resources.slots
        self.probe = Probe.of(inputs)
        self._shared = self.scratch.share(self.probe)
        self._is_iterated = data.plan.products is not None
        self.steps = np.zeros(inputs.shape[1])

    def modeled(self, states: Floats) -> Floats:
        """Return a row of modelled observations for each row of `states`, with NaN where the function fails."""
        shares = [states[some] for some in cut(len(states), -(-len(states) // self.slots))]
        return np.vstack(self.scratch.map("run model", _modeled, shares, self._shared))

    def at_first_guess(self, state: Floats) -> Floats:
        """Return the modelled observations, or say why there are none."""
        modeled = self.scratch.call("run model", _at_first_guess, state, self._shared)
        if len(bad := np.flatnonzero(~np.isfinite(modeled))):
            raise InputError(
                f"At the first guess, which is the prior, the model gives {modeled[bad[0]]} for "
                f"{self.inputs.obs.space.quote(bad)}\nGive a prior at which every observation is modelled."
            )
        return modeled

    def jacobian(self, state: Floats, modeled: Floats) -> Jacobian | None:
        """Return the derivatives, or None if there are none at this state."""
        if self.probe.function.has_jacobian:
            given = self.scratch.call("run Jacobian", _given, state, self._shared)
            return self._formed(given) if isinstance(given, LinearOperator) else given
        free, out = np.flatnonzero(self.probe.stds), np.zeros(self.inputs.shape)
        steps = np.where(self.steps > 0, self.steps, FIRST_STEP * self.probe.sizes(state))
        shares = [free[some] for some in cut(len(free), max(-(-len(free) // (2 * self.slots)), 1))]
        found = self.scratch.map("differences", _columns, shares, self._shared, state, modeled, steps)
        for k, column in zip(free, (column for share in found for column in share), strict=True):
            if column is None:
                return None
            out[:, k], self.steps[k] = column.slope, column.step if column.bend < 0.01 * column.change else 0.0
        return out

    def _formed(self, jacobian: LinearOperator) -> Jacobian:
        """Return the entries, unless the plan is to iterate on products."""
        if self._is_iterated:
            return jacobian
        products = Products(LinearModel(jacobian), Scratch(self.scratch), may_form=True)
        products.form()
        return Operator(products, self.inputs.obs.space, self.inputs.prior.space).dense()

    def check(self, state: Floats, modeled: Floats, jacobian: Jacobian, where: str) -> None:
        """Refuse a given Jacobian that is not the function's."""
        if not self.probe.function.has_jacobian or not len(free := np.flatnonzero(self.probe.stds)):
            return
        if isinstance(jacobian, LinearOperator):
            model = LinearModel(jacobian)
            check_adjoint(model.times, model.transposed_times, self.probe.stds, 1 / self.probe.weights)
        groups, (lower, upper) = np.array_split(free, min(len(free), MOST_CHECKED)), self.probe.bounds
        rng, sizes = np.random.default_rng(0), self.probe.sizes(state)
        signs = rng.choice([-1.0, 1.0], len(state))
        signs = np.select([state - lower < 0.01 * sizes, upper - state < 0.01 * sizes], [1.0, -1.0], signs)
        directions = np.zeros((len(groups), len(state)))
        for direction, group in zip(directions, groups, strict=True):
            direction[group] = power_of_two(sizes[group]) * (signs[group] if len(group) > 1 else 1.0)
        claims = list(zip(directions, np.asarray(jacobian @ directions.T).T, strict=True))
        faults = self.scratch.map("check Jacobian", _fault, claims, self._shared, state, modeled)
        for group, direction, fault in zip(groups, directions, faults, strict=True):
            if fault is not None:
                row, claimed, found = fault
                unit, which = (direction.sum(), "") if len(group) == 1 else (1.0, "a combination of ")
                raise InputError(
                    f"The jacobian does not match the function at {where}. It gives {claimed / unit:.6g}, and finite "
                    f"differences give {found / unit:.6g}, for the derivative of {self.inputs.obs.space.quote([row])} "
                    f"along {which}{self.inputs.prior.space.quote(group)}\nCorrect the jacobian, or leave it out."
                )

    def column_squares(self, jacobian: Jacobian) -> Floats:
        """Return the squared length of each column in units of the errors. For a LinearOperator it is an estimate."""
        weights = self.probe.weights
        if not isinstance(jacobian, LinearOperator):
            return np.asarray(weights**2 @ jacobian**2)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(weights), 8))
        return np.asarray(np.mean((jacobian.T @ (weights[:, None] * signs)) ** 2, axis=1))


def _modeled(states: Floats, probe: Probe) -> Floats:
    return np.array([probe(state) for state in states])


def _at_first_guess(state: Floats, probe: Probe) -> Floats:
    name = "function"
    try:
        with np.errstate(all="ignore"):
            modeled, name = probe.function(state), "jacobian"
            if probe.function.has_jacobian:
                probe.function.jacobian(state)
    except ResultError:
        raise
    except Exception as error:
        raise InputError(f"At the first guess, which is the prior, the model's {name} raised {error!r}.") from error
    return modeled


@np.errstate(all="ignore")
def _given(state: Floats, probe: Probe) -> Jacobian | None:
    return probe.function.attempt_jacobian(state)


@np.errstate(all="ignore")
def _columns(elements: Ints, probe: Probe, state: Floats, modeled: Floats, steps: Floats) -> list[Difference | None]:
    found, longest = [], np.maximum(probe.stds, FIRST_STEP * np.abs(state))
    for k in elements:
        line = partial(probe.along, state, np.eye(1, len(state), k)[0])
        found.append(best_difference(line, modeled, probe.weights, steps[k], longest[k]))
    return found


@np.errstate(all="ignore")
def _fault(
    claim: tuple[Floats, Floats], probe: Probe, state: Floats, modeled: Floats
) -> tuple[int, float, float] | None:
    """Return the row at which a claimed derivative along a direction is most wrong, and both values, if it is wrong."""
    (direction, claimed), weights = claim, probe.weights
    line, moved = partial(probe.along, state, direction), direction != 0
    longest = max(float(np.min(probe.stds[moved] / np.abs(direction[moved]))), FIRST_STEP)
    found = best_difference(line, modeled, weights, FIRST_STEP, longest)
    if found is None or (finer := difference(line, modeled, weights, found.step / 2)) is None:
        return None
    rounding = EPSILON * np.linalg.norm(weights * modeled)
    doubt = 10 * np.linalg.norm(weights * (found.slope - finer.slope)) + (10 * rounding + found.bend) / found.step
    misses = weights * np.abs(claimed - found.slope)
    if np.linalg.norm(misses) <= doubt + MISMATCH * found.change / found.step:
        return None
    row = int(misses.argmax())
    return row, float(claimed[row]), float(found.slope[row])
