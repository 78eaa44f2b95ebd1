"""The one pass of the state method: reduce the observations to statistics, or only those that no checkpoint holds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Ints, as_indices, fetch
from fipsdask.linalg.tiles import Tile, lower_triangle
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime import progress
from fipsdask.runtime.leases import confirmation_of, lock_for
from fipsdask.runtime.scratch import Scratch, discard
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import DISK_BYTES, FEW_WRITERS
from fipsdask.solvers.statistics.checkpoints import Keeper, Kept
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reducer import STAGE, Piece, Reducer, Reduction
from fipsdask.solvers.statistics.sample import RowSample, share_of
from fipsdask.solvers.statistics.teams import joined, reduce_in_rounds
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.manifest import LOCK_FILE
from fipsdask.store.parts import keep_parts, remove_parts

MOST_KEPT = 8  # checkpoints. With more, a changed block spoils less, but every solve has more to add up.
LEAST_SECONDS, WRITING_SHARE = 2.0, 0.02  # between a task's checkpoints, and of its time that they may take
UPLOADED_BYTES = 5e7  # in a second, by one task to a bucket


def pieces(row_pass: RowPass, plan: Plan) -> list[Piece]:
    """Return the parts of a pass whose sums are written: each by a task, or in a plan with rounds by a team."""
    shares = row_pass.shares(1 if plan.rounds else plan.shares)
    return [(as_indices(share), patch) for share in shares for patch in plan.patches]


def reduce_observations(data: Pass, classes: Ints | None = None, count: int = 1) -> Statistics:
    """Return the statistics of each class of observations about the prior mean, with a sample of the rows."""
    row_pass, plan = data.inputs.row_pass, data.plan
    batch = plan.batch_entries // count
    setting = Reduction(data.inputs.prior.values, plan.edges, batch, classes, count, share_of(row_pass))
    if (keeper := Keeper.of(data, setting)) is None:
        return _sum(_into_scratch(data, pieces(row_pass, plan), setting), setting, data.scratch)
    lock = lock_for(keeper.folder / LOCK_FILE)  # solves take turns, since each removes the checkpoints it does not use
    keeper = replace(keeper, confirm=confirmation_of(lock))
    with lock:
        try:
            return _resume(data, keeper)
        except StoreError:
            keeper.confirm()  # a solve that took over may have removed what this one was reading
            raise


def _run[T](data: Pass, tasks: Sequence[Piece], function: Callable[..., T], *common: Any) -> list[T]:
    heights = np.diff(data.inputs.row_pass.edges)
    progress.expect_rows(STAGE, int(sum(heights[blocks].sum() for blocks, _ in tasks)))
    return data.scratch.map(STAGE, function, tasks, data.row_pass, *common) if tasks else []


def _into_scratch(data: Pass, tasks: Sequence[Piece], setting: Reduction) -> list[Statistics]:
    if not (tasks and data.plan.rounds):
        return _run(data, tasks, _reduce, setting, data.scratch)
    last: list[Statistics] = []
    for saved in reduce_in_rounds(data, tasks, setting, _put, data.scratch):
        discard(tile for part in last for tile in part.tiles)
        last = saved
    return last


def _into_checkpoints(data: Pass, tasks: Sequence[Piece], keeper: Keeper) -> list[Kept]:
    if not (tasks and data.plan.rounds):
        return _run(data, tasks, _reduce_and_keep, keeper)
    last: list[Kept] = []
    for saved in reduce_in_rounds(data, tasks, keeper.setting, _keep, keeper):
        remove_parts(keeper.folder, [one.name for one in last])
        last = saved
    return last


def _sum(parts: Sequence[Statistics], setting: Reduction, scratch: Scratch, copy: bool = False) -> Statistics:
    """Return the sum, and remove the written tiles that it does not use."""
    total = Statistics.total([setting.nothing, *parts]).computed(scratch, copy)
    used = set(map(id, total.tiles))
    discard(tile for part in parts for tile in part.tiles if id(tile) not in used)
    return replace(total, sample=RowSample.join([part.sample for part in parts if part.sample], len(total.reference)))


def _reduce(task: Piece, row_pass: RowPass, setting: Reduction, scratch: Scratch) -> Statistics:
    return _put(Reducer(task[1], row_pass, setting).of(task[0]), task, None, scratch)


def _put(found: Statistics, _: Piece, earlier: Statistics | None, scratch: Scratch) -> Statistics:
    found = replace(found, sample=found.sample and found.sample.kept_in(scratch))
    total = found if earlier is None else joined(earlier, found)
    return total.with_tiles(scratch.put(fetch(tile)) for tile in total.tiles)


def _keep(found: Statistics, done: Piece, earlier: Kept | None, keeper: Keeper) -> Kept:
    total = found if earlier is None else joined(earlier.statistics, found)
    return keeper.open(keeper.write(*done, total))


def _resume(data: Pass, keeper: Keeper) -> Statistics:
    """Add up the checkpoints that still hold, reduce the other blocks, and leave a few checkpoints of everything."""
    plan, scratch, setting = data.plan, data.scratch, keeper.setting
    found = keeper.usable(scratch)
    triangle = 4.0 * len(setting.reference) ** 2 * setting.count
    most = 1 if plan.patch_count > 1 else int(np.clip(plan.sizes.forward_bytes / triangle, 1, MOST_KEPT))
    tasks: list[Piece] = []
    chosen: list[tuple[Kept, Sequence[Tile]]] = []
    for patch in plan.patches:
        is_done = np.zeros(len(keeper.keys), bool)
        for one in found:
            if one.covers(patch) and not is_done[one.blocks].any():
                is_done[one.blocks] = True
                chosen.append((one, patch))
        left = np.flatnonzero(~is_done)
        part = len(left) / max(len(is_done), 1)
        if plan.rounds:  # a few teams, whose checkpoints a changed block does not spoil all at once
            count = max(ceil(min(most, FEW_WRITERS) * part), 1)
        else:
            count = ceil(max(plan.shares * part, plan.resources.slots / plan.patch_count))
        tasks += [(blocks, patch) for blocks in np.array_split(left, count) if len(blocks)]
    chosen += zip(_into_checkpoints(data, tasks, keeper), (patch for _, patch in tasks), strict=True)
    chosen.sort(key=lambda pair: int(pair[0].blocks[0]))
    sums, kept = [], []
    for run in _runs(chosen, most):
        if len({one.name for one, _ in run}) == 1:
            sums += [one.within(patch) for one, patch in run]
            kept.append(run[0][0].name)
        else:
            sums.append(_sum([one.within(patch) for one, patch in run], setting, scratch))
            blocks = np.unique(np.concatenate([one.blocks for one, _ in run]))
            kept.append(keeper.write(blocks, lower_triangle(len(setting.edges) - 1), sums[-1], scratch).name)
    # The result is a copy, since a later solve may remove these checkpoints while this one's posterior lives.
    result = _sum(sums, setting, scratch, copy=True)
    keeper.confirm()
    keep_parts(keeper.folder, kept)
    return result


def _runs[T](chosen: Sequence[tuple[Kept, T]], most: int) -> list[list[tuple[Kept, T]]]:
    """Join the neighbours with the fewest blocks until there are at most `most` runs."""
    runs, sizes = [[pair] for pair in chosen], [len(one.blocks) for one, _ in chosen]
    while len(runs) > most:
        k = int(np.add(sizes[:-1], sizes[1:]).argmin())
        runs[k : k + 2], sizes[k : k + 2] = [runs[k] + runs[k + 1]], [sizes[k] + sizes[k + 1]]
    return runs


def _reduce_and_keep(task: Piece, row_pass: RowPass, keeper: Keeper) -> Kept:
    """Reduce some blocks into a checkpoint. Now and then, write one of those done so far in place of the last."""
    (blocks, patch), setting = task, keeper.setting
    reducer, last, written = Reducer(patch, row_pass, setting), None, time.monotonic()
    tile_bytes = 8.0 * setting.count * np.diff(setting.edges).max() ** 2
    rate = DISK_BYTES if isinstance(keeper.folder, Path) else UPLOADED_BYTES
    interval = max(LEAST_SECONDS, len(patch) * tile_bytes / rate / WRITING_SHARE)
    for done in reducer.add(blocks):
        if done == len(blocks) or time.monotonic() - written >= interval:
            new = keeper.write(blocks[:done], patch, reducer.so_far())
            remove_parts(keeper.folder, [] if last is None else [last.name])
            last, written = new, time.monotonic()
    assert last is not None
    return keeper.open(last)
