"""The factor C on disk, a checkpoint for each span, and the graph that makes the spans that are missing."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import starmap
from math import ceil

import numpy as np
from dask.task_spec import List, Task, TaskRef

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Buffers, Floats, ValueOrRef, fetch
from fipsdask.runtime.graphs import run_in_order, task_name
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Scratch, discard, release_pages
from fipsdask.solvers.gaussian.sequential.assembly import Rows, Share
from fipsdask.solvers.gaussian.sequential.elimination import SIDES, eliminate
from fipsdask.solvers.gaussian.sequential.schedule import Schedule
from fipsdask.store.checkpoints import Checkpoint, read_checkpoints, write_checkpoint

type Sums = dict[str, float]

TASK_SPANS = 16  # that share one task, and so its buffers


@dataclass(frozen=True, eq=False)
class Factor:
    """A span that is asked for and is missing or damaged is made again, so a posterior outlives its checkpoints."""

    held: ValueOrRef[Rows]
    gamma: float
    folder: Store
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
        """Factor the spans from `first` on. One task eliminates, while the others assemble the spans ahead.

        They keep only a few tasks ahead, so that what waits on disk does not grow with the record.
        """
        assembling, eliminating, graph = task_name("assemble rows"), task_name("factor"), dict[tuple[str, int], Task]()
        shared, start = scratch.share(self), first
        ahead = 1 + ceil(Resources.current().slots / TASK_SPANS)
        earlier: list[TaskRef | None] = [None] * ahead
        while start < len(self.keys):
            # The first tasks are short, so that elimination starts at once.
            spans = range(start, min(start + min(start - first + 1, TASK_SPANS), len(self.keys)))
            for k in spans:
                graph[assembling, k] = Task((assembling, k), _assemble, shared, k, scratch, earlier[-ahead])
            shares, key = List(*(TaskRef((assembling, k)) for k in spans)), (eliminating, start)
            graph[key] = Task(key, _eliminate, shared, start, shares, earlier[-1])
            earlier.append(TaskRef(key))
            start = spans.stop
        results = zip(graph, run_in_order("factor", graph), strict=True) if graph else []
        return [sums for (name, _), own in results if name == eliminating for sums in own]

    def array(self, span: int, name: str) -> Floats:
        """Return one of the arrays that `eliminate` gives."""
        release_pages()
        if span < 0:
            return np.zeros((0, SIDES))
        if (found := self._load(span, name)) is not None:
            return found
        first = next((k for k in range(span, 0, -1) if self._load(k - 1, "left") is not None), 0)
        return self.write(first, (self.rows.shares(k, self.gamma) for k in range(first, span + 1)))[0][name]

    def write(self, first: int, shares: Iterable[Sequence[Share]]) -> tuple[dict[str, Floats], list[Sums]]:
        """Factor some spans, writing each while the next is eliminated. Return the last one's arrays, and all sums."""
        arrays, sums, buffers = {"left": self.array(first - 1, "left")}, [], Buffers()
        writes: list[Future[Checkpoint]] = []
        with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as helper:
            for span, own in enumerate(shares, first):
                arrays, about = eliminate(self.schedule, span, own, arrays["left"], buffers, helper)
                sums.append(about)
                if writes:
                    writes.pop().result()
                writes.append(writer.submit(write_checkpoint, self.folder / self.keys[span], arrays, {"sums": about}))
                release_pages()
            writes.pop().result()
        return arrays, sums

    def _load(self, span: int, name: str) -> Floats | None:
        for kept in read_checkpoints(self.folder / self.keys[span]):
            try:
                return kept.arrays[name].load()
            except StoreError:
                remove_tree(kept.folder / kept.name)
        return None


def _assemble(factor: ValueOrRef[Factor], span: int, scratch: Scratch, _after: object) -> ValueOrRef[list[Share]]:
    own = fetch(factor)
    return scratch.put(own.rows.shares(span, own.gamma))


def _eliminate(
    factor: ValueOrRef[Factor], first: int, shares: list[ValueOrRef[list[Share]]], _after: object
) -> list[Sums]:
    own = fetch(factor).opened()

    def loaded(span: int, held: ValueOrRef[list[Share]]) -> list[Share]:
        try:
            return fetch(held)
        except StoreError:  # this task has run before, on a worker that was then lost
            return own.rows.shares(span, own.gamma)

    _, sums = own.write(first, starmap(loaded, enumerate(shares, first)))
    discard(shares)
    return sums
