"""The pass over H on many threads, which add their tiles up between them so that few are written.

A team of tasks deals out the rows of one piece, and adds its sums pair by pair in the workers' memory. The pairs are
fixed beforehand, so the result does not depend on the order in which tasks end. A long pass goes in rounds, each of
which ends with its sums saved, so that neither a lost worker nor a kill costs more than a round.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from math import ceil
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef

from fipsdask.linalg.arrays import Ints, ValueOrRef, fetch
from fipsdask.linalg.tiles import Tile, tile_work
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime import progress
from fipsdask.runtime.allocator import reuse_small_buffers
from fipsdask.runtime.graphs import run, task_name
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reducer import STAGE, Piece, Reducer, Reduction
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.values import Statistics

type Save[T] = Callable[[Statistics, Piece, T | None, Any], T]
"""Called in a task with a round's sums, all that is now done, what the last round saved, and where to save."""


def reduce_in_rounds[T](
    data: Pass, pieces: Sequence[Piece], setting: Reduction, save: Save[T], place: object
) -> Iterator[list[T]]:
    """Yield after each round what has been saved of each piece."""
    heights, plan = np.diff(data.inputs.row_pass.edges), data.plan
    work = [float(heights[blocks].sum() * sum(map(tile_work, patch))) for blocks, patch in pieces]
    sizes = team_sizes(work, plan.resources.slots)
    whole = int(heights.sum()) * (len(plan.edges) - 1) ** 2
    fewest_blocks = min(len(blocks) for blocks, _ in pieces)
    rounds = max(min(ceil(plan.rounds * sum(work) / max(whole, 1)), fewest_blocks), 1)
    saved: list[Any] = [None] * len(pieces)
    with Scratch(data.scratch) as passing:
        shared_setting, shared_place = passing.share(setting), passing.share(place)
        for turn in range(rounds):
            graph, keys, rows = dict[Any, Task](), [], 0
            names = task_name(STAGE), task_name("add between workers"), task_name("save sums")
            for team, ((blocks, patch), size) in enumerate(zip(pieces, sizes, strict=True)):
                start, stop = (len(blocks) * k // rounds for k in (turn, turn + 1))
                shares = dealt(blocks[start:stop], heights, size)
                graph |= team_graph(names, team, shares, patch, data.row_pass, shared_setting)
                found, key = TaskRef(next(reversed(graph))), (names[2], team)
                graph[key] = Task(key, _save, save, found, (blocks[:stop], patch), saved[team], shared_place)
                keys.append(key)
                rows += int(heights[blocks[start:stop]].sum())
            progress.expect_rows(STAGE, rows)
            saved = run(STAGE, graph, keys)
            yield saved


def team_sizes(work: Sequence[float], slots: int) -> list[int]:
    """Deal out the threads so that the slowest team ends as early as it can."""
    sizes, loads = np.ones(len(work), int), np.array(work)
    for _ in range(slots - len(work)):
        sizes[np.argmax(loads / sizes)] += 1
    return [int(size) for size in sizes]


def dealt(blocks: Ints, heights: Ints, count: int) -> list[Ints]:
    """Return at most `count` runs of the blocks, with near-equal rows."""
    ends = np.cumsum(heights[blocks])
    middles, targets = ends - heights[blocks] / 2, np.arange(1, count) * ends[-1] / count
    return [own for own in np.split(blocks, np.searchsorted(middles, targets)) if len(own)]


def team_graph(
    names: Sequence[str],
    team: int,
    shares: Sequence[Ints],
    patch: Sequence[Tile],
    row_pass: ValueOrRef[RowPass],
    setting: ValueOrRef[Reduction],
) -> dict[Any, Task]:
    """Return a task for each share and a tree of additions, whose last gives the sum."""
    graph: dict[Any, Task] = {}
    for k, share in enumerate(shares):
        graph[names[0], team, k] = Task((names[0], team, k), _reduce, share, patch, row_pass, setting)
    level = list(graph)
    while len(level) > 1:
        pairs, level = list(batched(level, 2, strict=False)), []
        for pair in pairs:
            key = pair[0] if len(pair) == 1 else (names[1], team, len(graph))
            if len(pair) == 2:
                graph[key] = Task(key, _add, *map(TaskRef, pair))
            level.append(key)
    return graph


def joined(first: Statistics, second: Statistics) -> Statistics:
    """Return the sum of two statistics, with the samples of both."""
    samples = [part.sample for part in (first, second) if part.sample]
    return replace(first + second, sample=RowSample.join(samples, len(first.reference)))


def _reduce(
    blocks: Ints, patch: Sequence[Tile], row_pass: ValueOrRef[RowPass], setting: ValueOrRef[Reduction]
) -> Statistics:
    reuse_small_buffers()
    return Reducer(patch, fetch(row_pass), fetch(setting)).of(blocks)


def _add(first: Statistics, second: Statistics) -> Statistics:
    total = joined(first, second)
    return total.with_tiles(map(fetch, total.tiles))


def _save[T](save: Save[T], found: Statistics, done: Piece, earlier: T | None, place: object) -> T:
    return save(found, done, earlier, fetch(place))


@sizeof.register(Statistics)
def _bytes_held(statistics: Statistics) -> int:
    """Dask needs this to add sums where most of their bytes are, and to spill them if workers are too few."""
    return statistics.gradients.nbytes + sum(tile.nbytes for tile in statistics.tiles if isinstance(tile, np.ndarray))
