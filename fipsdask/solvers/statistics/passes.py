"""Passes over H: the one way in which solvers read a problem's observations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.matrices import Array
from fipsdask.model.operators.nonlinear import function_of
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.places import Store, free_bytes
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import band_limit, staged, stream, stream_whitened
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.statistics.checkpoint_keys import model_key, whole_key
from fipsdask.solvers.statistics.sample import RowSample, pick_all, share_of
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints
from fipsdask.store.forward import source_of
from fipsdask.store.manifest import checksum
from fipsdask.store.unfinished import FOLDER, MOST_BYTES, Steps


@dataclass(frozen=True, eq=False)
class Pass:
    """A problem on a cluster: its inputs, the plan that cuts them into tasks, and the folders for their work."""

    inputs: Aligned
    plan: Plan
    scratch: Scratch
    checkpoints: Store | None = None  # a folder in which work on a stored problem outlives this process
    ready: ValueOrRef[RowPass] | None = None  # `row_pass`, if another pass has staged H already

    @cached_property
    def row_pass(self) -> ValueOrRef[RowPass]:
        """H, y and R as tasks get them."""
        if self.ready is not None:
            return self.ready
        return self.scratch.share(staged(self.inputs.row_pass, band_limit(self.plan.resources), self.scratch))

    def at(self, numbers: Floats) -> Pass:
        """Return the pass with a value for each Unknown, with a scratch folder of its own."""
        inputs, scratch = self.inputs.at(numbers), Scratch(self.scratch)
        return Pass(
            inputs, self.plan, scratch, ready=scratch.share(fetch(self.row_pass).with_noise(inputs.obs_cov.matrix))
        )

    def on_rows(self, rows: Ints) -> Pass:
        """Return the pass over some observations, ascending, with a scratch folder of its own."""
        return Pass(self.inputs.on_rows(rows, fetch(self.row_pass)), self.plan, Scratch(self.scratch))

    def by_shares[T](self, stage: str, function: Callable[..., T], *common: Any) -> list[T]:
        """Return function(share, row_pass, *common) for shares that make up one pass over H."""
        shares = self.inputs.row_pass.shares(self.plan.shares)
        expect_rows(stage, self.inputs.shape[0])
        return self.scratch.map(stage, function, shares, self.row_pass, *common)

    def from_sample(self, rows: RowSample) -> Pass:
        """Return a pass that takes H from a sample, if that holds every row, and otherwise this one."""
        if len(rows.places) < self.inputs.shape[0]:
            return self
        whole = rows.take(np.argsort(rows.places)).block
        return replace(self, ready=self.scratch.share(replace(self.inputs.row_pass, matrix=Array.of(whole))))

    def by_panels[T](self, stage: str, function: Callable[..., T], count: int, *common: Any) -> list[T]:
        """Return function(columns, *common) for runs of `count` columns that each make a panel."""
        width = min(self.plan.panel, max(-(-count // self.plan.resources.slots), 16))
        return self.scratch.map(stage, function, cut(count, width), *common)

    def forward_times(self, panel: Floats) -> Floats:
        """Return H @ panel, or a nonlinear model's values for each column."""
        if (function := function_of(self.inputs.forward.matrix)) is not None:
            shares = [panel[:, some] for some in cut(panel.shape[1], -(-panel.shape[1] // self.plan.resources.slots))]
            return np.hstack(self.scratch.map("run model", function.times, shares))
        out = np.zeros((self.inputs.shape[0], panel.shape[1]))
        if parts := self.by_shares("model observations", _forward_times, panel):
            out[self.inputs.row_pass.order] = np.concatenate(parts)
        return out

    def misfit(self, state: Floats) -> float:
        """Return eᵀR⁻¹e for the residuals e of a state."""
        return sum(self.by_shares("misfit", _misfit, state), 0.0)

    @cached_property
    def sample(self) -> RowSample:
        parts = self.by_shares("sample rows", pick_all, share_of(self.inputs.row_pass))
        return RowSample.join(parts, self.inputs.shape[1])

    def checkpoints_of(self, stage: str, *more: object) -> Checkpoints:
        """Return where a stage keeps its arrays, which depend on the inputs and on `more`."""
        if self.checkpoints is None or self._key is None:
            return NO_CHECKPOINTS
        key = checksum([version("fipsdask"), self._key, self.plan.method, more])
        return Checkpoints.start(self.checkpoints / stage, key)

    def steps(self, stage: str) -> Steps | None:
        """Return where a stage keeps those of its steps that prove dear, under names that say what they depend on."""
        if self.checkpoints is None or source_of(self.inputs)[0] is None:
            return None
        spare = free_bytes(self.checkpoints) - self.plan.disk_bytes
        return Steps(self.checkpoints / FOLDER / stage, min(spare / 8, MOST_BYTES))

    def steps_of(self, stage: str, *more: object, numbers: Floats | None = None) -> Steps | None:
        """Return `steps` that depend on `more` and on the model, at some values of any Unknowns. Others are removed."""
        if (steps := self.steps(stage)) is None:
            return None
        key = checksum([model_key(self.inputs if numbers is None else self.inputs.at(numbers)), self.plan.method, more])
        Checkpoints(steps.folder).keep_only([key])
        return replace(steps, folder=steps.folder / key)

    @cached_property
    def _key(self) -> str | None:
        return whole_key(self.inputs)


def _forward_times(share: slice, row_pass: RowPass, panel: Floats) -> Floats:
    return np.concatenate([block.times(panel) for _, block in stream(row_pass, share)])


def _misfit(share: slice, row_pass: RowPass, state: Floats) -> float:
    return sum(float((part.residuals(state) ** 2).sum()) for part in stream_whitened(row_pass, share))
