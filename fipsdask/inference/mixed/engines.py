"""The ways to get a conditional posterior for one problem, from the cheapest to the most general."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fipsdask.errors import PlanError
from fipsdask.inference.mixed.conditional import ByClass, Conditional, Data, Factoring, Reread
from fipsdask.inference.mixed.gradient import Gradient
from fipsdask.inference.mixed.quick import QuickFits
from fipsdask.inference.mixed.spectral import Spectral
from fipsdask.inference.unknowns.starts import starting_values
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, column_dots
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.varying import Values
from fipsdask.model.operators.matrices import Array, BlockMatrix
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import check_determined
from fipsdask.solvers.gaussian.prior import DENSE_PRIOR, Prior
from fipsdask.solvers.gaussian.protocol import Solver
from fipsdask.solvers.gaussian.state.solver import StateSolver
from fipsdask.solvers.methods import METHODS, solver_for
from fipsdask.solvers.planning import projections
from fipsdask.solvers.planning.unknowns import MOST_ON_LATTICES, takes_chains
from fipsdask.solvers.statistics.classes import Scaling, classes_of
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reduction import reduce_observations
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.triangles import Triangles, task_bytes
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Arrays

ALWAYS_TRIANGLES = 64  # up to this many elements the square-root form costs next to nothing
RECENT_PRIORS = 3  # whose solvers are kept, since a search mostly moves one Unknown at a time


@dataclass(frozen=True, eq=False)
class Engine:
    fit: Callable[[Values, float], Conditional]
    flops: float | None = None  # of one fit within a task, or None if a fit is a solve of its own on the cluster
    observed: Data | None = None  # what a fit within a task starts from
    spectral: Spectral | None = None  # `fit`, if it can do many values at once
    gradient: Gradient | None = None  # these two serve three or more Unknowns
    quick: QuickFits | None = None

    @property
    def kind(self) -> str:
        """Engines of different kinds keep different digits."""
        if self.observed is None:
            return "solves"
        return "spectral" if self.spectral else "triangles" if self.observed.is_triangle else "normal"


class Engines:
    """Builds the engines of a problem. What they reduce from H is kept in `arrays` for every gamma, and saved."""

    def __init__(self, data: Pass, saved: Arrays) -> None:
        self.data, self.inputs, self.scratch, self.arrays = data, data.inputs, data.scratch, dict(saved)
        self._from_statistics = METHODS[data.plan.method].from_statistics
        self._rows: RowSample | None = None
        self._recent: dict[tuple[float, ...], Solver] = {}

    def __iter__(self) -> Iterator[Engine]:
        """Yield engines. The next is needed only if the last loses digits at the posterior's peak."""
        plan, n = self.data.plan, self.inputs.shape[1]
        prior, flat = self.inputs.prior_cov.matrix, self.inputs.prior_cov.flat
        count, flops = plan.sizes.classes, projections.dense_fit(plan.sizes, plan.resources)
        if not self._from_statistics or flops is None:
            yield self.on_cluster
            return
        # Triangles of many classes are slow, but a saved posterior may have nothing else.
        if n > ALWAYS_TRIANGLES or (self._has_many and Triangles.from_arrays(self.arrays) is None):
            observed = self._observed(is_triangle=False)
            whole = classes_of(prior) if count == 1 and not len(flat) and not self._has_many else None
            if whole is not None and len(whole[1].counts) == 1 and n > DENSE_PRIOR:
                spectral = self.scratch.call("diagonalize", Spectral.of, observed, prior, whole[1], self.scratch)
                yield Engine(spectral, 200.0 * n**2, observed, spectral)
            yield self._factoring(observed, flops)
        if task_bytes(n, n) * (1 + (count or 1)) / 2 > plan.resources.task_bytes:
            raise PlanError(f"This problem needs the square-root form, and so more memory than {plan.resources} has.")
        observed = self._observed(is_triangle=True)
        if len(flat):
            columns = self.scratch.call("check flat elements", _columns, observed, starting_values(self.inputs), flat)
            check_determined(columns, self.inputs)
        yield self._factoring(observed, 6 * flops)

    @property
    def _has_many(self) -> bool:
        return len(self.inputs.parameters) > MOST_ON_LATTICES

    def _factoring(self, observed: Data, flops: float) -> Engine:
        prior, parameters = self.inputs.prior_cov, self.inputs.parameters
        fit = Factoring(observed, prior.matrix, prior.flat, self.scratch)
        if not self._has_many:
            return Engine(fit, flops, observed)
        gradient, quick = Gradient.of(observed, prior.matrix, parameters), None
        if takes_chains(len(parameters), flops):
            quick = self.scratch.call("whiten statistics", QuickFits.of, fit, gradient)
        return Engine(fit, flops, observed, gradient=gradient, quick=quick)

    @property
    def on_cluster(self) -> Engine:
        """The engine whose fits are whole solves, which keep their factors in the scratch folder."""
        return Engine(self._solve)

    @property
    def rows(self) -> RowSample:
        return self.data.sample if self._rows is None else self._rows

    def information(self, engine: Engine, values: Values) -> Floats:
        """Return diag(HᵀR⁻¹H) from what an engine has at hand, or else roughly, from a sample of the rows."""
        if engine.observed is not None:
            return self.scratch.call("weigh elements", _information, engine.observed, values)
        if self._classes is not None:
            weights = 1 / self._classes[1].factors(values)
            return self.scratch.call("weigh elements", Statistics.diagonal, self._statistics, weights)
        picked, variances = self.rows, varying.at(self.inputs.obs_cov.matrix, values).diagonal()
        rows, weights = picked.block.csr().astype(np.float64), 1 / variances[self.inputs.row_pass.order[picked.places]]
        return np.asarray(weights @ rows.multiply(rows)) * len(variances) / max(len(weights), 1)

    @cached_property
    def _classes(self) -> tuple[Ints, Scaling] | None:
        """The classes of observations whose statistics serve for every value, if there are few enough."""
        if not self._from_statistics or self.data.plan.sizes.classes is None:
            return None
        return classes_of(self.inputs.obs_cov.matrix)

    @cached_property
    def _statistics(self) -> Statistics:
        """They go to tasks, and so leave their sample of rows here."""
        assert self._classes is not None
        if (statistics := Statistics.from_arrays(self.arrays)) is None:
            statistics = reduce_observations(self.data, self._classes[0], len(self._classes[1].counts))
            self._rows = statistics.sample
            self.arrays |= statistics.to_arrays(by_class=True)
        return replace(statistics, sample=None)

    def _observed(self, is_triangle: bool) -> Data:
        if self._classes is None:
            return Reread(self._loaded, self.inputs.obs_cov.matrix, self.inputs.prior.values, is_triangle)
        classes, scaling = self._classes
        if not is_triangle:
            return ByClass(self._stacked, self._statistics.log_det, scaling, False)
        triangles = Triangles.from_arrays(self.arrays) or Triangles.of(self.data, classes, len(scaling.counts))
        self.arrays |= triangles.to_arrays()
        return ByClass(triangles.stack, triangles.log_det, scaling, True)

    @cached_property
    def _stacked(self) -> ValueOrRef[Floats]:
        return self.scratch.call("gather statistics", Statistics.stacked, self._statistics, self.scratch)

    @cached_property
    def _loaded(self) -> ValueOrRef[RowPass]:
        return self.scratch.call("load forward", _load, self.data.row_pass, self.scratch)

    def _solve(self, values: Values, gamma: float) -> Conditional:
        data = self.data.at(np.array(list(values.values())))
        if self._classes is not None:
            scaling = self._classes[1]
            statistics = self._statistics.weighted(1 / scaling.factors(values), scaling.counts).computed(data.scratch)
            solver: Solver = StateSolver(data, Prior.of(data), statistics)
        elif self._from_statistics:
            solver = solver_for(data)
        elif keys := varying.keys_of(self.inputs.prior_cov.matrix):
            solver = self._under_prior(tuple(values[key] for key in keys), data)
        else:
            solver = self._under_any_errors.with_errors(data)
        solved = solver.solve(gamma)
        misfit, log_det = solved.misfit(), solved.log_det().value
        return Conditional(solved.solution, misfit, log_det, solved.sampler, lambda: solved.dofs().value, lambda: True)

    def _under_prior(self, values: tuple[float, ...], data: Pass) -> Solver:
        """Return a solver that shares its heavy step with a recent one, if the Unknowns in B are as they were there."""
        first = self._recent.pop(values, None)
        self._recent[values] = solver = first or solver_for(data)
        if len(self._recent) > RECENT_PRIORS:
            del self._recent[next(iter(self._recent))]
        return solver if first is None else first.with_errors(data)

    @cached_property
    def _under_any_errors(self) -> Solver:
        """A solver whose heavy step, such as HBHᵀ, no Unknown changes."""
        solver = solver_for(self.data).restored(self.arrays) if self.arrays else solver_for(self.data)
        self.arrays |= solver.to_arrays()
        return solver


def _information(observed: Data, values: Values) -> Floats:
    reduced = observed.at(values, 1.0)[0]
    return (column_dots(reduced, reduced) if observed.is_triangle else np.diagonal(reduced))[:-1]


def _columns(observed: Data, values: Values, which: Ints) -> Floats:
    return observed.at(values, 1.0)[0][:, which]


def _load(row_pass: RowPass, scratch: Scratch) -> ValueOrRef[RowPass]:
    """Return a pass whose H is at hand, so that its source is read only this once."""
    cells = [[Array.of(block)] for _, block in row_pass.blocks()]
    return scratch.put(replace(row_pass, matrix=BlockMatrix(cells)) if cells else row_pass)
