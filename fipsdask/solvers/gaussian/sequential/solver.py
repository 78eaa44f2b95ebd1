"""The sequential method on a cluster: survey H, factor the spans that no checkpoint holds, and substitute back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from fipsdask.errors import SolveError, WideFrontError
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch, inverse_order
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.matrices import Matrix
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import copied
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.gaussian.protocol import LAST_AMPLIFICATION, SAFE_AMPLIFICATION, Solved, Solver
from fipsdask.solvers.gaussian.sequential import sweeps
from fipsdask.solvers.gaussian.sequential.assembly import Rows
from fipsdask.solvers.gaussian.sequential.checkpoints import Identity
from fipsdask.solvers.gaussian.sequential.elimination import LostDigitsError
from fipsdask.solvers.gaussian.sequential.factor import Factor
from fipsdask.solvers.gaussian.sequential.projection import front_bytes, guessed_front
from fipsdask.solvers.gaussian.sequential.reach import reach_of
from fipsdask.solvers.gaussian.sequential.schedule import Schedule
from fipsdask.solvers.gaussian.sequential.solution import SequentialSolution, SequentialSolved
from fipsdask.solvers.gaussian.sequential.terms import Clock, Part, cell_root, terms_of
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.checkpoints import Arrays, Checkpoints
from fipsdask.store.forward import source_of


@dataclass(frozen=True, eq=False)
class SequentialSolver(Solver):
    reach: Floats | None = None  # from `reach_of`, if another solver has surveyed the same H
    _gammas: list[float] = field(default_factory=list, init=False)  # that were solved for

    def to_arrays(self) -> Arrays:
        return {}  # the factor is far larger than H, and as quick to make as to copy

    def restored(self, arrays: Arrays) -> Self:
        return self

    def with_errors(self, data: Pass) -> Self:
        return replace(self, data=data, reach=self._reach)

    @cached_property
    def _identity(self) -> Identity | None:
        return Identity.of(self.data)

    @cached_property
    def _clock(self) -> Clock:
        return Clock.of(self.data.inputs.prior.space)

    @cached_property
    def _forward(self) -> Matrix:
        """H in the observations' order. A stored one is not staged, since an update reads only its end."""
        if source_of(self.data.inputs)[0] is not None:
            return self.data.inputs.forward.matrix
        row_pass = fetch(self.data.row_pass)
        return arrange(row_pass.matrix, inverse_order(row_pass.order))

    @cached_property
    def _reach(self) -> Floats:
        return reach_of(self.data, self._forward, self._clock, self._identity) if self.reach is None else self.reach

    @cached_property
    def _rows(self) -> Rows:
        inputs, scratch, covariance = self.data.inputs, self.data.scratch, self.prior.covariance
        terms = terms_of(covariance.matrix, covariance.flat, inputs.prior.space, self._clock)
        mixed = {k: term.across for k, term in enumerate(terms) if term.across}
        roots = dict(zip(mixed, scratch.map("factor prior", _root, mixed.values(), scratch), strict=True))
        schedule = Schedule.of(terms, roots, self._clock, self._reach, inputs.row_pass.noise)
        self._check_front(int(schedule.sizes.max()))
        return Rows(schedule, self._forward, inputs.row_pass.values, inputs.prior.values)

    def _check_front(self, front: int) -> None:
        """The plan could only guess how far back the rows see."""
        plan = self.data.plan
        why = (
            f"The sequential method would hold {front:,} elements at once, since some observations see many steps, "
            "or their errors are correlated over many steps otherwise than by one Exponential"
        )
        if (needed := front_bytes(front)) > plan.resources.task_bytes:
            raise WideFrontError(
                f"{why}. That needs {in_bytes(needed)} for one task, which {plan.resources} each do not have. "
                "Give the workers more memory, or use another method."
            )
        if self.has_fallback and front > max(plan.sizes.elements / 4, 2 * guessed_front(plan.sizes)):
            raise WideFrontError(f"{why}.")

    def solve(self, gamma: float) -> Solved:
        rows, scratch = self._rows, Scratch(self.data.scratch)
        self._gammas.append(gamma)
        # Another gamma must not displace the checkpoints from which the next update goes on.
        if identity := self._identity if gamma == self._gammas[0] else None:
            factor = Factor(rows, gamma, identity.folder / "factor", identity.span_keys(rows, gamma))
            Checkpoints(factor.folder).keep_only(factor.keys)
        else:
            factor = Factor(rows, gamma, scratch.folder, [str(k) for k in range(len(rows.schedule.spans))])
        spans = factor.kept_sums()
        if rows.rereads(len(spans)):
            rows = replace(rows, forward=copied(rows.forward, scratch))
        factor = replace(factor, held=scratch.share(rows))
        try:
            spans += factor.make(len(spans), scratch)
        except LostDigitsError:
            raise self._lost_digits() from None
        sums = {name: sum(span[name] for span in spans) for name in spans[0]}
        folder = identity.folder / "mean" if identity else None
        found, shift, probes = scratch.call("solve", _substitute, factor, folder, scratch)
        if not probes <= sums["probed"] * (SAFE_AMPLIFICATION if self.has_fallback else LAST_AMPLIFICATION):
            raise self._lost_digits()
        return SequentialSolved(self, SequentialSolution(gamma, np.array(fetch(shift)), scratch, factor), sums, found)

    def _lost_digits(self) -> SolveError:
        if len(self.prior.covariance.flat):
            determined_triangle(self.data)
        return SolveError(
            "The normal equations are too ill-conditioned for the sequential method. Use method='state', or tighten "
            "the widest prior stds, loosen the smallest observation errors, and shorten timescales that far exceed "
            "the record."
        )


def _root(across: Sequence[Part], scratch: Scratch) -> ValueOrRef[Floats]:
    return scratch.put(cell_root(across))


def _substitute(
    factor: Factor, folder: Store | None, scratch: Scratch
) -> tuple[ValueOrRef[Floats], ValueOrRef[Floats], float]:
    factor = factor.opened()
    found = sweeps.substitute(factor, folder)
    shift = factor.schedule.variables.to_state(found[0, :, None].copy())[:, 0]
    return scratch.put(found), scratch.put(shift), float(found[2].sum())
