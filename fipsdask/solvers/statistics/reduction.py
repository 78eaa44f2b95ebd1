"""The one pass of the state method: reduce the observations to statistics, or only those that no checkpoint holds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Ints, as_indices
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime import progress
from fipsdask.runtime.scratch import Scratch, discard
from fipsdask.solvers.gaussian.protocol import Solver
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import DISK_BYTES
from fipsdask.solvers.statistics import sample
from fipsdask.solvers.statistics.checkpoints import Checkpoint, Checkpoints
from fipsdask.solvers.statistics.normal_equations import NormalEquations, total
from fipsdask.solvers.statistics.state_pass import Pass, Reduced, Reducer

STAGE = "reduce observations"
MOST_KEPT = 8  # checkpoints. With more, a changed block spoils less, but every solve has more to add up.
LEAST_SECONDS, WRITING_SHARE = 2.0, 0.02  # between a task's checkpoints, and of its time that they may take

Piece = tuple[Ints, Sequence[Tile]]
"""A task's blocks of rows, and its patch of the tiles."""


def pieces(row_pass: RowPass, plan: Plan) -> list[Piece]:
    return [(as_indices(share), patch) for share in row_pass.shares(plan.shares) for patch in plan.patches]


def reduce_observations(solver: Solver) -> NormalEquations:
    """Return the statistics of all observations."""
    return reduce_by_class(solver, None, 1)[0]


def reduce_by_class(solver: Solver, classes: Ints | None, count: int) -> list[NormalEquations]:
    """Return the statistics of each class of observations. Only the sum of their log determinants has a meaning."""
    row_pass, plan, scratch = solver.inputs.row_pass, solver.plan, solver.scratch
    setting = Pass(
        solver.inputs.prior.values, plan.edges, plan.batch_entries // count, classes, count, sample.share_of(row_pass)
    )
    if (checkpoints := Checkpoints.of(solver, setting)) is not None:
        with checkpoints.lock():
            found = _resume(solver, checkpoints)
    else:
        parts = _run(solver, pieces(row_pass, plan), _reduce, setting, scratch)
        found = _sum(parts, setting, scratch)
    solver.picked = found.picked
    return list(found.classes)


def _run[T](solver: Solver, tasks: Sequence[Piece], function: Callable[..., T], *common: Any) -> list[T]:
    heights = np.diff(solver.inputs.row_pass.edges)
    progress.expect_rows(STAGE, int(sum(heights[blocks].sum() for blocks, _ in tasks)))
    return solver.scratch.map(STAGE, function, tasks, solver.row_pass, *common) if tasks else []


def _sum(parts: Sequence[Reduced], setting: Pass, scratch: Scratch, copy: bool = False) -> Reduced:
    """Return the sum, and remove the written tiles that it does not use."""
    width = len(setting.reference)
    nothing = NormalEquations(Symmetric(setting.edges, {}), setting.reference, np.zeros(width), 0.0, 0.0)
    classes = [total([nothing, *(part.classes[k] for part in parts)], scratch, copy=copy) for k in range(setting.count)]
    kept = {id(tile) for each in classes for tile in each.gram.tiles.values()}
    discard(t for part in parts for each in part.classes for t in each.gram.tiles.values() if id(t) not in kept)
    return Reduced(classes, sample.Picked.join([part.picked for part in parts], width))


def _reduce(task: Piece, row_pass: RowPass, setting: Pass, scratch: Scratch) -> Reduced:
    reducer = Reducer(task[1], row_pass, setting)
    for _ in reducer.add(task[0]):
        pass
    found = reducer.so_far()
    written: list[Any] = [
        {place: scratch.put(tile) for place, tile in each.gram.tiles.items()} for each in found.classes
    ]
    classes = [
        replace(each, gram=Symmetric(setting.edges, tiles)) for each, tiles in zip(found.classes, written, strict=True)
    ]
    return replace(found, classes=classes)


def _resume(solver: Solver, checkpoints: Checkpoints) -> Reduced:
    """Add up the checkpoints that still hold, reduce the other blocks, and leave a few checkpoints of everything."""
    plan, scratch, setting = solver.plan, solver.scratch, checkpoints.setting
    found = checkpoints.usable(scratch)
    tasks: list[Piece] = []
    chosen: list[tuple[Checkpoint, Sequence[Tile]]] = []
    for patch in plan.patches:
        is_done = np.zeros(len(checkpoints.keys), bool)
        for one in found:
            if one.covers(patch) and not is_done[one.blocks].any():
                is_done[one.blocks] = True
                chosen.append((one, patch))
        left = np.flatnonzero(~is_done)
        count = ceil(max(plan.shares * len(left) / max(len(is_done), 1), plan.resources.slots / plan.patch_count))
        tasks += [(blocks, patch) for blocks in np.array_split(left, count) if len(blocks)]
    chosen += zip(_run(solver, tasks, _reduce_and_keep, checkpoints), (patch for _, patch in tasks), strict=True)
    chosen.sort(key=lambda pair: int(pair[0].blocks[0]))
    triangle = 4.0 * len(setting.reference) ** 2 * setting.count
    most = 1 if plan.patch_count > 1 else int(np.clip(plan.sizes.forward_bytes / triangle, 1, MOST_KEPT))
    sums, kept = [], []
    for run in _runs(chosen, most):
        if len({one.name for one, _ in run}) == 1:
            sums += [one.within(patch) for one, patch in run]
            kept.append(run[0][0].name)
        else:
            sums.append(_sum([one.within(patch) for one, patch in run], setting, scratch))
            blocks = np.unique(np.concatenate([one.blocks for one, _ in run]))
            kept.append(checkpoints.write_from_scratch(blocks, sums[-1], scratch))
    # The result is a copy, since a later solve may remove these checkpoints while this one's posterior lives.
    result = _sum(sums, setting, scratch, copy=True)
    checkpoints.keep(kept)
    return result


def _runs[T](chosen: Sequence[tuple[Checkpoint, T]], most: int) -> list[list[tuple[Checkpoint, T]]]:
    """Join the neighbours with the fewest blocks until there are at most `most` runs."""
    runs, sizes = [[pair] for pair in chosen], [len(one.blocks) for one, _ in chosen]
    while len(runs) > most:
        k = int(np.add(sizes[:-1], sizes[1:]).argmin())
        runs[k : k + 2], sizes[k : k + 2] = [runs[k] + runs[k + 1]], [sizes[k] + sizes[k + 1]]
    return runs


def _reduce_and_keep(task: Piece, row_pass: RowPass, checkpoints: Checkpoints) -> Checkpoint:
    """Reduce some blocks into a checkpoint. Now and then, write one of those done so far in place of the last."""
    (blocks, patch), setting = task, checkpoints.setting
    reducer, last, written = Reducer(patch, row_pass, setting), None, time.monotonic()
    tile_bytes = 8.0 * setting.count * np.diff(setting.edges).max() ** 2
    interval = max(LEAST_SECONDS, len(patch) * tile_bytes / DISK_BYTES / WRITING_SHARE)
    for done in reducer.add(blocks):
        if done == len(blocks) or time.monotonic() - written >= interval:
            last, written = checkpoints.write(blocks[:done], patch, reducer.so_far(), last), time.monotonic()
    assert last is not None
    return last
