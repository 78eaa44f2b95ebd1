"""The factor C on disk, a checkpoint for each span, and the graph that makes the spans that are missing."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from dask.task_spec import Task, TaskRef

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.runtime.graphs import run_in_order, task_name
from fipsdask.runtime.scratch import Scratch, discard, release_pages
from fipsdask.solvers.gaussian.sequential.assembly import Rows, Share
from fipsdask.solvers.gaussian.sequential.elimination import SIDES, eliminate
from fipsdask.solvers.gaussian.sequential.schedule import Schedule
from fipsdask.store.checkpoints import read_checkpoints, write_checkpoint

type Sums = dict[str, float]


@dataclass(frozen=True, eq=False)
class Factor:
    """A span that is asked for and is missing or damaged is made again, so a posterior outlives its checkpoints."""

    held: ValueOrRef[Rows]
    gamma: float
    folder: Path
    keys: Sequence[str]  # of each span, with all that came before it

    def opened(self) -> Factor:
        """Return it with its rows at hand, as a task needs them."""
        return Factor(fetch(self.held), self.gamma, self.folder, self.keys)

    @property
    def rows(self) -> Rows:
        return fetch(self.held)

    @property
    def schedule(self) -> Schedule:
        return self.rows.schedule

    def kept_sums(self) -> list[Sums]:
        """Return the sums of the leading spans that are on disk."""
        sums = []
        for key in self.keys:
            if not (kept := read_checkpoints(self.folder / key)):
                break
            sums.append(kept[0].about["sums"])
        return sums

    def make(self, first: int, scratch: Scratch) -> list[Sums]:
        """Factor the spans from `first` on. One thread eliminates, while the others assemble the spans ahead."""
        assembling, eliminating, graph = task_name("assemble rows"), task_name("factor"), {}
        shared = scratch.share(self)
        for span in range(first, len(self.keys)):
            rows, own = (assembling, span), (eliminating, span)
            before = TaskRef((eliminating, span - 1)) if span > first else None
            graph[rows] = Task(rows, _assemble, shared, span, scratch)
            graph[own] = Task(own, _eliminate, shared, span, TaskRef(rows), before)
        return run_in_order("factor", graph)[1::2] if graph else []

    def array(self, span: int, name: str) -> Floats:
        """Return one of the arrays that `eliminate` gives."""
        release_pages()
        if span < 0:
            return np.zeros((0, SIDES))
        if (found := self._load(span, name)) is not None:
            return found
        first = next((k for k in range(span, 0, -1) if self._load(k - 1, "left") is not None), 0)
        for k in range(first, span + 1):
            arrays, _ = self.write(k, self.rows.shares(k, self.gamma))
        return arrays[name]

    def write(self, span: int, shares: Sequence[Share]) -> tuple[dict[str, Floats], Sums]:
        arrays, sums = eliminate(self.schedule, span, shares, self.array(span - 1, "left"))
        write_checkpoint(self.folder / self.keys[span], arrays, {"sums": sums})
        return arrays, sums

    def _load(self, span: int, name: str) -> Floats | None:
        for kept in read_checkpoints(self.folder / self.keys[span]):
            try:
                return kept.arrays[name].load()
            except StoreError:
                shutil.rmtree(kept.folder / kept.name, ignore_errors=True)
        return None


def _assemble(factor: ValueOrRef[Factor], span: int, scratch: Scratch) -> ValueOrRef[list[Share]]:
    own = fetch(factor)
    return scratch.put(own.rows.shares(span, own.gamma))


def _eliminate(factor: ValueOrRef[Factor], span: int, shares: ValueOrRef[list[Share]], _before: object) -> Sums:
    own = fetch(factor).opened()
    try:
        loaded = fetch(shares)
    except StoreError:  # this task has run before, on a worker that was then lost
        loaded = own.rows.shares(span, own.gamma)
    _, sums = own.write(span, loaded)
    discard([shares])
    return sums
