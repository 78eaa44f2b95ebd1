"""The one pass of the state method: reduce the observations to statistics, or only those that no checkpoint holds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Ints, T, as_indices
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.model.sweep import Sweep
from fipsdask.runtime import progress
from fipsdask.runtime.shelf import Shelf, discard
from fipsdask.solvers import sample
from fipsdask.solvers.checkpoints import Checkpoint, Checkpoints
from fipsdask.solvers.normal_equations import NormalEquations, total
from fipsdask.solvers.plan import Plan
from fipsdask.solvers.projections import DISK_BYTES
from fipsdask.solvers.protocol import Solver
from fipsdask.solvers.state_pass import Pass, Reduced, Reducer

STAGE = "reduce observations"
MOST_KEPT = 8  # checkpoints. With more, a changed block spoils less, but every solve has more to add up.
LEAST_SECONDS, WRITING_SHARE = 2.0, 0.02  # between a task's checkpoints, and of its time that they may take

Piece = tuple[Ints, Sequence[Tile]]
"""A task's blocks of rows, and its patch of the tiles."""


def pieces(sweep: Sweep, plan: Plan) -> list[Piece]:
    return [(as_indices(share), patch) for share in sweep.shares(plan.shares) for patch in plan.patches]


def reduce_observations(solver: Solver) -> NormalEquations:
    """Return the statistics of all observations."""
    return reduce_by_class(solver, None, 1)[0]


def reduce_by_class(solver: Solver, classes: Ints | None, count: int) -> list[NormalEquations]:
    """Return the statistics of each class of observations. Only the sum of their log determinants has a meaning."""
    sweep, plan, shelf = solver.inputs.sweep, solver.plan, solver.shelf
    setting = Pass(
        solver.inputs.prior.values, plan.edges, plan.batch_entries // count, classes, count, sample.share_of(sweep)
    )
    if (checkpoints := Checkpoints.of(solver, setting)) is not None:
        with checkpoints.lock():
            found = _resume(solver, checkpoints)
    else:
        parts = _run(solver, pieces(sweep, plan), _reduce, setting, shelf)
        found = _sum(parts, setting, shelf)
    solver.picked = found.picked
    return list(found.classes)


def _run(solver: Solver, tasks: Sequence[Piece], function: Callable[..., T], *common: Any) -> list[T]:
    heights = np.diff(solver.inputs.sweep.edges)
    progress.expect_rows(STAGE, int(sum(heights[blocks].sum() for blocks, _ in tasks)))
    return solver.shelf.map(STAGE, function, tasks, solver.sweep, *common) if tasks else []


def _sum(parts: Sequence[Reduced], setting: Pass, shelf: Shelf, copy: bool = False) -> Reduced:
    """Return the sum, and remove the shelved tiles that it does not use."""
    width = len(setting.reference)
    nothing = NormalEquations(Symmetric(setting.edges, {}), setting.reference, np.zeros(width), 0.0, 0.0)
    classes = [total([nothing, *(part.classes[k] for part in parts)], shelf, copy=copy) for k in range(setting.count)]
    kept = {id(tile) for each in classes for tile in each.gram.tiles.values()}
    discard(t for part in parts for each in part.classes for t in each.gram.tiles.values() if id(t) not in kept)
    return Reduced(classes, sample.Picked.join([part.picked for part in parts], width))


def _reduce(task: Piece, sweep: Sweep, setting: Pass, shelf: Shelf) -> Reduced:
    reducer = Reducer(task[1], sweep, setting)
    for _ in reducer.add(task[0]):
        pass
    found = reducer.so_far()
    shelved: list[Any] = [{place: shelf.put(tile) for place, tile in each.gram.tiles.items()} for each in found.classes]
    classes = [
        replace(each, gram=Symmetric(setting.edges, tiles)) for each, tiles in zip(found.classes, shelved, strict=True)
    ]
    return replace(found, classes=classes)


def _resume(solver: Solver, checkpoints: Checkpoints) -> Reduced:
    """Add up the checkpoints that still hold, reduce the other blocks, and leave a few checkpoints of everything."""
    plan, shelf, setting = solver.plan, solver.shelf, checkpoints.setting
    found = checkpoints.usable(shelf)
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
            sums.append(_sum([one.within(patch) for one, patch in run], setting, shelf))
            blocks = np.unique(np.concatenate([one.blocks for one, _ in run]))
            kept.append(checkpoints.write_from_shelf(blocks, sums[-1], shelf))
    # The result is a copy, since a later solve may remove these checkpoints while this one's posterior lives.
    result = _sum(sums, setting, shelf, copy=True)
    checkpoints.keep(kept)
    return result


def _runs(chosen: Sequence[tuple[Checkpoint, T]], most: int) -> list[list[tuple[Checkpoint, T]]]:
    """Join the neighbours with the fewest blocks until there are at most `most` runs."""
    runs, sizes = [[pair] for pair in chosen], [len(one.blocks) for one, _ in chosen]
    while len(runs) > most:
        k = int(np.add(sizes[:-1], sizes[1:]).argmin())
        runs[k : k + 2], sizes[k : k + 2] = [runs[k] + runs[k + 1]], [sizes[k] + sizes[k + 1]]
    return runs


def _reduce_and_keep(task: Piece, sweep: Sweep, checkpoints: Checkpoints) -> Checkpoint:
    """Reduce some blocks into a checkpoint. Now and then, write one of those done so far in place of the last."""
    (blocks, patch), setting = task, checkpoints.setting
    reducer, last, written = Reducer(patch, sweep, setting), None, time.monotonic()
    tile_bytes = 8.0 * setting.count * np.diff(setting.edges).max() ** 2
    interval = max(LEAST_SECONDS, len(patch) * tile_bytes / DISK_BYTES / WRITING_SHARE)
    for done in reducer.add(blocks):
        if done == len(blocks) or time.monotonic() - written >= interval:
            last, written = checkpoints.write(blocks[:done], patch, reducer.so_far(), last), time.monotonic()
    assert last is not None
    return last
