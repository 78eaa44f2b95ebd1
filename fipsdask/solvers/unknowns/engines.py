"""The ways to get a conditional posterior for one problem, from the cheapest to the most general."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fipsdask.errors import PlanError
from fipsdask.linalg import varying
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, column_dots, fetch, spans
from fipsdask.linalg.varying import Values
from fipsdask.model.matrices import Array, Grid
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian import square_root
from fipsdask.solvers.gaussian.flat import check_determined
from fipsdask.solvers.gaussian.observation import ObservationSolver
from fipsdask.solvers.gaussian.protocol import Solver, Statistics
from fipsdask.solvers.gaussian.state import StateSolver
from fipsdask.solvers.planning import projections
from fipsdask.solvers.statistics.normal_equations import NormalEquations, stacked, weighted_sum
from fipsdask.solvers.statistics.reduction import reduce_by_class
from fipsdask.solvers.unknowns.classes import Scaling, classes_of
from fipsdask.solvers.unknowns.conditional import DENSE_PRIOR, ByClass, Data, Factoring, Fit, Reread
from fipsdask.solvers.unknowns.spectral import Spectral
from fipsdask.solvers.unknowns.starts import starting_values

ALWAYS_TRIANGLES = 64  # up to this many elements the square-root form costs next to nothing


@dataclass(frozen=True, eq=False)
class Engine:
    fit: Callable[[Values, float], Fit]
    flops: float | None  # of one fit within a task, or None if a fit is a solve of its own on the cluster


@dataclass(eq=False)
class Engines:
    """Builds engines for a solver's problem. What they reduce from H is kept for every gamma, and saved."""

    solver: Solver

    def __post_init__(self) -> None:
        self.inputs, self.scratch = self.solver.inputs, self.solver.scratch
        self.arrays = dict(self.solver.saved or {})

    def __iter__(self) -> Iterator[Engine]:
        """Yield engines. The next is needed only if the last loses digits at the posterior's peak."""
        plan, n = self.solver.plan, self.inputs.shape[1]
        prior, flat = self.inputs.prior_cov.matrix, self.inputs.prior_cov.flat
        count, flops = plan.sizes.classes, projections.dense_fit(plan.sizes, plan.resources)
        if plan.method != "state" or flops is None:
            yield Engine(self._solve, None)
            return
        if n > ALWAYS_TRIANGLES:
            data = self._data(is_triangle=False)
            whole = classes_of(prior) if count == 1 and not len(flat) else None
            if whole is not None and len(whole[1].counts) == 1 and n > DENSE_PRIOR:
                yield Engine(
                    self.scratch.call("diagonalize", Spectral.of, data, prior, whole[1], self.scratch), 200.0 * n**2
                )
            yield Engine(Factoring(data, prior, flat, self.scratch), flops)
        if square_root.task_bytes(n, n) * (1 + (count or 1)) / 2 > plan.resources.task_bytes:
            raise PlanError(f"This problem needs the square-root form, and so more memory than {plan.resources} has.")
        data = self._data(is_triangle=True)
        if len(flat):
            values = starting_values(self.inputs)
            check_determined(self.scratch.call("check flat elements", _flat_columns, data, values, flat), self.inputs)
        yield Engine(Factoring(data, prior, flat, self.scratch), 6 * flops)

    def information(self, engine: Engine, values: Values) -> Floats:
        """Return diag(HᵀR⁻¹H) from what an engine has at hand, or else roughly, from a sample of the rows."""
        if isinstance(engine.fit, Factoring | Spectral):
            return self.scratch.call("weigh elements", _information, engine.fit.data, values)
        if self.classes is not None:
            return self.scratch.call("weigh elements", _diagonal, self.equations, 1 / self.classes[1].factors(values))
        picked, variances = self.solver.picked, varying.at(self.inputs.obs_cov.matrix, values).diagonal()
        rows, weights = picked.block.csr().astype(np.float64), 1 / variances[self.inputs.row_pass.order[picked.places]]
        return np.asarray(weights @ rows.multiply(rows)) * len(variances) / max(len(weights), 1)

    @cached_property
    def classes(self) -> tuple[Ints, Scaling] | None:
        """The classes of observations whose statistics serve for every value, if there are few enough."""
        if self.solver.plan.method != "state" or self.solver.plan.sizes.classes is None:
            return None
        return classes_of(self.inputs.obs_cov.matrix)

    @cached_property
    def equations(self) -> list[NormalEquations]:
        assert self.classes is not None
        classes, count = self.classes[0], len(self.classes[1].counts)
        if "class0.edges" not in self.arrays:
            for k, equations in enumerate(reduce_by_class(self.solver, classes, count)):
                self.arrays |= {f"class{k}.{name}": array for name, array in equations.to_arrays().items()}
        return [NormalEquations.from_arrays(self._saved(f"class{k}.")) for k in range(count)]

    def _saved(self, prefix: str) -> Statistics:
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}

    def _data(self, is_triangle: bool) -> ByClass | Reread:
        if self.classes is None:
            return Reread(self._loaded, self.inputs.obs_cov.matrix, self.inputs.prior.values, is_triangle)
        classes, scaling = self.classes
        if not is_triangle:
            return ByClass(self._stacked, sum(part.log_det for part in self.equations), scaling, False)
        if "triangles" not in self.arrays:
            triangles, log_det = square_root.reduce_by_class(self.solver, classes, len(scaling.counts))
            self.arrays |= {"triangles": triangles, "log_det": np.array([log_det])}
        return ByClass(self.arrays["triangles"], float(fetch(self.arrays["log_det"])[0]), scaling, True)

    @cached_property
    def _stacked(self) -> ValueOrRef[Floats]:
        return self.scratch.call("gather statistics", stacked, self.equations, self.scratch)

    @cached_property
    def _loaded(self) -> ValueOrRef[RowPass]:
        return self.scratch.call("load forward", _load, self.solver.row_pass, self.scratch)

    def _solve(self, values: Values, gamma: float) -> Fit:
        inputs = self.inputs.at(np.array(list(values.values())))
        kind = StateSolver if self.solver.plan.method == "state" else ObservationSolver
        solver: Any = kind(inputs, self.solver.plan, Scratch(self.scratch))
        solver.row_pass = solver.scratch.share(fetch(self.solver.row_pass).with_noise(inputs.obs_cov.matrix))
        if self.classes is not None:
            scaling = self.classes[1]
            solver.saved = weighted_sum(
                self.equations, 1 / scaling.factors(values), scaling.counts, solver.scratch
            ).to_arrays()
        elif kind is ObservationSolver and not varying.keys_of(self.inputs.prior_cov.matrix):
            solver.prior, solver.prior_root = self._fixed_prior.prior, self._fixed_prior.prior_root
            self.arrays |= self._fixed_prior.statistics()
            solver.saved = self.arrays
        solution = solver.solve(gamma)
        return Fit(
            solution,
            solver.misfit(solution),
            solver.log_det(solution).value,
            lambda: solver.sampler(solution),
            lambda: solver.dofs(solution).value,
            lambda: True,
        )

    @cached_property
    def _fixed_prior(self) -> ObservationSolver:
        solver = ObservationSolver(self.inputs, self.solver.plan, self.scratch, self.solver.saved or None)
        solver.row_pass = self.solver.row_pass
        return solver


def _information(data: Data, values: Values) -> Floats:
    reduced = data.at(values, 1.0)[0]
    return (column_dots(reduced, reduced) if data.is_triangle else np.diagonal(reduced))[:-1]


def _diagonal(classes: list[NormalEquations], weights: Floats) -> Floats:
    total = np.zeros(len(classes[0].gradient))
    for weight, equations in zip(weights, classes, strict=True):
        for k, own in enumerate(spans(equations.gram.edges)):
            if (k, k) in equations.gram.tiles:
                total[own] += weight * np.diagonal(fetch(equations.gram.tiles[k, k]))
    return total


def _flat_columns(data: ByClass | Reread, values: Values, flat: Ints) -> Floats:
    return data.at(values, 1.0)[0][:, flat]


def _load(row_pass: RowPass, scratch: Scratch) -> ValueOrRef[RowPass]:
    """Return a pass whose H is at hand, so that its source is read only this once."""
    cells = [[Array.of(block)] for _, block in row_pass.blocks()]
    return scratch.put(replace(row_pass, matrix=Grid(cells)) if cells else row_pass)
