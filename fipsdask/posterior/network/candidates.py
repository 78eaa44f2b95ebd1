"""The posterior stds of aggregates with new groups of observations: each by itself, or the best one after another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError, NotGaussianError, PlanError
from fipsdask.inference.protocol import Inference
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.blocks import Block
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.inputs import Inputs
from fipsdask.model.operators.matrices import zeros
from fipsdask.model.operators.operator import Operator
from fipsdask.model.row_pass import RowPass
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.posterior.groups import observation_groups
from fipsdask.posterior.network.updates import Knowledge, Update, changes, gain
from fipsdask.posterior.network.worth import gaussian, stds
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.passes import Pass

TIED = 1e-12  # the share by which summed variances may differ through rounding. The first such group is taken


@dataclass(frozen=True, eq=False)
class Candidates:
    """Groups of new rows, beside a posterior."""

    data: Pass  # over the new rows
    space: Space
    groups: Sequence[Ints]
    update: Update
    totals: Space
    variances: Floats  # of the totals, without any new row

    @classmethod
    def of(
        cls,
        inference: Inference,
        problem: Inputs,
        aggregates: tuple[Space, Block],
        forward: Operator,
        obs_cov: Any,
        by: Any,
        prior_cov: Any,
    ) -> Candidates:
        whole, (totals, weights) = gaussian(problem, inference, "candidates"), aggregates
        if not isinstance(forward, Operator):
            raise TypeError(f"forward must be of type Operator, not {type(forward).__name__}.")
        if not forward.rows.size:
            raise InputError("The forward operator of the candidates has no rows.")
        state, knowledge = problem.prior.space, Knowledge(whole.solution)
        _check_fixed(problem, "The problem")
        if prior_cov is not None:
            own = _own_elements(forward, state, prior_cov)
            knowledge = Knowledge(whole.solution, own.prior_cov.matrix, state.size + own.prior_cov.flat)
            state = Space({**state.blocks, **own.prior.space.blocks})
        new = Inputs(Vector(0.0, state), Independent().with_std(1.0), Vector(0.0, forward.rows), obs_cov, forward)
        _check_fixed(new, "obs_cov")
        plan, nothing = whole.data.plan, np.zeros(len(new.obs), bool)
        update = Update(knowledge, weights, nothing, plan.panel, plan.resources.task_bytes / 2)
        variances = whole.spreads(weights) if weights.height else np.zeros(0)
        data = Pass(new, plan, Scratch(whole.data.scratch))
        return cls(data, *observation_groups(new, by), update, totals, variances)

    def each(self) -> pd.DataFrame:
        """Return the stds with each group alone: group x row of W."""
        lowered = self._lowered(self.update, list(range(len(self.groups))))
        return stds(self.variances + lowered, self.space.index, self.totals)

    def design(self, count: int | None) -> pd.DataFrame:
        """Return the stds that are reached as groups are added, each time the one that lowers their variances most."""
        if count is not None and (not isinstance(count, Integral) or isinstance(count, bool) or count < 1):
            raise InputError(f"count is the number of groups to choose, so it must be 1 or more, not {count!r}.")
        self._check_flat_apart()
        update, left, chosen, reached = self.update, list(range(len(self.groups))), list[int](), [self.variances]
        while left and len(chosen) != count:
            if chosen:
                update = self._with(update, chosen[-1])
            lowered = self._lowered(update, left)
            sums = lowered.sum(axis=1)
            best = int(np.argmax(sums <= sums.min() * (1 - TIED)))
            chosen.append(left.pop(best))
            reached.append(reached[-1] + lowered[best])
        return stds(np.array(reached[1:]), self.space.index[chosen], self.totals)

    def _lowered(self, update: Update, which: list[int]) -> Floats:
        with self.data.inputs.naming_faults():
            lowered, _ = changes(self.data, update, [self.groups[g] for g in which], is_added=True)
        if len(large := np.flatnonzero(np.isnan(lowered).any(axis=1))):
            raise self._too_large(which[large[0]])
        return lowered

    def _with(self, update: Update, group: int) -> Update:
        rows, scratch = self.groups[group], self.data.scratch
        if (gained := scratch.call("choose candidates", gain, rows, self.data.row_pass, update, scratch)) is None:
            raise self._too_large(group)
        beside = update.beside.copy()
        beside[rows] = True
        knowledge = replace(update.knowledge, gained=[*update.knowledge.gained, gained])
        return replace(update, knowledge=knowledge, beside=beside)

    def _too_large(self, group: int) -> PlanError:
        return PlanError(
            f"The candidate {self.space.quote([group])} has {len(self.groups[group]):,} rows, and sees so many "
            f"elements that its update takes over the {in_bytes(self.update.room)} that a task has for it. Give the "
            "workers more memory, or average its rows over longer times."
        )

    def _check_flat_apart(self) -> None:
        """Each group estimates its flat elements by itself, which is exact in a design only if none are shared."""
        if not len(flat := self.update.knowledge.flat):
            return
        codes = np.full(len(self.data.inputs.obs), -1)
        codes[np.concatenate(self.groups)] = np.repeat(np.arange(len(self.groups)), list(map(len, self.groups)))
        pairs = np.unique(np.vstack(self.data.by_shares("check candidates", _seeing, codes, flat)), axis=0)
        elements, counts = np.unique(pairs[pairs[:, 1] >= 0, 0], return_counts=True)
        if len(shared := elements[counts > 1]):
            raise InputError(
                f"Several candidates see the flat element {self.data.inputs.prior.space.quote(flat[shared[:1]])}, or "
                "have correlated errors with rows that do. Give its block a wide prior in prior_cov."
            )


def _seeing(share: slice, row_pass: RowPass, codes: Ints, flat: Ints) -> Ints:
    """Return pairs of a flat element and a group whose rows see it, or are correlated with rows that do."""
    pairs = [np.zeros((0, 2), int)]
    for rows, block in stream(row_pass, share):
        down, across = block.csr()[:, flat].nonzero()
        own, tied = codes[row_pass.order[rows]], row_pass.groups_in(rows)
        if tied is None:
            pairs.append(np.column_stack([across, own[down]]))
        else:
            groups = pd.Series(own).where(own >= 0).groupby(tied)
            for extreme in ("min", "max"):
                pairs.append(np.column_stack([across, groups.transform(extreme).fillna(-1).to_numpy(int)[down]]))
    return np.unique(np.vstack(pairs), axis=0)


def _own_elements(forward: Operator, state: Space, prior_cov: Any) -> Inputs:
    """Return the prior of the blocks of `forward` that the state lacks, as a problem that says nothing of them."""
    if not (blocks := {name: index for name, index in forward.cols.blocks.items() if name not in state.blocks}):
        raise InputError("prior_cov is for blocks of the forward operator's columns that the state lacks. It has none.")
    space, row = Space(blocks), Space({"none": pd.RangeIndex(1, name="row")})
    blind = Operator(zeros(1, space.size), row, space)
    own = Inputs(Vector(1.0, space), prior_cov, Vector(0.0, row), Independent().with_std(1.0), blind)
    _check_fixed(own, "prior_cov")
    return own


def _check_fixed(inputs: Inputs, what: str) -> None:
    if inputs.parameters:
        raise NotGaussianError(
            f"{what} has the Unknown {next(iter(inputs.parameters.unknowns))!r}, so the stds with new observations "
            "would depend on their values. Put a number in its place, such as its median in posterior.unknowns."
        )
    if not inputs.prior_cov.is_gaussian or inputs.obs_cov.df is not None or inputs.indefinite:
        raise InputError(f"{what} must be Gaussian, with a covariance that is positive semidefinite.")
